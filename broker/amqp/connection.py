"""A client's connection: takes all the frames of one read in one turn, each as a step of it.

The frames that come once per message are served here, and the rest go to `AmqpSession`.
"""

from typing import Final, cast, final

from leveret.broker.access.principal import Undecided
from leveret.broker.amqp.channel import AmqpChannel
from leveret.broker.amqp.redeclaring import answer_again, queue_in, remember
from leveret.broker.amqp.session import READ_AHEAD_BYTES, AmqpSession
from leveret.broker.core.settings import Origin
from leveret.broker.queues.consumers import REFUSED_FOR_NOW
from leveret.broker.sessions.channel import Channel
from leveret.broker.sessions.deliveries import ACK, REJECT, REQUEUE
from leveret.broker.sessions.logging_in import wait_for
from leveret.broker.sessions.pauses import BLOCKED, WAITING
from leveret.broker.sessions.sessions import Sessions
from leveret.broker.sessions.wire import Wire
from leveret.protocol.errors import AmqpError, Code, stray_content, unexpected_frame
from leveret.protocol.frames import (
    BASIC_ACK,
    BASIC_GET,
    BASIC_NACK,
    BASIC_PUBLISH,
    BASIC_REJECT,
    BODY,
    FRAME_MIN,
    HEADER,
    METHOD,
    QUEUE_DECLARE,
    Framer,
)
from leveret.protocol.writer import FrameWriter

_REQUEST_UNITS: Final = 60
_REPEAT_UNITS: Final = 10


@final
class Connection(Wire):
    def __init__(self, sessions: Sessions, origin: Origin | None) -> None:
        self._writer = FrameWriter(FRAME_MIN)
        super().__init__(sessions.node.context, sessions.flusher, self._writer)
        self.origin = origin
        self._sessions = sessions
        self._framer = Framer(self.context.settings.initial_frame_max)
        self._max_half_sent: int = 2 * self.context.settings.max_message_size
        self._greeted = False
        self._channel: AmqpChannel | None = None  # The channel of the last frame.

    def opened(self) -> None:
        self.session = AmqpSession(self, self._sessions, self._framer, self._writer)
        self._channels: dict[int, Channel] = self.session.channels

    def lost(self, error: Exception | None) -> None:
        self._channel = None
        self.session.lost(error)

    def has_room(self) -> None:
        self.session.wake_consumers()

    def feed(self, data: bytes) -> None:
        self._framer.feed(data)
        if self.pauses and (self.pauses != BLOCKED or self.unread() >= READ_AHEAD_BYTES):
            self.transport.pause_reading()  # The session has been reading ahead.

    def unread(self) -> int:
        return self._framer.held()

    def take_input(self) -> None:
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
        framer = self._framer
        self._greeted = self._greeted or self.session.greet()
        if not self._greeted:
            return True
        framed = False
        try:
            while not self.pauses and not self.deaf:
                framed = False
                if not framer.advance():
                    if self.context.buffers.reads_little and framer.split_body():
                        continue
                    break
                framed = True
                turns.spent += 1
                if not self._take_frame(framer):
                    self.end_step()
        except Undecided as undecided:
            framer.step_back()
            wait_for(self.session, undecided)
        except AmqpError as error:
            self.session.refuse(error, framed)
            return False
        return True

    def _take_frame(self, framer: Framer) -> bool:
        """Returns whether it has only begun a message, which leaves nothing to be done."""
        channel = self._channel
        if channel is None or channel.number != framer.channel or channel.closing:
            channel = self._channel = cast(AmqpChannel | None, self._channels.get(framer.channel))
        kind = framer.kind
        if channel is None or not METHOD <= kind <= BODY:
            self._take_request()
        elif kind != channel.expects:
            raise _out_of_order(channel.expects)
        elif kind == BODY:
            self._take_body(channel, framer)
        elif kind == HEADER:
            crowded = channel.take_header(framer.payload())
            if channel.expects == BODY:
                return True
            self.published(channel.stored, crowded)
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
            verdict = REFUSED_FOR_NOW if framer.bits() & 1 else REJECT
            self._answer(channel, framer.delivery_tag(), False, verdict)
        elif framer.method == BASIC_GET:
            self._get(channel, framer)
        elif framer.method == QUEUE_DECLARE:
            self._declare(channel, framer.payload())
        else:
            self._take_request()
        return False

    def _answer(self, channel: AmqpChannel, tag: int, multiple: bool, verdict: int) -> None:
        answered = channel.answer(tag, multiple, verdict)
        if answered is not None:
            self.pause_until(WAITING, answered)
        if verdict != ACK:
            self.turns.spent += _REQUEST_UNITS

    def _get(self, channel: AmqpChannel, framer: Framer) -> None:
        self.output.catch_up()
        advanced = channel.get(framer.payload())
        if advanced is not None:
            framer.step_back()
            self.pause_until(WAITING, advanced)
        else:
            self.replied()

    def _declare(self, channel: AmqpChannel, request: bytes) -> None:
        queue = queue_in(channel, request)
        if queue is not None and answer_again(channel, queue, request):
            self.turns.spent += _REPEAT_UNITS
            self.replied()
            return
        self._take_request()
        if queue is not None:
            remember(queue, request)

    def _take_request(self) -> None:
        self.turns.spent += _REQUEST_UNITS
        self.output.catch_up()
        self.session.take_frame()
        self.replied()

    def _take_body(self, channel: AmqpChannel, framer: Framer) -> None:
        if self.alarmed and channel.half_sent is not None and not channel.half_sent.is_read_back():
            self._block()
            return
        crowded = channel.take_body(framer.payload())
        if channel.expects == METHOD:
            self.published(channel.stored, crowded)
        elif crowded is not None:
            framer.step_back()
            self.pause_until(WAITING, crowded)
        elif self.half_sent <= self._max_half_sent:
            self.published(channel.stored, None)
        else:
            raise AmqpError(
                Code.RESOURCE_ERROR,
                f"half-sent messages take more than {self._max_half_sent} bytes, "
                "twice max_message_size",
            )

    def _block(self) -> None:
        self._framer.step_back()
        self.session.block()


def _out_of_order(expected: int) -> AmqpError:
    if expected == METHOD:
        return stray_content()
    if expected == HEADER:
        return unexpected_frame(
            "expected content header for class 60, got non content header frame instead"
        )
    return unexpected_frame("expected content body, got non content body frame instead")
