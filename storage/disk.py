"""The few file operations that the log needs, and the real folder that provides them."""

import contextlib
import errno
import fcntl
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from leveret.storage.errors import StorageError, SyncError
from leveret.storage.worker import Loop, ThreadWorker, Worker

UNFINISHED = ".new"
RESERVE = "reserve"  # A file that only holds space, to be given up when the disk is full.
MEMBERSHIP = "cluster"  # In a folder that is a member of one.
BACKUP = "backup"  # In a backup, until a broker opens it.
PARTIAL_BACKUP = "backup-incomplete"

_PIECES_PER_WRITE = 512
# Only Linux has it, and not a Python that was built for old systems, as conda-forge's is.
_NO_WAIT: int | None = getattr(os, "RWF_NOWAIT", None)


class Readable(Protocol):
    path: str

    def size(self) -> int: ...

    def read(self, offset: int, length: int) -> bytes:
        """Fewer bytes than asked for only at the end of the file."""


class File(Readable, Protocol):
    def read_cached(self, offset: int, length: int) -> bytes | None:
        """None unless all of it can be had without waiting for the disk."""

    def write(self, offset: int, pieces: Sequence[bytes]) -> None: ...

    def allocate(self, size: int) -> None:
        """Set space aside up to `size`, if the disk can. It reads as zeros."""

    def truncate(self, size: int) -> None: ...

    def sync(self) -> None:
        """Raises SyncError."""

    def close(self) -> None: ...


class Disk(Protocol):
    """A flat folder. A change of names is durable only after `sync`."""

    def path(self, name: str) -> str: ...

    def names(self) -> list[str]: ...

    def create(self, name: str) -> File: ...

    def open(self, name: str) -> File: ...

    def rename(self, old: str, new: str) -> None: ...

    def remove(self, name: str) -> None:
        """A missing file is not an error."""

    def sync(self) -> None: ...

    def free_bytes(self) -> int: ...

    def worker(self, loop: Loop, name: str) -> Worker: ...

    def close(self) -> None: ...


@contextlib.contextmanager
def replacing(disk: Disk, name: str) -> Iterator[File]:
    """Write a file so that a crash leaves either all of it, or what had the name before."""
    try:
        with contextlib.closing(disk.create(name + UNFINISHED)) as file:
            yield file
            file.sync()
        disk.rename(name + UNFINISHED, name)
    except Exception:
        disk.remove(name + UNFINISHED)
        raise
    disk.sync()


def _sync(descriptor: int, path: str, call: Callable[[int], None]) -> None:
    try:
        call(descriptor)
    except OSError as error:
        raise SyncError(path, error) from error


if sys.platform == "darwin":

    def _sync_data(descriptor: int) -> None:
        # Plain fsync stops at the drive's cache there.
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)

    def _allocate(descriptor: int, offset: int, length: int) -> None:
        os.pwrite(descriptor, bytes(length), offset)

else:
    _sync_data = os.fdatasync
    _allocate = os.posix_fallocate


class LocalFile:
    def __init__(self, path: str, flags: int) -> None:
        self.path = path
        self.descriptor = os.open(path, flags, 0o600)

    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def read(self, offset: int, length: int) -> bytes:
        try:
            data = os.pread(self.descriptor, length, offset)
        except OSError as error:
            error.filename = self.path
            raise
        if 0 < len(data) < length:
            data += self.read(offset + len(data), length - len(data))
        return data

    def read_cached(self, offset: int, length: int) -> bytes | None:
        if _NO_WAIT is None:
            return None
        buffer = bytearray(length)
        try:
            size = os.preadv(self.descriptor, (buffer,), offset, _NO_WAIT)
        except OSError:  # Some file systems cannot tell. A real fault shows again in `read`.
            return None
        return bytes(buffer) if size == length else None

    def write(self, offset: int, pieces: Sequence[bytes]) -> None:
        for first in range(0, len(pieces), _PIECES_PER_WRITE):
            group = pieces[first : first + _PIECES_PER_WRITE]
            size = sum(map(len, group))
            try:
                written = os.pwritev(self.descriptor, group, offset)
            except OSError as error:
                error.filename = self.path
                raise
            if written < size:
                self.write(offset + written, [b"".join(group)[written:]])
            offset += size

    def allocate(self, size: int) -> None:
        if size > (present := self.size()):
            try:
                _allocate(self.descriptor, present, size - present)
            except OSError as error:
                # Some file systems cannot, and the log works without.
                if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                    raise

    def truncate(self, size: int) -> None:
        os.ftruncate(self.descriptor, size)

    def sync(self) -> None:
        _sync(self.descriptor, self.path, _sync_data)

    def close(self) -> None:
        os.close(self.descriptor)


class LocalDisk:
    """A data folder, created if need be, and locked against other processes until `close`."""

    def __init__(self, folder: Path, read_only: bool = False) -> None:
        self.folder = folder = folder.absolute()
        self._access = os.O_RDONLY if read_only else os.O_RDWR
        try:
            if not read_only:
                self._make_folder()
            self._descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise StorageError(f"cannot use data folder {folder}: {error.strerror}") from error
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(self._descriptor)
            locked = isinstance(error, BlockingIOError)
            raise StorageError(
                f"data folder {folder} is locked by another Leveret"
                if locked
                else f"cannot lock data folder {folder}: {error.strerror}"
            ) from error

    def _make_folder(self) -> None:
        missing = [path for path in (self.folder, *self.folder.parents) if not path.exists()]
        for path in reversed(missing):
            path.mkdir(mode=0o700, exist_ok=True)
            # A power cut must not take the whole folder with it.
            with contextlib.closing(LocalFile(str(path.parent), os.O_RDONLY)) as parent:
                parent.sync()
        # A folder that holds other things keeps its mode; our files are private anyway.
        status = self.folder.stat()
        if not os.listdir(self.folder) and status.st_uid == os.geteuid():
            self.folder.chmod(status.st_mode & 0o700)

    def path(self, name: str) -> str:
        return str(self.folder / name)

    def names(self) -> list[str]:
        return os.listdir(self.folder)

    def create(self, name: str) -> File:
        file = LocalFile(self.path(name), os.O_RDWR | os.O_CREAT | os.O_TRUNC)
        # After `sudo leveret storage repair`, the broker's own user must still be able to open it.
        if os.geteuid() == 0 and (folder := os.fstat(self._descriptor)).st_uid != 0:
            with contextlib.suppress(PermissionError):
                os.fchown(file.descriptor, folder.st_uid, folder.st_gid)
        return file

    def open(self, name: str) -> File:
        return LocalFile(self.path(name), self._access)

    def rename(self, old: str, new: str) -> None:
        os.rename(self.path(old), self.path(new))

    def remove(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)

    def sync(self) -> None:
        _sync(self._descriptor, str(self.folder), os.fsync)

    def free_bytes(self) -> int:
        status = os.fstatvfs(self._descriptor)
        return status.f_bavail * status.f_frsize

    def worker(self, loop: Loop, name: str) -> Worker:
        return ThreadWorker(loop, name)

    def close(self) -> None:
        os.close(self._descriptor)
