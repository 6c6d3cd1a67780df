"""A folder in memory, so that a broker without a disk runs the same log as one with."""

import errno
import os
from collections.abc import Sequence

from leveret.storage.disk import File
from leveret.storage.worker import Loop, LoopWorker, Worker

# The memory alarm is what limits this disk.
_FREE_BYTES = 1 << 50


class MemoryFile:
    def __init__(self, path: str) -> None:
        self.path = path
        self._data = bytearray()

    def size(self) -> int:
        return len(self._data)

    def read(self, offset: int, length: int) -> bytes:
        with memoryview(self._data) as view:
            return bytes(view[offset : offset + length])

    def read_cached(self, offset: int, length: int) -> bytes | None:
        return self.read(offset, length) if offset + length <= len(self._data) else None

    def write(self, offset: int, pieces: Sequence[bytes]) -> None:
        for piece in pieces:
            self._data[offset : offset + len(piece)] = piece
            offset += len(piece)

    def allocate(self, size: int) -> None:
        """Setting memory aside would only waste it."""

    def truncate(self, size: int) -> None:
        del self._data[size:]

    def sync(self) -> None:
        pass

    def close(self) -> None:
        pass


class MemoryDisk:
    """The files outlive `close`, so a second broker can start from what the first one left."""

    def __init__(self) -> None:
        self._files: dict[str, MemoryFile] = {}

    def path(self, name: str) -> str:
        return f"memory:{name}"

    def names(self) -> list[str]:
        return list(self._files)

    def create(self, name: str) -> File:
        self._files[name] = MemoryFile(self.path(name))
        return self._files[name]

    def open(self, name: str) -> File:
        if name not in self._files:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.path(name))
        return self._files[name]

    def rename(self, old: str, new: str) -> None:
        self._files[new] = self._files.pop(old)
        self._files[new].path = self.path(new)

    def remove(self, name: str) -> None:
        self._files.pop(name, None)

    def sync(self) -> None:
        pass

    def free_bytes(self) -> int:
        return _FREE_BYTES

    def worker(self, loop: Loop, name: str) -> Worker:
        return LoopWorker(loop)

    def close(self) -> None:
        pass
