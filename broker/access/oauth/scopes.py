"""The grammar of scopes, without their prefix, and what a set of them allows.

    configure|write|read:VHOST/NAME[/ROUTING_KEY]
    tag:TAG

In each of the three parts `{vhost}` and `{CLAIM}` are filled in. What is filled in stays text, so
a user whose `sub` is `*` gains nothing by it.
"""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple
from urllib.parse import unquote_plus

from leveret.broker.access.patterns import check_pattern, finds
from leveret.protocol.errors import AmqpError

RIGHTS = ("configure", "write", "read")

_REMEMBERED_NAMES = 64
VARIABLE = re.compile(r"\{([^{}]*)\}")
_BAD_ESCAPE = re.compile(r"%(?![0-9a-fA-F]{2})")
# Verbs, comments and options could undo the anchors that are put around an expression.
_BARRED_IN_REGEX = re.compile(r"\(\*|\(\?[-#CJUimnsx^]")

# Text, with None wherever the vhost's name goes.
Template = tuple[str | None, ...]


class InvalidScope(ValueError):
    """Says why a scope grants nothing."""


def _filled_in(template: Template, vhost: str) -> str:
    return "".join(vhost if piece is None else piece for piece in template)


def _split(text: str, claims: Mapping[str, object]) -> Iterable[tuple[str, str | None]]:
    """Each stretch of pattern with the value that follows it. None is the vhost's name."""
    *pieces, rest = VARIABLE.split(text)
    for pattern, variable in zip(pieces[::2], pieces[1::2], strict=True):
        value = claims.get(variable)
        if variable == "vhost":
            yield pattern, None
        elif isinstance(value, str):
            yield pattern, value
        else:
            raise InvalidScope(f"the token has no claim '{variable}' that is a string")
    yield rest, ""


class Wildcard:
    """`*` stands for any run of characters, and the rest is percent-encoded."""

    def __init__(self, text: str, claims: Mapping[str, object]) -> None:
        self.is_anything = set(text) == {"*"}
        parts: list[list[str | None]] = [[]]
        for pattern, value in _split(text, claims):
            if _BAD_ESCAPE.search(pattern):
                raise InvalidScope("a % must be written %25")
            first, *others = (
                unquote_plus(each, errors="surrogateescape") for each in pattern.split("*")
            )
            parts[-1].append(first)
            parts += ([each] for each in others)
            parts[-1].append(value)
        self._parts = [tuple(part) for part in parts]

    def matches(self, name: str, vhost: str) -> bool:
        """Each part is searched for once, so no pattern takes long."""
        if self.is_anything:
            return True
        first, *others = (_filled_in(part, vhost) for part in self._parts)
        if not others:
            return name == first
        at, end = len(first), len(name) - len(others[-1])
        if at > end or not name.startswith(first) or not name.endswith(others.pop()):
            return False
        for part in others:
            if (found := name.find(part, at, end)) < 0:
                return False
            at = found + len(part)
        return True


class Regex:
    """For `scope_pattern_syntax = regex`. The expression must match the whole name."""

    def __init__(self, text: str, claims: Mapping[str, object]) -> None:
        if _BARRED_IN_REGEX.search(text):
            raise InvalidScope("an expression may not have options, comments or verbs")
        self.is_anything = text == ".*"
        self._template: Template = tuple(
            piece
            for pattern, value in _split(text, claims)
            for piece in (pattern, value and re.escape(value))
        )
        try:
            check_pattern(f"(*UTF){self._expression('vhost')}")
        except AmqpError as error:
            raise InvalidScope(error.reason) from None

    def matches(self, name: str, vhost: str) -> bool:
        return self.is_anything or finds(rf"(*UTF)(*UCP)\A(?:{self._expression(vhost)})\z", name)

    def _expression(self, vhost: str) -> str:
        return _filled_in(self._template, re.escape(vhost))


class Grant(NamedTuple):
    right: str
    vhost: Wildcard | Regex
    name: Wildcard | Regex
    key: Wildcard | Regex | None  # Without one, it allows nothing at a topic exchange.

    @property
    def takes_any_key(self) -> bool:
        return self.key is not None and self.key.is_anything


def parse_grant(scope: str, claims: Mapping[str, object], as_regex: bool = False) -> Grant:
    """Raises InvalidScope."""
    right, _, path = scope.partition(":")
    if right not in RIGHTS:
        raise InvalidScope("it begins with none of configure:, write:, read: and tag:")
    if path.count("/") not in (1, 2):
        raise InvalidScope("it needs VHOST/NAME or VHOST/NAME/KEY, with %2F for a slash in a name")
    vhost, name, *key = ((Regex if as_regex else Wildcard)(p, claims) for p in path.split("/"))
    return Grant(right, vhost, name, key[0] if key else None)


class Scopes:
    def __init__(
        self, scopes: Iterable[str], claims: Mapping[str, object], as_regex: bool = False
    ) -> None:
        self.tags: list[str] = []
        self.grants: dict[str, Grant] = {}  # By scope.
        self.invalid: dict[str, str] = {}  # Why, by scope.
        self._found: dict[tuple[str, str, str], list[Grant]] = {}
        for scope in sorted(set(scopes)):
            if scope.startswith("tag:"):
                self.tags.append(scope.removeprefix("tag:"))
                continue
            try:
                self.grants[scope] = parse_grant(scope, claims, as_regex)
            except InvalidScope as why:
                self.invalid[scope] = str(why)

    def in_vhost(self, vhost: str, right: str | None = None) -> list[Grant]:
        return [
            grant
            for grant in self.grants.values()
            if right in (None, grant.right) and grant.vhost.matches(vhost, vhost)
        ]

    def _on(self, right: str, vhost: str, name: str) -> list[Grant]:
        """A publisher with many routing keys asks about the same exchange for each of them."""
        if (right, vhost, name) not in self._found:
            if len(self._found) >= _REMEMBERED_NAMES:
                self._found.clear()
            grants = self.in_vhost(vhost, right)
            self._found[right, vhost, name] = [g for g in grants if g.name.matches(name, vhost)]
        return self._found[right, vhost, name]

    def allows(self, right: str, vhost: str, name: str) -> bool:
        return bool(self._on(right, vhost, name))

    def allows_key(self, right: str, vhost: str, exchange: str, key: str) -> bool:
        grants = self._on(right, vhost, exchange)
        return any(grant.key is not None and grant.key.matches(key, vhost) for grant in grants)

    def limits_keys(self, vhost: str, exchange: str | None) -> bool:
        """Whether some key is refused at an exchange that is allowed: this one, or any."""
        for right in ("write", "read"):
            if exchange is None:
                grants = self.in_vhost(vhost, right)
                is_free = all(grant.takes_any_key for grant in grants) or any(
                    grant.takes_any_key and grant.name.is_anything for grant in grants
                )
            else:
                grants = self._on(right, vhost, exchange)
                is_free = not grants or any(grant.takes_any_key for grant in grants)
            if not is_free:
                return True
        return False
