"""Makes a damaged data folder whole, keeping every intact live record at its position.

The steps are in an order that makes it safe to stop anywhere and run again:

1. Each file that will change is copied.
2. A checkpoint records what is live, and a new last segment follows it. Now no settle is needed.
3. Each damaged segment is replaced by one that has only its live records, as after compaction.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

from leveret.storage.checkpoint import CHECKPOINT, snapshot, write_checkpoint
from leveret.storage.disk import Disk, replacing
from leveret.storage.errors import DamageError
from leveret.storage.ledger import Segment
from leveret.storage.offline.check import Findings, Progress
from leveret.storage.offline.salvage import ForgivingFile, open_forgiving
from leveret.storage.offline.survey import Extent, Slots, Survey, Surveyor
from leveret.storage.records import Record, is_intact
from leveret.storage.rewriting import Rewriter
from leveret.storage.runs import Run, slots_in
from leveret.storage.segments import SegmentWriter, segment_name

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
    live = _live_by_file(findings)
    following = findings.last_segment + 1
    next_batch = max([1, *(survey.next_batch for survey in findings.surveys.values())])
    write_checkpoint(
        disk, following, snapshot([_segment(*each, findings.used) for each in live.items()])
    )
    SegmentWriter.create(disk, following, next_batch).file.close()

    for done, survey in enumerate(rewritten, len(rewritten) + 1):
        if survey.number in live:
            _rewrite(disk, findings, survey, live[survey.number])
        else:
            disk.remove(segment_name(survey.number))
        progress(done, steps)
    disk.sync()
    return kept


def _live_by_file(findings: Findings) -> dict[int, Slots]:
    live: dict[int, Slots] = defaultdict(dict)
    for base, slots in findings.live.items():
        home = findings.home(base)
        assert home is not None
        live[home.number][base] = slots
    return live


def _extents(
    file: ForgivingFile, findings: Findings, survey: Survey, live: Slots
) -> Iterator[tuple[int, int, Extent]]:
    """The lane, the position and the place of each of these records."""
    is_last = survey.number == findings.last_segment
    extents = Surveyor(file, survey.number, survey.last, is_last).extents
    for base, slots in live.items():
        for slot in slots_in(slots):
            if slot not in extents[base]:
                raise DamageError(file.path, 0, "it changed during the repair")
            yield survey.lanes[base], base + slot, extents[base][slot]


def live_records(disk: Disk, findings: Findings, lane: int) -> Iterator[Record]:
    """What a lane will hold after the repair, in order."""
    for number, live in _live_by_file(findings).items():
        if wanted := {base: slots for base, slots in live.items() if findings.lane(base) == lane}:
            with open_forgiving(disk, segment_name(number)) as file:
                for _, position, extent in _extents(
                    file, findings, findings.surveys[number], wanted
                ):
                    data = file.read(*extent)
                    if not is_intact(data, 0, extent.size):
                        raise DamageError(file.path, extent.offset, "it changed during the repair")
                    yield Record(position, data, 0)


def _unused_suffix(disk: Disk) -> str:
    found = (re.search(rf"{re.escape(ORIGINAL)}([0-9]+)$", name) for name in disk.names())
    return f"{ORIGINAL}{max((int(match[1]) for match in found if match), default=0) + 1}"


def _keep(disk: Disk, name: str, suffix: str) -> str:
    with open_forgiving(disk, name) as original, replacing(disk, name + suffix) as copy:
        for offset in range(0, original.size(), _STEP):
            copy.write(offset, [original.read(offset, _STEP)])
    return name + suffix


def _segment(number: int, live: Slots, used: dict[int, int]) -> Segment:
    """As much of one as a checkpoint needs. Lost slots stay used, as if they had been settled."""
    segment = Segment(number)
    for base, slots in live.items():
        run = segment.runs[base] = Run(base, 0)
        run.count = used[base]
        run.live = slots.bit_count()
        settled = (1 << run.count) - 1 & ~slots
        run.settled = bytearray(settled.to_bytes((run.count + 7) // 8, "little"))
        run.has_persistent = True
    return segment


def _rewrite(disk: Disk, findings: Findings, survey: Survey, live: Slots) -> None:
    name = segment_name(survey.number)
    with open_forgiving(disk, name) as old, replacing(disk, name) as new:
        rewriter = Rewriter(new, survey.number, survey.last, 1)
        for lane, position, extent in _extents(old, findings, survey, live):
            rewriter.keep(lane, position, *extent)
        rewriter.copy(old)
        rewriter.finish()
