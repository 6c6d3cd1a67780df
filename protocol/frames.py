"""Cuts a byte stream into frames, and reads the methods that come once per message.

    type u8 | channel u16 | size u32 | payload | 0xCE

The framer is a cursor, so that a frame costs no object.
"""

from typing import Final, final

from librt.strings import read_i64_be, read_u16_be, read_u32_be
from mypy_extensions import i64

from leveret.protocol.errors import frame_error

PROTOCOL_HEADER: Final = b"AMQP\x00\x00\x09\x01"

METHOD: Final = 1
HEADER: Final = 2
BODY: Final = 3
HEARTBEAT: Final = 8
FRAME_END: Final = 0xCE
FRAME_OVERHEAD: Final = 8
FRAME_MIN: Final = 4096

# A method's id is its class in the high half and its number in the low half.
BASIC_CLASS: Final = 60
BASIC_PUBLISH: Final = 0x3C0028
BASIC_RETURN: Final = 0x3C0032
BASIC_DELIVER: Final = 0x3C003C
BASIC_GET: Final = 0x3C0046
QUEUE_DECLARE: Final = 0x32000A
BASIC_GET_OK: Final = 0x3C0047
BASIC_GET_EMPTY: Final = 0x3C0048
BASIC_ACK: Final = 0x3C0050
BASIC_REJECT: Final = 0x3C005A
BASIC_NACK: Final = 0x3C0078
TX_COMMIT_OK: Final = 0x5A0015
UPDATE_SECRET: Final = 0x0A0046

_ACK_FRAME_SIZE: Final = 21

MANDATORY: Final = 1
IMMEDIATE: Final = 2


@final
class Framer:
    """After `advance` returns True, the frame's payload is `data[start:end]`."""

    def __init__(self, frame_max: int) -> None:
        self.frame_max: i64 = frame_max
        self.data = b""
        self.kind: i64 = 0
        self.channel: i64 = 0
        self.start: i64 = 0
        self.end: i64 = 0
        self.method: i64 = 0
        self._next: i64 = 0
        # While `data` is one frame that was joined from two reads: the later read, and where in it
        # the next frame begins.
        self._following = b""
        self._following_at: i64 = 0

    def feed(self, data: bytes) -> None:
        left = self.data[self._next :] + self._following[self._following_at :]
        missing = FRAME_OVERHEAD + int(read_u32_be(left, 3)) - len(left) if len(left) >= 7 else 0
        if 0 < missing < len(data):
            # Most reads end within a frame, and joining them whole would copy every byte.
            self.data, self._following, self._following_at = left + data[:missing], data, missing
        else:
            # Compiled, `+` copies `data` even when `left` is empty.
            self.data, self._following = left + data if left else data, b""
        self._next = 0

    def take(self, count: int) -> bytes | None:
        """The next bytes as they are, for the protocol header."""
        if len(self.data) - self._next < count:
            return None
        self._next += count
        return self.data[self._next - count : self._next]

    def advance(self) -> bool:
        data = self.data
        at = self._next
        if len(data) - at >= 7:
            size: i64 = int(read_u32_be(data, at + 3))
            self.kind = data[at]
            self.method = 0
            # RabbitMQ lets the payload alone reach frame_max, and some clients rely on it.
            if size > self.frame_max:
                raise frame_error(
                    f"type {self.kind}, all octets = <<>>: "
                    f"{{frame_too_large,{size},{self.frame_max - FRAME_OVERHEAD}}}"
                )
            end = at + 7 + size
            if end < len(data):
                if data[end] != FRAME_END:
                    raise frame_error(f"type {self.kind}: {{invalid_frame_end_marker,{data[end]}}}")
                self.channel = int(read_u16_be(data, at + 1))
                self.start = at + 7
                self.end = end
                self._next = end + 1
                if self.kind == METHOD:
                    if size < 4:
                        raise frame_error("a method frame is too short to name its method")
                    self.method = int(read_u32_be(data, at + 7))
                return True
        if self._following:
            self.data, self._next, self._following = self._following, self._following_at, b""
            return self.advance()
        if at:
            # An idle connection should not keep its last read alive.
            self.data = data[at:]
            self._next = 0
        return False

    def pull(self, method: int) -> bytes | None:
        """Take this method of channel 0 from among the frames to come, and return its payload."""
        data = self.data[self._next :] + self._following[self._following_at :]
        self.data, self._next, self._following = data, 0, b""
        at = 0
        while len(data) - at >= FRAME_OVERHEAD + 4:
            end = at + 7 + int(read_u32_be(data, at + 3))
            if end >= len(data) or data[end] != FRAME_END:
                break
            is_of_connection = data[at] == METHOD and not read_u16_be(data, at + 1)
            if is_of_connection and int(read_u32_be(data, at + 7)) == method:
                self.data = data[:at] + data[end + 1 :]
                return data[at + 7 : end]
            at = end + 1
        return None

    def held(self) -> int:
        return len(self.data) + len(self._following)

    def split_body(self) -> bool:
        """After `advance` has found none: if part of a body frame has come, make that a frame."""
        data = self.data
        if len(data) < FRAME_MIN or data[0] != BODY:
            return False
        size = int(read_u32_be(data, 3))
        part = min(len(data) - 7, size - 1)
        first = data[:3] + part.to_bytes(4, "big") + data[7 : 7 + part] + bytes([FRAME_END])
        self.data = first + data[:3] + (size - part).to_bytes(4, "big") + data[7 + part :]
        return True

    def precedes_single_ack(self) -> bool:
        """Whether the next frame has come whole, and acknowledges one delivery on this channel."""
        data, at = self.data, self._next
        return (
            len(data) - at >= _ACK_FRAME_SIZE
            and data[at] == METHOD
            and int(read_u16_be(data, at + 1)) == self.channel
            and int(read_u32_be(data, at + 3)) == _ACK_FRAME_SIZE - FRAME_OVERHEAD
            and int(read_u32_be(data, at + 7)) == BASIC_ACK
            and data[at + _ACK_FRAME_SIZE - 2] == 0
        )

    def step_back(self) -> None:
        """Make `advance` find the current frame again."""
        self._next = self.start - 7

    def payload(self) -> bytes:
        return self.data[self.start : self.end]

    def publish_address(self) -> bytes:
        """The exchange and key of a `basic.publish`."""
        data = self.data
        start = self.start + 6
        if start < self.end:
            key = start + 1 + data[start]
            if key < self.end and key + 2 + data[key] == self.end:
                return data[start : self.end - 1]
        raise frame_error("cannot decode basic.publish")

    def delivery_tag(self) -> int:
        """The tag of a `basic.ack`, `basic.nack` or `basic.reject`."""
        if self.end - self.start != 13:
            raise frame_error("cannot decode an acknowledgement")
        tag = int(read_i64_be(self.data, self.start + 4))
        return tag if tag >= 0 else tag + (1 << 64)

    def bits(self) -> i64:
        """The flags that end a publish or an acknowledgement."""
        return self.data[self.end - 1]
