"""Which tokens get in, and what their scopes allow.

With `--rabbitmq` this file runs on RabbitMQ 4, and proves its values. `Differs` has both.
"""

import base64
import hmac
import json
import time
from typing import NamedTuple

import pika
import pytest

from tests.logins.brokers import may
from tests.logins.tokens import Bearer, connected, gets_in
from tests.support.api import Api
from tests.support.daemon import Daemon
from tests.support.provider import ADMINISTRATOR, EVERYTHING, Key, Provider
from tests.support.rabbitmq import RabbitMQ

STATIC = Key("static", "RS256")
CONFIG = """
auth_oauth2.signing_keys.static = {folder}/static.pem
auth_oauth2.default_key = static
auth_oauth2.additional_scopes_key = roles realm.groups.names
auth_oauth2.preferred_username_claims.1 = user_name
auth_oauth2.preferred_username_claims.2 = email
auth_oauth2.resource_server_type = broker
auth_oauth2.scope_aliases.reader = rabbitmq.read:*/q rabbitmq.tag:management
auth_oauth2.scope_aliases.1.alias = api://writer.all
auth_oauth2.scope_aliases.1.scope = rabbitmq.write:*/*
auth_oauth2.resource_servers.1.id = second
auth_oauth2.resource_servers.1.scope_prefix = mq:
auth_oauth2.resource_servers.third.oauth_provider_id = other
auth_oauth2.oauth_providers.other.issuer = {other.issuer}
auth_oauth2.oauth_providers.other.https.cacertfile = {other.folder}/ca.pem
auth_oauth2.oauth_providers.other.algorithms.1 = ES256
"""


class Differs(NamedTuple):
    leveret: object
    rabbitmq: object


SAFER, MORE = Differs(False, True), Differs(True, False)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    with Provider(tmp_path_factory.mktemp("other")) as running:
        running.keys.insert(0, Key("rsa", "RS256"))
        yield running


@pytest.fixture(scope="module")
def broker(request, provider, other, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokens")
    (folder / "static.pem").write_text(STATIC.pem)
    config = provider.config + CONFIG.format(folder=folder, other=other)
    broker = Daemon(folder, "--in-memory", config=config)
    if request.config.getoption("--rabbitmq"):
        broker = RabbitMQ(folder, plugins=("rabbitmq_auth_backend_oauth2", "rabbitmq_management"))
        broker.settings = dict(line.split(" = ") for line in config.splitlines() if line)
    with broker:
        if isinstance(broker, RabbitMQ):
            broker.wait_for_api()
        api = Api(broker, "shop")
        api.put("vhosts/V")
        api.put("permissions/V/guest", configure=".*", write=".*", read=".*")
        api.put("queues/V/q", durable=True)
        yield broker
        if isinstance(broker, Daemon):
            assert provider.leaked_into(broker.log) == other.leaked_into(broker.log) == []


@pytest.fixture
def here(broker):
    """The value that holds on this broker."""
    return lambda it: it[isinstance(broker, RabbitMQ)] if isinstance(it, Differs) else it


NOW = int(time.time())


@pytest.mark.parametrize(
    ("claims", "expected"),
    [
        ({}, True),
        ({"aud": ["other", "rabbitmq"]}, True),
        ({"aud": "other rabbitmq"}, True),
        ({"aud": "other"}, False),
        ({"aud": None}, False),
        ({"aud": ["rabbitmq", "second"]}, False),
        ({"exp": NOW - 1}, False),
        ({"exp": NOW + 7200.5, "nbf": NOW - 0.5}, True),
        ({"exp": 10**30}, True),
        ({"exp": NOW - 1.5}, SAFER),
        ({"exp": None}, SAFER),
        ({"exp": str(NOW + 7200)}, SAFER),
        ({"nbf": NOW + 7200}, SAFER),
        ({"iss": "https://localhost/another"}, SAFER),
        ({"iss": None}, SAFER),
        ({"sub": None}, SAFER),
        ({"sub": "ann\nlevel=error"}, SAFER),
        ({"scope": "rabbitmq.read:*/* other"}, True),
        ({"scope": "read:*/*"}, False),
        ({"scope": None}, False),
        ({"aud": "second", "scope": "mq:read:*/*"}, True),
        ({"aud": "second"}, False),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_the_claims_decide_who_gets_in(broker, provider, here, claims, expected):
    assert gets_in(broker, provider.token(**claims), name=str(id(claims))) == here(expected)


def encoded(data):
    data = data if isinstance(data, bytes) else json.dumps(data).encode()
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def test_only_a_signature_by_the_providers_key_counts(broker, provider, other, here):
    head, claims, signature = provider.token(key=STATIC).split(".")
    as_secret = f"{encoded({'alg': 'HS256', 'kid': 'static'})}.{claims}"
    digest = hmac.digest(STATIC.pem.encode(), as_secret.encode(), "sha256")
    nameless = Key("", "RS256")
    nameless.private = STATIC.private
    for_third = {"aud": "third", "scope": "third.read:*/*"}
    for name, token, expected in (
        ("static", f"{head}.{claims}.{signature}", True),
        ("default key", provider.token(key=nameless), True),
        ("other claims", f"{head}.{provider.token(sub='eve').split('.')[1]}.{signature}", False),
        ("none", f"{encoded({'alg': 'none', 'kid': 'static'})}.{claims}.", False),
        ("public key as secret", f"{as_secret}.{encoded(digest)}", False),
        ("same kid", provider.token(key=Key("first")), False),
        ("its own provider", other.token(**for_third), True),
        ("another's provider", other.token(iss=provider.issuer), False),
        ("not its provider", provider.token(**for_third, iss=other.issuer), False),
        ("algorithm not listed", other.token(**for_third, key=other.keys[0]), False),
        ("no token", "secret", False),
    ):
        assert gets_in(broker, token, name=name) == expected, name


def test_a_refused_token_that_is_the_name_too_stays_out_of_the_log(broker, provider):
    token = provider.token(aud="other")
    assert not gets_in(broker, token, name=token)
    assert isinstance(broker, RabbitMQ) or token[:60] not in broker.log


def declare(name):
    return lambda channel: channel.queue_declare(name, durable=True)


def publish(exchange, key="k", **properties):
    return lambda channel: channel.basic_publish(
        exchange, key, b"", pika.BasicProperties(**properties)
    )


def bind(key):
    return lambda channel: channel.queue_bind("q", "amq.topic", key)


def get(channel):
    channel.basic_get("q")


def details(location, *actions, type="broker"):
    return {"authorization_details": [{"type": type, "locations": location, "actions": actions}]}


@pytest.mark.parametrize(
    ("granted", "action", "expected"),
    [
        ("configure:shop/a-*-z", declare("a-b/c-z"), True),
        ("configure:shop/a-*-z", declare("a-z"), False),
        ("configure:shop/a", declare("ab"), False),
        ("configure:shop/a.c", declare("abc"), False),
        ("configure:shop/*a", declare("aa"), MORE),
        ("configure:sh*/a%2Fb%2a%25", declare("a/b*%"), True),
        ("configure:shop/a%2a", declare("ab"), False),
        ("configure:shop/a+b", declare("a b"), True),
        ("configure:shop/%C3%A9é", declare("éé"), True),
        ("configure:shop/a%", declare("a%"), False),
        ("configure:shop/a/b/c", declare("a"), False),
        ("configure:%2F/*", declare("a"), False),
        ("read:*/* write:*/*", declare("a"), False),
        ("configure:*/{vhost}-{sub}-*", declare("shop-ann-1"), True),
        ("configure:*/{vhost}-{sub}-*", declare("shop-bob-1"), False),
        ({"scopes": ["configure:*/u-{sub}"], "sub": "*"}, declare("u-bob"), SAFER),
        ("configure:*/u-{absent}", declare("u-absent"), SAFER),
        ("write:*/amq.default", publish(""), True),
        ("write:*/*", publish("amq.direct"), True),
        ("write:*/*", publish("amq.topic"), False),
        ("write:*/amq.topic/a.*", publish("amq.topic", "a.b.c"), True),
        ("write:*/amq.topic/a.*", publish("amq.topic", "b.a"), False),
        ("write:*/amq.*/a.*", publish("amq.direct", "b.a"), True),
        ("write:*/* write:*/other/* read:*/*/*", publish("amq.topic"), False),
        ("write:*/q read:*/amq.topic/a.*", bind("a.#"), True),
        ("write:*/q read:*/amq.topic/a.*", bind("#"), False),
        ({"scopes": EVERYTHING, "email": "a@b"}, publish("", user_id="a@b"), True),
        ({"scope": "reader"}, get, True),
        ({"scope": "reader"}, publish(""), False),
        ({"roles": ["api://writer.all"]}, publish(""), True),
        ({"roles": "x rabbitmq.read:*/q"}, get, True),
        ({"roles": {"rabbitmq": ["read:*/q"]}}, get, True),
        ({"roles": {"second": ["read:*/q"]}}, get, False),
        ({"realm": {"groups": [{"names": ["x"]}, {"names": "reader"}]}}, get, True),
        ({"unlisted": ["reader"]}, get, False),
        ({"authorization": {"permissions": [{"scopes": ["rabbitmq.read:*/q"]}]}}, get, True),
        (details("cluster:rabbit*/vhost:shop/queue:q", "read"), get, True),
        (details(["cluster:rabbitmq"], "write"), publish("amq.topic"), True),
        (details("cluster:other/vhost:shop", "read"), get, False),
        (details("cluster:rabbitmq/queue:q/exchange:x", "read"), get, False),
        (details("cluster:rabbitmq", "read", type="other"), get, False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_scopes_allow(broker, provider, here, granted, action, expected):
    claims = {"scopes": granted.split()} if isinstance(granted, str) else granted
    token = provider.token(**claims | {"scopes": ["read:shop/door", *claims.get("scopes", ())]})
    if "scope" in claims:
        token = provider.token(**claims)
    with connected(broker, token, "shop") as connection:
        assert may(connection, action) == here(expected)


def test_a_scope_opens_only_the_vhosts_that_it_names(broker, provider):
    token = provider.token(["read:%2F/x", "tag:administrator"])
    assert (gets_in(broker, token), gets_in(broker, token, "shop")) == (True, False)


@pytest.mark.parametrize(
    ("claims", "name"),
    [
        ({"user_name": "Ann", "email": "a@b"}, "Ann"),
        ({"user_name": 5, "email": "a@b"}, "a@b"),
        ({}, Differs("ann", "unknown")),
        ({"sub": None, "client_id": "app"}, Differs("app", "unknown")),
    ],
)
def test_the_api_takes_a_bearer_token_and_names_its_user(broker, provider, here, claims, name):
    user = Bearer(broker, provider.token(["tag:monitoring"], **claims)).get("whoami")
    assert (user["name"], user["tags"]) == (here(name), ["monitoring"])


def test_the_api_wants_a_valid_token_with_a_tag(broker, provider):
    assert Api(broker, "/", "anybody", provider.token(ADMINISTRATOR)).status("GET", "users") == 200
    for token in (provider.token(), provider.token(ADMINISTRATOR, -5), "x"):
        response = Bearer(broker, token).request("GET", "whoami")
        assert response.status_code == 401 and not provider.leaked_into(response.text)


@pytest.mark.parametrize(
    ("claims", "expected"),
    [
        ({"seconds": 7200}, True),
        ({"user_name": "bob"}, False),
        ({"sub": "eve"}, SAFER),
        ({"aud": "other"}, False),
        ({"seconds": -5}, SAFER),
    ],
    ids=str,
)
def test_only_a_valid_token_of_the_same_subject_renews(broker, provider, here, claims, expected):
    with connected(broker, provider.token(user_name="ann")) as connection:
        try:
            connection.update_secret(provider.token(**{"user_name": "ann"} | claims), "renewal")
        except pika.exceptions.ConnectionClosedByBroker as error:
            assert error.reply_code == 530 and not provider.leaked_into(error.reply_text)
        assert connection.is_open == here(expected)


def test_a_narrower_token_binds_an_open_channel_at_once(broker, provider, here):
    with connected(broker, provider.token(), "shop") as connection:

        def narrow_in_between(channel):
            publish("amq.direct")(channel)
            connection.update_secret(provider.token(["read:*/*"]), "narrower")
            publish("amq.direct")(channel)

        assert may(connection, narrow_in_between) == here(SAFER)
        connection.update_secret(provider.token(), "wider")
        assert may(connection, publish("amq.direct"))
