"""Reads whatever is intact in a segment file, however damaged, for `check` and `repair`."""

import contextlib
import errno
from collections.abc import Iterator
from typing import NamedTuple

from leveret.storage.disk import Disk, File, Readable
from leveret.storage.errors import DamageError
from leveret.storage.records import SETTLE, SETTLE_SIZE, is_intact, placement, record_size
from leveret.storage.runs import SEGMENT_SHIFT
from leveret.storage.segments import (
    BATCH_HEADER_SIZE,
    HEADER_SIZE,
    MARKER_SIZE,
    Batch,
    Header,
    find_batch,
    read_batch,
)

PAGE = 4096
# Where an append has its first position, whose top four bytes are the segment's number.
_POSITION_AT = 37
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


def guess_header(file: Readable, number: int) -> Header:
    """Stands in for a damaged header. What matters is the marker, which every batch repeats."""
    data = file.read(0, file.size())
    header = Header(False, number, 0, data[_MARKER_AT : _MARKER_AT + MARKER_SIZE])
    if any(header.marker) and find_batch(file, header, HEADER_SIZE):
        return header
    at = HEADER_SIZE + BATCH_HEADER_SIZE
    while at < len(data):
        start = at - BATCH_HEADER_SIZE
        guess = header._replace(marker=data[start : start + MARKER_SIZE])
        if read_batch(file, guess, start):
            return guess
        at = _next_append(data, at + 1, number)
    # No batch has this one, and a marker of zeros would be found all over unused space.
    return header._replace(marker=b"unknown!")


def batch_records(path: str, batch: Batch) -> Iterator[tuple[int, int]]:
    """Where each record lies in the payload, and its size."""
    at = 0
    while at < len(batch.payload):
        size = record_size(batch.payload, at)
        if not size:
            raise DamageError(path, batch.payload_offset + at, "the record is malformed")
        yield at, size
        at += size


def gap_appends(gap: Gap, header: Header) -> Iterator[tuple[int, int]]:
    """Where each intact append lies in a gap, and its size. Settles have no checksum to go by."""
    data = gap.data
    used = len(data.rstrip(b"\0"))
    at = BATCH_HEADER_SIZE
    while at < used:
        size = record_size(data, at)
        if data.startswith(header.marker, at):
            at += BATCH_HEADER_SIZE
        elif _is_append(data, at, header.number):
            yield at, size
            at += size
        elif size and _is_boundary(data, at + size, used, header):
            # Stepping over a damaged record keeps its body from posing as records.
            at += size
        else:
            at = _next_append(data, at + 1, header.number)


def _is_boundary(data: bytes, at: int, used: int, header: Header) -> bool:
    while at < used and data[at] == SETTLE:
        at += SETTLE_SIZE
    # The last bytes of a checksum may be zeros too.
    return (
        used <= at <= used + 4
        or data.startswith(header.marker, at)
        or _is_append(data, at, header.number)
    )


def _is_append(data: bytes, at: int, number: int) -> bool:
    return (
        record_size(data, at) > _POSITION_AT + 8
        and placement(data, at, 0)[1] >> SEGMENT_SHIFT == number
        and is_intact(data, at, record_size(data, at))
    )


def _next_append(data: bytes, at: int, number: int) -> int:
    """The first intact append from `at` on, or else the end."""
    found = at + _POSITION_AT - 1
    while (found := data.find(number.to_bytes(4), found + 1)) >= 0:
        if _is_append(data, found - _POSITION_AT, number):
            return found - _POSITION_AT
    return len(data)
