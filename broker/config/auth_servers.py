"""The keys of the LDAP and HTTP login back ends."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from leveret.broker.config import values
from leveret.broker.config.assignments import ConfigError, Value
from leveret.broker.config.logins import CLIENT_TLS, client_tls, group
from leveret.broker.config.terms import Terms
from leveret.broker.config.values import Key, Parser, flag, integer, one_of, or_none
from leveret.broker.core.login_settings import EVERYONE, Account, HttpLogins, LdapLogins
from leveret.broker.core.settings import Settings


def _query(is_for_tags: bool = False) -> Parser:
    def parse(value: str) -> object:
        from leveret.broker.access.ldap import queries

        read = queries.read_tag_queries if is_for_tags else queries.read_query
        try:
            return read(Terms(value, "").whole())
        except ConfigError as error:
            raise ValueError(f"an LDAP query, but is{str(error).removeprefix(':')}") from None

    return parse


_OPTIONAL = or_none(values.text, "none", "undefined")
_MILLISECONDS = or_none(integer(1, 1 << 31), "infinity")
_PATHS = ("user_path", "vhost_path", "resource_path", "topic_path")
_BINDS = ("dn_lookup_bind", "other_bind")
# By key: the field that takes its value, and its parser. A value of None leaves the default.
_LDAP: dict[str, tuple[str, Parser]] = {
    "port": ("port", integer(1, 65535)),
    "use_ssl": ("use_ssl", flag),
    "use_starttls": ("use_starttls", flag),
    "timeout": ("timeout_ms", _MILLISECONDS),
    "idle_timeout": ("idle_timeout_ms", or_none(integer(0), "infinity")),
    "connection_pool_size": ("pool_size", integer(1, 10_000)),
    "user_dn_pattern": ("user_dn_pattern", values.text),
    "user_bind_pattern": ("user_bind_pattern", _OPTIONAL),
    "dn_lookup_attribute": ("dn_lookup_attribute", _OPTIONAL),
    "dn_lookup_base": ("dn_lookup_base", _OPTIONAL),
    "group_lookup_base": ("group_lookup_base", _OPTIONAL),
    "queries.vhost_access": ("vhost_query", _query()),
    "queries.resource_access": ("resource_query", _query()),
    "queries.topic_access": ("topic_query", _query()),
    "queries.tags": ("tag_queries", _query(is_for_tags=True)),
}
_HTTP: dict[str, tuple[str, Parser]] = {
    "http_method": ("method", one_of("get", "post")),
    "request_timeout": ("request_timeout_ms", _MILLISECONDS),
    "connection_timeout": ("connection_timeout_ms", _MILLISECONDS),
    "authorization_failure_disclosure": ("discloses_reasons", flag),
    **{path: (path, values.text) for path in _PATHS},
}

SERVER_KEYS = {
    **{f"auth_ldap.{key}": Key(parse) for key, (_, parse) in _LDAP.items()},
    **{f"auth_http.{key}": Key(parse) for key, (_, parse) in _HTTP.items()},
    "auth_ldap.servers.*": Key(values.host),
    **{f"auth_ldap.{bind}": Key(one_of("as_user", "anon")) for bind in _BINDS},
    **{f"auth_ldap.{bind}.user_dn": Key(values.text) for bind in _BINDS},
    **{f"auth_ldap.{bind}.password": Key(values.text, secret=True) for bind in _BINDS},
    **{
        f"auth_{name}.ssl_options.{key}": each
        for name in ("ldap", "http")
        for key, each in CLIENT_TLS.items()
    },
}


def _fields(given: Mapping[str, Any], keys: Mapping[str, tuple[str, Parser]]) -> dict[str, Any]:
    return {field: given[key] for key, (field, _) in keys.items() if given.get(key) is not None}


def _account(given: Mapping[str, Any], key: str) -> Account | None:
    dn, password = given.get(f"{key}.user_dn"), given.get(f"{key}.password")
    if dn is None and given.get(key) == "anon":
        return Account("", "")
    if (dn is None) != (password is None):
        raise ConfigError(f"auth_ldap.{key} needs both .user_dn and .password")
    return Account(dn, password) if dn and password else None


def _ldap(given: Mapping[str, Value], notes: list[str]) -> LdapLogins:
    own, servers = group(given, "auth_ldap"), group(given, "auth_ldap.servers")
    ldap = LdapLogins(
        servers=tuple(servers[n] for n in sorted(servers, key=lambda n: (len(n), n))),
        tls=client_tls(group(given, "auth_ldap.ssl_options")),
        dn_lookup_bind=_account(own, "dn_lookup_bind"),
        other_bind=_account(own, "other_bind"),
        **_fields(own, _LDAP),
    )
    if not ldap.servers:
        raise ConfigError("the ldap login back end needs auth_ldap.servers.1")
    if ldap.dn_lookup_attribute and not ldap.dn_lookup_base:
        raise ConfigError("auth_ldap.dn_lookup_attribute needs auth_ldap.dn_lookup_base")
    if ldap.use_ssl and ldap.use_starttls:
        raise ConfigError("auth_ldap.use_ssl and auth_ldap.use_starttls exclude each other")
    if not (ldap.use_ssl or ldap.use_starttls):
        notes.append("passwords go to LDAP in the clear; set auth_ldap.use_ssl or use_starttls")
    return replace(ldap, idle_timeout_ms=own.get("idle_timeout", ldap.idle_timeout_ms))


def _hide_logins_in_urls(given: dict[str, Value]) -> None:
    for key in given.keys() & {f"auth_http.{path}" for path in _PATHS}:
        url, _, source = given[key]
        if not re.fullmatch(r"https?://[^/?#\s]+[^#\s]*", url):
            raise ConfigError(f"{source}: {key} must be a URL that begins with http:// or https://")
        given[key] = Value(url, re.sub(r"(?<=//)[^/]*(?=@)|(?<=\?).*", "(hidden)", url), source)


def add_auth_servers(settings: Settings, given: dict[str, Value], notes: list[str]) -> None:
    _hide_logins_in_urls(given)
    if "ldap" in settings.login_backends():
        settings.auth_ldap = ldap = _ldap(given, notes)
        steps = (*settings.auth_backends, settings.cached_backend)
        if ldap.vhost_query == ldap.resource_query == EVERYONE and any(
            step.authz == ("ldap",) for step in steps
        ):
            notes.append("every LDAP user may use every vhost; set auth_ldap.queries.vhost_access")
    if "http" in settings.login_backends():
        tls = client_tls(group(given, "auth_http.ssl_options"))
        settings.auth_http = HttpLogins(tls=tls, **_fields(group(given, "auth_http"), _HTTP))
        if settings.auth_http.method == "get":
            notes.append(
                "passwords go to the login service in URLs; set auth_http.http_method = post"
            )
