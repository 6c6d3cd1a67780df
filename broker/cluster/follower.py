"""Keeps a standby's data folder as the database has it, so that a takeover need only recover it.

The growing segment is extended in place. Other files are fetched under another name, and all take
their places together, so that between two such moments the folder would open as it is. Only a disk
that has no room for both gives up the old files first.
"""

import contextlib

from leveret.broker.cluster.database import Database, Position, StoredFile, View
from leveret.broker.cluster.membership import Membership, write_membership
from leveret.storage.checkpoint import CHECKPOINT
from leveret.storage.copies import intact_size, log_names, mark_of
from leveret.storage.disk import RESERVE, UNFINISHED, Disk
from leveret.storage.errors import DamageError
from leveret.storage.segments import segment_name, segment_number

_READ_BYTES = 4 << 20
_STEP_BYTES = 32 << 20
_PROBE = "probe" + UNFINISHED

Held = tuple[bytes, int]  # A file's mark and its size.


class Follower:
    """Every method blocks. The folder is not changed before the first `follow`."""

    def __init__(self, disk: Disk, membership: Membership) -> None:
        self.membership = membership
        self.behind_bytes = 0
        self._disk = disk
        self._held: dict[str, Held] = {}
        self._fetched: dict[str, Held] = {}  # Files whose names still end in `UNFINISHED`.
        self._is_tidy = False
        for name in log_names(disk.names()):
            with contextlib.closing(disk.open(name)) as file:
                self._held[name] = mark_of(name, file), file.size()
        if self.position.segment:
            # The last segment has not been synced, so its end may be torn.
            name = segment_name(self.position.segment)
            with contextlib.closing(disk.open(name)) as file:
                try:
                    self._held[name] = self._held[name][0], intact_size(file, segment_number(name))
                except DamageError:
                    self._held[name] = b"", 0

    @property
    def position(self) -> Position:
        last = max(self._held.keys() - {CHECKPOINT}, default=None)
        return (
            Position(0, 0) if last is None else Position(segment_number(last), self._held[last][1])
        )

    def is_ahead_of(self, database: Database, view: View) -> bool:
        """Whether the folder has something that the database has lost."""
        term = self.membership.term
        if not term.epoch:
            return False
        end = view.position if term == view.leader.term else database.end_of(term)
        return end is None or self.position > end

    def follow(self, database: Database, view: View) -> bool:
        """Go some way towards a view that the folder is not ahead of. True once it is there."""
        self._tidy()
        membership = self.membership._replace(history=view.history, term=view.leader.term)
        if membership != self.membership:
            write_membership(self._disk, membership)
            self.membership = membership
        wanted = {file.name: (file.mark, file.size or view.position.size) for file in view.files}
        for name, (mark, _) in list(self._fetched.items()):
            if name not in wanted or wanted[name][0] != mark:
                del self._fetched[name]
                self._disk.remove(name + UNFINISHED)
        lacking = [file for file in view.files if self._held.get(file.name) != wanted[file.name]]
        self.behind_bytes = sum(wanted[file.name][1] - self._has(file)[1] for file in lacking)
        is_cramped = bool(lacking) and 2 * self.behind_bytes > self._disk.free_bytes()
        if is_cramped and self._remove_outdated(wanted):
            return False
        stop_at = self.behind_bytes - _STEP_BYTES
        # The newest first, since the oldest are the likeliest to be gone before they are needed.
        for file in reversed(lacking):
            size = wanted[file.name][1]
            while self._has(file)[1] < size:
                if self.behind_bytes < stop_at or not self._fetch(database, file, size):
                    return False
        self._switch(wanted)
        return True

    def probe_disk(self) -> None:
        """Even with nothing to copy, a standby must not pass for fit if its disk takes no write."""
        try:
            with contextlib.closing(self._disk.create(_PROBE)) as file:
                file.write(0, [b"?"])
                file.sync()
        finally:
            self._disk.remove(_PROBE)

    def _tidy(self) -> None:
        if not self._is_tidy:
            for name in self._disk.names():
                if name == RESERVE or name.endswith(UNFINISHED):
                    self._disk.remove(name)
            if self.position.size:
                with contextlib.closing(
                    self._disk.open(segment_name(self.position.segment))
                ) as file:
                    file.truncate(self.position.size)
            self._is_tidy = True

    def _remove_outdated(self, wanted: dict[str, Held]) -> bool:
        """True if there were any. Without its checkpoint, nobody takes the rest for a log."""
        outdated = [
            name for name, held in self._held.items() if wanted.get(name, (b"",))[0] != held[0]
        ]
        if not set(outdated) - {CHECKPOINT}:
            return False
        # A first segment that is alone would open without a checkpoint.
        for name in dict.fromkeys([CHECKPOINT, segment_name(1), *outdated]):
            if name in self._held:
                self._disk.remove(name)
                self._disk.sync()
                del self._held[name]
        return True

    def _has(self, file: StoredFile) -> tuple[dict[str, Held], int]:
        """Where the file's size so far is noted, and that size."""
        held = self._held.get(file.name)
        if held and held[0] == file.mark and file.name == segment_name(self.position.segment):
            return self._held, held[1]
        return self._fetched, self._fetched.get(file.name, (b"", 0))[1]

    def _fetch(self, database: Database, file: StoredFile, size: int) -> bool:
        noted, start = self._has(file)
        data = database.read(file, start, min(start + _READ_BYTES, size))
        if data:
            name = file.name if noted is self._held else file.name + UNFINISHED
            with contextlib.closing(
                self._disk.open(name) if start else self._disk.create(name)
            ) as to:
                to.write(start, [data])
                if noted is self._fetched and start + len(data) == size:
                    to.sync()
            noted[file.name] = file.mark, start + len(data)
            self.behind_bytes -= len(data)
        return bool(data)

    def _switch(self, wanted: dict[str, Held]) -> None:
        """In the leader's order: new segments, the checkpoint, and then the rest."""
        last = segment_name(self.position.segment)
        gone = sorted(self._held.keys() - wanted.keys())
        if not self._fetched and not gone:
            return
        if last in wanted and max(wanted.keys() - {CHECKPOINT}) > last:
            # Only the last segment is read through when the node starts.
            with contextlib.closing(self._disk.open(last)) as file:
                file.sync()
        for name in sorted(self._fetched, key=lambda name: (name <= last, name)):
            self._disk.rename(name + UNFINISHED, name)
            self._held[name] = self._fetched.pop(name)
        self._disk.sync()
        for name in gone:
            self._disk.remove(name)
            del self._held[name]
