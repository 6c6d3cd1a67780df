"""The regular expressions of permissions, policies and list filters.

They are PCRE, matched against a name's bytes, as in RabbitMQ. PCRE backtracks, so `(a+)+$` could
hold the loop for years on a name of fifty letters. A match is therefore given up after a number of
steps, which is the lower the more one step of that pattern may cost. A timeout would make a
permission depend on the load, and the JIT compiler counts steps differently on each kind of
processor, so neither is used.
"""

import functools
import re
from typing import Any

from leveret.protocol.errors import AmqpError, precondition_failed
from leveret.protocol.strings import SHORT_STRING_MAX, to_bytes

_MOST_STEPS = 200_000
# The nanoseconds that the steps of one match may take at worst. Any user can send a filter, and
# refusing one does less harm than denying a right.
_FILTER_NANOSECONDS = 25_000_000
_RULE_NANOSECONDS = 300_000_000
_MOST_KIBIBYTES = 8192
# Every start uses these, and should not have to load the library for them.
_MATCH_ALL = ("", ".*")

_OPTIONS = re.compile(rb"(?:\(\*(?!(?:ACCEPT|COMMIT|F|FAIL|PRUNE|SKIP|THEN)\))[A-Z0-9_=]+\))*")
# Verbs such as (*SKIP), and recursion into the whole pattern, mean something else inside a group.
_NEEDS_TO_STAND_ALONE = re.compile(rb"\(\*|\(\?(?:R|0+)\)|\\g[<']0")
_LETTERS = re.compile(rb"[\w-]+")
# PCRE writes a group out as often as it is counted. A letter or a class is not written out.
_COUNT_OF_GROUP = re.compile(rb"(?<![\].0-9a-zA-DF-Z])\{([0-9]*),?([0-9]*)\}")
_NEEDS_UNICODE = re.compile(rb"\\[pPX]|\(\*")
_LARGEST_COMPILED = 65_536


class TooManySteps(Exception):
    """The match was given up, so whether the pattern matches is unknown."""


def _step_nanoseconds(source: bytes) -> int:
    """At worst, a step reads the whole name and passes all of the pattern that takes no letter."""
    signs = len(_LETTERS.sub(b"", source))
    for counts in _COUNT_OF_GROUP.findall(source):
        times = max(int(count[-6:] or 1) for count in counts) + 1
        signs = min(signs * times, _LARGEST_COMPILED)
    # Such a class is a list, which is searched anew for each letter of the name.
    unicode = 1000 + 60 * len(source) if _NEEDS_UNICODE.search(source) else 0
    return 500 + 4 * signs + unicode


def _limited(options: bytes, body: bytes, nanoseconds: int) -> bytes:
    """Our limits come after any of the pattern's own, because the last one counts."""
    steps = min(_MOST_STEPS, nanoseconds // _step_nanoseconds(options + body))
    if _NEEDS_TO_STAND_ALONE.search(body):
        steps //= SHORT_STRING_MAX
    else:
        # PCRE counts anew at each place where it tries to match, so all are made one attempt.
        # What follows the body ends a \Q or a comment that it has left open.
        body = b"\\A(?s:.*?)(?:%b\\E(?x)\r\n)" % body
    return b"%b(*LIMIT_MATCH=%d)(*LIMIT_HEAP=%d)%b" % (options, steps, _MOST_KIBIBYTES, body)


@functools.lru_cache(maxsize=4096)
def _compiled(pattern: str, as_filter: bool) -> Any:
    import pcre2  # type: ignore[import-untyped]

    from leveret.broker.access.pcre_dialect import respelled

    try:
        source = respelled(to_bytes(pattern))
        # By itself first, since a group around it would make `a)(b` valid.
        pcre2.compile(source, jit=False)
        body = _OPTIONS.sub(b"", source, 1)
        nanoseconds = _FILTER_NANOSECONDS if as_filter else _RULE_NANOSECONDS
        limited = _limited(source.removesuffix(body), body, nanoseconds)
        return pcre2.compile(limited, pcre2.IGNORECASE if as_filter else 0, jit=False)
    except (pcre2.PatternError, UnicodeError) as error:
        # The library starts with a position, which may be off after the respelling.
        problem = str(error).split("; ", 1)[-1]
        raise precondition_failed(f"invalid regular expression '{pattern}': {problem}") from None


def check_pattern(pattern: str) -> None:
    if pattern not in _MATCH_ALL:
        _compiled(pattern, False)


def search(pattern: str, name: str, as_filter: bool = False) -> bool:
    """Whether it matches anywhere in the name, in any case `as_filter`.

    Raises TooManySteps, or AmqpError if it is invalid.
    """
    if pattern in _MATCH_ALL:
        return True
    import pcre2

    compiled = _compiled(pattern, as_filter)
    if len(name) > SHORT_STRING_MAX:  # One step may read all of the name.
        raise TooManySteps
    try:
        return compiled.search(to_bytes(name)) is not None
    except (pcre2.LibraryError, UnicodeError):
        raise TooManySteps from None


def finds(pattern: str, name: str) -> bool:
    """For permissions and policies, where whatever is not a sure match counts as none."""
    try:
        return search(pattern, name)
    except (TooManySteps, AmqpError):
        return False
