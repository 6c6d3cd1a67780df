"""A disk that misbehaves by seed, within this model:

- A synced write stays. After a power cut each sector of an unsynced write is old or new, in any
  combination and order; a write may stop at any byte; and space that a file grew by may hold noise.
- Creating, renaming and removing are each atomic, but until the folder is synced any of them may
  be forgotten.
- A sync that fails drops unsynced writes for good. They stay readable until the power is cut, and
  the next sync succeeds.
- A read or a write may fail with EIO, and a write with ENOSPC, perhaps half done.
"""

import errno
import os

from leveret.storage.errors import SyncError
from tests.crash.loop import Crash, VirtualWorker

SECTOR = 64
PLENTY = 1 << 40
# Setting megabytes aside for each tiny segment would only slow the simulation.
_MOST_ALLOCATED = 512
# A rare long stall lets one worker get far ahead of another.
_LATENCIES = [0, 0.0001, 0.001, 0.001, 0.01, 0.04] * 8 + [1.5]


def _error(code, path):
    return OSError(code, os.strerror(code), path)


def _write(data, offset, new):
    data.extend(bytes(max(offset - len(data), 0)))
    data[offset : offset + len(new)] = new


def _apply(data, offset, new):
    """A change is an offset and bytes, or a new size and None."""
    if new is None:
        _write(data, offset, b"")
        del data[offset:]
    else:
        _write(data, offset, new)


class Inode:
    def __init__(self, data=b""):
        self.cached = bytearray(data)
        self.stored = bytearray(data)
        self.unsynced = []

    def change(self, offset, new):
        _apply(self.cached, offset, new)
        self.unsynced.append((offset, new))

    def flush(self):
        for change in self.unsynced:
            _apply(self.stored, *change)
        self.unsynced = []

    def flush_some(self, random):
        survival = random.choice([0, 0.5, 0.9, 1])
        if random.random() < 0.3:
            random.shuffle(self.unsynced)
        for change in self.unsynced:
            offset, new = change
            if new is None:
                if random.random() < survival:
                    _apply(self.stored, offset, None)
                continue
            if change is self.unsynced[-1] and random.random() < 0.5:
                new = new[: random.randint(0, len(new))]
            for start in range(-(offset % SECTOR), len(new), SECTOR):
                at = offset + max(start, 0)
                sector = new[max(start, 0) : start + SECTOR]
                if random.random() < survival:
                    _write(self.stored, at, sector)
                elif at >= len(self.stored) and random.random() < 0.1:
                    _write(self.stored, at, random.randbytes(len(sector)))
        self.unsynced = []


class SimulatedFile:
    def __init__(self, disk, name, inode):
        self.path = disk.path(name)
        self._disk = disk
        self._inode = inode
        disk.open_files += 1

    def size(self):
        return len(self._inode.cached)

    def read(self, offset, length):
        if self._disk.step("read", self.path):
            raise _error(errno.EIO, self.path)
        self._disk.bytes_read += length
        return bytes(self._inode.cached[offset : offset + length])

    def read_cached(self, offset, length):
        if offset + length > self.size() or self._disk.random.random() >= self._disk.cache_hits:
            return None
        self._disk.bytes_read += length
        return bytes(self._inode.cached[offset : offset + length])

    def write(self, offset, pieces):
        data = b"".join(pieces)
        if self._disk.step("write", self.path):
            self._inode.change(offset, data[: self._disk.random.randint(0, len(data))])
            raise _error(errno.EIO, self.path)
        fits = max(self.size() + self._disk.room - offset, 0)
        self._change(offset, data[:fits])
        if fits < len(data):
            self._disk.seen.add("ENOSPC")
            raise _error(errno.ENOSPC, self.path)

    def allocate(self, size):
        self._disk.step("allocate", self.path)
        growth = min(size - self.size(), _MOST_ALLOCATED)
        if growth > self._disk.room:
            raise _error(errno.ENOSPC, self.path)
        if growth > 0:
            self._change(self.size() + growth, None)

    def truncate(self, size):
        self._disk.step("truncate", self.path)
        self._change(size, None)

    def _change(self, offset, new):
        before = self.size()
        self._inode.change(offset, new)
        self._disk.room -= self.size() - before

    def sync(self):
        if self._disk.step("sync", self.path):
            self._inode.flush_some(self._disk.random)
            raise SyncError(self.path, _error(errno.EIO, self.path))
        if not self._disk.ignores_sync(self.path):
            self._inode.flush()

    def close(self):
        self._disk.open_files -= 1
        self._inode = None


class SimulatedDisk:
    """`ignores_sync(path)` makes a sync do nothing, as if the code had left it out."""

    def __init__(self, random, files=None, ignores_sync=lambda path: False):
        self.random = random
        self.ignores_sync = ignores_sync
        self.room = PLENTY
        self.open_files = 0
        self.bytes_read = 0
        self.cache_hits = 0.0  # The chance that a read need not wait.
        self.latency = lambda: random.choice(_LATENCIES)
        self.seen = set()  # The faults that struck, and where.
        self._names = {name: Inode(data) for name, data in (files or {}).items()}
        self._stored_names = dict(self._names)
        self._unsynced = []  # Each maps names to their new inodes, or to None.
        self._dead = False
        self.disarm()

    def arm(self, fault, after, only=lambda operation, path: True):
        """Strike with "crash" or "EIO" once `after` operations of those chosen have passed."""
        self._fault, self._countdown, self._only = fault, after, only

    def disarm(self):
        self._fault = None

    def step(self, operation, path):
        """Count an operation, and return whether it is to fail."""
        if self._dead:
            raise Crash
        if not self._fault or not self._only(operation, path):
            return False
        if self._fault == "EIO" and operation not in ("read", "write", "sync"):
            return False
        self._countdown -= 1
        if self._countdown >= 0:
            return False
        fault, self._fault = self._fault, None
        self.seen.add(f"{fault} in {operation} of {path.rpartition('/')[2].lstrip('0123456789.')}")
        if fault == "crash":
            self._dead = True
            raise Crash
        return True

    def restart_process(self):
        """The kernel lives on, and with it all that is unsynced."""
        self._dead = False
        self.open_files = 0
        self.disarm()

    def cut_power(self):
        self.restart_process()
        survival = self.random.choice([0, 0.5, 0.5, 1])
        self._store_names([each for each in self._unsynced if self.random.random() < survival])
        self._names = dict(self._stored_names)
        for inode in self._names.values():
            inode.flush_some(self.random)
            inode.cached = bytearray(inode.stored)

    def _store_names(self, changes):
        for change in changes:
            self._stored_names = _renamed(self._stored_names, change)
        self._unsynced = []

    def _change_names(self, change):
        self._names = _renamed(self._names, change)
        self._unsynced.append(change)

    def contents(self):
        return {name: bytes(inode.cached) for name, inode in self._names.items()}

    def stored_contents(self):
        """What the harshest power cut would leave."""
        return {name: bytes(inode.stored) for name, inode in self._stored_names.items()}

    def path(self, name):
        return f"/simulated/{name}"

    def names(self):
        return list(self._names)

    def create(self, name):
        self.step("create", name)
        self._change_names({name: Inode()})
        return SimulatedFile(self, name, self._names[name])

    def open(self, name):
        self.step("open", name)
        if name not in self._names:
            raise _error(errno.ENOENT, self.path(name))
        return SimulatedFile(self, name, self._names[name])

    def rename(self, old, new):
        self.step("rename", old)
        if new in self._names:
            self.room += len(self._names[new].cached)
            if new.endswith(".segment"):
                self.seen.add("compaction")
        self._change_names({old: None, new: self._names[old]})

    def remove(self, name):
        self.step("remove", name)
        if name in self._names:
            self.room += len(self._names[name].cached)
            self._change_names({name: None})

    def sync(self):
        if self.step("sync", "folder"):
            raise SyncError("folder", _error(errno.EIO, "folder"))
        if not self.ignores_sync("folder"):
            self._store_names(self._unsynced)

    def free_bytes(self):
        return self.room

    def calm_down(self):
        """No more faults, and no stalls, a few of which in a row outlast a leader's lease."""
        self.disarm()
        self.latency = lambda: 0.002

    def worker(self, loop, name):
        return VirtualWorker(loop, lambda: self.latency())

    def close(self):
        pass


def _renamed(names, change):
    return {name: inode for name, inode in (names | change).items() if inode}
