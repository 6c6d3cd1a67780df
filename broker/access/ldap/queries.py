"""RabbitMQ's LDAP queries: their forms, and what each comes to. Nothing here does I/O."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from leveret.broker.access.patterns import TooManySteps, check_pattern, search
from leveret.broker.core.login_settings import Query
from leveret.protocol.errors import AmqpError

_VARIABLE = re.compile(r"\$\{([\w.]+)\}")
_SCOPES = {"subtree": "subtree"} | dict.fromkeys(
    ("singlelevel", "single_level", "onelevel", "one_level"), "one_level"
)


def read_query(term: Any) -> Query:
    """An Erlang term as tuples with nothing left out. Raises ValueError."""
    match term if isinstance(term, tuple) else None:
        case "constant", "true" | "false" as value:
            return "constant", value == "true"
        case "exists", str(dn):
            return "exists", dn
        case "in_group", str(dn):
            return "in_group", dn, "member"
        case "in_group", str(dn), str(attribute):
            return "in_group", dn, attribute
        case "in_group_nested", str(dn):
            return "in_group_nested", dn, "member", "subtree"
        case "in_group_nested", str(dn), str(attribute):
            return "in_group_nested", dn, attribute, "subtree"
        case "in_group_nested", str(dn), str(attribute), str(scope) if scope in _SCOPES:
            return "in_group_nested", dn, attribute, _SCOPES[scope]
        case "for", list(cases):
            return "for", tuple(map(_read_case, cases))
        case "not", inner:
            return "not", read_query(inner)
        case "and" | "or" as operator, list(inner):
            return operator, tuple(map(read_query, inner))
        case "equals", left, right:
            return "equals", _read_text(left), _read_text(right)
        case "match", left, right:
            if (pattern := _read_text(right))[0] == "string":
                try:
                    check_pattern(_VARIABLE.sub("x", pattern[1]))
                except AmqpError as error:
                    raise ValueError(f"an LDAP query ({error.reason})") from None
            return "match", _read_text(left), pattern
    raise _unknown(term)


def _unknown(term: Any) -> ValueError:
    head = term[0] if isinstance(term, tuple) and term else term
    return ValueError(f"an LDAP query, but the part that begins with {head!r:.40} is none")


def _read_case(term: Any) -> tuple[str, str, Query]:
    match term:
        case str(variable), str(value), inner:
            return variable, value, read_query(inner)
    raise _unknown(term)


def _read_text(term: Any) -> Query:
    match term:
        case str(text) | ("string", str(text)):
            return "string", text
        case "attribute", str(dn), str(attribute):
            return "attribute", dn, attribute
    raise _unknown(term)


def read_tag_queries(term: Any) -> tuple[tuple[str, Query], ...]:
    if not isinstance(term, list) or not all(
        isinstance(each, tuple) and len(each) == 2 and isinstance(each[0], str) for each in term
    ):
        raise ValueError("a list such as [{management, {constant, true}}]")
    return tuple((tag, read_query(query)) for tag, query in term)


def escaped_in_dn(value: str) -> str:
    """As RFC 4514 has it, so that a value cannot end its attribute or begin another."""
    return re.sub(r'[,+"\\<>;=\0]|\A[ #]| \Z', lambda found: f"\\{ord(found[0]):02X}", value)


def filled(pattern: str, variables: Mapping[str, str], escape: Callable[[str], str] = str) -> str:
    """In one pass, so that no value is taken for a variable. An unknown one stays as it is."""

    def value(found: re.Match[str]) -> str:
        if found[1] not in variables:
            return found[0]
        is_dn = found[1] == "user_dn" and escape is escaped_in_dn
        return variables[found[1]] if is_dn else escape(variables[found[1]])

    return _VARIABLE.sub(value, pattern)


class Lookup(NamedTuple):
    """What an operator needs from the directory."""

    operator: str
    dn: str
    attribute: str = ""
    scope: str = ""


class Unknown(Exception):
    """The query cannot go on without this."""

    def __init__(self, lookup: Lookup) -> None:
        self.lookup = lookup


# None stands for an entry or an attribute that is not there.
Fact = bool | tuple[str, ...] | None


class Evaluation:
    """Its methods raise Unknown, and can be called again once `facts` has what was missing."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self.variables = variables
        self.facts: dict[Lookup, Fact] = {}

    def truth(self, query: Query) -> bool | None:
        """None if it has no answer, as for a missing group. `not` leaves that as it is."""
        match query:
            case "constant", value:
                return bool(value)
            case "for", cases:
                chosen = (
                    inner for name, value, inner in cases if self.variables.get(name) == value
                )
                return next(map(self.truth, chosen), None)
            case "not", inner:
                truth = self.truth(inner)
                return None if truth is None else not truth
            case "and" | "or" as operator, inner:
                decisive, is_sure = operator == "or", True
                for truth in map(self.truth, inner):
                    if truth is decisive:
                        return decisive
                    is_sure = is_sure and truth is not None
                return not decisive if is_sure else None
            case "equals", left, right:
                ones, others = self._texts(left), self._texts(right)
                if len(ones) > 1 and len(others) > 1:
                    return ones == others
                return not set(ones).isdisjoint(others)
            case "match", left, right:
                return _matches(self._texts(left), self._texts(right, re.escape))
        fact = self._fact(query)
        return None if fact is None else bool(fact)

    def _texts(self, query: Query, escape: Callable[[str], str] = str) -> tuple[str, ...]:
        if query[0] == "string":
            return (filled(query[1], self.variables, escape),)
        fact = self._fact(query)
        return fact if isinstance(fact, tuple) else ()

    def _fact(self, query: Query) -> Fact:
        lookup = Lookup(query[0], filled(query[1], self.variables, escaped_in_dn), *query[2:])
        if lookup not in self.facts:
            raise Unknown(lookup)
        return self.facts[lookup]

    def findings(self) -> str:
        """What the directory has said, for an operator who wonders at a refusal."""
        words: dict[Fact, str] = {True: "yes", False: "no", None: "not found"}
        return "; ".join(
            f"{lookup.operator} {lookup.dn!r}: {words.get(fact) or repr(fact)[:200]}"
            for lookup, fact in self.facts.items()
        )


def _matches(texts: tuple[str, ...], patterns: tuple[str, ...]) -> bool | None:
    if len(texts) > 1 and len(patterns) > 1:  # As in RabbitMQ.
        return False
    result: bool | None = False
    for text in texts:
        for pattern in patterns:
            try:
                if search(pattern, text):
                    return True
            except (TooManySteps, AmqpError):
                result = None
    return result
