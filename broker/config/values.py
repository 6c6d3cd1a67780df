"""The kinds of value. Each parser raises ValueError with what it expected."""

import ipaddress
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from leveret.broker.access.patterns import check_pattern
from leveret.broker.core.settings import Address
from leveret.protocol.errors import AmqpError

Parser = Callable[[str], object]


class Key(NamedTuple):
    parse: Parser
    field: str = ""  # The one in Settings that takes the value as it is, and has the default.
    default: str | None = None  # For the other keys.
    secret: bool = False


_SIZE = re.compile(r"\+?([0-9]{1,19}(?:\.[0-9]+(?=\s*[a-z]))?)\s*(?:([kmgt])(i?)b?)?")
_DURATION_PART = re.compile(r"([0-9]{1,19}(?:\.[0-9]+)?)(ms|[smhdwf])")
_UNIT_MS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}
_UNIT_MS |= {"w": 7 * _UNIT_MS["d"], "f": 14 * _UNIT_MS["d"]}
_LONGEST_MS = (1 << 62) // 1000  # The clock counts microseconds in 64 bits.
LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "none")
FORMATS = ("plaintext", "json")


def text(value: str) -> str:
    if not value or "\0" in value:
        raise ValueError("some text")
    return value


def short_name(value: str) -> str:
    if len(text(value).encode(errors="surrogateescape")) > 255:
        raise ValueError("a name of up to 255 bytes")
    return value


def pattern(value: str) -> str:
    try:
        check_pattern(value)
    except AmqpError as error:
        raise ValueError(f"a regular expression ({error.reason})") from None
    return value


def path(value: str) -> Path:
    return Path(text(value))


def path_prefix(value: str) -> str:
    """With a slash before it and none after it, however it was written."""
    segments = [segment for segment in value.split("/") if segment]
    if not all(re.fullmatch(r"(?!\.\.?$)[\w.~!$&'()*+,;=:@-]+", s, re.ASCII) for s in segments):
        raise ValueError("a path such as /rabbit, with nothing in it that a URL must escape")
    return "".join(f"/{segment}" for segment in segments)


def url_path(value: str) -> str:
    if not re.fullmatch(r"/[!-~]*", value) or "?" in value:
        raise ValueError("a path such as /ws")
    return value


def origin(value: str) -> str:
    """As a browser sends it."""
    if not re.fullmatch(r"\*|null|[a-z][\w+.-]*://[^/\s]*/?", value.lower()):
        raise ValueError("an origin such as https://example.com, or *")
    return value.lower() if value.endswith("://") else value.lower().removesuffix("/")


def flag(value: str) -> bool:
    if value.lower() not in ("true", "false", "on", "off", "yes", "no", "1", "0"):
        raise ValueError("true or false")
    return value.lower() in ("true", "on", "yes", "1")


def integer(least: int, most: int = _LONGEST_MS) -> Callable[[str], int]:
    def parse(value: str) -> int:
        if not re.fullmatch(r"\+?[0-9]{1,19}", value) or not least <= int(value) <= most:
            span = f"of {least} or more" if most == _LONGEST_MS else f"from {least} to {most}"
            raise ValueError(f"a whole number {span}")
        return int(value)

    return parse


port = integer(0, 65535)


def size(least: int = 1, most: int = 1 << 62, kilo: int = 1000) -> Parser:
    """As in RabbitMQ 4, Mi and MiB count in 1024s, and M and MB in `kilo`s."""

    def parse(value: str) -> int:
        if not (match := _SIZE.fullmatch(value.lower())):
            raise ValueError("a size such as 1048576, 200MB or 2GiB")
        power = " kmgt".index(match[2] or " ")
        number = int(float(match[1]) * (1024 if match[3] else kilo) ** power)
        if not least <= number <= most:
            raise ValueError(f"a size from {least} to {most} bytes")
        return number

    return parse


def duration(least: int, most: int) -> Parser:
    """In milliseconds."""

    def parse(value: str) -> int:
        text = f"{value}ms" if value.isdigit() else value
        parts = _DURATION_PART.findall(text)
        total = round(sum(float(number) * _UNIT_MS[unit] for number, unit in parts))
        if _DURATION_PART.sub("", text) or not parts or not least <= total <= most:
            raise ValueError(f"a duration such as 500ms, 1h30m or 7d, from {least} to {most} ms")
        return total

    return parse


def names(value: str) -> list[str]:
    return [name.strip() for name in value.split(",") if name.strip()]


def ratio(most: float) -> Parser:
    def parse(value: str) -> float:
        if not re.fullmatch(r"[0-9]*\.?[0-9]+", value) or float(value) > most:
            raise ValueError(f"a number from 0 to {most}, such as 0.6")
        return float(value)

    return parse


def one_of(*choices: str, prefix: str = "") -> Parser:
    def parse(value: str) -> str:
        for choice in choices:
            if value.lower().removeprefix(prefix) == choice.lower():
                return choice
        raise ValueError(f"one of {', '.join(choices)}")

    return parse


def or_none(parser: Parser, *words: str) -> Parser:
    def parse(value: str) -> object:
        try:
            return None if value.lower() in words else parser(value)
        except ValueError as expected:
            raise ValueError(f"{expected}, or {words[0]}") from None

    return parse


def host(value: str) -> str:
    name = value.removeprefix("[").removesuffix("]")
    if not re.fullmatch(r"[\w.-]+", name):
        try:
            ipaddress.IPv6Address(name)
        except ValueError:
            raise ValueError("an IP address or a host name") from None
    return name


def address(value: str) -> Address:
    """The host is empty if there is only a port."""
    name, colon, number = value.rpartition(":")
    try:
        return Address(host(name) if colon else "", port(number))
    except ValueError:
        raise ValueError("a port, or an address and port such as 127.0.0.1:5672") from None


def database_url(value: str) -> str:
    # Without this, an unset variable would stand for libpq's default database.
    if not value.startswith(("postgresql://", "postgres://")):
        raise ValueError("a URL such as postgresql://user@host/database")
    return value


def node_name(value: str) -> str:
    if not re.fullmatch(r"[\w@][\w@.-]{0,127}", value, re.ASCII):
        raise ValueError("up to 128 letters, digits, dots, dashes, underscores and @")
    return value


def own_host(value: str) -> str:
    if host(value) in ("0.0.0.0", "::"):
        raise ValueError("the one address at which the other nodes reach this one")
    return host(value)
