"""What a connection sends: gathered for one write per turn, held for syncs, and bounded."""

from asyncio import Transport
from collections import deque
from collections.abc import Callable
from typing import Final, final

from leveret.broker.core.buffers import NARROW_BYTES
from leveret.broker.core.context import Context
from leveret.broker.core.jobs import Job
from leveret.broker.core.turns import Turns, Waiters
from leveret.protocol.buffer import Buffer, Piece
from leveret.storage.store import Store

_RECOUNT_SECONDS: Final = 0.1


class Watcher:
    """Is told of each read from a client, and of each write to one."""

    def heard(self) -> None:
        pass

    def sent(self, size: int) -> None:
        pass


@final
class Flusher:
    """Writes to each connection that has output once, at the end of the turn.

    Messages go out only while `may_deliver` holds, which in a cluster is while this node has the
    lease. It is asked just before each write, since the process may have been frozen meanwhile.
    """

    def __init__(self, turns: Turns, watcher: Watcher, may_deliver: Callable[[], bool]) -> None:
        self.watcher = watcher
        self.more_follows = False  # Another turn comes at once, so the write can wait for it.
        self.may_deliver = may_deliver
        self._without_lease: dict[Output, None] = {}
        self._turns = turns
        self._due: list[Output] = []
        self._flush: Callable[[], None] = self.flush
        self._sending: dict[Output, None] = {}
        self._recount = Job(turns, self._recount_all)

    def watch(self, output: "Output") -> None:
        """A transport does not say when it has sent everything, so it is asked until it has."""
        self._sending[output] = None
        self._recount.wake_after(_RECOUNT_SECONDS)

    def _recount_all(self) -> None:
        outputs, self._sending = self._sending, {}
        for output in outputs:
            output.look_again()

    def add(self, output: "Output") -> None:
        self._due.append(output)
        if len(self._due) == 1:
            if self.more_follows:
                self._turns.call_soon(self._flush)
            else:
                self._turns.at_end(self._flush)

    def flush(self) -> None:
        while self._due:
            self._due.pop().end_turn()

    def holds_back(self, output: "Output") -> bool:
        if not output.delivers or self.may_deliver():
            return False
        self._without_lease[output] = None
        return True

    def release_deliveries(self) -> None:
        outputs, self._without_lease = self._without_lease, {}
        for output in outputs:
            output.release()


@final
class Output:
    """`on_room` is called when congestion has passed."""

    def __init__(
        self,
        flusher: Flusher,
        context: Context,
        transport: Transport,
        buffer: Buffer,
        on_room: Callable[[], None],
    ) -> None:
        self._buffer = buffer
        self.congested = False
        self._overrun = 0  # Bytes written while congested: replies, to a peer that does not read.
        self.sent_bytes = 0
        self.delivers = False  # Whether the connection has carried a delivery.
        self.writes = 0
        self._flusher = flusher
        self._store: Store = context.store
        self._buffers = context.buffers
        self._window = self._buffers.window
        self._unsent = 0  # As `Buffers` has it.
        # The large bodies that have not left, each with the value of `_flushed` at its end.
        self._bodies: deque[tuple[int, bytes]] | None = None
        self._body_bytes = 0
        self._flushed = 0
        self._gone = 0  # How much of that the socket has taken,
        self._moved_at = 0  # and when that last changed. It is 0 while it has nothing to take.
        self._is_watched = False
        # TLS and WebSockets make a copy for each connection.
        info = transport.get_extra_info
        self._shares_bodies = info("ssl_object") is None and info("websocket") is None
        self._transport = transport
        self.on_room = on_room
        self._turns = context.turns
        self._waiters: Waiters | None = None
        self._due = False
        self._later: list[Callable[[], None]] = []
        self._held: list[tuple[int, list[Piece]]] = []  # Each waits for a batch.
        self._held_bytes = 0
        self._socket_full = False
        self._closed = False
        self._then: Callable[[], None] | None = None
        transport.set_write_buffer_limits(self._window)

    def wrote(self) -> None:
        """Call after writing to the buffer."""
        if not self._due:
            self._due = True
            self._flusher.add(self)
        buffer, buffers = self._buffer, self._buffers
        if buffer.copied() >= buffers.write_bytes or buffer.size() >= buffers.uncopied_write_bytes:
            self.flush(True)

    def write_later(self, write: Callable[[], None]) -> None:
        """Write something later in this turn, when more of it may have added up."""
        self._later.append(write)
        self.wrote()

    def catch_up(self) -> None:
        if self._later:
            later, self._later = self._later, []
            for write in later:
                write()

    def end_turn(self) -> None:
        self.catch_up()
        self._due = False
        self.flush()

    def flush(self, more_follows: bool = False) -> None:
        size = self._buffer.size()
        pieces = self._buffer.take(more_follows)  # Even with nothing to send, to free its buffer.
        if not size:
            return
        self._flushed += size
        if self.congested:
            self._overrun += size
        if not self._held and self._flusher.holds_back(self):
            self._held.append((0, []))
        if self._held:
            self._held[-1][1].extend(pieces)
            self._held_bytes += size
            self._update()
        else:
            self._send(pieces, size)
        # Most writes are small and leave at once, so they are not counted before the next look.
        if size >= NARROW_BYTES or self.congested or not self._is_watched:
            self._recount()

    def _send(self, pieces: list[Piece], size: int) -> None:
        if self._closed or self._transport.is_closing():
            # Until the connection hears of that, nothing more may be handed to its consumers.
            self.congested = self._closed = True
            return
        if self._window != self._buffers.window:
            self._window = self._buffers.window
            self._transport.set_write_buffer_limits(self._window)
        self.sent_bytes += size
        self.writes += 1
        if len(pieces) == 1:
            self._transport.write(pieces[0])
        else:
            self._transport.writelines(pieces)
        self._flusher.watcher.sent(size)

    def send_now(self, frame: bytes) -> None:
        """Ahead of what is held, for heartbeats."""
        self._send([frame], len(frame))

    def hold_for(self, batch: int) -> None:
        """Keep all that is written from now on until this batch is durable."""
        if batch > self._store.durable and not (self._held and self._held[-1][0] >= batch):
            self.flush()
            self._held.append((batch, []))
            self._store.after_batch(batch, self.release)

    def release(self) -> None:
        self.flush()
        while self._held and self._held[0][0] <= self._store.durable:
            if self._flusher.holds_back(self):
                break
            pieces = self._held.pop(0)[1]
            size = sum([len(piece) for piece in pieces])
            self._held_bytes -= size
            if pieces:
                self._send(pieces, size)
        self._update()
        if self._then is not None:
            self.when_sent(self._then)

    def when_sent(self, callback: Callable[[], None]) -> None:
        """Call back once the transport has everything that was written."""
        self.catch_up()
        self.flush()
        self._then = callback if self._held else None
        if not self._held:
            callback()

    def forget_held(self) -> None:
        """Drop the output that waits for a sync, when its batches will never be durable."""
        self.flush()
        self._held = []
        self._held_bytes = 0
        self.delivers = False

    def room_waiters(self) -> Waiters:
        """Waiters that are woken when congestion has passed."""
        if self._waiters is None:
            self._waiters = Waiters(self._turns)
        return self._waiters

    def set_socket_full(self, full: bool) -> None:
        self._socket_full = full
        if not full:
            self._recount()
        self._update()

    def _update(self) -> None:
        was_congested = self.congested
        is_holding = self._held_bytes >= self._buffers.window
        self.congested = self._socket_full or self._closed or is_holding
        if was_congested and not self.congested:
            self._overrun = 0
            self.on_room()
            if self._waiters is not None:
                self._waiters.wake()

    # What has not left

    def is_overrun(self, most: int) -> bool:
        """Whether more has been written since it became congested than it may keep."""
        return self._overrun > NARROW_BYTES and (self._overrun > most or self._buffers.is_full)

    def stalled_for(self) -> int:
        """For how long the peer has read nothing, if more than a little waits for it."""
        is_little = self._unsent + self._body_bytes <= 2 * NARROW_BYTES
        return 0 if is_little or not self._moved_at else self._turns.clock.steady - self._moved_at

    def count_body(self, body: bytes) -> None:
        """Call it after writing a large body to the buffer."""
        if self._shares_bodies and not self._closed:
            if self._bodies is None:
                self._bodies = deque()
            self._bodies.append((self._flushed + self._buffer.size(), body))
            self._body_bytes += len(body)
            self._buffers.count_body(body, 1)

    def look_again(self) -> None:
        self._is_watched = False
        self._recount()

    def _recount(self) -> None:
        is_open = not self._closed and not self._transport.is_closing()
        waiting = self._transport.get_write_buffer_size() if is_open else 0
        unsent = waiting + self._held_bytes if is_open else 0
        gone = self._flushed - unsent
        if gone > self._gone or not waiting or not self._moved_at:
            self._gone, self._moved_at = gone, self._turns.clock.steady if waiting else 0
        bodies = self._bodies
        while bodies and (bodies[0][0] <= gone or not is_open):
            body = bodies.popleft()[1]
            self._body_bytes -= len(body)
            self._buffers.count_body(body, -1)
        if not self._is_watched and (unsent or bodies):
            self._is_watched = True
            self._flusher.watch(self)
        unsent = max(unsent - self._body_bytes, 0)
        if unsent != self._unsent:
            change, self._unsent = unsent - self._unsent, unsent
            self._buffers.count_unsent(change)

    def end(self) -> None:
        """The socket is gone."""
        self.congested = self._closed = True
        self._recount()
