"""A socket, as an asyncio protocol: when it is read, and where its output goes."""

from abc import abstractmethod
from asyncio import Transport
from functools import partial
from typing import Final

from mypy_extensions import i64

from leveret.broker.core.buffers import FULL_READ_BYTES
from leveret.broker.core.context import Context
from leveret.broker.core.settings import Origin, Upgrade
from leveret.broker.core.turns import BYTES_PER_UNIT_SHIFT, SHARE, Waiters
from leveret.broker.sessions.output import Flusher, Output
from leveret.broker.sessions.pauses import BACKLOGGED, NOT_READING, YIELDED
from leveret.protocol.buffer import Buffer

# A stored message counts for this much so that turns end sooner: the log's thread gets the
# interpreter only between turns, and confirms go out only then.
_STORED_UNITS: Final = 80
_MAX_UNREAD_REPLIES: Final = 8 << 20


class Wire:
    """All that one read brings is taken in one turn. A protocol says what is done with it."""

    def __init__(self, context: Context, flusher: Flusher, buffer: Buffer) -> None:
        self.context = context
        self.turns = context.turns
        self.flusher = flusher
        self.half_sent = 0  # The bytes of all its unfinished messages.
        self.origin: Origin | None = None
        self.listener = "amqp"  # The kind of port that it came to.
        self.pauses: i64 = 0
        self.alarmed = False
        self.received_bytes = 0
        self.reads = 0
        # Whether what a read brings about is written only after all sockets that are ready have
        # been read. Many clients that each send a little then cost their receiver one write.
        self.shares_writes = False
        # Whether a WebSocket must send a lent body in one message with the pieces around it.
        self.keeps_frames_whole = False
        self.deaf = False  # What still comes in is dropped.
        self._buffer = buffer
        self._buffers = context.buffers
        self._unread = 0  # As `Buffers` has it.
        self._carried = 0  # What the reads just before this one have spent.

    def upgrade(self) -> Upgrade | None:
        """None unless it is a WebSocket."""
        upgrade: Upgrade | None = self.transport.get_extra_info("upgrade")
        return upgrade

    # What a protocol decides. Each is called within a turn.

    @abstractmethod
    def opened(self) -> None: ...

    @abstractmethod
    def feed(self, data: bytes) -> None:
        """Keep the bytes for `take_input`."""

    @abstractmethod
    def take_input(self) -> None:
        """Serve what has been fed, in steps, until it runs out or there is a pause."""

    def unread(self) -> int:
        """How many bytes of what was fed it still holds."""
        return 0

    @abstractmethod
    def has_room(self) -> None:
        """The output is no longer congested."""

    @abstractmethod
    def lost(self, error: Exception | None) -> None: ...

    # asyncio's calls

    def connection_made(self, transport: Transport) -> None:
        self.transport = transport
        self.output = Output(self.flusher, self.context, transport, self._buffer, self.make_room)
        with self.turns:
            self.opened()

    def get_buffer(self, hint: int) -> memoryview:
        """uvloop reads through this and `buffer_updated`. Other loops call `data_received`."""
        return self._buffers.read_into

    def buffer_updated(self, size: int) -> None:
        self.data_received(self._buffers.last_read(size))

    def data_received(self, data: bytes) -> None:
        self.received_bytes += len(data)
        self.reads += 1
        if self.deaf:
            return
        turns = self.turns
        # The loop reads on for as long as a read fills its buffer, so those reads share one turn.
        full = len(data) >= FULL_READ_BYTES
        self.flusher.more_follows = full or self.shares_writes
        with turns:
            self.feed(data)
            turns.spent += self._carried + (len(data) >> BYTES_PER_UNIT_SHIFT)
            self.take_input()
            self._count_unread(self.unread())
            self._carried = turns.spent if full and not self.pauses else 0
        self.flusher.more_follows = False

    def eof_received(self) -> None:
        pass

    def connection_lost(self, error: Exception | None) -> None:
        with self.turns:
            self.deaf = True
            self.lost(error)
            self.output.end()
            self._count_unread(0)

    def pause_writing(self) -> None:
        self.output.set_socket_full(True)

    def resume_writing(self) -> None:
        self.output.set_socket_full(False)

    # Flow control

    def _count_unread(self, size: int) -> None:
        if size != self._unread:
            self._buffers.count_unread(size - self._unread)
            self._unread = size

    def make_room(self) -> None:
        """The connection's consumers may be able to take more."""
        self.turns.soon(self._use_room)

    def _use_room(self) -> None:
        self.has_room()
        self.resume(NOT_READING)

    def end_step(self) -> None:
        """After each request. Once the turn is used up, the other sockets go first."""
        turns = self.turns
        turns.end_step()
        if (turns.is_spent() or turns.spent > SHARE) and not self.pauses:
            self.pause(YIELDED)
            if turns.is_spent():
                # After a read, the loop makes one call before it looks at the other sockets again.
                turns.call_soon(turns.call_soon, self.resume, YIELDED)
            else:
                turns.call_soon(self.resume, YIELDED)

    def published(self, stored: bool, crowded: Waiters | None) -> None:
        """Hold back a client that publishes faster than the disk, a queue or its own reading."""
        if stored:
            self.turns.spent += _STORED_UNITS
        if crowded is not None:
            self.pause_until(BACKLOGGED, crowded)
        elif stored and self.context.store.is_backlogged():
            self.pause(BACKLOGGED)
            self._buffers.line_up(partial(self.resume, BACKLOGGED))
        else:
            self.replied()

    def replied(self) -> None:
        if self.output.is_overrun(_MAX_UNREAD_REPLIES):
            self.pause(NOT_READING)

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
            self.take_input()
            self._count_unread(self.unread())
