"""Verifies every byte of a data folder, and works out what is live in it. It changes nothing."""

import contextlib
import errno
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise

from leveret.storage.checkpoint import CHECKPOINT, read_checkpoint
from leveret.storage.disk import Disk
from leveret.storage.errors import DamageError
from leveret.storage.offline.survey import Slots, Survey, survey_segment
from leveret.storage.runs import SEGMENT_SHIFT
from leveret.storage.segments import segment_name, segment_numbers

# Called with how much of the work is done, and how much there is.
Progress = Callable[[int, int], None]


@dataclass
class Findings:
    damage: list[DamageError] = field(default_factory=list)
    surveys: dict[int, Survey] = field(default_factory=dict)  # By segment number.
    live: Slots = field(default_factory=dict)  # Persistent, unsettled and intact.
    # How many slots each of those runs is known to have used, lost ones included.
    used: dict[int, int] = field(default_factory=dict)
    # How many unsettled records cannot be read, by lane, or under None where that is not known.
    lost: Counter[int | None] = field(default_factory=Counter)
    # Whether records may be lost of which no trace is left to count.
    may_have_lost_more: bool = False
    # Whether settles are lost, so that records which were done with may be live again.
    may_revive: bool = False
    # Whether only a part may be left of a batch, and so of a transaction or a move.
    may_split_batches: bool = False
    checkpoint_damaged: bool = False
    last_segment: int = 0
    # The files that a merge has not replaced, in order.
    homes: list[Survey] = field(default_factory=list)

    def home(self, base: int) -> Survey | None:
        """The file that should have this run."""
        number = base >> SEGMENT_SHIFT
        after = bisect_right(self.homes, number, key=lambda survey: survey.number)
        return self.homes[after - 1] if after and number <= self.homes[after - 1].last else None

    def lane(self, base: int) -> int | None:
        survey = self.home(base)
        return survey.lanes.get(base) if survey else None

    def live_by_lane(self) -> Counter[int | None]:
        counts: Counter[int | None] = Counter()
        for base, slots in self.live.items():
            counts[self.lane(base)] += slots.bit_count()
        return counts


def check(disk: Disk, progress: Progress = lambda done, total: None) -> Findings:
    """Raises NewerFormatError for data that it cannot judge."""
    findings = Findings()
    numbers = segment_numbers(disk)
    if not numbers and CHECKPOINT not in disk.names():
        return findings
    replay_from, expected = _checkpoint(disk, numbers, findings)
    findings.last_segment = max([replay_from, *numbers])
    _survey(disk, numbers, findings, progress)

    settled: Slots = {}
    for survey in findings.homes:
        if survey.number >= replay_from:
            expected |= survey.written
            for base, slots in survey.settled.items():
                settled[base] = settled.get(base, 0) | slots
            findings.may_revive |= survey.has_gaps
            findings.may_split_batches |= survey.has_gaps
            findings.may_have_lost_more |= survey.has_gaps and not survey.has_index
    missing = set()
    if not findings.checkpoint_damaged:
        missing = set(range(replay_from, findings.last_segment + 1)) - set(numbers)
    if missing or not numbers:
        findings.may_revive = findings.may_have_lost_more = True

    for base, slots in sorted(expected.items()):
        number = base >> SEGMENT_SHIFT
        home = findings.home(base)
        survey = home or Survey(number, number)
        slots &= ~(settled.get(base, 0) | survey.transient.get(base, 0))
        if intact := slots & survey.intact.get(base, 0):
            findings.live[base] = intact
            findings.used[base] = slots.bit_length()
        if lost := (slots ^ intact).bit_count():
            findings.lost[findings.lane(base)] += lost
            if home is None:
                missing.add(number)
            elif not survey.damage:
                path = disk.path(segment_name(survey.number))
                survey.damage.append(DamageError(path, survey.size, "the index lacks live records"))

    for survey in findings.surveys.values():
        findings.damage += survey.damage
    for number in sorted(missing):
        findings.damage.append(
            DamageError(disk.path(segment_name(number)), 0, "the file is missing")
        )
    return findings


def _checkpoint(disk: Disk, numbers: list[int], findings: Findings) -> tuple[int, Slots]:
    """The first segment to replay, and what was live before it."""
    path = disk.path(CHECKPOINT)
    try:
        if CHECKPOINT in disk.names():
            replay_from, runs = read_checkpoint(disk)
            return replay_from, {run.base: run.live_slots() for run in runs}
        # The very first start makes its segment before its checkpoint.
        if numbers == [1]:
            return 1, {}
        findings.damage.append(DamageError(path, 0, "the file is missing"))
    except DamageError as damage:
        findings.damage.append(damage)
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        findings.damage.append(DamageError(path, 0, "the disk cannot read it"))
    # Settles are dropped from the segments once a checkpoint has them.
    findings.checkpoint_damaged = findings.may_revive = True
    return 0, {}


def _survey(disk: Disk, numbers: list[int], findings: Findings, progress: Progress) -> None:
    total = 0
    for number in numbers:
        with contextlib.closing(disk.open(segment_name(number))) as file:
            total += file.size()
    done = 0
    progress(done, total)
    for number, following in pairwise([*numbers, findings.last_segment + 1]):
        survey = survey_segment(disk, number, following - 1, number == findings.last_segment)
        findings.surveys[number] = survey
        if not findings.homes or number > findings.homes[-1].last:
            findings.homes.append(survey)
        done += survey.size
        progress(done, total)
