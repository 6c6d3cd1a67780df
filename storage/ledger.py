"""The segments and their runs. Live traffic and replay change it through the same two calls."""

from typing import final

from librt.strings import BytesWriter

from leveret.storage.index import ENTRY_SIZE, RunIndex, write_entry
from leveret.storage.runs import RUN_SLOTS, SEGMENT_SHIFT, SLOT_MASK, Run, Segment


@final
class Ledger:
    def __init__(self) -> None:
        self.segments: dict[int, Segment] = {}
        # Where the last settle was, since the next is mostly in the same run.
        self._segment: Segment | None = None
        self._run: Run | None = None

    def segment(self, number: int) -> Segment:
        """Added if it is new. Numbers must come in order."""
        segment = self.segments.get(number)
        if segment is None:
            segment = self.segments[number] = Segment(number, 0)
        return segment

    def run_at(self, position: int) -> Run | None:
        segment = self.segments.get(position >> SEGMENT_SHIFT)
        return None if segment is None else segment.runs.get(position & ~SLOT_MASK)

    def open_run(self, base: int, lane: int) -> Run:
        run = Run(base, lane)
        run.index = BytesWriter()
        self.segment(base >> SEGMENT_SHIFT).runs[base] = run
        return run

    def place(
        self,
        run: Run,
        offset: int,
        record_size: int,
        placements: int,
        body_size: int,
        deadline: int,
        persistent: bool,
    ) -> None:
        """Give a record the run's next slot."""
        assert run.index is not None
        write_entry(run.index, run.count, persistent, offset, record_size, body_size, deadline)
        run.add(body_size, record_size // placements + ENTRY_SIZE, deadline, persistent)

    def settle(self, position: int, count: int, body_bytes: int) -> int:
        """Settle what is live in a range of one run. Returns how much of it the log must record."""
        segment, run = self._segment, self._run
        # A run with no live record may have been dropped from its segment.
        if run is None or run.base != position & ~SLOT_MASK or not run.live:
            segment = self._segment = self.segments.get(position >> SEGMENT_SHIFT)
            run = self._run = None if segment is None else segment.runs.get(position & ~SLOT_MASK)
        if segment is None or run is None:
            return 0
        # On replay, a range past the run's end would take records that were appended after it.
        count = max(min(count, run.count - (position & SLOT_MASK)), 0)
        run.settle_range(position & SLOT_MASK, count)
        run.live_bytes -= body_bytes
        segment.settles += 1
        segment.checkpointed = None
        if not run.live and (run.index is None or run.count == RUN_SLOTS):
            del segment.runs[run.base]
        return count if run.has_persistent else 0


def close_runs(segment: Segment) -> list[RunIndex]:
    """The index for a segment that takes no more records."""
    # Appends do not drop the cached part, so one made while the segment was open is stale.
    segment.checkpointed = None
    segment.runs = {base: run for base, run in segment.runs.items() if run.live}
    return [
        RunIndex(run.base, run.lane, run.file_share, run.index.getvalue())
        for run in segment.runs.values()
        if run.index is not None
    ]


def mark_sealed(segment: Segment, size: int) -> None:
    """From now on the file has the index."""
    segment.sealed = True
    segment.size = size
    segment.runs = {base: run for base, run in segment.runs.items() if run.live}
    for run in segment.runs.values():
        run.index = None
