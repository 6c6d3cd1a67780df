"""Rewrites a sealed segment, in order, without its settled records. It runs on a worker."""

from typing import Final, final

from librt.strings import BytesWriter

from leveret.storage.disk import Disk, File, replacing
from leveret.storage.errors import DamageError
from leveret.storage.index import (
    ENTRY_SIZE,
    Entries,
    RunIndex,
    read_directory,
    read_entries,
    write_entry,
)
from leveret.storage.records import is_intact
from leveret.storage.runs import is_set
from leveret.storage.segments import (
    BATCH_HEADER_SIZE,
    SegmentWriter,
    open_segment,
    read_header,
    segment_name,
)

# The file is copied in stripes of 256 KiB. Compiled code keeps the interpreter lock from one system
# call to the next, and the event loop must not wait long for it.
_STRIPE_SHIFT: Final = 18


@final
class Kept:
    """A record that one lane at least still needs."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.lanes = 0
        self.new_offset = 0


# Kept records by stripe, and there by their old offset.
Stripes = dict[int, dict[int, Kept]]


def compact(disk: Disk, number: int, settled: dict[int, bytes]) -> None:
    """`settled` has the bitmap of each run that has live records, by base."""
    with open_segment(disk, number) as old, replacing(disk, segment_name(number)) as new:
        directory = read_directory(old)
        stripes: Stripes = {}
        for base, bitmap in settled.items():
            _mark(read_entries(old, directory[base]), bitmap, stripes)
        writer = SegmentWriter.start(new, number, read_header(old, number).first_batch, True)
        for stripe in sorted(stripes):
            _copy(old, writer, stripes[stripe])
        runs = []
        for base, bitmap in settled.items():
            listing = directory[base]
            runs.append(_reindex(base, listing.lane, read_entries(old, listing), bitmap, stripes))
        writer.write_index(runs)


def _mark(entries: Entries, settled: bytes, stripes: Stripes) -> None:
    for which in range(entries.count):
        if not is_set(settled, entries.slot(which)):
            offset = entries.offset(which)
            stripe = stripes.setdefault(offset >> _STRIPE_SHIFT, {})
            if offset not in stripe:
                stripe[offset] = Kept(entries.record_size(which))
            stripe[offset].lanes += 1


def _copy(old: File, writer: SegmentWriter, stripe: dict[int, Kept]) -> None:
    offsets = sorted(stripe)
    start = offsets[0]
    data = old.read(start, offsets[-1] + stripe[offsets[-1]].size - start)
    pieces = []
    new_offset: int = writer.end + BATCH_HEADER_SIZE
    for offset in offsets:
        kept = stripe[offset]
        if not is_intact(data, offset - start, kept.size):
            raise DamageError(old.path, offset, "the record fails its checksum")
        pieces.append(data[offset - start : offset - start + kept.size])
        kept.new_offset = new_offset
        new_offset += kept.size
    writer.write([b"".join(pieces)])


def _reindex(base: int, lane: int, entries: Entries, settled: bytes, stripes: Stripes) -> RunIndex:
    out = BytesWriter()
    share = 0
    for which in range(entries.count):
        slot = entries.slot(which)
        if not is_set(settled, slot):
            offset = entries.offset(which)
            kept = stripes[offset >> _STRIPE_SHIFT][offset]
            share += kept.size // kept.lanes + ENTRY_SIZE
            write_entry(
                out,
                slot,
                entries.persistent(which),
                kept.new_offset,
                kept.size,
                entries.body_size(which),
                entries.deadline(which),
            )
    return RunIndex(base, lane, share, out.getvalue())
