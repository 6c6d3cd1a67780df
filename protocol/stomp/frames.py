"""STOMP's frames:

    command LF | name:value LF ... | LF | body | NUL

A body ends at the first NUL, unless a SEND gives its `content-length`. Any LF may follow a CR, and
line ends between frames are heart-beats. Names and values stay bytes.
"""

import re
from typing import Final, final

from librt.strings import BytesWriter

from leveret.protocol.buffer import Buffer
from leveret.protocol.errors import frame_error
from leveret.protocol.strings import clip, to_text

Headers = dict[bytes, bytes]

VERSIONS: Final = (b"1.0", b"1.1", b"1.2")
HEARTBEAT: Final = b"\n"
# Within these limits, a message's headers fit in the one frame that AMQP has for them.
MOST_HEAD_BYTES: Final = 120 << 10
MOST_HEADERS: Final = 1000

_LF: Final = 10
_CR: Final = 13
_COLON: Final = 58
_BACKSLASH: Final = 92
_ZERO: Final = 48
_MOST_DIGITS: Final = 18
_ESCAPE: Final = re.compile(rb"\\(.?)", re.DOTALL)
_ESCAPED: Final = {b"n": b"\n", b"r": b"\r", b"c": b":", b"\\": b"\\"}


class StompError(Exception):
    """A frame is refused with an ERROR frame. As in RabbitMQ, its connection stays open."""

    def __init__(self, title: str, detail: str) -> None:
        super().__init__(f"{title}: {detail.strip()}")
        self.title = title
        self.detail = detail


def shown(data: bytes) -> str:
    """A client's text, for an error."""
    return clip(to_text(data))


def natural(text: bytes) -> int:
    """The number that these digits spell, or -1."""
    number = 0
    if not 0 < len(text) <= _MOST_DIGITS:
        return -1
    for at in range(len(text)):
        digit = text[at] - _ZERO
        if not 0 <= digit <= 9:
            return -1
        number = number * 10 + digit
    return number


def number_in(name: bytes, value: bytes, most: int) -> int:
    number = natural(value.strip())
    if not 0 <= number <= most:
        raise StompError(
            "Invalid header",
            f"'{shown(name)}' must be a whole number from 0 to {most}, not '{shown(value)}'\n",
        )
    return number


def flag_in(headers: Headers, name: bytes, default: bool) -> bool:
    value = headers.get(name)
    if value is None:
        return default
    return value in (b"true", b"True") or (default and value not in (b"false", b"False"))


def _unescaped(text: bytes, is_strict: bool) -> bytes:
    parts = _ESCAPE.split(text)
    for at in range(1, len(parts), 2):
        if parts[at] not in _ESCAPED:
            if is_strict:
                raise frame_error(f"a header has the unknown escape '\\{shown(parts[at])}'")
            return text
        parts[at] = _ESCAPED[parts[at]]
    return b"".join(parts)


@final
class Parser:
    """Call `read_head` until it is true, `read_body` until `is_whole`, and then `finish`.

    It keeps no more than part of one line from one read to the next. Each raises AmqpError.
    """

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self.limit_name = "the limit"
        # STOMP 1.0 and CONNECT have no escapes, so there a backslash may stand for itself.
        self.is_strict = False
        self.trims = False  # Whether spaces before a value are dropped.
        self.command = b""
        self.headers: Headers = {}
        self.is_whole = False
        self._data = b""
        self._at = 0
        self._has_head = False
        self._head_size = 0
        self._body_size = 0  # So far.
        self._left = -1  # Of the body, if its length is known.

    def feed(self, data: bytes) -> None:
        self._data = self._data[self._at :] + data if self._at < len(self._data) else data
        self._at = 0

    def held(self) -> int:
        return len(self._data) + self._head_size

    def finish(self) -> None:
        self.command = b""
        self.headers = {}
        self._has_head = self.is_whole = False
        self._head_size = self._body_size = 0

    def _check_size(self, size: int) -> None:
        if size > self.most_bytes:
            raise frame_error(
                f"the frame is larger than {self.limit_name}, {self.most_bytes} bytes"
            )

    def _check_head(self, size: int) -> None:
        self._check_size(size)
        if size > MOST_HEAD_BYTES:
            raise frame_error(f"the headers take more than {MOST_HEAD_BYTES} bytes")

    def read_head(self) -> bool:
        data, at = self._data, self._at
        if not self.command:
            while at < len(data) and (data[at] == _LF or data[at] == 0 or data[at] == _CR):
                at += 1
        while not self._has_head:
            line_end = data.find(b"\n", at)
            if line_end < 0:
                self._check_head(self._head_size + len(data) - at)
                self._data, self._at = data[at:], 0
                return False
            self._head_size += line_end + 1 - at
            self._check_head(self._head_size)
            end = line_end - 1 if line_end > at and data[line_end - 1] == _CR else line_end
            if not self.command:
                self.command = data[at:end]
            elif end > at:
                self._take_header(data, at, end)
            else:
                self._end_head()
            at = line_end + 1
        self._at = at
        return True

    def _take_header(self, data: bytes, start: int, end: int) -> None:
        colon = -1
        has_escapes = False
        for at in range(start, end):
            byte = data[at]
            if byte == _COLON:
                if colon < 0:
                    colon = at
            elif byte == _BACKSLASH:
                has_escapes = True
        if colon < 0:
            raise frame_error(f"the header '{shown(data[start:end])}' has no value")
        name, value = data[start:colon], data[colon + 1 : end]
        if has_escapes:
            name, value = _unescaped(name, self.is_strict), _unescaped(value, self.is_strict)
        if len(self.headers) >= MOST_HEADERS:
            raise frame_error(f"the frame has more than {MOST_HEADERS} headers")
        self.headers.setdefault(name, value.lstrip(b" ") if self.trims else value)

    def _end_head(self) -> None:
        self._has_head = True
        self._left = -1
        # Some clients copy all of a MESSAGE's headers into their ACK.
        length = self.headers.get(b"content-length") if self.command == b"SEND" else None
        if length is not None:
            self._left = natural(length)
            if self._left < 0:
                self._left = natural(length.strip())
            if self._left < 0:
                wrong = f"is not a number of up to {_MOST_DIGITS} digits"
                raise frame_error(f"the content-length '{shown(length)}' {wrong}")
            self._check_size(self._head_size + self._left + 1)

    def read_body(self) -> bytes:
        """As much more of it as has come."""
        data, start = self._data, self._at
        end = data.find(b"\0", start) if self._left < 0 else start + self._left
        if 0 <= end < len(data):
            if data[end]:
                raise frame_error("the body is longer than its content-length")
            self.is_whole = True
            self._at = end + 1
        else:
            end = len(data)
            if self._left >= 0:
                self._left -= end - start
            self._data, self._at = b"", 0
        self._body_size += end - start
        self._check_size(self._head_size + self._body_size + 1)
        # Compiled, even a slice of everything is a copy.
        return data if end - start == len(data) else data[start:end]


def write_escaped(out: BytesWriter, data: bytes, start: int, end: int) -> bool:
    """Returns False if there is a NUL, which no header can carry."""
    for at in range(start, end):
        byte = data[at]
        if byte > _BACKSLASH:
            out.append(byte)
        elif byte == _COLON:
            out.write(b"\\c")
        elif byte == _BACKSLASH:
            out.write(b"\\\\")
        elif byte == _LF:
            out.write(b"\\n")
        elif byte == _CR:
            out.write(b"\\r")
        elif byte:
            out.append(byte)
        else:
            return False
    return True


def escaped(data: bytes) -> bytes:
    """Without any NUL."""
    out = BytesWriter()
    if write_escaped(out, data, 0, len(data)):
        return out.getvalue()
    return escaped(data.replace(b"\0", b""))


def write_natural(out: BytesWriter, number: int) -> None:
    if number >= 10:
        write_natural(out, number // 10)
    out.append(_ZERO + number % 10)


@final
class Writer(Buffer):
    """With `is_framed`, a piece ends with each frame, since a WebSocket's client expects that."""

    def __init__(self) -> None:
        super().__init__()
        self.is_framed = False

    def frame(self, command: bytes, headers: Headers, body: bytes) -> None:
        out = self.out
        out.write(command)
        out.append(_LF)
        for name, value in headers.items():
            out.write(escaped(name))
            out.append(_COLON)
            out.write(escaped(value))
            out.append(_LF)
        self.end_frame(body)

    def receipt(self, name: bytes) -> None:
        out = self.out
        out.write(b"RECEIPT\nreceipt-id:")
        write_escaped(out, name, 0, len(name))
        out.append(_LF)
        self.end_frame(b"")

    def end_frame(self, body: bytes) -> None:
        """After the command and the headers have been written to `out`."""
        out = self.out
        if body:
            out.write(b"content-length:")
            write_natural(out, len(body))
            out.append(_LF)
        out.append(_LF)
        self.body(body)
        out.write(b"\0\n")
        if self.is_framed:
            self.cut()
