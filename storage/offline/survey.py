"""Verifies one segment file, and lists what it still holds.

Sets of slots are integers with a bit for each slot, kept by the base of their run.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from leveret.storage.disk import Disk
from leveret.storage.errors import DamageError
from leveret.storage.index import read_directory, read_entries
from leveret.storage.offline.salvage import (
    PAGE,
    ForgivingFile,
    Gap,
    batch_records,
    gap_appends,
    guess_header,
    open_forgiving,
    stretches,
)
from leveret.storage.records import (
    PERSISTENT,
    SETTLE,
    placement,
    placement_count,
    settled_range,
)
from leveret.storage.runs import RUN_SLOTS, SEGMENT_SHIFT, SLOT_MASK
from leveret.storage.segments import HEADER_SIZE, Batch, Header, read_header, segment_name

Slots = dict[int, int]


class Extent(NamedTuple):
    offset: int
    size: int


@dataclass
class Survey:
    number: int
    size: int = 0
    damage: list[DamageError] = field(default_factory=list)
    sealed: bool = False
    torn_at: int | None = None
    next_batch: int = 1
    lanes: dict[int, int] = field(default_factory=dict)  # By base.
    intact: Slots = field(default_factory=dict)  # Persistent records that can be read.
    written: Slots = field(default_factory=dict)  # Those, and any known to have been there.
    transient: Slots = field(default_factory=dict)
    settled: Slots = field(default_factory=dict)  # By this segment's settles, in any segment.
    # Whether batches were lost, and whether an index still tells which appends they held.
    has_gaps: bool = False
    has_index: bool = False


def slots_in(slots: int) -> Iterator[int]:
    return (slot for slot in range(slots.bit_length()) if slots >> slot & 1)


class Surveyor:
    """`extents` has each intact append, by base and slot. It is too much to keep for all files."""

    def __init__(self, file: ForgivingFile, number: int, is_last: bool) -> None:
        self.survey = Survey(number, file.size())
        self.extents: dict[int, dict[int, Extent]] = defaultdict(dict)
        self._file = file
        self._is_last = is_last
        try:
            header = read_header(file, number)
        except DamageError as damage:
            self.survey.damage.append(damage)
            header = guess_header(file, number)
        self._walk(header)
        self._compare_index(header)
        for offset in sorted(file.unreadable):
            if offset - PAGE not in file.unreadable:
                self._damaged(offset, "the disk cannot read it")

    def _damaged(self, offset: int, problem: str) -> None:
        self.survey.damage.append(DamageError(self._file.path, offset, problem))

    def _walk(self, header: Header) -> None:
        survey = self.survey
        survey.next_batch = header.first_batch
        in_step = not survey.damage
        end = HEADER_SIZE
        for stretch in stretches(self._file, header):
            if isinstance(stretch, Gap):
                self._gap(stretch, header)
                in_step = False
                continue
            if in_step and stretch.number != survey.next_batch:
                self._damaged(stretch.offset, "the batch is out of sequence")
                survey.has_gaps = True
            in_step = True
            end = stretch.end
            survey.next_batch = stretch.number + 1
            if stretch.seals:
                survey.sealed = True
            else:
                self._batch(stretch)
        if not survey.sealed and not self._is_last and end == survey.size:
            self._damaged(end, "the file does not end in an index")
            survey.has_gaps = True
        survey.has_gaps |= survey.size < HEADER_SIZE

    def _gap(self, gap: Gap, header: Header) -> None:
        survey = self.survey
        is_tail = self._is_last and gap.offset + len(gap.data) == survey.size
        if is_tail and gap.data == bytes(len(gap.data)):
            return
        # Without its header, a file cannot show that no intact batch follows.
        if is_tail and (header.first_batch or gap.offset > HEADER_SIZE):
            survey.torn_at = gap.offset
            return
        self._damaged(gap.offset, "the batch fails its checksum")
        survey.has_gaps |= not survey.sealed
        for at, size in gap_appends(gap, header):
            self._append(gap.data, at, Extent(gap.offset + at, size))

    def _batch(self, batch: Batch) -> None:
        data = batch.payload
        try:
            for at, size in batch_records(self._file.path, batch):
                if data[at] == SETTLE:
                    self._settle(*settled_range(data, at))
                else:
                    self._append(data, at, Extent(batch.payload_offset + at, size))
        except DamageError as damage:
            self.survey.damage.append(damage)
            self.survey.has_gaps = True

    def _settle(self, position: int, count: int) -> None:
        while count:
            within_run = min(count, RUN_SLOTS - (position & SLOT_MASK))
            _add(self.survey.settled, position, (1 << within_run) - 1)
            position += within_run
            count -= within_run

    def _append(self, data: bytes, at: int, extent: Extent) -> None:
        survey = self.survey
        for which in range(placement_count(data, at)):
            lane, position = placement(data, at, which)
            base = position & ~SLOT_MASK
            if base >> SEGMENT_SHIFT == survey.number:
                if survey.lanes.setdefault(base, lane) == lane:
                    self.extents[base][position & SLOT_MASK] = extent
                    _add(survey.intact if data[at] == PERSISTENT else survey.transient, position)
            elif not survey.damage:
                self._damaged(extent.offset, "the record is out of place")

    def _compare_index(self, header: Header) -> None:
        """An index tells what is missing, and which of a shared record's lanes still need it."""
        survey = self.survey
        for base in survey.lanes:
            survey.written[base] = survey.intact.get(base, 0)
            if survey.has_gaps and not header.compacted:
                # Slots are used in turn, so all before the last one found were there.
                used = (1 << max(self.extents[base]) + 1) - 1
                survey.written[base] = used & ~survey.transient.get(base, 0)
        # Recovery reads the last segment's batches, and makes its index again.
        if self._is_last and not survey.sealed:
            return
        try:
            directory = read_directory(self._file)
        except DamageError as damage:
            if not survey.damage and not self._is_last:
                survey.damage.append(damage)
            return
        # Zeros look like the end of an empty index.
        if not directory and not survey.sealed:
            return
        if any(base >> SEGMENT_SHIFT != survey.number for base in directory):
            return
        survey.has_index = True
        survey.written = {base: survey.written.get(base, 0) for base in directory}
        for base, listing in directory.items():
            survey.lanes[base] = listing.lane
            try:
                entries = read_entries(self._file, listing)
            except DamageError:
                # The batch that holds them has been reported.
                survey.has_index = False
                continue
            survey.written[base] = 0
            for which in range(entries.count):
                slot, offset = entries.slot(which), entries.offset(which)
                _add(survey.written if entries.persistent(which) else survey.transient, base + slot)
                if self.extents[base].get(slot) != (offset, entries.record_size(which)):
                    survey.intact[base] = survey.intact.get(base, 0) & ~(1 << slot)
                    if not survey.damage:
                        self._damaged(offset, "the index names a record that is not there")
        survey.intact = {
            base: survey.intact.get(base, 0) & slots for base, slots in survey.written.items()
        }


def _add(slots: Slots, position: int, bits: int = 1) -> None:
    base = position & ~SLOT_MASK
    slots[base] = slots.get(base, 0) | bits << (position & SLOT_MASK)


def survey_segment(disk: Disk, number: int, is_last: bool) -> Survey:
    with open_forgiving(disk, segment_name(number)) as file:
        return Surveyor(file, number, is_last).survey
