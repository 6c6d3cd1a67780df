"""A client's connection: takes all the frames of one read in one turn, each as a step of it.

The frames that come once per message are served here, and the rest go to `Session`.
"""

from asyncio import Transport
from functools import partial
from typing import Final, final

from leveret.broker.amqp.channel import Channel
from leveret.broker.amqp.session import Host, Session
from leveret.broker.core.turns import BYTES_PER_UNIT_SHIFT, SHARE
from leveret.broker.sessions.deliveries import ACK, REJECT, REQUEUE
from leveret.broker.sessions.output import Flusher
from leveret.broker.sessions.pauses import BACKLOGGED, BLOCKED, NOT_READING, WAITING, YIELDED
from leveret.broker.sessions.wire import Wire
from leveret.protocol.errors import AmqpError, Code, stray_content, unexpected_frame
from leveret.protocol.frames import (
    BASIC_ACK,
    BASIC_GET,
    BASIC_NACK,
    BASIC_PUBLISH,
    BASIC_REJECT,
    BODY,
    HEADER,
    METHOD,
    Framer,
)
from leveret.storage.store import Store

_REQUEST_UNITS: Final = 60
# A stored message counts for this much so that turns end sooner: the log's thread gets the
# interpreter only between turns, and confirms go out only then.
_STORED_UNITS: Final = 80
# The loop reads on for as long as a read fills its buffer, so those reads share one turn.
_FULL_READ: Final = 256_000
_MAX_UNREAD_REPLIES: Final = 8 << 20


@final
class Connection(Wire):
    def __init__(self, server: Host, flusher: Flusher) -> None:
        super().__init__(server.node.context, flusher)
        self._server = server
        self._store: Store = self.context.store
        self._max_half_sent: int = 2 * self.context.settings.max_message_size
        self._carried = 0  # What the reads just before this one have spent.

    def connection_made(self, transport: Transport) -> None:
        with self.turns:
            super().connection_made(transport)
            self.session = Session(self, self._server)

    def connection_lost(self, error: Exception | None) -> None:
        with self.turns:
            self.deaf = True
            self.session.lost(error)
            self.output.forget_bodies()

    def data_received(self, data: bytes) -> None:
        self.received_bytes += len(data)
        self.reads += 1
        if self.deaf:
            return
        self.framer.feed(data)
        turns = self.turns
        self.flusher.more_follows = full = len(data) >= _FULL_READ
        with turns:
            turns.spent += self._carried + (len(data) >> BYTES_PER_UNIT_SHIFT)
            self.take_frames()
            self._carried = turns.spent if full and not self.pauses else 0
        self.flusher.more_follows = False

    def take_frames(self) -> None:
        self.flusher.watcher.heard()
        try:
            while not self._take_until_refused():
                self.turns.end_step()
        except Exception as bug:
            self.turns.caught(bug)
            self.session.crashed(bug)

    def _take_until_refused(self) -> bool:
        """Returns False if it stopped at a frame that was refused."""
        turns = self.turns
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
                turns.spent += 1
                if self._take_frame(framer):
                    continue
                turns.end_step()
                if (turns.is_spent() or turns.spent > SHARE) and not self.pauses:
                    self._give_way()
        except AmqpError as error:
            self.session.refuse(error, framed)
            return False
        return True

    def _give_way(self) -> None:
        turns = self.turns
        self.pause(YIELDED)
        if turns.is_spent():
            # After a read, the loop makes one call before it looks at the other sockets again.
            turns.call_soon(turns.call_soon, self.resume, YIELDED)
        else:
            turns.call_soon(self.resume, YIELDED)

    def _take_frame(self, framer: Framer) -> bool:
        """Returns whether it has only begun a message, which leaves nothing to be done."""
        channel = self.last_channel
        if channel is None or channel.number != framer.channel:
            channel = self.last_channel = self.channels.get(framer.channel)
        kind = framer.kind
        if channel is None or not METHOD <= kind <= BODY:
            self._take_request()
        elif kind != channel.expects:
            raise _out_of_order(channel.expects)
        elif kind == BODY:
            self._take_body(channel, framer)
        elif kind == HEADER:
            channel.take_header(framer.payload())
            if channel.expects == BODY:
                return True
            self._published(channel)
        elif framer.method == BASIC_PUBLISH:
            if not self.alarmed:
                channel.begin_publish(framer.publish_address(), framer.bits())
                return True
            self._block()
        elif framer.method == BASIC_ACK:
            tag, multiple = framer.delivery_tag(), framer.bits() & 1 != 0
            if multiple or channel.transaction is not None:
                self._answer(channel, tag, multiple, ACK)
            else:
                channel.deliveries.ack(tag, framer.precedes_single_ack())
        elif framer.method == BASIC_NACK:
            verdict = REQUEUE if framer.bits() & 2 else REJECT
            self._answer(channel, framer.delivery_tag(), framer.bits() & 1 != 0, verdict)
        elif framer.method == BASIC_REJECT:
            verdict = REQUEUE if framer.bits() & 1 else REJECT
            self._answer(channel, framer.delivery_tag(), False, verdict)
        elif framer.method == BASIC_GET:
            self._get(channel, framer)
        else:
            self._take_request()
        return False

    def _answer(self, channel: Channel, tag: int, multiple: bool, verdict: int) -> None:
        answered = channel.answer(tag, multiple, verdict)
        if answered is not None:
            self.pause_until(WAITING, answered)
        if verdict != ACK:
            self.turns.spent += _REQUEST_UNITS

    def _get(self, channel: Channel, framer: Framer) -> None:
        self.output.catch_up()
        advanced = channel.get(framer.payload())
        if advanced is not None:
            framer.step_back()
            self.pause_until(WAITING, advanced)
        elif self.output.overrun > _MAX_UNREAD_REPLIES:
            self.pause(NOT_READING)

    def _take_request(self) -> None:
        self.turns.spent += _REQUEST_UNITS
        self.output.catch_up()
        self.session.take_frame()
        if self.output.overrun > _MAX_UNREAD_REPLIES:
            self.pause(NOT_READING)

    def _take_body(self, channel: Channel, framer: Framer) -> None:
        if self.alarmed and channel.received:
            self._block()
            return
        self.half_sent -= channel.received
        try:
            channel.take_body(framer.payload())
        finally:
            self.half_sent += channel.received
        if channel.expects == METHOD:
            self._published(channel)
        elif self.half_sent > self._max_half_sent:
            raise AmqpError(
                Code.RESOURCE_ERROR,
                f"half-sent messages take more than {self._max_half_sent} bytes, "
                "twice max_message_size",
            )

    def _published(self, channel: Channel) -> None:
        if channel.stored:
            self.turns.spent += _STORED_UNITS
        if channel.crowded is not None:
            self.pause_until(BACKLOGGED, channel.crowded)
        elif channel.stored and self._store.is_backlogged():
            self.pause(BACKLOGGED)
            self.context.turns.when_room(partial(self.resume, BACKLOGGED))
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
