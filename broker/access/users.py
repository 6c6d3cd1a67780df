"""A user, and the checks of what one may do."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from leveret.broker.access.passwords import is_password
from leveret.broker.access.patterns import finds
from leveret.broker.access.principal import Permission, Principal, Right
from leveret.broker.core.clock import MILLISECOND
from leveret.protocol.errors import access_refused

# In a key, a plus stands for a star that is a level of an MQTT topic. No key has a null.
_NO_WILDCARDS = {"*": "+", "#": "\0"}


class TopicPermission(NamedTuple):
    """Patterns for routing keys, in which `{username}`, `{vhost}` and the like are filled in."""

    write: str
    read: str


def for_topic_rules(variables: Mapping[str, str]) -> Mapping[str, str]:
    """A client chooses its id, and must not get a filter's wildcard past a pattern by it."""
    if "client_id" not in variables:
        return variables
    words = variables["client_id"].split(".")
    return {**variables, "client_id": ".".join([_NO_WILDCARDS.get(word, word) for word in words])}


@functools.lru_cache(maxsize=4096)
def _filled_in(
    pattern: str,
    user: str,
    vhost: str,
    variables: tuple[tuple[str, str], ...],
    inner_dots: tuple[int, ...],
) -> str:
    """Remembered, since it takes longer than a match, and a client may have many keys.

    No name may end at a dot inside a level, or `ann` would have the topics of `ann.lee`.
    """
    values = {**for_topic_rules(dict(variables)), "username": user, "vhost": vhost}
    not_there = "".join([rf"(?<!\A(?s:.{{{at}}}))" for at in inner_dots])
    return re.sub(
        r"\{(\w+)\}",
        lambda name: re.escape(values[name[1]]) + not_there if name[1] in values else name[0],
        pattern,
    )


def _matches(pattern: str, name: str) -> bool:
    return finds(pattern or "^$", name)


@dataclass(eq=False)
class User(Principal):
    name: str
    password_hash: str = field(repr=False)
    algorithm: str
    tags: list[str]
    limits: dict[str, int] = field(default_factory=dict)
    # While a password is rotated: the last one's `hash` and `algorithm`, and `until` which
    # millisecond it works.
    old_password: dict[str, Any] = field(default_factory=dict, repr=False)
    permissions: dict[str, Permission] = field(default_factory=dict)  # By virtual host.
    # By virtual host and exchange. An exchange that has none takes any key.
    topic_permissions: dict[tuple[str, str], TopicPermission] = field(default_factory=dict)

    def is_current(self, users: Mapping[str, Principal]) -> bool:
        return users.get(self.name) is self

    def may_enter(self, vhost: str) -> bool:
        return vhost in self.permissions

    def listed_permissions(self) -> Mapping[str, Permission]:
        return self.permissions

    def rights_in(self, vhost: str) -> object:
        return self.permissions.get(vhost), dict(self.topic_permissions)

    def hash_of(self, password: bytes, now: int) -> str | None:
        """The stored hash that the password fits."""
        if is_password(password, self.password_hash, self.algorithm):
            return self.password_hash
        old = self.old_password
        if (
            old
            and now < old["until"] * MILLISECOND
            and is_password(password, old["hash"], old["algorithm"])
        ):
            return str(old["hash"])
        return None

    def credential(self) -> str:
        return self.password_hash + str(self.old_password.get("hash", ""))

    def topic_exchanges(self, vhost: str) -> list[str]:
        return [exchange for where, exchange in self.topic_permissions if where == vhost]

    def has_topic_rules(self, vhost: str, exchange: str | None = None) -> bool:
        if exchange is not None:
            return (vhost, exchange) in self.topic_permissions
        return any(where == vhost for where, _ in self.topic_permissions)

    def check(self, right: Right, vhost: str, kind: str, name: str) -> None:
        if kind == "exchange":
            name = name or "amq.default"
        permission = self.permissions.get(vhost)
        if permission is None or not _matches(getattr(permission, right), name):
            raise access_refused(
                f"{right} access to {kind} '{name}' in vhost '{vhost}' "
                f"refused for user '{self.name}'"
            )

    def check_topic(
        self,
        right: Right,
        vhost: str,
        exchange: str,
        key: str,
        variables: tuple[tuple[str, str], ...] = (),
        inner_dots: tuple[int, ...] = (),
    ) -> None:
        """`inner_dots` says which bytes of the key are dots inside a level of an MQTT topic."""
        permission = self.topic_permissions.get((vhost, exchange))
        if permission is None:
            return
        pattern = _filled_in(getattr(permission, right), self.name, vhost, variables, inner_dots)
        if not _matches(pattern, key):
            raise access_refused(
                f"{right} access to topic '{key}' in exchange '{exchange}' in vhost '{vhost}' "
                f"refused for user '{self.name}'"
            )
