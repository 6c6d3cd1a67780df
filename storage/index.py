"""The index that ends a sealed segment. It can be rebuilt from the segment's records.

    index       kind u8 (4) | entries of each run | directory | directory size u32 | its CRC-32 u32
    entry       slot u16 | persistent u8 | offset u64 | record size u32 | body size u32
                | deadline i64
    directory   for each run: base u64 | lane u64 | offset of its entries u64 | entries u16
                | their CRC-32 u32 | body bytes u64 | share of the file u64 | earliest deadline i64
                | has transient records u8

A run's entries are in slot order. Slots that were settled when the file was written may be absent.
"""

from typing import Final, NamedTuple, final
from zlib import crc32

from librt.strings import (
    BytesWriter,
    read_i64_be,
    read_u16_be,
    read_u32_be,
    write_i64_be,
    write_u16_be,
    write_u32_be,
)
from mypy_extensions import mypyc_attr

from leveret.storage.disk import Readable
from leveret.storage.errors import DamageError
from leveret.storage.records import INDEX, NEVER

ENTRY_SIZE: Final = 27
_LISTING_SIZE: Final = 55
_FOOTER_SIZE: Final = 8


def write_entry(
    out: BytesWriter,
    slot: int,
    persistent: bool,
    offset: int,
    record_size: int,
    body_size: int,
    deadline: int,
) -> None:
    write_u16_be(out, slot)
    out.append(1 if persistent else 0)
    write_i64_be(out, offset)
    write_u32_be(out, record_size)
    write_u32_be(out, body_size)
    write_i64_be(out, deadline)


@final
@mypyc_attr(acyclic=True)
class Entries:
    """One run's index entries, by their number."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.count = len(data) // ENTRY_SIZE

    def slot(self, which: int) -> int:
        return int(read_u16_be(self.data, which * ENTRY_SIZE))

    def persistent(self, which: int) -> bool:
        return self.data[which * ENTRY_SIZE + 2] == 1

    def offset(self, which: int) -> int:
        return int(read_i64_be(self.data, which * ENTRY_SIZE + 3))

    def record_size(self, which: int) -> int:
        return int(read_u32_be(self.data, which * ENTRY_SIZE + 11))

    def body_size(self, which: int) -> int:
        return int(read_u32_be(self.data, which * ENTRY_SIZE + 15))

    def deadline(self, which: int) -> int:
        return int(read_i64_be(self.data, which * ENTRY_SIZE + 19))

    def find(self, slot: int) -> int:
        """The number of a slot's entry, or -1."""
        if slot < self.count and self.slot(slot) == slot:
            return slot
        low = 0
        high = self.count
        while low < high:
            middle = (low + high) >> 1
            if self.slot(middle) < slot:
                low = middle + 1
            else:
                high = middle
        return low if low < self.count and self.slot(low) == slot else -1


class RunIndex(NamedTuple):
    """What `encode_index` needs to know of a run."""

    base: int
    lane: int
    file_share: int
    entries: bytes


@final
@mypyc_attr(acyclic=True)
class Listing:
    """A run's line in the directory."""

    def __init__(self, data: bytes, at: int) -> None:
        self.base = int(read_i64_be(data, at))
        self.lane = int(read_i64_be(data, at + 8))
        self.offset = int(read_i64_be(data, at + 16))
        self.count = int(read_u16_be(data, at + 24))
        self.checksum = int(read_u32_be(data, at + 26))
        self.body_bytes = int(read_i64_be(data, at + 30))
        self.file_share = int(read_i64_be(data, at + 38))
        self.earliest = int(read_i64_be(data, at + 46))
        self.has_transient = data[at + 54] == 1


def encode_index(runs: list[RunIndex], offset: int) -> list[bytes]:
    """The payload of the sealing batch, which will lie at `offset` in the file."""
    pieces = [bytes([INDEX])]
    offset += 1
    out = BytesWriter()
    for run in runs:
        entries = Entries(run.entries)
        body_bytes = 0
        earliest = NEVER
        has_transient = False
        for which in range(entries.count):
            body_bytes += entries.body_size(which)
            earliest = min(earliest, entries.deadline(which))
            has_transient = has_transient or not entries.persistent(which)
        write_i64_be(out, run.base)
        write_i64_be(out, run.lane)
        write_i64_be(out, offset)
        write_u16_be(out, entries.count)
        write_u32_be(out, crc32(run.entries))
        write_i64_be(out, body_bytes)
        write_i64_be(out, run.file_share)
        write_i64_be(out, earliest)
        out.append(1 if has_transient else 0)
        pieces.append(run.entries)
        offset += len(run.entries)
    directory = out.getvalue()
    write_u32_be(out, len(directory))
    write_u32_be(out, crc32(directory))
    pieces.append(out.getvalue())
    return pieces


def read_directory(file: Readable) -> dict[int, Listing]:
    """A sealed segment's runs, by base."""
    end = file.size() - _FOOTER_SIZE
    footer = file.read(max(end, 0), _FOOTER_SIZE)
    size = int(read_u32_be(footer, 0)) if end >= 0 else 0
    if size > end or size % _LISTING_SIZE:
        raise DamageError(file.path, max(end, 0), "the file does not end in an index")
    data = file.read(end - size, size)
    if crc32(data) != int(read_u32_be(footer, 4)):
        raise DamageError(file.path, end - size, "the index fails its checksum")
    listings = [Listing(data, at) for at in range(0, size, _LISTING_SIZE)]
    return {listing.base: listing for listing in listings}


def read_entries(file: Readable, listing: Listing) -> Entries:
    data = file.read(listing.offset, listing.count * ENTRY_SIZE)
    if crc32(data) != listing.checksum:
        raise DamageError(file.path, listing.offset, "the index fails its checksum")
    return Entries(data)
