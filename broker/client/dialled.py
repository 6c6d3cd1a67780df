"""A connection to another broker, as an asyncio protocol: takes the frames of a read in a turn."""

from asyncio import Transport
from collections.abc import Callable
from typing import Final, final

from leveret.broker.client.channel import Channel
from leveret.broker.client.errors import BrokerError
from leveret.broker.client.outgoing import CONGESTED_BYTES, Outgoing
from leveret.broker.core.turns import SHARE, Turns
from leveret.protocol.errors import AmqpError
from leveret.protocol.frames import HEARTBEAT, METHOD, Framer
from leveret.protocol.methods import Method, decode_method

FRAME_MAX: Final = 128 * 1024

_FRAME_UNITS: Final = 4


@final
class Dialled:
    """`on_method` gets the methods of channel 0, and `on_lost` why the socket is of no more use."""

    def __init__(
        self,
        turns: Turns,
        may_write: Callable[[], bool],
        max_message_size: int,
        on_method: Callable[[Method], None],
        on_lost: Callable[[BrokerError], None],
    ) -> None:
        self.channels: dict[int, Channel] = {}
        self.reads = 0
        self.pauses = 0
        self._turns = turns
        self._may_write = may_write
        self._max_size = max_message_size
        self._on_method = on_method
        self._on_lost = on_lost
        self._framer = Framer(FRAME_MAX)

    def connection_made(self, transport: Transport) -> None:
        transport.set_write_buffer_limits(CONGESTED_BYTES)
        self.transport = transport
        self.outgoing = Outgoing(self._turns, transport, self._may_write)

    def connection_lost(self, error: Exception | None) -> None:
        with self._turns:
            self._on_lost(BrokerError(f"the connection was lost{f': {error}' if error else ''}"))

    def eof_received(self) -> None:
        pass

    def pause_writing(self) -> None:
        self.outgoing.set_socket_full(True)

    def resume_writing(self) -> None:
        self.outgoing.set_socket_full(False)

    def data_received(self, data: bytes) -> None:
        self.reads += 1
        self._framer.feed(data)
        with self._turns:
            if self.reads == 1 and data[0] != METHOD:
                self._give_up("the server does not speak AMQP 0-9-1")
            self._take_frames()

    def _take_frames(self) -> None:
        turns, framer = self._turns, self._framer
        try:
            while not self.pauses and not self.transport.is_closing() and framer.advance():
                channel = self.channels.get(framer.channel)
                if channel is not None:
                    channel.take_frame(framer, self._max_size)
                elif not framer.channel and framer.kind != HEARTBEAT:
                    self._on_method(decode_method(framer.payload()))
                turns.spend(_FRAME_UNITS, framer.end - framer.start)
                if turns.spent > SHARE:
                    self.pause()
                    turns.call_soon(self.resume)
        except AmqpError as error:
            self._give_up(f"the broker sent a malformed frame: {error.reason}")

    def _give_up(self, reason: str) -> None:
        self._on_lost(BrokerError(reason))
        self.transport.abort()

    def pause(self) -> None:
        """Until as many calls of `resume`."""
        if not self.pauses and not self.transport.is_closing():
            self.transport.pause_reading()
        self.pauses += 1

    def resume(self) -> None:
        """Within a turn."""
        self.pauses -= 1
        if not self.pauses and not self.transport.is_closing():
            self.transport.resume_reading()
            self._take_frames()
