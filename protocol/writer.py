"""Writes the frames that go out once per message, and gathers all frames for one send."""

from typing import Final, final

from librt.strings import BytesWriter, write_i64_be, write_u16_be, write_u32_be

from leveret.protocol.frames import (
    BASIC_ACK,
    BASIC_DELIVER,
    BASIC_GET_OK,
    BASIC_NACK,
    BASIC_PUBLISH,
    BASIC_RETURN,
    BODY,
    FRAME_END,
    FRAME_OVERHEAD,
    HEADER,
    METHOD,
)

HEARTBEAT_FRAME: Final = b"\x08\x00\x00\x00\x00\x00\x00\xce"

_NO_ROUTE: Final = b"\x01\x38\x08NO_ROUTE"
# From this size, handing a body to the socket as a piece of its own beats copying it twice.
_COPY_LIMIT: Final = 16 * 1024

Piece = bytes | memoryview


@final
class FrameWriter:
    def __init__(self, frame_max: int) -> None:
        self.frame_max = frame_max
        self._buffer = BytesWriter()
        self._pieces: list[Piece] = []
        self._pieces_size = 0

    def size(self) -> int:
        return self._pieces_size + len(self._buffer)

    def copied(self) -> int:
        """How much was written since the last body that is a piece of its own."""
        return len(self._buffer)

    def take(self, more_follows: bool = False) -> list[Piece]:
        """All that was written since the last call.

        The buffer is kept only if `more_follows`, so that an idle connection holds no memory.
        """
        pieces = self._pieces
        pieces.append(self._buffer.getvalue())
        if more_follows:
            self._buffer.truncate(0)
        else:
            self._buffer = BytesWriter()
        self._pieces = []
        self._pieces_size = 0
        return pieces

    def _begin(self, kind: int, channel: int, size: int) -> BytesWriter:
        out = self._buffer
        out.append(kind)
        write_u16_be(out, channel)
        write_u32_be(out, size)
        return out

    def frame(self, kind: int, channel: int, payload: bytes) -> None:
        out = self._begin(kind, channel, len(payload))
        out.write(payload)
        out.append(FRAME_END)

    def publish(self, channel: int, address: bytes, mandatory: bool) -> None:
        out = self._begin(METHOD, channel, 7 + len(address))
        write_u32_be(out, BASIC_PUBLISH)
        write_u16_be(out, 0)
        out.write(address)
        out.append(1 if mandatory else 0)
        out.append(FRAME_END)

    def deliver(
        self, channel: int, consumer_tag: bytes, tag: int, redelivered: bool, address: bytes
    ) -> None:
        """`consumer_tag` is a short string with its length."""
        out = self._begin(METHOD, channel, 13 + len(consumer_tag) + len(address))
        write_u32_be(out, BASIC_DELIVER)
        out.write(consumer_tag)
        write_i64_be(out, tag)
        out.append(1 if redelivered else 0)
        out.write(address)
        out.append(FRAME_END)

    def get_ok(self, channel: int, tag: int, redelivered: bool, address: bytes, left: int) -> None:
        out = self._begin(METHOD, channel, 17 + len(address))
        write_u32_be(out, BASIC_GET_OK)
        write_i64_be(out, tag)
        out.append(1 if redelivered else 0)
        out.write(address)
        write_u32_be(out, left)
        out.append(FRAME_END)

    def no_route(self, channel: int, address: bytes) -> None:
        out = self._begin(METHOD, channel, 4 + len(_NO_ROUTE) + len(address))
        write_u32_be(out, BASIC_RETURN)
        out.write(_NO_ROUTE)
        out.write(address)
        out.append(FRAME_END)

    def confirm(self, channel: int, tag: int, accepted: bool, multiple: bool) -> None:
        out = self._begin(METHOD, channel, 13)
        write_u32_be(out, BASIC_ACK if accepted else BASIC_NACK)
        write_i64_be(out, tag)
        out.append(1 if multiple else 0)
        out.append(FRAME_END)

    def content(self, channel: int, header: bytes, body: bytes) -> None:
        """A header and its body, cut to this connection's frame size."""
        self.frame(HEADER, channel, header)
        room = self.frame_max - FRAME_OVERHEAD
        size = len(body)
        if size <= room and size < _COPY_LIMIT:
            if size:
                self.frame(BODY, channel, body)
            return
        view = memoryview(body)
        for start in range(0, size, room):
            end = min(start + room, size)
            out = self._begin(BODY, channel, end - start)
            self._pieces.append(out.getvalue())
            self._pieces.append(view[start:end])
            self._pieces_size += len(out) + end - start
            out.truncate(0)
            out.append(FRAME_END)
