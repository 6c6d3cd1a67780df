"""The keys of the login back ends, and the LDAP queries that they hold."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leveret.broker.access.ldap.queries import escaped_in_dn, filled
from leveret.broker.config import logins
from leveret.broker.config.terms import Terms, written
from leveret.broker.core.login_settings import Account
from leveret.broker.core.settings import BUILT_IN, ChainStep
from tests.unit.test_config import complaint, load, write

LDAP = "auth_backends.1 = ldap\nauth_ldap.servers.1 = one\n"
ADVANCED = {"RABBITMQ_ADVANCED_CONFIG_FILE": "advanced.config"}


@pytest.fixture(autouse=True)
def _in_a_folder_with_the_extra(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logins, "find_spec", bool)


def test_both_kinds_of_file_come_to_the_same():
    keys = load(
        """auth_backends.10 = internal
        auth_backends.2.authn = rabbit_auth_backend_ldap
        auth_backends.2.authz = cache
        auth_cache.cached_backend = http
        auth_cache.cache_module = rabbit_auth_cache_ets
        auth_cache.cache_module_args.1 = 10000
        auth_http.http_method = post
        auth_ldap.servers.1 = one
        auth_ldap.servers.2 = two
        auth_ldap.connection_pool_size = 5
        auth_ldap.timeout = infinity
        auth_ldap.other_bind.user_dn = cn=reader
        auth_ldap.other_bind.password = hush
        auth_ldap.dn_lookup_bind = anon
        auth_ldap.ssl_options.sni = directory
        auth_ldap.queries.vhost_access = {'not', {in_group, "cn=a\\"b,ou=${vhost}"}}.
        auth_ldap.queries.tags = [{management, {constant, true}}]"""
    )
    write(
        "advanced.config",
        """[{rabbit, [{auth_backends, [{rabbit_auth_backend_ldap, [rabbit_auth_backend_cache]},
                                       rabbit_auth_backend_internal]}]},
            {rabbitmq_auth_backend_cache, [{cached_backend, rabbit_auth_backend_http}]},
            {rabbitmq_auth_backend_http, [{http_method, post}]},
            {rabbitmq_auth_backend_ldap, [
                {servers, ["one", "two"]}, {pool_size, 5}, {log, true}, {dn_lookup_bind, anon},
                {other_bind, {"cn=reader", <<"hush">>}}, {dn_lookup_attribute, none},
                {ssl_options, [{server_name_indication, "directory"}]},
                {vhost_access_query, {'not', {in_group, "cn=a\\"b," "ou=${vhost}"}}},
                {tag_queries, [{management, {constant, true}}]}]}].""",
    )
    terms = load("auth_backends.3 = http", ADVANCED)
    assert terms.settings == keys.settings
    assert keys.settings.auth_backends == [ChainStep("ldap", ("cache",)), BUILT_IN]
    assert keys.settings.auth_ldap.other_bind == Account("cn=reader", "hush")
    assert keys.settings.auth_ldap.vhost_query == (
        "not",
        ("in_group", 'cn=a"b,ou=${vhost}', "member"),
    )


def test_no_secret_is_shown():
    loaded = load(
        f"""{LDAP}auth_backends.2 = http
        auth_ldap.other_bind.user_dn = cn=reader
        auth_ldap.other_bind.password = hush
        auth_ldap.ssl_options.password = hush
        auth_http.user_path = https://broker:hush@service/user?key=hush"""
    )
    assert loaded.values["auth_http.user_path"].shown == "https://(hidden)@service/user?(hidden)"
    assert "hush" not in str([each.shown for each in loaded.values.values()]) + repr(
        loaded.settings
    )
    assert "hush" not in complaint("auth_http.user_path = ftp://broker:hush@service")


def test_what_is_unsafe_is_noted():
    notes = " ".join(load(f"{LDAP}auth_backends.2 = http\nauth_http.http_method = get").notes)
    assert all(each in notes for each in ("in the clear", "may use every vhost", "in URLs"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("auth_backends.1 = ldap", "needs auth_ldap.servers.1"),
        ("auth_backends.1.authx = ldap", "unknown key 'auth_backends.1.authx'"),
        ("auth_cache.cached_backend = cache", "must not be the cache itself"),
        (f"{LDAP}auth_ldap.other_bind.user_dn = x", "needs both .user_dn and .password"),
        (f"{LDAP}auth_ldap.dn_lookup_attribute = mail", "needs auth_ldap.dn_lookup_base"),
        ("auth_ldap.prot = 1", "did you mean 'auth_ldap.port'"),
        ("auth_ldap.ssl_options.crl_check = peer", "implements only"),
        ("auth_ldap.queries.vhost_access = {in_group", "is not a valid Erlang term"),
        ("auth_ldap.queries.vhost_access = {'and', [{in_grop, x}]}", "begins with 'in_grop'"),
        ('auth_ldap.queries.topic_access = {match, "a", "("}', "invalid regular expression"),
        ("auth_ldap.queries.tags = {constant, true}", "must be a list such as"),
    ],
)
def test_a_mistake_is_named(text, expected):
    assert expected in complaint(text)


def test_a_key_that_is_like_no_other_gets_no_suggestion():
    assert complaint("bogus = 1").endswith("unknown key 'bogus'")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(logins, "find_spec", lambda _: None)
    assert "pip install 'leveret[logins]'" in complaint(LDAP)


def test_a_broker_with_built_in_users_imports_no_back_end(tmp_path):
    program = """
import asyncio, sys
from leveret.broker.cli import serve
from leveret.broker.config.configuration import Configuration, Flags

async def main():
    flags = Flags(in_memory=True, port=0, management_port=0)
    service = serve.Service(Configuration(flags, {}).settings)
    await service.start()
    await service.stop()

asyncio.run(main())
print(*sys.modules)"""
    loaded = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    unwanted = ("aiohttp", "sansldap", "jwt", "access.ldap", "access.oauth", "http_backend")
    assert "leveret.broker.access.logins" in loaded.stdout.split()
    assert [name for name in unwanted if name in loaded.stdout] == []


@settings(derandomize=True, deadline=None)
@given(
    st.recursive(
        st.text(), lambda inner: st.lists(inner) | st.lists(inner).map(tuple), max_leaves=8
    )
)
def test_a_term_is_read_as_it_was_written(term):
    assert Terms(written(term), "").whole() == term


def test_a_value_in_a_dn_stays_one_value():
    assert escaped_in_dn('# a,b+c"\\<>;=\0 ') == r"\23 a\2Cb\2Bc\22\5C\3C\3E\3B\3D\00\20"
    variables = {"username": "${vhost}", "vhost": "a,b", "user_dn": "cn=a,dc=b"}
    pattern = "cn=${username},ou=${vhost},o=${other},${user_dn}"
    assert filled(pattern, variables, escaped_in_dn) == r"cn=${vhost},ou=a\2Cb,o=${other},cn=a,dc=b"
