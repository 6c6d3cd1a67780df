"""Writes the frames that go out once per message."""

from typing import Final, final

from librt.strings import BytesWriter, write_i64_be, write_u16_be, write_u32_be
from mypy_extensions import i64

from leveret.protocol.buffer import COPY_LIMIT, Buffer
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

_NO_ROUTE_CODE: Final = 312


@final
class FrameWriter(Buffer):
    def __init__(self, frame_max: int) -> None:
        super().__init__()
        self.frame_max: i64 = frame_max

    def _begin(self, kind: int, channel: int, size: int) -> BytesWriter:
        out = self.out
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
        self, channel: int, consumer_tag: bytes, tag: i64, redelivered: bool, address: bytes
    ) -> None:
        """`consumer_tag` is a short string with its length."""
        out = self._begin(METHOD, channel, 13 + len(consumer_tag) + len(address))
        write_u32_be(out, BASIC_DELIVER)
        out.write(consumer_tag)
        write_i64_be(out, tag)
        out.append(1 if redelivered else 0)
        out.write(address)
        out.append(FRAME_END)

    def get_ok(self, channel: int, tag: i64, redelivered: bool, address: bytes, left: int) -> None:
        out = self._begin(METHOD, channel, 17 + len(address))
        write_u32_be(out, BASIC_GET_OK)
        write_i64_be(out, tag)
        out.append(1 if redelivered else 0)
        out.write(address)
        write_u32_be(out, left)
        out.append(FRAME_END)

    def returned(self, channel: int, text: bytes, address: bytes) -> None:
        out = self._begin(METHOD, channel, 7 + len(text) + len(address))
        write_u32_be(out, BASIC_RETURN)
        write_u16_be(out, _NO_ROUTE_CODE)
        out.append(len(text))
        out.write(text)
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
        if size <= room and size < COPY_LIMIT:
            if size:
                self.frame(BODY, channel, body)
            return
        view = memoryview(body)
        for start in range(0, size, room):
            end = min(start + room, size)
            out = self._begin(BODY, channel, end - start)
            self.lend(view[start:end])
            out.append(FRAME_END)
