"""Opens a log: the checkpoint, then every batch written since.

Each batch is synced before the next is written, and a segment is sealed before the next is made.
That tells a torn tail from damage:

    where reading stops          an intact batch further on    verdict
    after the index              -                             sealed
    last segment, only zeros     -                             the end of the log
    last segment                 no                            torn tail: cut and logged
    last segment                 yes                           damage: refuse to start
    any other segment            -                             damage: refuse to start

Nothing is changed on disk until all of it has been read.
"""

import logging
from typing import Final, NamedTuple

from leveret.storage.checkpoint import CHECKPOINT, read_checkpoint, snapshot, write_checkpoint
from leveret.storage.disk import RESERVE, UNFINISHED, Disk, File
from leveret.storage.errors import DamageError
from leveret.storage.index import Directory, IndexSource
from leveret.storage.ledger import Ledger, Segment
from leveret.storage.records import (
    NEVER,
    PERSISTENT,
    arrival_at,
    body_size,
    deadline_at,
    record_size,
)
from leveret.storage.replay import Replayer
from leveret.storage.runs import SEGMENT_SHIFT, SLOT_MASK, Run, open_run
from leveret.storage.segments import (
    FORMAT_VERSION,
    HEADER_SIZE,
    Header,
    SegmentWriter,
    find_batch,
    is_blank,
    open_segment,
    read_batch,
    read_header,
    segment_name,
    segment_numbers,
)

log: Final = logging.getLogger("leveret.storage")


class Tail:
    """How a replayed segment ends."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self.last_batch_at = HEADER_SIZE
        self.end = HEADER_SIZE
        self.next_batch = header.first_batch
        self.torn = False
        self.is_sealed = False


class Recovery(NamedTuple):
    ledger: Ledger  # With the persistent records that are live.
    writer: SegmentWriter  # Of an empty segment to go on in.


def recover(disk: Disk) -> Recovery:
    ledger, tail = read_log(disk)
    # The last broker may have died between a rename and its sync.
    disk.sync()
    for name in disk.names():
        # The reserve goes too, in case the disk is full; it is made again when there is room.
        if name == RESERVE or name.endswith((".segment" + UNFINISHED, CHECKPOINT + UNFINISHED)):
            disk.remove(name)
    writer = SegmentWriter.create(disk, 1, 1) if tail is None else _resume(disk, ledger, tail)
    try:
        write_checkpoint(disk, writer.header.number, snapshot(list(ledger.segments.values())))
    except BaseException:
        writer.file.close()
        raise
    number = writer.header.number
    (ledger.segments.get(number) or ledger.add_segment(number)).size = writer.end
    return Recovery(ledger, writer)


def read_log(disk: Disk) -> tuple[Ledger, Tail | None]:
    """The half of recovery that only reads. There is no tail in an empty folder."""
    ledger = Ledger()
    numbers = segment_numbers(disk)
    replay_from = 1
    runs: list[Run] = []
    if CHECKPOINT in disk.names():
        replay_from, runs = read_checkpoint(disk)
    elif not numbers:
        return ledger, None
    elif numbers != [1]:
        raise DamageError(disk.path(CHECKPOINT), 0, "the file is missing")
    present = set(numbers)
    _add_segments(disk, ledger, present, runs)

    tail = None
    last = max([replay_from, *numbers])
    for number in range(replay_from, last + 1):
        if number not in present:
            raise DamageError(disk.path(segment_name(number)), 0, "the file is missing")
        with open_segment(disk, number) as file:
            tail = _replay(file, ledger, ledger.segments[number], number == last)

    for segment in list(ledger.segments.values()):
        if segment.number not in present:
            if segment.runs:
                raise DamageError(disk.path(segment_name(segment.number)), 0, "the file is missing")
            ledger.remove_segment(segment)
        elif segment.number < last:
            segment.mark_sealed(segment.size)
            _load_index(disk, segment)
    return ledger, tail


def _add_segments(disk: Disk, ledger: Ledger, present: set[int], runs: list[Run]) -> None:
    """Give each of the checkpoint's runs to the file that should have it, present or not."""
    by_number: dict[int, list[Run]] = {number: [] for number in present}
    for run in runs:
        by_number.setdefault(run.base >> SEGMENT_SHIFT, []).append(run)
    home: Segment | None = None
    for number in sorted(by_number):
        # A file that a merge has replaced may still be there. It gets no runs, and so is removed.
        if home is None or number > home.last:
            home = ledger.add_segment(number)
        elif number in present:
            ledger.add_segment(number)
        if number in present:
            segment = ledger.segments[number]
            with open_segment(disk, number) as file:
                segment.last = read_header(file, number).last
                segment.size = file.size()
        for run in by_number[number]:
            ledger.add_run(home, run)


class _Restorer(Replayer):
    def __init__(self, path: str, ledger: Ledger, segment: Segment) -> None:
        super().__init__(path)
        self._ledger = ledger
        self._segment = segment
        self._last_run: Run | None = None

    def settled(self, position: int, count: int) -> None:
        # The sizes are read from the index afterwards.
        self._ledger.settle(position, count, 0)

    def placed(self, lane: int, position: int, data: bytes, at: int, offset: int, of: int) -> None:
        if position >> SEGMENT_SHIFT != self._segment.number or lane < 0:
            raise DamageError(self.path, offset, "the record is out of place")
        run = self._ledger.run_at(position)
        if run is None:
            run = open_run(position & ~SLOT_MASK, lane)
            self._ledger.add_run(self._segment, run)
        if run.base + run.count != position or run.rows is None:
            raise DamageError(self.path, offset, "the record is out of sequence")
        size, body = record_size(data, at), body_size(data, at)
        stored_at, deadline = arrival_at(data, at), deadline_at(data, at)
        persistent = data[at] == PERSISTENT
        run.add(run.count, offset, size, of, body, stored_at, deadline, persistent, self._last_run)
        self._last_run = run
        if not persistent:
            self.settled(position, 1)


def _replay(file: File, ledger: Ledger, segment: Segment, is_last: bool) -> Tail:
    tail = Tail(read_header(file, segment.number))
    restorer = _Restorer(file.path, ledger, segment)
    while batch := read_batch(file, tail.header, tail.end):
        if batch.number != tail.next_batch:
            raise DamageError(file.path, batch.offset, "the batch is out of sequence")
        tail.last_batch_at = batch.offset
        tail.end = batch.end
        if batch.seals:
            tail.is_sealed = True
            return tail
        restorer.replay(batch.payload, batch.payload_offset)
        tail.next_batch += 1
    tail.torn = not is_blank(file, tail.end)
    if not is_last or (tail.torn and find_batch(file, tail.header, tail.end)):
        raise DamageError(file.path, tail.end, "the batch fails its checksum")
    return tail


def _resume(disk: Disk, ledger: Ledger, tail: Tail) -> SegmentWriter:
    number = tail.header.number
    if tail.end == HEADER_SIZE and tail.header.version != FORMAT_VERSION:
        return SegmentWriter.create(disk, number, tail.next_batch)
    file = disk.open(segment_name(number))
    writer = SegmentWriter(file, tail.header, tail.end, tail.next_batch)
    reused = False
    try:
        if tail.torn:
            log.warning("cut a torn tail from %s at offset %d", file.path, tail.end)
        file.truncate(tail.end)
        # After a failed sync the kernel serves pages that it will never write. Writing the last
        # batch again makes sure that what was just replayed is also on the disk.
        file.write(
            tail.last_batch_at, [file.read(tail.last_batch_at, tail.end - tail.last_batch_at)]
        )
        file.sync()
        reused = tail.end == HEADER_SIZE
        if reused:
            return writer
        segment = ledger.segments[number]
        runs = segment.close_runs()
        if not tail.is_sealed:
            writer.seal(runs)
    finally:
        if not reused:
            file.close()
    segment.mark_sealed(writer.end)
    _load_index(disk, segment)
    return SegmentWriter.create(disk, number + 1, tail.next_batch)


def _load_index(disk: Disk, segment: Segment) -> None:
    """Learn the lanes and sizes of a sealed segment's runs, and drop their transient records."""
    if not segment.runs:
        return
    with open_segment(disk, segment.number) as file:
        directory = Directory(file)
        segment.file.dated = directory.dated
        for run in list(segment.runs.values()):
            listed = directory.runs.get(run.base)
            if listed is None:
                raise DamageError(file.path, file.size(), "the index lacks live records")
            _load_run(file, run, listed, directory.dated)
            if not run.live:
                del segment.runs[run.base]


def _load_run(file: File, run: Run, listed: Run, dated: bool) -> None:
    run.refile(listed)
    run.live_bytes = listed.filed_bytes
    run.earliest = listed.earliest
    run.oldest = listed.oldest
    if run.live == listed.filed and not listed.has_transient:
        return
    index = IndexSource(listed, dated).read(file)
    run.live_bytes = 0
    run.earliest = NEVER
    found = 0
    for row in range(index.count):
        slot = index.slot(row)
        if not index.persistent(row):
            run.settle(slot)
        elif run.is_live(slot):
            found += 1
            run.live_bytes += index.body_size(row)
            run.earliest = min(run.earliest, index.deadline(row))
    if found != run.live:
        raise DamageError(file.path, listed.index_at, "the index lacks live records")
