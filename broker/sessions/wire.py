"""A client's socket, as an asyncio protocol: when it is read, and where its output goes."""

from asyncio import Transport
from functools import partial

from leveret.broker.amqp.channel import Channel
from leveret.broker.core.context import Context
from leveret.broker.core.settings import Origin
from leveret.broker.core.turns import Waiters
from leveret.broker.sessions.output import CONGESTED_BYTES, Flusher, Output
from leveret.broker.sessions.pauses import NOT_READING
from leveret.protocol.frames import Framer


class Wire:
    """`Connection` adds what is done with the frames."""

    def __init__(self, context: Context, flusher: Flusher) -> None:
        self.context = context
        self.turns = context.turns
        self.flusher = flusher
        self.framer = Framer(context.settings.frame_max)
        self.channels: dict[int, Channel] = {}  # The open ones.
        self.last_channel: Channel | None = None  # That of the last frame.
        self.half_sent = 0  # The bytes of all its unfinished messages.
        self.origin: Origin | None = None
        self.pauses = 0
        self.alarmed = False
        self.received_bytes = 0
        self.reads = 0
        self.greeted = False
        self.deaf = False  # What still comes in is dropped.

    def connection_made(self, transport: Transport) -> None:
        transport.set_write_buffer_limits(CONGESTED_BYTES)
        self.transport = transport
        self.output = Output(self.flusher, self.context, transport, self.make_room)

    def eof_received(self) -> None:
        pass

    def pause_writing(self) -> None:
        self.output.set_socket_full(True)

    def resume_writing(self) -> None:
        self.output.set_socket_full(False)

    def make_room(self) -> None:
        """Its consumers may be able to take more."""
        self.turns.soon(self._wake_consumers)

    def _wake_consumers(self) -> None:
        for channel in list(self.channels.values()):
            channel.deliveries.wake_all()
        self.resume(NOT_READING)

    def pause(self, reason: int) -> None:
        if not self.pauses and not self.transport.is_closing():
            self.transport.pause_reading()
        self.pauses |= reason

    def pause_until(self, reason: int, waiters: Waiters) -> None:
        self.pause(reason)
        waiters.add(partial(self.turns.soon, partial(self.resume, reason)))

    def resume(self, reason: int) -> None:
        """Within a turn."""
        if not self.pauses & reason:
            return
        self.pauses &= ~reason
        if not self.pauses and not self.transport.is_closing():
            self.transport.resume_reading()
            self.take_frames()

    def take_frames(self) -> None:
        raise NotImplementedError

    def forget_channel(self, channel: Channel) -> None:
        self.channels.pop(channel.number, None)
        self.last_channel = None
        self.half_sent -= channel.received
