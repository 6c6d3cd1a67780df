"""Encodes ahead of time all that a publisher sends again and again."""

from collections.abc import Iterable
from typing import Any

from leveret.broker.bench.traffic import FILLER, NUMBER_BYTES, Template
from leveret.broker.client.connection import FRAME_MAX
from leveret.protocol.frames import FRAME_OVERHEAD, METHOD
from leveret.protocol.methods import encode_method
from leveret.protocol.properties import header_from_python
from leveret.protocol.strings import make_address
from leveret.protocol.writer import FrameWriter

CHANNEL = 1  # A connection's first.
# Stands in for the message's number, so that its place in an encoded header can be found.
_TRACE = 0x7F01_7F02_7F03_7F04


def method_frame(name: str, /, **fields: Any) -> bytes:
    writer = FrameWriter(FRAME_MAX)
    writer.frame(METHOD, CHANNEL, encode_method(name, **fields))
    return b"".join(writer.take())


def publish_methods(exchange: str, keys: Iterable[str]) -> list[bytes]:
    writer = FrameWriter(FRAME_MAX)
    methods = []
    for key in keys:
        writer.publish(CHANNEL, make_address(exchange, key), False)
        methods.append(b"".join(writer.take()))
    return methods


def template(size: int, frame_max: int, *, traced: bool = False, **properties: Any) -> Template:
    """A `traced` message has a content type, and an id and a header that are new each time."""
    if traced:
        properties["content_type"] = "application/json"
        properties["headers"] = {"trace": _TRACE, **properties.get("headers", {})}
        properties["message_id"] = ""
    header = header_from_python(size, properties)
    writer = FrameWriter(frame_max)
    writer.content(CHANNEL, header, bytes([FILLER]) * size)
    frames = b"".join(writer.take())
    body_frame = len(header) + FRAME_OVERHEAD
    number = body_frame + FRAME_OVERHEAD - 1
    rest = frames[number + NUMBER_BYTES :]
    if not traced:
        return Template(b"", b"", frames[:number], rest)
    # The id is the last property, and its length the header's last byte.
    before_trace, before_id = header[:-1].split(_TRACE.to_bytes(8))
    return Template(before_trace, before_id, frames[body_frame:number], rest)
