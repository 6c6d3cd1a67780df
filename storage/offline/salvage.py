"""Reads whatever is intact in a segment file, however damaged, for `check` and `repair`."""

import contextlib
import errno
import re
from collections.abc import Iterator
from typing import NamedTuple

from leveret.storage.disk import Disk, File, Readable
from leveret.storage.records import (
    PERSISTENT,
    SETTLE,
    SETTLE_SIZE,
    SHARE,
    TRANSIENT,
    is_intact,
    placement,
    placement_count,
    record_size,
)
from leveret.storage.segments import (
    BATCH_HEADER_SIZE,
    FORMAT_VERSION,
    HEADER_SIZE,
    MARKER_SIZE,
    Batch,
    Header,
    find_batch,
    read_batch,
)

PAGE = 4096
# A kind, and the top byte of a count of placements.
_POSSIBLE_APPEND = re.compile(b"[%c%c%c]\0" % (PERSISTENT, TRANSIENT, SHARE))
_MARKER_AT = HEADER_SIZE - 4 - MARKER_SIZE


class ForgivingFile:
    """A file for reading only, in which a page that the disk cannot read is all zeros."""

    def __init__(self, file: File) -> None:
        self.path = file.path
        self.unreadable: set[int] = set()  # The offsets of such pages.
        self._file = file
        self._size = file.size()

    def size(self) -> int:
        return self._size

    def read(self, offset: int, length: int) -> bytes:
        end = min(offset + length, self._size)
        pages = range(offset - offset % PAGE, end, PAGE)
        try:
            return self._file.read(offset, length)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
        if len(pages) <= 1:
            self.unreadable.add(pages.start)
            return bytes(max(end - offset, 0))
        parts = ((max(page, offset), min(page + PAGE, end)) for page in pages)
        return b"".join(self.read(start, stop - start) for start, stop in parts)


@contextlib.contextmanager
def open_forgiving(disk: Disk, name: str) -> Iterator[ForgivingFile]:
    with contextlib.closing(disk.open(name)) as file:
        yield ForgivingFile(file)


class Gap(NamedTuple):
    """Bytes that are no intact batch."""

    offset: int
    data: bytes


def stretches(file: Readable, header: Header) -> Iterator[Batch | Gap]:
    """All that follows the header, in order."""
    offset = HEADER_SIZE
    while offset < file.size():
        batch = read_batch(file, header, offset) or find_batch(file, header, offset)
        end = batch.offset if batch else file.size()
        if end > offset:
            yield Gap(offset, file.read(offset, end - offset))
        if not batch:
            return
        yield batch
        offset = batch.end


def guess_header(file: Readable, number: int, last: int) -> Header:
    """Stands in for a damaged header. What matters is the marker, which every batch repeats."""
    data = file.read(0, file.size())
    marker = data[_MARKER_AT : _MARKER_AT + MARKER_SIZE]
    header = Header(FORMAT_VERSION, False, last - number, number, 0, marker)
    if any(header.marker) and find_batch(file, header, HEADER_SIZE):
        return header
    at = HEADER_SIZE + BATCH_HEADER_SIZE
    while at < len(data):
        start = at - BATCH_HEADER_SIZE
        guess = header._replace(marker=data[start : start + MARKER_SIZE])
        if read_batch(file, guess, start):
            return guess
        at = _next_append(data, at + 1, header)
    # A marker that no batch has. One of zeros would be found all over unused space.
    return header._replace(marker=b"unknown!")


def gap_appends(gap: Gap, header: Header) -> Iterator[int]:
    """Where each intact append or share lies in a gap. Settles have no checksum to go by."""
    data = gap.data
    used = len(data.rstrip(b"\0"))
    at = BATCH_HEADER_SIZE
    while at < used:
        size = record_size(data, at)
        if data.startswith(header.marker, at):
            at += BATCH_HEADER_SIZE
        elif _is_append(data, at, header):
            yield at
            at += size
        elif size and _is_boundary(data, at + size, used, header):
            # Stepping over a damaged record keeps its body from posing as records.
            at += size
        else:
            at = _next_append(data, at + 1, header)


def _is_boundary(data: bytes, at: int, used: int, header: Header) -> bool:
    while at < used and data[at] == SETTLE:
        at += SETTLE_SIZE
    # The last bytes of a checksum may be zeros too.
    return (
        used <= at <= used + 4 or data.startswith(header.marker, at) or _is_append(data, at, header)
    )


def _is_append(data: bytes, at: int, header: Header) -> bool:
    size = record_size(data, at)
    return (
        size > SETTLE_SIZE
        and placement_count(data, at) > 0
        and header.holds(placement(data, at, 0)[1])
        and is_intact(data, at, size)
    )


def _next_append(data: bytes, at: int, header: Header) -> int:
    """The first intact append or share from `at` on, or else the end."""
    starts = (match.start() for match in _POSSIBLE_APPEND.finditer(data, at))
    return next((start for start in starts if _is_append(data, start, header)), len(data))
