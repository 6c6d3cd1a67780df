"""The regular expressions of permissions, policies and list filters.

They are PCRE, matched against a name's bytes, as in RabbitMQ. PCRE backtracks, so `(a+)+$` could
hold the loop for years on a name of fifty letters. A match is therefore given up after a number of
steps. A timeout would make a permission depend on the load, and the JIT compiler counts steps
differently on each kind of processor, so neither is used.
"""

import functools
import re
from typing import Any

from leveret.protocol.errors import AmqpError, precondition_failed
from leveret.protocol.strings import SHORT_STRING_MAX, to_bytes

_MOST_STEPS = 200_000
_MOST_KIBIBYTES = 8192
# Every start uses these, and should not have to load the library for them.
_MATCH_ALL = ("", ".*")

_OPTIONS = re.compile(rb"(?:\(\*(?!(?:ACCEPT|COMMIT|F|FAIL|PRUNE|SKIP|THEN)\))[A-Z0-9_=]+\))*")
# Verbs such as (*SKIP), and recursion into the whole pattern, mean something else inside a group.
_NEEDS_TO_STAND_ALONE = re.compile(rb"\(\*|\(\?(?:R|0+)\)|\\g[<']0")


class TooManySteps(Exception):
    """It is not known whether the pattern matches."""


def _limited(options: bytes, body: bytes) -> bytes:
    """Our limits come after any of the pattern's own, because the last one counts."""
    steps = _MOST_STEPS
    if _NEEDS_TO_STAND_ALONE.search(body):
        steps //= SHORT_STRING_MAX
    else:
        # PCRE counts anew at each place where it tries to match, so all are made one attempt.
        # What follows the body ends a \Q or a comment that it has left open.
        body = b"\\A(?s:.*?)(?:%b\\E(?x)\r\n)" % body
    return b"%b(*LIMIT_MATCH=%d)(*LIMIT_HEAP=%d)%b" % (options, steps, _MOST_KIBIBYTES, body)


@functools.lru_cache(maxsize=4096)
def _compiled(pattern: str, ignore_case: bool) -> Any:
    import pcre2  # type: ignore[import-untyped]

    from leveret.broker.access.pcre_dialect import respelled

    try:
        source = respelled(to_bytes(pattern))
        # By itself first, since a group around it would make `a)(b` valid.
        pcre2.compile(source, jit=False)
        body = _OPTIONS.sub(b"", source, 1)
        limited = _limited(source.removesuffix(body), body)
        return pcre2.compile(limited, pcre2.IGNORECASE if ignore_case else 0, jit=False)
    except (pcre2.PatternError, UnicodeError) as error:
        # The library starts with a position, which may be off after the respelling.
        problem = str(error).split("; ", 1)[-1]
        raise precondition_failed(f"invalid regular expression '{pattern}': {problem}") from None


def check_pattern(pattern: str) -> None:
    if pattern not in _MATCH_ALL:
        _compiled(pattern, False)


def search(pattern: str, name: str, ignore_case: bool = False) -> bool:
    """Whether it matches anywhere in the name. Raises TooManySteps, or AmqpError if invalid."""
    if pattern in _MATCH_ALL:
        return True
    import pcre2

    compiled = _compiled(pattern, ignore_case)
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
