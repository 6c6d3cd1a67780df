"""An AMQP channel: puts messages together from their frames, and writes the frames that answer.

The methods that do not come once per message are in `requests.py`.
"""

from collections.abc import Callable
from typing import final

from mypy_extensions import i64

from leveret.broker.amqp.gets import Gets
from leveret.broker.core.message import Message
from leveret.broker.core.turns import Waiters
from leveret.broker.operations.operations import Operations
from leveret.broker.sessions.channel import Channel
from leveret.broker.sessions.half_sent import HalfSent
from leveret.broker.sessions.wire import Wire
from leveret.protocol.errors import AmqpError, frame_error, not_implemented
from leveret.protocol.extensions import NO_MATCH, NO_ROUTE
from leveret.protocol.frames import BODY, HEADER, IMMEDIATE, MANDATORY, METHOD
from leveret.protocol.methods import encode_method
from leveret.protocol.writer import FrameWriter


@final
class AmqpChannel(Channel):
    def __init__(
        self,
        number: int,
        operations: Operations,
        wire: Wire,
        writer: FrameWriter,
        cancel_notify: bool,
        on_error: Callable[[Channel, AmqpError], None],
    ) -> None:
        super().__init__(number, operations, wire.output, on_error)
        self.last_queue = ""
        self.expects: i64 = METHOD  # The kind of frame that must come next.
        self.half_sent: HalfSent | None = None  # The body so far, if it takes several frames.
        self._wire = wire
        self._writer = writer
        self._cancel_notify = cancel_notify
        self._gets: Gets | None = None
        self._address = b""
        self._bits: i64 = 0
        self._header = b""

    # What comes in. A message's last frame returns as `Channel.publish` does.

    def begin_publish(self, address: bytes, bits: i64) -> None:
        self._address = address
        self._bits = bits
        self.expects = HEADER

    def take_header(self, header: bytes) -> Waiters | None:
        self.publisher.read_header(header)
        self._header = header
        if not self.publisher.summary.body_size:
            return self._finish(b"")
        self.expects = BODY
        return None

    def take_body(self, part: bytes) -> Waiters | None:
        """If `half_sent` is left and is read back, this part must come again after the wait."""
        size, half = self.publisher.summary.body_size, self.half_sent
        if half is None:
            if len(part) == size:
                return self._finish(part)
            half = self.half_sent = HalfSent(self.context)
        if half.size + len(part) > size:
            raise frame_error(f"the body is longer than the {size} bytes that its header said")
        if half.size + len(part) < size:
            self._wire.half_sent += len(part)
            self.stored = half.add(part)
            return None
        if self.operations.principal.may_wait:
            # The parts are about to be given up, so a wait for a right must come before that.
            bodiless = self.publisher.message(self._address, self._header, b"")
            self.publisher.route(bodiless, self._bits & MANDATORY != 0)
        if (read := half.read_back(size)) is not None:
            return read
        body = half.finish(part)
        self._drop_parts()
        return self._finish(body)

    def _drop_parts(self) -> None:
        if self.half_sent is not None:
            self._wire.half_sent -= self.half_sent.size
            self.half_sent.drop()
            self.half_sent = None

    def _finish(self, body: bytes) -> Waiters | None:
        if self._bits & IMMEDIATE:
            raise not_implemented("immediate=true")
        crowded = self.publish(self._address, self._header, body, self._bits & MANDATORY != 0)
        self.expects = METHOD  # Only now, since the last frame comes again if a right is undecided.
        return crowded

    def get(self, request: bytes) -> Waiters | None:
        """As `Gets.answer`."""
        if self._gets is None:
            self._gets = Gets(self, self._writer)
        return self._gets.answer(request, self.last_queue)

    def end(self) -> None:
        self.expects = METHOD
        self._drop_parts()
        super().end()

    # What goes out

    def send_method(self, payload: bytes) -> None:
        self._writer.frame(METHOD, self.number, payload)
        self.output.wrote()

    def write_delivery(
        self, consumer: bytes, tag: i64, redelivered: bool, message: Message, header: bytes
    ) -> None:
        self._writer.deliver(self.number, consumer, tag, redelivered, message.address)
        self._writer.content(self.number, header, message.body)

    def write_fetched(
        self, tag: int, redelivered: bool, message: Message, header: bytes, left: int
    ) -> None:
        self._writer.get_ok(self.number, tag, redelivered, message.address, min(left, 0xFFFFFFFF))
        self._writer.content(self.number, header, message.body)

    def write_confirm(self, tag: int, accepted: bool, multiple: bool) -> None:
        self._writer.confirm(self.number, tag, accepted, multiple)

    def write_return(self, message: Message, is_ruled_out: bool) -> None:
        text = NO_MATCH if is_ruled_out and self.overflow is not None else NO_ROUTE
        self._writer.returned(self.number, text, message.address)
        self._writer.content(self.number, message.header, message.body)

    def write_cancel(self, consumer: str) -> None:
        if self._cancel_notify:
            self.send_method(encode_method("basic.cancel", consumer_tag=consumer, nowait=True))
