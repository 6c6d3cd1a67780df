"""The log as the broker uses it. All calls and callbacks are on the event loop.

What is appended and settled in one turn of the loop lies in one batch, so it survives a crash
whole or not at all.
"""

from collections.abc import Callable
from functools import partial
from typing import Final, final

from mypy_extensions import i64

from leveret.storage.checkpoint import snapshot
from leveret.storage.disk import Disk
from leveret.storage.files import OpenFiles
from leveret.storage.janitor import Janitor
from leveret.storage.ledger import Segment
from leveret.storage.log import Log
from leveret.storage.reader import Reader
from leveret.storage.records import BatchBuilder, append_size
from leveret.storage.recovery import Recovery, recover
from leveret.storage.runs import (
    ROW_SIZE,
    RUN_SLOTS,
    SEGMENT_SHIFT,
    SLOT_MASK,
    Run,
    open_run,
    ranges_in,
)
from leveret.storage.segments import BATCH_HEADER_SIZE, HEADER_SIZE
from leveret.storage.worker import Cancellable, Loop

SEGMENT_BYTES: Final = 32 << 20
# Writers should wait once this much is waiting behind the batch that is being synced.
BACKLOG_BYTES: Final = 4 << 20
_LEAST_BACKLOG_BYTES: Final = 1 << 20

# How long records that nobody waits for may gather.
_LINGER_SECONDS: Final = 0.02
_TICK_SECONDS: Final = 1.0
# Measuring free space wakes a thread, which an idle log does less often.
_IDLE_TICKS_PER_MEASURE: Final = 5
# A segment that is mostly garbage is sealed once the garbage is this fraction of a full one.
_EARLY_ROLL_FRACTION: Final = 8
_MANY_RUNS: Final = 256
_SHORT_RUN: Final = 48
_MOST_GROWTH: Final = 8
_RUN_BYTES: Final = 450

Later = Callable[[float, Callable[[], None]], Cancellable]


@final
class Store:
    """`on_failure` is called once if the disk fails. Nothing becomes durable after that.

    It recovers the disk, unless it is given a `recovery` that has just been made.
    """

    def __init__(
        self,
        loop: Loop,
        disk: Disk,
        on_failure: Callable[[Exception], None],
        segment_bytes: int = SEGMENT_BYTES,
        recovery: Recovery | None = None,
        tick_later: Later | None = None,
    ) -> None:
        ledger, writer = recovery or recover(disk)
        self.ledger = ledger
        self.batch: int = writer.next_batch  # The number of the batch that is gathering.
        self.durable: int = self.batch - 1
        self.appended: i64 = 0
        self.changes: i64 = 0  # Appends and settles so far.
        self.failed = False
        # Gets the size of an awaited batch, and says whether to write it on the loop's core.
        self.on_writing: Callable[[int], bool] | None = None
        self.on_written: Callable[[], None] | None = None
        self._loop = loop
        self._on_failure = on_failure
        self._segment_bytes = segment_bytes
        self._backlog_bytes: i64 = 0
        self.limit_backlog(BACKLOG_BYTES)
        self._builder = BatchBuilder()
        self._active = ledger.segments[writer.header.number]
        self._next_base = self._active.number << SEGMENT_SHIFT
        self._rows: i64 = 0  # In the active segment, as are the placements.
        self._placements: i64 = 0
        self._open_runs: dict[int, Run] = {}  # By lane.
        self._last_run: Run | None = None  # The open run that was used last, to spare a look-up.
        self._waiters: dict[int, list[Callable[[], None]]] = {}
        self._writing = False
        self._lingering = False
        self._wanted = False
        self._witnessed = True
        self._roll_early = False
        self._closed: Callable[[], None] | None = None
        self._released = False
        worker = disk.worker(loop, "janitor")
        self._files = OpenFiles(worker)
        self.reader = Reader(loop, disk, ledger, self._files, self.after_batch)
        self._log = Log(loop, disk, writer, self.fail)
        self._janitor = Janitor(
            worker, disk, ledger, segment_bytes, self.when_durable, self._files, self.fail
        )
        self._idle_ticks = self._changes_at_tick = 0
        self._tick_later: Later = tick_later or loop.call_later
        self._ticker = self._tick_later(_TICK_SECONDS, self._tick)

    def append(
        self,
        lane: int,
        envelope: bytes,
        body: bytes,
        stored_at: int,
        deadline: int,
        persistent: bool,
    ) -> int:
        """Add a record to the end of a lane, and return its position."""
        offset = self._begin(1, envelope, body, stored_at, deadline, persistent)
        size = append_size(1, len(envelope), len(body))
        run = self._place(lane)
        run.add(run.count, offset, size, 1, len(body), stored_at, deadline, persistent, None)
        self._rows += 1
        self._builder.finish(envelope, body)
        return run.base + run.count - 1

    def append_shared(
        self,
        lanes: list[int],
        envelope: bytes,
        body: bytes,
        stored_at: int,
        deadline: int,
        persistent: bool,
    ) -> list[int]:
        """Add one record to the end of each lane, and return its positions there."""
        count = len(lanes)
        offset = self._begin(count, envelope, body, stored_at, deadline, persistent)
        size = append_size(count, len(envelope), len(body))
        positions: list[int] = []
        for lane in lanes:
            last, run = self._last_run, self._place(lane)
            positions.append(run.base + run.count)
            if run.add(
                run.count, offset, size, count, len(body), stored_at, deadline, persistent, last
            ):
                self._rows += 1
        self._builder.finish(envelope, body)
        return positions

    def _begin(
        self,
        placements: i64,
        envelope: bytes,
        body: bytes,
        stored_at: i64,
        deadline: i64,
        persistent: bool,
    ) -> i64:
        """Returns where in the file the record will lie."""
        self.appended += 1
        self.changes += 1
        self._placements += placements
        self._linger()
        at = self._builder.begin(placements, envelope, body, stored_at, deadline, persistent)
        return self._active.size + BATCH_HEADER_SIZE + at

    def _place(self, lane: int) -> Run:
        """The run whose next slot the record takes."""
        run = self._last_run
        if run is None or run.lane != lane:
            run = self._open_runs.get(lane)
        if run is None or run.count == RUN_SLOTS:
            run = self._open_runs[lane] = open_run(self._next_base, lane)
            self.ledger.add_run(self._active, run)
            self._next_base += RUN_SLOTS
        self._last_run = run
        run.last_batch = self.batch
        self._builder.place(lane, run.base + run.count)
        return run

    def end_run(self, lane: int) -> None:
        """Make the lane's next record begin a run."""
        self._open_runs.pop(lane, None)
        self._last_run = None

    def settle(self, position: int, count: int, body_bytes: int) -> None:
        """Be done with the live records in a range of one run, whose bodies have this size."""
        self.changes += 1
        if recorded := self.ledger.settle(position, count, body_bytes):
            self._builder.settle(position, recorded)
            self._linger()

    def settle_slots(self, base: int, slots: int, body_bytes: int) -> None:
        for slot, count in ranges_in(slots):
            self.settle(base + slot, count, body_bytes)
            body_bytes = 0

    def is_live(self, position: int) -> bool:
        run = self.ledger.run_at(position)
        return run is not None and run.is_live(position & SLOT_MASK)

    def lanes(self) -> dict[int, list[Run]]:
        """The runs with live records, in order, by lane."""
        lanes: dict[int, list[Run]] = {}
        for segment in self.ledger.segments.values():
            for run in segment.runs.values():
                if run.live:
                    lanes.setdefault(run.lane, []).append(run)
        return lanes

    def limit_backlog(self, size: int) -> None:
        """The buffers around the log take about four times the backlog."""
        size = min(max(size, _LEAST_BACKLOG_BYTES), BACKLOG_BYTES)
        self._backlog_bytes = min(size, self._segment_bytes // 2)

    def is_backlogged(self) -> bool:
        return self._builder.size() > self._backlog_bytes

    def when_room(self, callback: Callable[[], None]) -> None:
        """Call back when the batch that is gathering is on its way: never, after a failure."""
        self._wanted = True
        if self._writing:
            self.after_batch(self.batch - 1, callback)
        elif not self.failed:
            self._loop.call_soon(self._commit)
            self._loop.call_soon(callback)

    def is_writing(self) -> bool:
        return self._writing

    def is_disk_full(self) -> bool:
        return self._log.disk_full

    def last_failure(self) -> str:
        """Why the write that is under way has had to be tried again, if it has."""
        return self._log.retries.cause

    def free_bytes(self) -> int:
        """On the disk, as of the last second or the last segment."""
        return self._janitor.free_bytes

    def latest_batch(self) -> int:
        """The batch that must be durable for all changes so far to be."""
        return self.batch - 1 if self._builder.is_empty() else self.batch

    def is_syncing(self) -> bool:
        """Whether a batch is being written, or is about to be because someone waits for it."""
        return self.durable < self.batch - 1 or self.batch in self._waiters

    def when_durable(self, callback: Callable[[], None]) -> None:
        """Call back, perhaps at once, when all changes so far are on the disk."""
        self.after_batch(self.latest_batch(), callback)

    def after_batch(self, batch: int, callback: Callable[[], None]) -> None:
        if batch <= self.durable:
            callback()
            return
        self._waiters.setdefault(batch, []).append(callback)
        if batch == self.batch and not self._wanted:
            self._wanted = True
            if not self._writing:
                self._loop.call_soon(self._commit)

    def _linger(self) -> None:
        if not self._lingering:
            self._lingering = True
            self._loop.call_later(_LINGER_SECONDS, self._lingered)

    def _lingered(self) -> None:
        self._lingering = False
        if not self._builder.is_empty():
            self._wanted = True
            self._commit()

    def _commit(self) -> None:
        if self._writing or not self._wanted or self._released or self.failed:
            return
        self._wanted = False
        self._writing = True
        self._witnessed = self._builder.is_empty()
        payload = self._builder.take()
        self._active.size += BATCH_HEADER_SIZE + payload.size
        awaited = self.batch in self._waiters
        share_core = awaited and self.on_writing is not None and self.on_writing(payload.size)
        self.batch += 1
        self._log.append(payload, share_core, self._committed)
        if self._is_full() or self._roll_early:
            self._roll()

    def _is_full(self) -> bool:
        """Memory holds each run, so a segment that has many short ones is allowed to grow."""
        runs, most = len(self._active.runs), self._segment_bytes
        is_scattered = runs >= _MANY_RUNS and self._placements < _SHORT_RUN * runs
        if is_scattered and self.free_bytes() > 4 * _MOST_GROWTH * most:
            most *= _MOST_GROWTH
        index = ROW_SIZE * self._rows
        # Until the segment is sealed, its index is in memory.
        return self._active.size + index >= most or index >= max(self._segment_bytes // 4, 1 << 20)

    def bookkeeping_bytes(self) -> int:
        """About the memory that goes into knowing where its records are, here and in the lanes."""
        runs = sum([len(segment.runs) for segment in self.ledger.segments.values()])
        return _RUN_BYTES * (runs + len(self._open_runs)) + 2 * ROW_SIZE * self._rows

    def _committed(self) -> None:
        if self.failed:
            return
        self._writing = False
        self.durable += 1
        if self.on_written is not None:
            self.on_written()
        if self._log.ran_out:
            # Publishers must not use up the reserve while the next measurement is awaited.
            self._log.ran_out = False
            self._janitor.free_bytes = 0
        # The next batch goes first, so that the disk works while the callbacks run.
        self._commit()
        for callback in self._waiters.pop(self.durable, []):
            callback()

    def _roll(self) -> None:
        full = self._active
        runs = full.close_runs()
        checkpoint = snapshot(list(self.ledger.segments.values()))
        self._active = self.ledger.add_segment(full.number + 1)
        self._active.size = HEADER_SIZE
        self._next_base = self._active.number << SEGMENT_SHIFT
        self._rows = self._placements = 0
        self._open_runs = {}
        self._last_run = None
        self._log.roll(runs, partial(self._rolled, full, checkpoint, self._closed))
        self._closed = None
        self._roll_early = False
        self._witnessed = True

    def _rolled(
        self,
        segment: Segment,
        checkpoint: list[bytes],
        closed: Callable[[], None] | None,
        size: int,
    ) -> None:
        segment.mark_sealed(size)
        self.reader.last_file = segment.number + 1
        self._janitor.checkpoint(segment.number + 1, checkpoint)
        if closed is not None:
            self._janitor.finish(closed)

    def _tick(self) -> None:
        self._ticker = self._tick_later(_TICK_SECONDS, self._tick)
        is_idle = self.changes == self._changes_at_tick and not self.is_writing()
        self._idle_ticks, self._changes_at_tick = (
            self._idle_ticks + 1 if is_idle else 0,
            self.changes,
        )
        self._janitor.tick(self._idle_ticks % _IDLE_TICKS_PER_MEASURE == 0)
        self.reader.tick()
        active = self._active
        # Only a sealed segment gives space back, and a disk alarm may be waiting for this one's.
        if active.garbage() > max(active.size // 2, self._segment_bytes // _EARLY_ROLL_FRACTION):
            self._roll_early = True
        # An empty batch after the last one shows that one was synced, so that recovery will not
        # mistake damage to it for a torn tail.
        if self._roll_early or not self._witnessed:
            self._wanted = True
            self._commit()

    def fail(self, error: Exception) -> None:
        """Write nothing more."""
        if not self.failed:
            self.failed = True
            self._on_failure(error)

    def close(self, closed: Callable[[], None]) -> None:
        """Write everything, with a checkpoint that leaves nothing to replay, and call back."""
        self._ticker.cancel()
        self._closed = closed
        self._roll_early = True
        self._wanted = True
        self._commit()

    def release(self) -> None:
        """Stop the workers and close the files. Without `close` first, this is like a crash."""
        if self._released:
            return
        self._released = True
        self._ticker.cancel()
        self._log.close()
        self._janitor.close()
        self.reader.close()
        self._files.close()
