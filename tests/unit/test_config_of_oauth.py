"""What the keys for OAuth 2 come to, and which mistakes in them stop the start."""

import importlib.util

import pytest

from tests.unit.test_config import complaint, load, write

BASE = """
auth_backends.1 = oauth
auth_oauth2.resource_server_id = mq
auth_oauth2.issuer = https://idp/realm/
"""


@pytest.fixture(autouse=True)
def _in_a_folder_with_the_extra(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name)


def test_a_resource_server_has_the_plain_keys_that_it_does_not_set():
    oauth = load(
        BASE
        + r"""
        auth_oauth2.discovery_endpoint_path = /.well-known/other
        auth_oauth2.discovery_endpoint_params.appid = a b
        auth_oauth2.https.peer_verification = verify_none
        auth_oauth2.https.hostname_verification = wildcard
        auth_oauth2.preferred_username_claims.10 = last
        auth_oauth2.preferred_username_claims.2 = first
        auth_oauth2.require_exp = false
        auth_oauth2.resource_servers.a\.b.verify_aud = false
        auth_oauth2.resource_servers.a\.b.oauth_provider_id = p
        auth_oauth2.resource_servers.1.id = c
        auth_oauth2.resource_servers.1.scope_prefix = ''
        auth_oauth2.oauth_providers.p.jwks_uri = https://p/keys
        auth_oauth2.oauth_providers.p.accepted_issuers.1 = urn:p
        """
    ).settings.oauth
    plain, named = oauth.providers[""], oauth.providers["p"]
    assert plain.discovery_url == "https://idp/realm/.well-known/other?appid=a+b"
    assert (plain.tls.verify, named.tls.verify, named.issuers) == (False, True, ("urn:p",))
    servers = oauth.resource_servers.values()
    assert {it.id: (it.scope_prefix, it.provider, it.verifies_audience) for it in servers} == {
        "mq": ("mq.", "", True),
        "a.b": ("a.b.", "p", False),
        "c": ("", "", True),
    }
    assert {(it.name_claims, it.requires_expiry) for it in servers} == {
        (("first", "last", "sub", "client_id"), False)
    }


def test_the_consoles_keys_as_terms_and_no_secret_is_shown():
    write(
        "advanced.config",
        """[{rabbitmq_management, [{oauth_enabled, true}, {oauth_client_secret, <<"hush">>},
            {oauth_resource_servers, #{<<"mq">> => [{id, <<"mq">>}, {oauth_client_id, "c"},
                {oauth_token_endpoint_params, [{<<"a">>, <<"b">>}]}]}}]}].""",
    )
    configuration = load(BASE)
    [sign_on] = configuration.settings.oauth.sign_ons.values()
    assert (sign_on.client_id, sign_on.client_secret) == ("c", "hush")
    assert sign_on.token_parameters == {"a": "b"}
    assert (
        "hush" not in f"{configuration.settings} {[v.shown for v in configuration.values.values()]}"
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("auth_backends.1 = oauth2", "needs auth_oauth2.resource_server_id"),
        (BASE.replace("auth_oauth2.issuer", "#"), "set auth_oauth2.issuer, .jwks_uri or"),
        (BASE.replace("https:", "http:"), "must be a URL that begins with https://"),
        (BASE + "auth_oauth2.algorithms.1 = none", "must be one of RS256"),
        (BASE + "auth_oauth2.default_oauth_provider = x", "there is no provider 'x'"),
        (BASE + "auth_oauth2.scope_aliases.1.alias = x", "needs scope_aliases.1.scope"),
        (BASE + "auth_oauth2.signing_keys.k = absent.pem", "cannot read"),
        (BASE + "auth_oauth2.https.crl_check = true", "only auth_oauth2.https.crl_check = false"),
        (BASE + "auth_oauth2.isuer = x", "did you mean 'auth_oauth2.issuer'?"),
        (BASE + "management.oauth_enabled = true", "needs management.oauth_client_id"),
        (BASE + "management.oauth_response_type = token", "must be one of code"),
        ("management.oauth_enabled = true", "needs oauth2 among auth_backends"),
    ],
)
def test_a_mistake_is_named(text, expected):
    assert expected in complaint(text)
