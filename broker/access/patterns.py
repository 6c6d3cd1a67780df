"""The regular expressions of permissions and policies, matched in bounded time.

`re` backtracks and has no limit, so `(a+)+$` would hold the loop for years on a name of fifty
letters. It gets only the names for which it has few ways to try. Any other name goes through an
automaton, which visits each of its states at most once for each place in the name.

Both need the pattern's structure, which only `re`'s private parser gives. A parser of our own might
read a permission otherwise than `re` does. RE2 has no lookahead, which RabbitMQ's users rely on, as
in `^(?!amq\\.)`. A timeout would make a permission depend on the load. So the private parts are
used, an operator that is unknown here counts as unbounded, and the tests hold the results to `re`.
"""

import functools
import importlib
import re
from typing import Any, NamedTuple

from leveret.protocol.errors import precondition_failed
from leveret.protocol.strings import SHORT_STRING_MAX

_parser: Any = importlib.import_module("re._parser")
_compiler: Any = importlib.import_module("re._compiler")

_MOST_WAYS = 1 << 20  # A few milliseconds.
_MOST_STATES = 1000
_LENGTHS = (SHORT_STRING_MAX, 128, 64, 32, 16)
_REPEATS = (_parser.MAX_REPEAT, _parser.MIN_REPEAT)
_LOOKAROUNDS = (_parser.ASSERT, _parser.ASSERT_NOT)
# These match in one way at most.
_PLAIN = ("LITERAL", "NOT_LITERAL", "ANY", "IN", "AT", "FAILURE")
_MATCHED = 0

Items = Any  # A sequence of the parser's (operator, argument) pairs.


def _ways(items: Items, length: int) -> int:
    """At most how many ways there are to try from one place. Counting stops past the limit."""
    total = 1
    for operator, argument in items:
        if operator in (*_REPEATS, _parser.POSSESSIVE_REPEAT):
            least, most, body = argument
            most = min(most, least + length)
            total *= (most - least + 1) * _ways(body, length) ** min(most, _MOST_WAYS.bit_length())
            if not body.getwidth()[0]:
                total *= max(least, 1)  # The name's end does not stop what can match nothing.
        elif operator is _parser.BRANCH:
            total *= sum(_ways(branch, length) for branch in argument[1])
        elif operator is _parser.GROUPREF_EXISTS:
            total *= sum(_ways(branch or (), length) for branch in argument[1:])
        elif operator in (_parser.SUBPATTERN, *_LOOKAROUNDS):
            total *= _ways(argument[-1], length)
        elif operator is _parser.ATOMIC_GROUP:
            total *= _ways(argument, length)
        elif operator.name not in (*_PLAIN, "GROUPREF"):
            return _MOST_WAYS + 1
        total = min(total, _MOST_WAYS + 1)
    return total


class _State(NamedTuple):
    step: re.Pattern[str] | None  # What must match here, if anything.
    following: list[int]


class _Automaton:
    """Raises ValueError for a pattern that it cannot stand for."""

    def __init__(self, parsed: Items) -> None:
        self._states = [_State(None, [])]
        self._first = self._sequence(parsed, parsed.state.flags, _MATCHED)

    def finds(self, name: str) -> bool:
        waiting = [(self._first, place) for place in range(len(name) + 1)]
        seen = set()
        while waiting:
            state, place = visit = waiting.pop()
            if state == _MATCHED:
                return True
            if visit in seen:
                continue
            seen.add(visit)
            step, following = self._states[state]
            if step is None:
                waiting += [(each, place) for each in following]
            elif match := step.match(name, place):
                waiting.append((following[0], match.end()))
        return False

    def _add(self, step: re.Pattern[str] | None, following: list[int]) -> int:
        if len(self._states) > _MOST_STATES:
            raise ValueError("it has too many parts; use smaller counts or fewer alternatives")
        self._states.append(_State(step, following))
        return len(self._states) - 1

    def _step(self, items: Items, flags: int, then: int) -> int:
        context = _parser.State()
        context.flags = flags
        return self._add(_compiler.compile(_parser.SubPattern(context, items)), [then])

    def _sequence(self, items: Items, flags: int, then: int) -> int:
        """Built from the end, so that each part knows what follows it. Returns the first state."""
        plain: list[Any] = []
        for item in reversed(items):
            if item[0].name in _PLAIN:
                plain.insert(0, item)
                continue
            then = self._part(item, flags, self._step(plain, flags, then) if plain else then)
            plain = []
        return self._step(plain, flags, then) if plain else then

    def _part(self, item: Any, flags: int, then: int) -> int:
        operator, argument = item
        if operator is _parser.BRANCH:
            return self._add(None, [self._sequence(each, flags, then) for each in argument[1]])
        if operator is _parser.SUBPATTERN:
            _, added, removed, body = argument
            kept = flags & ~_parser.TYPE_FLAGS if added & _parser.TYPE_FLAGS else flags
            return self._sequence(body, (kept | added) & ~removed, then)
        if operator in _REPEATS:
            return self._repeat(argument, flags, then)
        if operator in _LOOKAROUNDS:
            if _ways(argument[1], SHORT_STRING_MAX) * SHORT_STRING_MAX > _MOST_WAYS:
                raise ValueError("a lookahead or lookbehind in it repeats too much")
            return self._step([(operator, (argument[0], _ungrouped(argument[1])))], flags, then)
        raise ValueError("it repeats much, and has a backreference or an atomic or possessive part")

    def _repeat(self, argument: tuple[int, int, Items], flags: int, then: int) -> int:
        least, most, body = argument
        if most - least >= SHORT_STRING_MAX:
            first = self._add(None, [then])
            self._states[first].following.append(self._sequence(body, flags, first))
        else:
            first = then
            for _ in range(most - least):
                first = self._add(None, [then, self._sequence(body, flags, first)])
        for _ in range(least):
            first = self._add(None, [self._sequence(body, flags, first)])
        return first


def _ungrouped(value: Any) -> Any:
    """A part to be compiled by itself, where the whole pattern's groups do not exist."""
    if isinstance(value, _parser.SubPattern):
        return _parser.SubPattern(value.state, _ungrouped(value.data))
    if not isinstance(value, list | tuple) or not value:
        return value
    if value[0] is _parser.GROUPREF or value[0] is _parser.GROUPREF_EXISTS:
        raise ValueError("it repeats much, and has a backreference")
    if value[0] is _parser.SUBPATTERN:
        value = (value[0], (None, *value[1][1:]))
    return [_ungrouped(each) for each in value]


class _Pattern(NamedTuple):
    backtracking: re.Pattern[str]
    longest: int  # Of the names that `backtracking` may be given.
    automaton: _Automaton | None


def _compile(pattern: str) -> _Pattern:
    # RabbitMQ knows these, and Python would take one for a set of its letters.
    if posix := re.search(r"\[:\^?[a-z]+:\]", pattern):
        raise ValueError(f"write {posix[0]} as a range, such as a-z")
    backtracking = re.compile(pattern, re.ASCII)
    parsed = _parser.parse(pattern, re.ASCII)
    anchored = parsed.data[:1] == [(_parser.AT, _parser.AT_BEGINNING)]
    anchored = anchored and not backtracking.flags & re.MULTILINE
    quick = (n for n in _LENGTHS if _ways(parsed, n) * (1 if anchored else n) <= _MOST_WAYS)
    longest = next(quick, -1)
    try:
        automaton = None if longest == SHORT_STRING_MAX else _Automaton(parsed)
    except ValueError as error:
        raise ValueError(f"matching could take too long, since {error}") from None
    return _Pattern(backtracking, longest, automaton)


@functools.lru_cache(maxsize=4096)
def _compiled(pattern: str) -> _Pattern:
    try:
        return _compile(pattern)
    except (re.error, ValueError, RecursionError, OverflowError) as error:
        raise precondition_failed(f"invalid regular expression '{pattern}': {error}") from None


def check_pattern(pattern: str) -> None:
    _compiled(pattern)


def finds(pattern: str, name: str) -> bool:
    """Whether it matches anywhere in the name. Nothing matches a name too long to be one."""
    backtracking, longest, automaton = _compiled(pattern)
    if len(name) <= longest:
        return backtracking.search(name) is not None
    return automaton is not None and len(name) <= SHORT_STRING_MAX and automaton.finds(name)
