"""What a connection sends: gathered for one write per turn, held for syncs, and bounded."""

from asyncio import Transport
from collections.abc import Callable
from typing import Final, final

from leveret.broker.core.context import Context
from leveret.broker.core.turns import Turns, Waiters
from leveret.protocol.buffer import Buffer, Piece
from leveret.storage.store import Store

# Gathering more than this before a write would only leave the peer idle meanwhile.
_WRITE_BYTES: Final = 128 * 1024
# Large bodies gather in no time, and waking the peer for each would cost more than sending it.
_UNCOPIED_WRITE_BYTES: Final = 768 * 1024
# Deliveries stop while this much waits for the socket or for a sync.
CONGESTED_BYTES: Final = 512 * 1024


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
        self.overrun = 0  # Bytes written while congested: replies, to a peer that does not read.
        self.sent_bytes = 0
        self.delivers = False  # It has carried a message.
        self.writes = 0
        self._flusher = flusher
        self._store: Store = context.store
        self._memory = context.memory
        self._bodies: list[bytes] = []  # The large ones that may not have left yet.
        self._transport = transport
        self._on_room = on_room
        self._turns = context.turns
        self._waiters: Waiters | None = None
        self._due = False
        self._later: list[Callable[[], None]] = []
        self._held: list[tuple[int, list[Piece]]] = []  # Each waits for a batch.
        self._held_bytes = 0
        self._socket_full = False
        self._closed = False
        self._then: Callable[[], None] | None = None

    def wrote(self) -> None:
        """Call after writing to the buffer."""
        if not self._due:
            self._due = True
            self._flusher.add(self)
        if self._buffer.copied() >= _WRITE_BYTES or self._buffer.size() >= _UNCOPIED_WRITE_BYTES:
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
        if self._bodies and not self.congested:
            self.forget_bodies()

    def count_body(self, body: bytes) -> None:
        self._bodies.append(body)
        self._memory.count_unsent(body, 1)

    def forget_bodies(self) -> None:
        while self._bodies:
            self._memory.count_unsent(self._bodies.pop(), -1)

    def flush(self, more_follows: bool = False) -> None:
        size = self._buffer.size()
        pieces = self._buffer.take(more_follows)  # Even with nothing to send, to free its buffer.
        if not size:
            return
        if self.congested:
            self.overrun += size
        if not self._held and self._flusher.holds_back(self):
            self._held.append((0, []))
        if self._held:
            self._held[-1][1].extend(pieces)
            self._held_bytes += size
            self._update()
        else:
            self._send(pieces, size)

    def _send(self, pieces: list[Piece], size: int) -> None:
        if self._closed or self._transport.is_closing():
            # Until the connection hears of it, nothing more may be handed to its consumers.
            self.congested = self._closed = True
            return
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
        self.delivers = False

    def room_waiters(self) -> Waiters:
        """Waiters that are woken when congestion has passed."""
        if self._waiters is None:
            self._waiters = Waiters(self._turns)
        return self._waiters

    def set_socket_full(self, full: bool) -> None:
        self._socket_full = full
        self._update()

    def _update(self) -> None:
        was_congested = self.congested
        self.congested = self._socket_full or self._closed or self._held_bytes >= CONGESTED_BYTES
        if was_congested and not self.congested:
            self.overrun = 0
            self.forget_bodies()
            self._on_room()
            if self._waiters is not None:
                self._waiters.wake()
