"""Makes a damaged data folder whole, keeping every intact live record at its position.

The steps are in an order that makes it safe to stop anywhere and run again:

1. Each file that will change is copied.
2. A checkpoint records what is live, and a new last segment follows it. Now no settle is needed.
3. Each damaged segment is replaced by one that has only its live records, as after compaction.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

from librt.strings import BytesWriter

from leveret.storage.checkpoint import CHECKPOINT, snapshot, write_checkpoint
from leveret.storage.disk import Disk, replacing
from leveret.storage.errors import DamageError
from leveret.storage.index import ENTRY_SIZE, RunIndex, write_entry
from leveret.storage.offline.check import Findings, Progress
from leveret.storage.offline.salvage import ForgivingFile, open_forgiving
from leveret.storage.offline.survey import Extent, Slots, Surveyor, slots_in
from leveret.storage.records import Record, body_size, deadline_at, is_intact
from leveret.storage.runs import SEGMENT_SHIFT, Run, Segment
from leveret.storage.segments import BATCH_HEADER_SIZE, SegmentWriter, segment_name

ORIGINAL = ".before-repair-"

_STEP = 1 << 20


def repair(
    disk: Disk, findings: Findings, progress: Progress = lambda done, total: None
) -> list[str]:
    """Act on what `check` found. Returns the names under which the originals are kept."""
    if not findings.damage:
        return []
    # Only the last segment may lack an index or have a torn tail, and it will not be the last.
    rewritten = [
        survey
        for survey in findings.surveys.values()
        if survey.damage or survey.number == findings.last_segment
    ]
    steps = 2 * len(rewritten)
    progress(0, steps)
    suffix = _unused_suffix(disk)
    kept = [_keep(disk, CHECKPOINT, suffix)] if CHECKPOINT in disk.names() else []
    for done, survey in enumerate(rewritten, 1):
        kept.append(_keep(disk, segment_name(survey.number), suffix))
        progress(done, steps)

    # What was checked may be in the page cache only, if the broker's end was a kill.
    disk.sync()
    live: dict[int, Slots] = defaultdict(dict)
    for base, slots in findings.live.items():
        live[base >> SEGMENT_SHIFT][base] = slots
    following = findings.last_segment + 1
    next_batch = max([1, *(survey.next_batch for survey in findings.surveys.values())])
    write_checkpoint(disk, following, snapshot([_segment(*each) for each in live.items()]))
    SegmentWriter.create(disk, following, next_batch).file.close()

    for done, survey in enumerate(rewritten, len(rewritten) + 1):
        if survey.number in live:
            _rewrite(disk, findings, survey.number, live[survey.number])
        else:
            disk.remove(segment_name(survey.number))
        progress(done, steps)
    disk.sync()
    return kept


def live_records(disk: Disk, findings: Findings, lane: int) -> Iterator[Record]:
    """What a lane will hold after the repair, in order."""
    bases: dict[int, list[int]] = defaultdict(list)
    for base in findings.live:
        if findings.lane(base) == lane:
            bases[base >> SEGMENT_SHIFT].append(base)
    for number in bases:
        with open_forgiving(disk, segment_name(number)) as file:
            extents = Surveyor(file, number, number == findings.last_segment).extents
            for base in bases[number]:
                for slot in slots_in(findings.live[base]):
                    yield Record(base + slot, _read(file, extents[base].get(slot)), 0)


def _unused_suffix(disk: Disk) -> str:
    found = (re.search(rf"{re.escape(ORIGINAL)}([0-9]+)$", name) for name in disk.names())
    return f"{ORIGINAL}{max((int(match[1]) for match in found if match), default=0) + 1}"


def _keep(disk: Disk, name: str, suffix: str) -> str:
    with open_forgiving(disk, name) as original, replacing(disk, name + suffix) as copy:
        for offset in range(0, original.size(), _STEP):
            copy.write(offset, [original.read(offset, _STEP)])
    return name + suffix


def _segment(number: int, live: Slots) -> Segment:
    """As much of one as a checkpoint needs."""
    segment = Segment(number, 0)
    for base, slots in live.items():
        run = segment.runs[base] = Run(base, 0)
        run.count = slots.bit_length()
        run.live = slots.bit_count()
        settled = (1 << run.count) - 1 & ~slots
        run.settled = bytearray(settled.to_bytes((run.count + 7) // 8, "little"))
        run.has_persistent = True
    return segment


def _read(file: ForgivingFile, extent: Extent | None) -> bytes:
    data = file.read(*extent) if extent else b""
    if not is_intact(data, 0, len(data)):
        raise DamageError(file.path, extent.offset if extent else 0, "it changed during the repair")
    return data


def _rewrite(disk: Disk, findings: Findings, number: int, live: Slots) -> None:
    name = segment_name(number)
    with open_forgiving(disk, name) as old, replacing(disk, name) as new:
        extents = Surveyor(old, number, number == findings.last_segment).extents
        users: dict[Extent | None, list[tuple[int, int]]] = defaultdict(list)
        for base, slots in live.items():
            for slot in slots_in(slots):
                users[extents[base].get(slot)].append((base, slot))
        writer = SegmentWriter.start(new, number, 1, compacted=True)
        entries = {base: BytesWriter() for base in live}
        shares = dict.fromkeys(live, 0)
        batch = bytearray()
        for extent in sorted(users, key=lambda extent: extent or ()):
            data = _read(old, extent)
            offset = writer.end + BATCH_HEADER_SIZE + len(batch)
            sizes = len(data), body_size(data, 0)
            for base, slot in users[extent]:
                write_entry(entries[base], slot, True, offset, *sizes, deadline_at(data, 0))
                shares[base] += len(data) // len(users[extent]) + ENTRY_SIZE
            batch += data
            if len(batch) >= _STEP:
                writer.write([bytes(batch)])
                batch.clear()
        writer.write([bytes(batch)])
        lanes = findings.surveys[number].lanes
        writer.write_index(
            [RunIndex(base, lanes[base], shares[base], entries[base].getvalue()) for base in live]
        )
