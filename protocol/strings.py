"""Names on the wire. They may hold any bytes, and come back from `str` unchanged."""

from typing import Final

SHORT_STRING_MAX: Final = 255


def to_text(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def short_string(text: str) -> bytes:
    data = to_bytes(text)
    if len(data) > SHORT_STRING_MAX:
        raise ValueError(f"'{text[:40]}...' is longer than {SHORT_STRING_MAX} bytes")
    return len(data).to_bytes(1, "big") + data


def short_string_at(data: bytes, at: int) -> str:
    return to_text(data[at + 1 : at + 1 + data[at]])


def clip(text: str) -> str:
    """Fit a reply text into a short string, without cutting a character in two."""
    data = text.encode("utf-8", "replace")
    if len(data) <= SHORT_STRING_MAX:
        return data.decode()
    return data[: SHORT_STRING_MAX - 3].decode("utf-8", "ignore") + "..."


def make_address(exchange: str, routing_key: str) -> bytes:
    """An exchange and a key as they lie side by side in a publish, a delivery and a return."""
    return short_string(exchange) + short_string(routing_key)


def address_exchange(address: bytes) -> str:
    return short_string_at(address, 0)


def address_key(address: bytes) -> str:
    return short_string_at(address, address[0] + 1)
