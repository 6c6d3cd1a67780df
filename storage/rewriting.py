"""Writes a sealed segment anew with only live records: for compaction, merging and repair."""

from typing import Final, final

from librt.strings import BytesWriter, read_i64_be, read_u32_be, write_i64_be, write_u32_be

from leveret.storage.disk import Disk, File, Readable, replacing
from leveret.storage.errors import DamageError
from leveret.storage.index import Directory, IndexSource
from leveret.storage.records import BatchBuilder, Record, append_size, is_intact
from leveret.storage.runs import SLOT_MASK, Run, is_set, open_run
from leveret.storage.segments import (
    BATCH_HEADER_SIZE,
    SegmentWriter,
    open_segment,
    read_header,
    segment_name,
)

# A file is copied in stripes of 256 KiB. Compiled code keeps the interpreter lock from one system
# call to the next, and the event loop must not wait long for it.
_STRIPE_SHIFT: Final = 18
# What is to be kept: offset in its stripe u32 | record size u32 | lane u64 | position u64
_KEPT_SIZE: Final = 24


@final
class Rewriter:
    """For each old file in turn, `keep` what is live in it and then `copy`. End with `finish`."""

    def __init__(self, new: File, number: int, last: int, first_batch: int) -> None:
        self._writer = SegmentWriter.start(new, number, last, first_batch, True)
        self._builder = BatchBuilder()
        self._runs: dict[int, Run] = {}
        self._stripes: dict[int, BytesWriter] = {}

    def keep(self, lane: int, position: int, offset: int, size: int) -> None:
        number = offset >> _STRIPE_SHIFT
        kept = self._stripes.get(number)
        if kept is None:
            kept = self._stripes[number] = BytesWriter()
        write_u32_be(kept, offset - (number << _STRIPE_SHIFT))
        write_u32_be(kept, size)
        write_i64_be(kept, lane)
        write_i64_be(kept, position)

    def copy(self, old: Readable) -> None:
        for number in sorted(self._stripes):
            kept = self._stripes.pop(number).getvalue()
            places: dict[int, list[int]] = {}  # Where `kept` has each record, by its offset.
            for at in range(0, len(kept), _KEPT_SIZE):
                offset = (number << _STRIPE_SHIFT) + int(read_u32_be(kept, at))
                places.setdefault(offset, []).append(at)
            start, last = min(places), max(places)
            data = old.read(start, last + int(read_u32_be(kept, places[last][0] + 4)) - start)
            for offset in sorted(places):
                size = int(read_u32_be(kept, places[offset][0] + 4))
                if not is_intact(data, offset - start, size):
                    raise DamageError(old.path, offset, "the record fails its checksum")
                self._add(Record(0, data, offset - start), kept, places[offset])
            payload = self._builder.take()
            self._writer.write(payload.pieces, payload.digest)

    def _add(self, record: Record, kept: bytes, places: list[int]) -> None:
        envelope, body, persistent = record.envelope, record.body, record.persistent
        stored_at, deadline = record.stored_at, record.deadline
        count = len(places)
        size = append_size(count, len(envelope), len(body))
        offset: int = self._writer.end + BATCH_HEADER_SIZE
        offset += self._builder.begin(count, envelope, body, stored_at, deadline, persistent)
        last: Run | None = None
        for at in places:
            lane, position = int(read_i64_be(kept, at + 8)), int(read_i64_be(kept, at + 16))
            base, slot = position & ~SLOT_MASK, position & SLOT_MASK
            run = self._runs.get(base)
            if run is None:
                run = self._runs[base] = open_run(base, lane)
            run.add(slot, offset, size, count, len(body), stored_at, deadline, persistent, last)
            last = run
            self._builder.place(lane, position)
        self._builder.finish(envelope, body)

    def finish(self) -> tuple[int, dict[int, Run]]:
        """The new file's size, and its runs by base."""
        self._writer.write_index([self._runs[base] for base in sorted(self._runs)])
        return self._writer.end, self._runs


def compact(
    disk: Disk, last: int, settled: dict[int, dict[int, bytes]]
) -> tuple[int, dict[int, Run]]:
    """Merge segments under the name of the first. It runs on a worker.

    `settled` has, by segment number and base, the bitmap of each run that has live records.
    """
    first = min(settled)
    with open_segment(disk, first) as file:
        first_batch = read_header(file, first).first_batch
    with replacing(disk, segment_name(first)) as new:
        rewriter = Rewriter(new, first, last, first_batch)
        for number, bitmaps in settled.items():
            with open_segment(disk, number) as old:
                _keep_live(rewriter, old, bitmaps)
                rewriter.copy(old)
        return rewriter.finish()


def _keep_live(rewriter: Rewriter, old: File, bitmaps: dict[int, bytes]) -> None:
    directory = Directory(old)
    for base, bitmap in bitmaps.items():
        listed = directory.runs[base]
        index = IndexSource(listed, directory.dated).read(old)
        for row in range(index.count):
            slot = index.slot(row)
            if not is_set(bitmap, slot):
                rewriter.keep(listed.lane, base + slot, index.offset(row), index.record_size(row))
