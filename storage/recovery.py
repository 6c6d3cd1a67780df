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
from typing import Final

from leveret.storage.checkpoint import CHECKPOINT, read_checkpoint, snapshot, write_checkpoint
from leveret.storage.disk import UNFINISHED, Disk, File
from leveret.storage.errors import DamageError
from leveret.storage.index import Listing, read_directory, read_entries
from leveret.storage.ledger import Ledger, close_runs, mark_sealed
from leveret.storage.records import (
    NEVER,
    PERSISTENT,
    SETTLE,
    body_size,
    deadline_at,
    placement,
    placement_count,
    record_size,
    settled_range,
)
from leveret.storage.runs import RUN_SLOTS, SEGMENT_SHIFT, SLOT_MASK, Run, Segment
from leveret.storage.segments import (
    HEADER_SIZE,
    Batch,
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

RESERVE: Final = "reserve"

log: Final = logging.getLogger("leveret.storage")


class Tail:
    """How a replayed segment ends, leaving its index aside."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self.last_batch_at = HEADER_SIZE
        self.end = HEADER_SIZE
        self.next_batch = header.first_batch
        self.sealed = False
        self.torn = False


def recover(disk: Disk) -> tuple[Ledger, SegmentWriter]:
    """The persistent records that are live, and an empty segment to go on in."""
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
    ledger.segment(writer.header.number).size = writer.end
    return ledger, writer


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
    for number in sorted({*numbers, *[run.base >> SEGMENT_SHIFT for run in runs]}):
        ledger.segment(number)
    for run in runs:
        ledger.segment(run.base >> SEGMENT_SHIFT).runs[run.base] = run
    for number in numbers:
        with open_segment(disk, number) as file:
            read_header(file, number)
            ledger.segment(number).size = file.size()

    tail = None
    present = set(numbers)
    last = max([replay_from, *numbers])
    for number in range(replay_from, last + 1):
        if number not in present:
            raise DamageError(disk.path(segment_name(number)), 0, "the file is missing")
        with open_segment(disk, number) as file:
            tail = _replay(file, number, ledger, number == last)

    for segment in list(ledger.segments.values()):
        if segment.number not in present:
            if segment.runs:
                raise DamageError(disk.path(segment_name(segment.number)), 0, "the file is missing")
            del ledger.segments[segment.number]
        elif segment.number < last:
            mark_sealed(segment, segment.size)
            _load_index(disk, segment)
    return ledger, tail


def _replay(file: File, number: int, ledger: Ledger, is_last: bool) -> Tail:
    tail = Tail(read_header(file, number))
    while batch := read_batch(file, tail.header, tail.end):
        if batch.number != tail.next_batch:
            raise DamageError(file.path, batch.offset, "the batch is out of sequence")
        if batch.seals:
            tail.sealed = True
            return tail
        _apply(file, number, batch, ledger)
        tail.last_batch_at = batch.offset
        tail.end = batch.end
        tail.next_batch += 1
    tail.torn = not is_blank(file, tail.end)
    if not is_last or (tail.torn and find_batch(file, tail.header, tail.end)):
        raise DamageError(file.path, tail.end, "the batch fails its checksum")
    return tail


def _apply(file: File, number: int, batch: Batch, ledger: Ledger) -> None:
    data = batch.payload
    offset = batch.payload_offset
    at = 0
    while at < len(data):
        size = record_size(data, at)
        if not size:
            raise DamageError(file.path, offset + at, "the record is malformed")
        if data[at] == SETTLE:
            position, count = settled_range(data, at)
            while count:
                within_run = min(count, RUN_SLOTS - (position & SLOT_MASK))
                # The sizes are read from the index afterwards.
                ledger.settle(position, within_run, 0)
                position += within_run
                count -= within_run
        else:
            placements = placement_count(data, at)
            for which in range(placements):
                lane, position = placement(data, at, which)
                if position >> SEGMENT_SHIFT != number or lane < 0:
                    raise DamageError(file.path, offset + at, "the record is out of place")
                run = ledger.run_at(position) or ledger.open_run(position & ~SLOT_MASK, lane)
                if run.base + run.count != position or run.index is None:
                    raise DamageError(file.path, offset + at, "the record is out of sequence")
                persistent = data[at] == PERSISTENT
                deadline = deadline_at(data, at)
                ledger.place(
                    run, offset + at, size, placements, body_size(data, at), deadline, persistent
                )
                if not persistent:
                    ledger.settle(position, 1, 0)
        at += size


def _resume(disk: Disk, ledger: Ledger, tail: Tail) -> SegmentWriter:
    number = tail.header.number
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
        segment = ledger.segment(number)
        writer.seal(close_runs(segment))
    finally:
        if not reused:
            file.close()
    mark_sealed(segment, writer.end)
    _load_index(disk, segment)
    return SegmentWriter.create(disk, number + 1, tail.next_batch)


def _load_index(disk: Disk, segment: Segment) -> None:
    """Learn the lanes and sizes of a sealed segment's runs, and drop their transient records."""
    if not segment.runs:
        return
    with open_segment(disk, segment.number) as file:
        directory = read_directory(file)
        for run in list(segment.runs.values()):
            listing = directory.get(run.base)
            if listing is None:
                raise DamageError(file.path, file.size(), "the index lacks live records")
            _load_run(file, run, listing)
            if not run.live:
                del segment.runs[run.base]


def _load_run(file: File, run: Run, listing: Listing) -> None:
    run.lane = listing.lane
    run.filed = listing.count
    run.filed_bytes = run.live_bytes = listing.body_bytes
    run.file_share = listing.file_share
    run.earliest = listing.earliest
    if run.live == listing.count and not listing.has_transient:
        return
    entries = read_entries(file, listing)
    run.live_bytes = 0
    run.earliest = NEVER
    found = 0
    for which in range(entries.count):
        slot = entries.slot(which)
        if not entries.persistent(which):
            run.settle(slot)
        elif run.is_live(slot):
            found += 1
            run.live_bytes += entries.body_size(which)
            run.earliest = min(run.earliest, entries.deadline(which))
    if found != run.live:
        raise DamageError(file.path, listing.offset, "the index lacks live records")
