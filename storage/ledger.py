"""The segments and their runs. Live traffic and replay change it through the same calls."""

from typing import final

from leveret.storage.files import SegmentFile
from leveret.storage.runs import RUN_SLOTS, SEGMENT_SHIFT, SLOT_MASK, Run


@final
class Segment:
    """One file. After a merge it has the runs of all the numbers from `number` to `last`."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.last = number
        self.size = 0
        self.runs: dict[int, Run] = {}  # By base, in order.
        self.file = SegmentFile(number)
        self.settles = 0
        # The segment's part of a checkpoint, kept until one of its records is settled.
        self.checkpointed: bytes | None = None

    def garbage(self) -> int:
        """About how many bytes compaction would free."""
        return self.size - sum([run.live_share() for run in self.runs.values() if run.live])

    def close_runs(self) -> list[Run]:
        """Returns the runs to index, now that the segment takes no more records."""
        # Appends do not drop the cached part, so one made while the segment was open is stale.
        self.checkpointed = None
        self.runs = {base: run for base, run in self.runs.items() if run.live}
        return list(self.runs.values())

    def mark_sealed(self, size: int) -> None:
        """From now on the file has the index."""
        self.size = size
        self.runs = {base: run for base, run in self.runs.items() if run.live}
        for run in self.runs.values():
            run.rows = None


@final
class Ledger:
    def __init__(self) -> None:
        self.segments: dict[int, Segment] = {}  # By their own number, in order.
        self._homes: dict[int, Segment] = {}  # By the number in their runs' positions.
        # Where the last settle was, since the next is mostly in the same run.
        self._segment: Segment | None = None
        self._run: Run | None = None

    def add_segment(self, number: int) -> Segment:
        """Numbers must come in order."""
        segment = self.segments[number] = self._homes[number] = Segment(number)
        return segment

    def remove_segment(self, segment: Segment) -> None:
        del self.segments[segment.number]
        self._forget_home(segment)

    def _forget_home(self, segment: Segment) -> None:
        merged = segment.last > segment.number
        for number in list(self._homes) if merged else [segment.number]:
            if self._homes.get(number) is segment:
                del self._homes[number]
        self._run = None

    def add_run(self, segment: Segment, run: Run) -> None:
        segment.runs[run.base] = run
        self._homes[run.base >> SEGMENT_SHIFT] = segment

    def merge(self, segments: list[Segment]) -> None:
        """The first takes the runs of the others."""
        first = segments[0]
        for segment in segments:
            self._forget_home(segment)
            runs, segment.runs = segment.runs, {}
            segment.checkpointed = None
            for run in runs.values():
                self.add_run(first, run)
        first.last = segments[-1].last

    def home_of(self, run: Run) -> Segment:
        return self._homes[run.base >> SEGMENT_SHIFT]

    def run_at(self, position: int) -> Run | None:
        segment = self._homes.get(position >> SEGMENT_SHIFT)
        return None if segment is None else segment.runs.get(position & ~SLOT_MASK)

    def settle(self, position: int, count: int, body_bytes: int) -> int:
        """Settle what is live in a range of one run. Returns how much of it the log must record."""
        segment, run = self._segment, self._run
        # A run with no live record may have been dropped from its segment.
        if run is None or run.base != position & ~SLOT_MASK or not run.live:
            segment = self._segment = self._homes.get(position >> SEGMENT_SHIFT)
            run = self._run = None if segment is None else segment.runs.get(position & ~SLOT_MASK)
        if segment is None or run is None:
            return 0
        # On replay, a range past the run's end would take records that were appended after it.
        count = max(min(count, run.count - (position & SLOT_MASK)), 0)
        run.settle_range(position & SLOT_MASK, count)
        run.live_bytes -= body_bytes
        segment.settles += 1
        segment.checkpointed = None
        if not run.live and (run.rows is None or run.count == RUN_SLOTS):
            del segment.runs[run.base]
        return count if run.has_persistent else 0
