"""A client's socket, as an asyncio protocol: takes all the frames of one read in one turn.

The frames that come once per message are served here, and the rest go to `Session`.
"""

from asyncio import Transport
from functools import partial
from typing import TYPE_CHECKING, Final, final

from leveret.broker.amqp.channel import Channel
from leveret.broker.amqp.deliveries import ACK, REJECT, REQUEUE
from leveret.broker.amqp.output import CONGESTED_BYTES, Flusher, Output
from leveret.broker.amqp.pauses import BACKLOGGED, BLOCKED, NOT_READING, YIELDED
from leveret.broker.amqp.session import Session
from leveret.broker.core.clock import Clock
from leveret.protocol.errors import AmqpError, Code, stray_content, unexpected_frame
from leveret.protocol.frames import (
    BASIC_ACK,
    BASIC_NACK,
    BASIC_PUBLISH,
    BASIC_REJECT,
    BODY,
    HEADER,
    METHOD,
    Framer,
)
from leveret.storage.store import Store

if TYPE_CHECKING:
    from leveret.broker.amqp.server import Server

# A turn ends after this much work, counted in frames, in copies made of messages, and in bytes.
_TURN_WORK: Final = 12_000
_REQUEST_WORK: Final = 60
# The log's thread gets the interpreter only between turns, and confirms go out only then.
_STORED_WORK: Final = 80
_BYTES_PER_WORK_SHIFT: Final = 7
# The loop reads on for as long as a read fills its buffer, so those reads share one turn.
_FULL_READ: Final = 256_000
_MAX_UNREAD_REPLIES: Final = 8 << 20


@final
class Connection:
    def __init__(self, server: "Server") -> None:
        self.server = server
        self.framer = Framer(server.node.settings.frame_max)
        self.channels: dict[int, Channel] = {}  # The open ones.
        self.pauses = 0
        self.alarmed = False
        self.received_bytes = 0
        self.greeted = False
        self.deaf = False  # What still comes in is dropped.
        self._clock: Clock = server.node.clock
        self._store: Store = server.node.store
        self._flusher: Flusher = server.flusher
        self._channel: Channel | None = None  # That of the last frame.
        self._half_sent = 0
        self._max_half_sent: int = 2 * server.node.settings.max_message_size
        self._work = 0
        self._read_was_full = False

    def connection_made(self, transport: Transport) -> None:
        transport.set_write_buffer_limits(CONGESTED_BYTES)
        self.transport = transport
        self.output = Output(self._flusher, self._store, transport, self.make_room)
        self.session = Session(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._clock.refresh()
        self.deaf = True
        self.session.lost(error)

    def eof_received(self) -> None:
        pass

    def pause_writing(self) -> None:
        self.output.set_socket_full(True)

    def resume_writing(self) -> None:
        self.output.set_socket_full(False)

    def make_room(self) -> None:
        """Its consumers may be able to take more."""
        self._clock.soon(self._wake_consumers)

    def _wake_consumers(self) -> None:
        for channel in list(self.channels.values()):
            channel.deliveries.wake_all()
        self.resume(NOT_READING)

    def pause(self, reason: int) -> None:
        if not self.pauses and not self.transport.is_closing():
            self.transport.pause_reading()
        self.pauses |= reason

    def resume(self, reason: int) -> None:
        if not self.pauses & reason:
            return
        self.pauses &= ~reason
        if not self.pauses and not self.transport.is_closing():
            self.transport.resume_reading()
            self._take_turn()

    def forget_channel(self, channel: Channel) -> None:
        self.channels.pop(channel.number, None)
        self._channel = None
        self._half_sent -= channel.received

    def data_received(self, data: bytes) -> None:
        self.received_bytes += len(data)
        if not self.deaf:
            self.framer.feed(data)
            if not self._read_was_full:
                self._work = 0
            self._work += len(data) >> _BYTES_PER_WORK_SHIFT
            self._read_was_full = len(data) >= _FULL_READ
            self._take_turn()

    def _yield(self) -> None:
        self._work = 0
        if not self.pauses:
            self.pause(YIELDED)
            self._clock.loop.call_soon(self.resume, YIELDED)

    def _take_turn(self) -> None:
        self._clock.refresh()
        self._flusher.poller.heard()
        # Another read follows a full one at once, so the flusher is left to come after the last.
        self._flusher.in_turn = not self._read_was_full
        try:
            while not self._take_frames():
                pass
        except Exception as bug:
            self.session.crashed(bug)
        self._flusher.in_turn = False
        if not self._read_was_full:
            self._flusher.flush()

    def _take_frames(self) -> bool:
        """Returns False if it stopped at a frame that was refused."""
        framer = self.framer
        if not self.greeted and not self.session.greet():
            return True
        framed = False
        try:
            while not self.pauses and not self.deaf:
                framed = False
                if not framer.advance():
                    break
                framed = True
                self._take_frame(framer)
                self._work += 1
                if self._work > _TURN_WORK:
                    self._yield()
        except AmqpError as error:
            self.session.refuse(error, framed)
            return False
        return True

    def _take_frame(self, framer: Framer) -> None:
        channel = self._channel
        if channel is None or channel.number != framer.channel:
            channel = self._channel = self.channels.get(framer.channel)
        kind = framer.kind
        if channel is None or not METHOD <= kind <= BODY:
            self._take_request()
        elif kind != channel.expects:
            raise _out_of_order(channel.expects)
        elif kind == BODY:
            self._take_body(channel, framer)
        elif kind == HEADER:
            channel.take_header(framer.payload())
            if channel.expects == METHOD:
                self._published(channel)
        elif framer.method == BASIC_PUBLISH:
            if self.alarmed:
                self._block()
            else:
                channel.begin_publish(framer.publish_address(), framer.bits())
        elif framer.method == BASIC_ACK:
            self._answer(channel, framer.delivery_tag(), framer.bits() & 1 != 0, ACK)
        elif framer.method == BASIC_NACK:
            verdict = REQUEUE if framer.bits() & 2 else REJECT
            self._answer(channel, framer.delivery_tag(), framer.bits() & 1 != 0, verdict)
        elif framer.method == BASIC_REJECT:
            verdict = REQUEUE if framer.bits() & 1 else REJECT
            self._answer(channel, framer.delivery_tag(), False, verdict)
        else:
            self._take_request()

    def _answer(self, channel: Channel, tag: int, multiple: bool, verdict: int) -> None:
        count = channel.answer(tag, multiple, verdict)
        self._work += count if verdict == ACK else count * _REQUEST_WORK

    def _take_request(self) -> None:
        self._work += _REQUEST_WORK
        self.output.pay()
        self.session.take_frame()
        if self.output.overrun > _MAX_UNREAD_REPLIES:
            self.pause(NOT_READING)

    def _take_body(self, channel: Channel, framer: Framer) -> None:
        if self.alarmed and channel.received:
            self._block()
            return
        self._half_sent -= channel.received
        try:
            channel.take_body(framer.payload())
        finally:
            self._half_sent += channel.received
        if channel.expects == METHOD:
            self._published(channel)
        elif self._half_sent > self._max_half_sent:
            raise AmqpError(
                Code.RESOURCE_ERROR,
                f"half-sent messages take more than {self._max_half_sent} bytes, "
                "twice max_message_size",
            )

    def _published(self, channel: Channel) -> None:
        self._work += channel.fanout + (_STORED_WORK if channel.stored else 0)
        if channel.stored and self._store.is_backlogged():
            self.pause(BACKLOGGED)
            channel.commons.when_room(partial(self.resume, BACKLOGGED))
        elif self.output.overrun > _MAX_UNREAD_REPLIES:
            self.pause(NOT_READING)

    def _block(self) -> None:
        self.framer.step_back()
        self.pause(BLOCKED)
        self.session.blocked()


def _out_of_order(expected: int) -> AmqpError:
    if expected == METHOD:
        return stray_content()
    if expected == HEADER:
        return unexpected_frame(
            "expected content header for class 60, got non content header frame instead"
        )
    return unexpected_frame("expected content body, got non content body frame instead")
