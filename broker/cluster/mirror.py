"""The leader's disk: its data folder, with each change committed in the database first.

The log does not know of the cluster. The log writes, renames and removes files, and takes a write
for durable when it has returned. So a confirm means committed, and the folder never holds anything
that the database has not had. A change that the database does not take raises `Unavailable`, and
the log tries it again as it does at a full disk.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence

from leveret.broker.cluster.database import (
    Database,
    Fault,
    Fence,
    Position,
    StoredFile,
    Unavailable,
    View,
)
from leveret.broker.cluster.slots import Slots
from leveret.broker.state.alarms import Cause
from leveret.storage.checkpoint import CHECKPOINT
from leveret.storage.copies import log_names, mark_of
from leveret.storage.disk import Disk, File
from leveret.storage.errors import Deposed
from leveret.storage.segments import segment_number
from leveret.storage.worker import Loop, Worker

# No call carries more. PostgreSQL takes 1 GiB at most, libpq keeps a buffer as large as the largest
# that it has sent, and a call must end within its deadline.
CHUNK_BYTES = 2 << 20


def _chunks(pieces: Sequence[bytes], start: int) -> Iterator[bytes]:
    """Of all the pieces in a row, from byte `start` on."""
    parts: list[memoryview] = []
    room = CHUNK_BYTES
    for piece in pieces:
        rest, start = memoryview(piece)[start:], max(start - len(piece), 0)
        while rest:
            parts.append(rest[:room])
            rest, room = rest[room:], room - len(parts[-1])
            if not room:
                yield b"".join(parts)
                parts, room = [], CHUNK_BYTES
    if parts:
        yield b"".join(parts)


class Mirror:
    """`view` is of the term's beginning, and the folder must be as it says. Any thread may call."""

    def __init__(self, disk: Disk, database: Database, view: View) -> None:
        self.position = view.position
        self.fence = Fence(view.leader.term.token, view.changes)
        self.failure: Unavailable | None = None  # Of the log's write, until that gets on.
        self.shortage: Cause | None = None  # From a full database, until its reserve is back.
        self._disk = disk
        self._database = database
        self._slots = Slots(view, self._clear)
        self._is_seeded = view.is_seeded
        self._files = {file.name: file for file in view.files}
        self._tail = next((file for file in view.files if file.size is None), None)
        self._changes = view.changes  # The last number that was tried.
        self._changing = threading.Lock()
        self._staged = 0  # How much of a large batch the database has.
        self._is_committing = False
        self._ended = False

    def end(self) -> None:
        """Whatever is under way or comes later fails."""
        self._ended = True
        self._database.abort()

    def commit_delay(self) -> Cause | None:
        """None unless the log waits for the database."""
        if failure := self.failure:
            return failure.cause
        return Fault.SLOW.cause() if self._is_committing else None

    @contextlib.contextmanager
    def _calling(self, for_log: bool = False) -> Iterator[None]:
        if self._ended:
            raise Deposed
        if for_log:
            self._is_committing = True
        failure = None
        try:
            yield
        except Unavailable as error:
            if error.fault is Fault.FULL:
                self.shortage = self.shortage or error.cause
            # A copy, since the error's traceback holds the batch.
            failure = Unavailable(error.fault, error.cause.detail)
            raise
        finally:
            if for_log:
                self.failure, self._is_committing = failure, False

    # Space

    def _clear(self, slot: int, keep: bool) -> bool:
        return self._database.clear(self.fence, slot, keep)

    def tidy(self) -> bool:
        """Give back the space of files that are gone. Returns whether there was any."""
        with self._calling():
            return self._slots.tidy(is_short=self.shortage is not None)

    def grow_reserve(self, size: int) -> bool:
        """Returns whether the reserve is whole."""
        with self._calling():
            is_whole = self._database.grow_reserve(size)
        if is_whole:
            self.shortage = None
        return is_whole

    # Files

    def seed(self) -> None:
        """Copy in the whole folder, which recovery has just left with an empty last segment."""
        names = log_names(self._disk.names())
        self._tail = None
        self._change([], list(self._files))
        last = max(set(names) - {CHECKPOINT})
        for name in names:
            self._put(name, name, name == last)
        self._is_seeded = True
        self._change([], [])

    def _put(self, local_name: str, name: str, grows: bool) -> None:
        with contextlib.closing(self._disk.open(local_name)) as file, self._calling(grows):
            size = file.size()
            stored = StoredFile(name, self._slots.take(), mark_of(name, file), size)
            try:
                for at in range(0, size, CHUNK_BYTES):
                    self._database.append(self.fence, stored, at, file.read(at, CHUNK_BYTES))
                if grows:
                    self._begin_tail(stored._replace(size=None), size)
                else:
                    self._change([stored], [])
            except BaseException:
                self._slots.give_back(stored.slot)
                raise

    def _begin_tail(self, new: StoredFile, size: int) -> None:
        """The last segment is sealed, unless it is an empty one that a newer format replaces."""
        old = self._tail
        sealed = [old._replace(size=self.position.size)] if old and old.name != new.name else []
        self._change([*sealed, new], [])
        self._tail, self.position = new, Position(segment_number(new.name), size)

    def _change(self, put: list[StoredFile], removed: list[str]) -> None:
        with self._changing, self._calling():
            self._changes += 1
            self._database.change(self.fence, self._changes, put, removed, self._is_seeded)
            self.fence = self.fence._replace(changes=self._changes)
            kept = {file.slot for file in put}
            for name in [*removed, *(file.name for file in put)]:
                if (old := self._files.pop(name, None)) and old.slot not in kept:
                    self._slots.give_back(old.slot)
            self._files.update({file.name: file for file in put})

    def append(self, offset: int, pieces: Sequence[bytes]) -> None:
        """Add a batch to the growing segment, unless the database has that batch already."""
        assert self._tail is not None
        size = sum(map(len, pieces))
        if offset + size <= self.position.size:
            return
        with self._calling(for_log=True):
            if size <= CHUNK_BYTES:
                self._database.append(self.fence, self._tail, offset, b"".join(pieces))
            else:
                self._append_large(self._tail, offset, pieces, size)
        self.position = self.position._replace(size=offset + size)

    def _append_large(
        self, tail: StoredFile, offset: int, pieces: Sequence[bytes], size: int
    ) -> None:
        """The chunks lie under a mark of their own until all are there, so a batch stays atomic.

        The log repeats a write that fails, and the repeat goes on where that one stopped.
        """
        staged = tail._replace(mark=tail.mark + self.fence.token.to_bytes(8) + offset.to_bytes(8))
        for chunk in _chunks(pieces, self._staged):
            self._database.append(self.fence, staged, self._staged, chunk)
            self._staged += len(chunk)
            self.failure = None
        self._database.attach(self.fence, tail, offset, staged.mark, size)
        self._staged = 0

    # As a `Disk`

    def open(self, name: str) -> File:
        file = self._disk.open(name)
        return _Tail(file, self) if self._tail and self._tail.name == name else file

    def rename(self, old: str, new: str) -> None:
        if log_names([new]):
            grows = new != CHECKPOINT and segment_number(new) >= self.position.segment
            self._put(old, new, grows)
        self._disk.rename(old, new)

    def remove(self, name: str) -> None:
        if name in self._files:
            self._change([], [name])
        self._disk.remove(name)

    def create(self, name: str) -> File:
        return self._disk.create(name)

    def path(self, name: str) -> str:
        return self._disk.path(name)

    def names(self) -> list[str]:
        return self._disk.names()

    def sync(self) -> None:
        self._disk.sync()

    def free_bytes(self) -> int:
        return self._disk.free_bytes()

    def worker(self, loop: Loop, name: str) -> Worker:
        return self._disk.worker(loop, name)

    def close(self) -> None:
        """The folder stays open, for the node to go on as a standby."""


class _Tail:
    """The growing segment. The commit makes a batch durable, so it is synced only when sealed."""

    def __init__(self, file: File, mirror: Mirror) -> None:
        self.path = file.path
        self.size, self.read, self.read_cached = file.size, file.read, file.read_cached
        self.close = file.close
        self._file = file
        self._mirror = mirror
        self._is_cut = False

    def write(self, offset: int, pieces: Sequence[bytes]) -> None:
        self._mirror.append(offset, pieces)
        self._file.write(offset, pieces)

    def allocate(self, size: int) -> None:
        """Nothing: allocating ahead only makes syncs quicker, and batches need none here."""

    def truncate(self, size: int) -> None:
        self._is_cut = True
        self._file.truncate(size)

    def sync(self) -> None:
        if self._is_cut:
            self._file.sync()
