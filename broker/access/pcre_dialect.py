"""Respells a pattern for PCRE 1, which RabbitMQ has, so that it means the same to `pcre2`.

PCRE2 refuses some forms that PCRE 1 takes literally, and gives others a new meaning. The Python
binding also turns on JavaScript's reading of `\\x`.
"""

import re

_QUOTED = rb"\\Q.*?(?:\\E|\Z)"
_ESCAPE = rb"\\(?:x\{[0-9a-fA-F]+\}|x[0-9a-fA-F]{0,2}|[pPgko]\{[^}]*\}|[pPc].|.)"
_POSIX_CLASS = rb"\[:\^?[a-z]+:\]"
_SET = rb"\\[dDhHsSvVwW]|\\[pP](?:\{[^}]*\}|.)|" + _POSIX_CLASS

# Comments and quoted text are matched only so that nothing inside them is respelled.
_IN_PATTERN = re.compile(
    rb"%b|\(\?#[^)]*\)|(?P<escape>%b)|(?P<braces>\{[0-9, \t]*\})"
    rb"|(?P<start>\[\^?\]?)(?P<members>(?:%b|%b|%b|[^\]])*+)\]"
    % (_QUOTED, _ESCAPE, _QUOTED, _ESCAPE, _POSIX_CLASS),
    re.DOTALL,
)
_IN_CLASS = re.compile(rb"%b|(?P<set>%b)-|(?P<escape>%b)" % (_QUOTED, _SET, _ESCAPE), re.DOTALL)

# After a backslash, these letters have no meaning in PCRE 1 and stand for themselves.
_PLAIN_LETTERS = b"ijmqyFIJMOTY"
_PLAIN_LETTERS_IN_CLASS = _PLAIN_LETTERS + b"zABCGKRXZ"


def respelled(pattern: bytes) -> bytes:
    return _IN_PATTERN.sub(_part, pattern)


def _part(found: re.Match[bytes]) -> bytes:
    if found[0] == rb"\C":  # Any one byte. The binding forbids it.
        return b"(?s:.)"
    if found[0].startswith((rb"\p", rb"\P")):  # PCRE 1 minds the case here even after (?i).
        return b"(?-i:%b)" % found[0]
    if found["escape"]:
        return _escape(found[0], _PLAIN_LETTERS)
    if found["braces"] and not re.fullmatch(rb"\{[0-9]+(,[0-9]*)?\}", found[0]):
        return b"\\" + found[0]  # PCRE2 would take {,3} and {1, 3} for counts.
    if found["start"]:
        return found["start"] + _IN_CLASS.sub(_member, found["members"]) + b"]"
    return found[0]


def _member(found: re.Match[bytes]) -> bytes:
    if found["set"]:
        return found["set"] + rb"\-"  # In [\w-.] the hyphen cannot be that of a range.
    return _escape(found[0], _PLAIN_LETTERS_IN_CLASS) if found["escape"] else found[0]


def _escape(escape: bytes, plain_letters: bytes) -> bytes:
    if escape.startswith(rb"\x"):
        return rb"\o{%o}" % int(escape[2:].strip(b"{}") or b"0", 16)
    return rb"\o{%o}" % escape[1] if escape[1] in plain_letters else escape
