"""Finds a text in messages, in any of the forms in which the console's reader shows them."""

import base64
import json
import re
import unicodedata
from collections.abc import Iterator

from leveret.broker.core.message import Message
from leveret.broker.core.pacing import Pace
from leveret.protocol.strings import address_exchange, address_key
from leveret.protocol.typed_json import properties_to_json

# A large body is searched a window at a time. Base64 needs each to start at a multiple of three.
_WINDOW_BYTES = 3 << 14
_MOST_OVERLAP_BYTES = 1 << 14
_ESCAPED_BYTES = 12  # The most that JSON takes for one character.
_PROPERTIES_AT = 12  # In a content header, after the size of the body.
# Anything shorter would turn up by chance in the base64 of every large body.
_SHORTEST_BASE64 = 8

_STRAY_BACKSLASH = re.compile(r"\\(?!u[0-9a-fA-F]{4}|[/bfnrt])")
_PUNCTUATION = "{}[],:"
_DOTS = bytes(byte if 32 <= byte < 127 else ord(".") for byte in range(256))
# What the hex view has around its bytes: a row's offset, and its characters.
_HEX_MARGINS = re.compile(r"^[0-9a-f]{4}  |  .{16}\s{0,2}[0-9a-f]{4}  |  .*$")
# A selection may begin or end in the middle of a byte.
_HEX_BYTES = re.compile(r"(?:[0-9a-f] )?([0-9a-f]{2}(?: ?[0-9a-f]{2})*)(?: [0-9a-f])?")

_as_json = json.JSONEncoder(ensure_ascii=False).encode


def _folded(text: str) -> str:
    """The same for any case, and for a letter whether or not its accent is a character too."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text.casefold())


def _unescaped(text: str) -> str:
    """Any part of a JSON document, with its escapes undone."""
    if "\\" not in text:
        return text
    text = text.replace("\\\\", "\\u005c").replace('\\"', '"')
    text = _STRAY_BACKSLASH.sub(r"\\\\", text).replace('"', '\\"')
    return str(json.loads(f'"{text}"', strict=False))


def _tight(text: str) -> str:
    """The same however JSON is laid out."""
    text = " ".join(text.split())
    for mark in _PUNCTUATION:
        text = text.replace(f" {mark}", mark).replace(f"{mark} ", mark)
    return text


def _hex_bytes(text: str) -> bytes:
    digits = _HEX_MARGINS.sub(" ", text.strip().lower()).strip()
    found = _HEX_BYTES.fullmatch(digits)
    return bytes.fromhex(found[1]) if found else b""


def _value_text(value: object) -> str:
    return value if isinstance(value, str) else _as_json(value)


class Search:
    def __init__(self, pace: Pace, text: str) -> None:
        self._pace = pace
        self._raw = text.encode(errors="replace")
        self._text = _folded(text)
        # Outside JSON, a space at either end is meant: "job 7 " must not find "job 70".
        has_words = len(text.split()) > 1 and text == text.strip()
        self._has_layout = has_words or not set(text).isdisjoint(_PUNCTUATION + '"')
        self._in_json = self._json_form(text)
        self._bytes = _hex_bytes(text)
        # A number such as 41 is not meant as the letter A.
        self._is_surely_hex = len(self._bytes) > 1 and " " in text.strip()
        overlap = min(_ESCAPED_BYTES * len(text) + 1024, _MOST_OVERLAP_BYTES)
        self._overlap = max(overlap, len(self._raw))
        self._last_properties = b"", False

    def _json_form(self, text: str) -> str:
        text = _folded(_unescaped(text))
        return _tight(text) if self._has_layout else text

    async def finds(self, message: Message) -> bool:
        """Other turns may pass meanwhile."""
        for found in self._steps(message):
            if self._pace.is_due():
                await self._pace.pause()
            if found:
                return True
        return False

    def _steps(self, message: Message) -> Iterator[bool]:
        address, body = message.address, message.body
        yield self._in_text(f"{address_exchange(address)}\0{address_key(address)}")
        for start in range(0, len(body), _WINDOW_BYTES):
            window = body[start : start + _WINDOW_BYTES + self._overlap]
            yield self._in_body(window, len(window) < len(body))
        # Messages in a row often have the same properties, which are dear to decode.
        if (properties := message.header[_PROPERTIES_AT:]) != self._last_properties[0]:
            self._last_properties = properties, self._in_properties(message.header)
        yield self._last_properties[1]

    def _in_text(self, text: str) -> bool:
        if self._text in _folded(text):
            return True
        may_differ = self._has_layout or "\\" in text
        return may_differ and self._in_json != "" and self._in_json in self._json_form(text)

    def _in_body(self, data: bytes, is_part: bool) -> bool:
        text = data.decode(errors="replace")
        if self._in_text(text):
            return True
        # A window's edge can cut through a character.
        is_binary = "\ufffd" in (text[3:-3] if is_part else text)
        if self._bytes and (is_binary or self._is_surely_hex) and self._bytes in data:
            return True
        if b"." in self._raw and is_binary and self._raw in data.translate(_DOTS):
            return True
        is_long = len(self._raw) >= _SHORTEST_BASE64
        return is_binary and is_long and self._raw in base64.b64encode(data)

    def _in_properties(self, header: bytes) -> bool:
        properties = properties_to_json(header, readable=True)[0]
        headers = properties.pop("headers", {})
        texts = list(headers)
        for name, value in (*properties.items(), *headers.items()):
            shown = _value_text(value)
            # By itself, a property's name would find nearly every message.
            texts += [f"{name}: {shown}", f"{name} {shown}"] if self._has_layout else [shown]
        text = "\0".join(texts)
        # A value that is shown as base64 may still have text in it.
        return self._in_text(text) or ("base64" in text and self._raw.lower() in header.lower())
