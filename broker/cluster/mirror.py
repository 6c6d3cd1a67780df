"""The leader's disk: its data folder, with each change committed in the database first.

The log does not know of the cluster. It writes, renames and removes files, and takes a write for
durable when it has returned. So a confirm means committed, and the folder never holds anything that
the database has not had. A change that finds the database away raises `Unavailable`, and the log
tries it again as it does at a full disk.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

from leveret.broker.cluster.database import Database, Deposed, Fence, Position, StoredFile, View
from leveret.storage.checkpoint import CHECKPOINT
from leveret.storage.copies import log_names, mark_of
from leveret.storage.disk import Disk, File
from leveret.storage.segments import segment_number
from leveret.storage.worker import Loop, Worker

CHUNK_BYTES = 2 << 20
_SPARE_SLOTS = 3
_MOST_SPARE_SLOTS = 12


class Mirror:
    """`view` is of the term's beginning, and the folder must be as it says. Any thread may call."""

    def __init__(self, disk: Disk, connect: Callable[[], Database], view: View) -> None:
        self.position = view.position
        self.fence = Fence(view.leader.term.token, view.changes)
        self._disk = disk
        self._connect = connect
        self._is_seeded = view.is_seeded
        self._files = {file.name: file for file in view.files}
        self._tail = next((file for file in view.files if file.size is None), None)
        self._changes = view.changes  # The last number that was tried.
        self._changing = threading.Lock()
        self._empty: list[int] = []  # Slots.
        self._used = list(view.free_slots)  # They may have chunks of a file that went.
        self._last_slot = max([0, *self._used, *(file.slot for file in view.files)])
        self._slots_lock = threading.Lock()
        self._connections: list[Database] = []
        self._idle: list[Database] = []
        self._ended = False

    def end(self) -> None:
        """Whatever is under way or comes later fails."""
        self._ended = True
        for database in self._connections:
            database.abort()

    @contextlib.contextmanager
    def _database(self) -> Iterator[Database]:
        try:
            database = self._idle.pop()
        except IndexError:
            self._connections.append(database := self._connect())
        if self._ended:
            raise Deposed("this node no longer leads")
        try:
            yield database
        finally:
            self._idle.append(database)

    # Slots

    def _take_slot(self, database: Database) -> int:
        """An empty one. The caller must give it a file, or add it to the used ones."""
        while True:
            with self._slots_lock:
                if self._empty:
                    return self._empty.pop()
            self._add_empty_slot(database)

    def _add_empty_slot(self, database: Database) -> None:
        if not self._clear_used_slot(database):
            with self._slots_lock:
                self._last_slot += 1
                self._used.insert(0, self._last_slot)
            self._clear_used_slot(database)

    def _clear_used_slot(self, database: Database) -> bool:
        with self._slots_lock:
            if not self._used:
                return False
            slot, keep = self._used.pop(0), len(self._empty) < _MOST_SPARE_SLOTS
        cleared = False
        try:
            cleared = database.clear(self.fence, slot, keep)
        finally:
            if keep or not cleared:
                (self._empty if cleared else self._used).append(slot)
        return cleared

    def tidy(self) -> None:
        """Give back the space of files that are gone, and have slots ready for new ones."""
        with self._database() as database:
            for _ in range(min(len(self._used), _MOST_SPARE_SLOTS)):
                self._clear_used_slot(database)
            if len(self._empty) < _SPARE_SLOTS:
                self._add_empty_slot(database)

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
        with contextlib.closing(self._disk.open(local_name)) as file, self._database() as database:
            size = file.size()
            stored = StoredFile(name, self._take_slot(database), mark_of(name, file), size)
            try:
                for offset in range(0, size, CHUNK_BYTES):
                    database.append(self.fence, stored, offset, file.read(offset, CHUNK_BYTES))
                if grows:
                    sealed = [self._tail._replace(size=self.position.size)] if self._tail else []
                    stored = stored._replace(size=None)
                    self._change([*sealed, stored], [])
                    self._tail, self.position = stored, Position(segment_number(name), size)
                else:
                    self._change([stored], [])
            except BaseException:
                self._used.append(stored.slot)
                raise

    def _change(self, put: list[StoredFile], removed: list[str]) -> None:
        with self._changing, self._database() as database:
            self._changes += 1
            database.change(self.fence, self._changes, put, removed, self._is_seeded)
            self.fence = self.fence._replace(changes=self._changes)
            kept = {file.slot for file in put}
            for name in [*removed, *(file.name for file in put)]:
                if (old := self._files.pop(name, None)) and old.slot not in kept:
                    self._used.append(old.slot)
            self._files.update({file.name: file for file in put})

    def append(self, offset: int, pieces: Sequence[bytes]) -> None:
        """To the growing segment. Recovery writes its last batch again, which is no news."""
        assert self._tail is not None
        end = offset + sum(map(len, pieces))
        if end > self.position.size:
            with self._database() as database:
                database.append(self.fence, self._tail, offset, b"".join(pieces))
            self.position = self.position._replace(size=end)

    # As a `Disk`

    def open(self, name: str) -> File:
        file = self._disk.open(name)
        return _Tail(file, self) if self._tail and self._tail.name == name else file

    def rename(self, old: str, new: str) -> None:
        if log_names([new]):
            grows = new != CHECKPOINT and segment_number(new) > self.position.segment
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
