"""Verifies one segment file, and lists what it still holds.

Sets of slots are integers with a bit for each slot, kept by the base of their run.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from leveret.storage.disk import Disk
from leveret.storage.errors import DamageError
from leveret.storage.index import Directory, IndexSource
from leveret.storage.offline.salvage import (
    PAGE,
    ForgivingFile,
    Gap,
    gap_appends,
    guess_header,
    open_forgiving,
    stretches,
)
from leveret.storage.records import PERSISTENT, record_size
from leveret.storage.replay import Replayer
from leveret.storage.runs import SLOT_MASK
from leveret.storage.segments import HEADER_SIZE, Batch, Header, read_header, segment_name

Slots = dict[int, int]


class Extent(NamedTuple):
    offset: int
    size: int


@dataclass
class Survey:
    number: int
    last: int  # The highest number that may have been merged into it.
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


class Surveyor(Replayer):
    """`extents` has each intact append, by base and slot. That is too much to keep for all files.

    `last` counts only if the header cannot say which numbers the file has.
    """

    def __init__(self, file: ForgivingFile, number: int, last: int, is_last: bool) -> None:
        super().__init__(file.path)
        self.survey = Survey(number, last, file.size())
        self.extents: dict[int, dict[int, Extent]] = defaultdict(dict)
        self._file = file
        self._is_last = is_last
        try:
            header = read_header(file, number)
        except DamageError as damage:
            self.survey.damage.append(damage)
            header = guess_header(file, number, last)
        self.survey.last = header.last
        self._header = header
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
        for at in gap_appends(gap, header):
            self.replay_record(gap.data, at, gap.offset)

    def _batch(self, batch: Batch) -> None:
        try:
            self.replay(batch.payload, batch.payload_offset)
        except DamageError as damage:
            self.survey.damage.append(damage)
            self.survey.has_gaps = True

    def settled(self, position: int, count: int) -> None:
        _add(self.survey.settled, position, (1 << count) - 1)

    def placed(self, lane: int, position: int, data: bytes, at: int, offset: int, of: int) -> None:
        survey = self.survey
        base = position & ~SLOT_MASK
        if not self._header.holds(position):
            if not survey.damage:
                self._damaged(offset, "the record is out of place")
        elif survey.lanes.setdefault(base, lane) == lane:
            self.extents[base][position & SLOT_MASK] = Extent(offset, record_size(data, at))
            _add(survey.intact if data[at] == PERSISTENT else survey.transient, position)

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
            directory = Directory(self._file)
        except DamageError as damage:
            if not survey.damage and not self._is_last:
                survey.damage.append(damage)
            return
        # Zeros look like the end of an empty index.
        if not directory.runs and not survey.sealed:
            return
        if not all(map(header.holds, directory.runs)):
            return
        survey.has_index = True
        survey.written = {base: survey.written.get(base, 0) for base in directory.runs}
        for base, listed in directory.runs.items():
            survey.lanes[base] = listed.lane
            try:
                index = IndexSource(listed, directory.dated).read(self._file)
            except DamageError:
                # The batch that holds them has been reported.
                survey.has_index = False
                continue
            survey.written[base] = 0
            for row in range(index.count):
                slot, offset = index.slot(row), index.offset(row)
                _add(survey.written if index.persistent(row) else survey.transient, base + slot)
                if self.extents[base].get(slot) != (offset, index.record_size(row)):
                    survey.intact[base] = survey.intact.get(base, 0) & ~(1 << slot)
                    if not survey.damage:
                        self._damaged(offset, "the index names a record that is not there")
        survey.intact = {
            base: survey.intact.get(base, 0) & slots for base, slots in survey.written.items()
        }


def _add(slots: Slots, position: int, bits: int = 1) -> None:
    base = position & ~SLOT_MASK
    slots[base] = slots.get(base, 0) | bits << (position & SLOT_MASK)


def survey_segment(disk: Disk, number: int, last: int, is_last: bool) -> Survey:
    with open_forgiving(disk, segment_name(number)) as file:
        return Surveyor(file, number, last, is_last).survey
