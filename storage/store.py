"""The log as the broker uses it. All calls and callbacks are on the event loop.

What is appended and settled in one turn of the loop lies in one batch, so it survives a crash
whole or not at all.
"""

from collections.abc import Callable
from functools import partial
from typing import Final, final

from leveret.storage.checkpoint import snapshot
from leveret.storage.disk import Disk
from leveret.storage.errors import StorageError, is_out_of_descriptors
from leveret.storage.janitor import Janitor
from leveret.storage.ledger import close_runs, mark_sealed
from leveret.storage.log import RETRY_SECONDS, Log
from leveret.storage.reader import Reader, Span
from leveret.storage.records import BatchBuilder, Record
from leveret.storage.recovery import recover
from leveret.storage.runs import RUN_SLOTS, SEGMENT_SHIFT, SLOT_MASK, Run, Segment
from leveret.storage.segments import BATCH_HEADER_SIZE, HEADER_SIZE
from leveret.storage.worker import Job, Loop

SEGMENT_BYTES: Final = 32 << 20
# Writers should wait once this much is waiting behind the batch that is being synced.
BACKLOG_BYTES: Final = 4 << 20

# How long records that nobody waits for may gather.
_LINGER_SECONDS: Final = 0.02
_TICK_SECONDS: Final = 1.0
# A segment that is mostly garbage is sealed once the garbage is this fraction of a full one.
_EARLY_ROLL_FRACTION: Final = 8

ReadDone = Callable[[list[Record] | StorageError], None]


@final
class Store:
    """`on_failure` is called once if the disk fails. Nothing becomes durable after that."""

    def __init__(
        self,
        loop: Loop,
        disk: Disk,
        on_failure: Callable[[Exception], None],
        segment_bytes: int = SEGMENT_BYTES,
    ) -> None:
        ledger, writer = recover(disk)
        self.ledger = ledger
        self.batch: int = writer.next_batch  # The number of the batch that is gathering.
        self.durable: int = self.batch - 1
        self.appended = 0
        self.reads = 0
        self.failed = False
        # Gets the size of an awaited batch, and says whether to write it on the loop's core.
        self.on_writing: Callable[[int], bool] | None = None
        self.on_written: Callable[[], None] | None = None
        self._loop = loop
        self._on_failure = on_failure
        self._segment_bytes = segment_bytes
        self._backlog_bytes = min(BACKLOG_BYTES, segment_bytes // 2)
        self._builder = BatchBuilder()
        self._active = ledger.segment(writer.header.number)
        self._next_base = self._active.number << SEGMENT_SHIFT
        self._open_runs: dict[int, Run] = {}  # By lane.
        self._last_run: Run | None = None  # One of those, to spare a look-up.
        self._waiters: dict[int, list[Callable[[], None]]] = {}
        self._writing = False
        self._lingering = False
        self._wanted = False
        self._witnessed = True
        self._roll_early = False
        self._closed: Callable[[], None] | None = None
        self._released = False
        self._reader = Reader(disk)
        self._read_worker = disk.worker(loop, "reader")
        self._log = Log(loop, disk, writer, self._fail)
        self._janitor = Janitor(
            loop, disk, ledger, segment_bytes, self.when_durable, self._forget, self._fail
        )
        self._ticker = loop.call_later(_TICK_SECONDS, self._tick)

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
        size = self._builder.begin(1, envelope, body, stored_at, deadline, persistent)
        position = self._place(lane, size, 1, len(body), deadline, persistent)
        self._finish(envelope, body)
        return position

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
        size = self._builder.begin(len(lanes), envelope, body, stored_at, deadline, persistent)
        positions = [
            self._place(lane, size, len(lanes), len(body), deadline, persistent) for lane in lanes
        ]
        self._finish(envelope, body)
        return positions

    def _place(
        self, lane: int, size: int, placements: int, body_size: int, deadline: int, persistent: bool
    ) -> int:
        run = self._last_run
        if run is None or run.lane != lane:
            run = self._open_runs.get(lane)
        if run is None or run.count == RUN_SLOTS:
            run = self._open_runs[lane] = self.ledger.open_run(self._next_base, lane)
            self._next_base += RUN_SLOTS
        self._last_run = run
        position = run.base + run.count
        run.last_batch = self.batch
        offset = self._active.size + BATCH_HEADER_SIZE + self._builder.size()
        self.ledger.place(run, offset, size, placements, body_size, deadline, persistent)
        self._builder.place(lane, position)
        return position

    def _finish(self, envelope: bytes, body: bytes) -> None:
        self._builder.finish(envelope, body)
        self.appended += 1
        self._linger()

    def settle(self, position: int, count: int, body_bytes: int) -> None:
        """Be done with the live records in a range of one run, whose bodies have this size."""
        if recorded := self.ledger.settle(position, count, body_bytes):
            self._builder.settle(position, recorded)
            self._linger()

    def is_live(self, position: int) -> bool:
        run = self.ledger.run_at(position)
        return run is not None and run.is_live(position & SLOT_MASK)

    def live_positions(self, start: int, end: int) -> list[int]:
        """In a range of one run."""
        run = self.ledger.run_at(start)
        if run is None:
            return []
        return [position for position in range(start, end) if run.is_live(position & SLOT_MASK)]

    def lanes(self) -> dict[int, list[Run]]:
        """The runs with live records, in order, by lane."""
        lanes: dict[int, list[Run]] = {}
        for segment in self.ledger.segments.values():
            for run in segment.runs.values():
                if run.live:
                    lanes.setdefault(run.lane, []).append(run)
        return lanes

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

    def free_bytes(self) -> int:
        """On the disk, as of the last second or the last segment."""
        return self._janitor.free_bytes

    def latest_batch(self) -> int:
        """The batch that must be durable for all changes so far to be."""
        return self.batch - 1 if self._builder.is_empty() else self.batch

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
        if self._active.size >= self._segment_bytes or self._roll_early:
            self._roll()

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
        index = close_runs(full)
        checkpoint = snapshot(list(self.ledger.segments.values()))
        self._active = self.ledger.segment(full.number + 1)
        self._active.size = HEADER_SIZE
        self._next_base = self._active.number << SEGMENT_SHIFT
        self._open_runs = {}
        self._last_run = None
        self._log.roll(index, partial(self._rolled, full, checkpoint, self._closed))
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
        mark_sealed(segment, size)
        self._janitor.checkpoint(segment.number + 1, checkpoint)
        if closed is not None:
            self._janitor.finish(closed)

    def _tick(self) -> None:
        self._ticker = self._loop.call_later(_TICK_SECONDS, self._tick)
        self._janitor.tick()
        active = self._active
        # Only a sealed segment gives space back, and a disk alarm may be waiting for this one's.
        if active.garbage() > max(active.size // 2, self._segment_bytes // _EARLY_ROLL_FRACTION):
            self._roll_early = True
        # An empty batch after the last one shows that one was synced, so that recovery will not
        # mistake damage to it for a torn tail.
        if self._roll_early or not self._witnessed:
            self._wanted = True
            self._commit()

    def read(self, positions: list[int], max_bytes: int, done: ReadDone) -> None:
        """Fetch the first of these live records: one at least, and no more than fit."""
        runs = self._runs(positions)
        job = partial(self._reader.read, positions, _unsealed(runs), max_bytes)
        self._start_read(runs, job, done)

    def read_due(
        self, spans: list[Span], now: int, limit: int, max_bytes: int, done: ReadDone
    ) -> None:
        """Fetch the records whose deadlines passed first. Each span must have a live record."""
        for span in spans:
            run = self.ledger.run_at(span.start)
            assert run is not None
            span.settled = bytes(run.settled)
        runs = self._runs([span.start for span in spans])
        job = partial(self._reader.read_due, spans, _unsealed(runs), now, limit, max_bytes)
        self._start_read(runs, job, done)

    def read_recovered(self, runs: list[Run]) -> list[Record]:
        """Every live record of these runs, at once. Only for use before the loop gets a turn."""
        records: list[Record] = []
        for run in runs:
            positions = self.live_positions(run.base, run.base + run.count)
            while positions:
                found = self._reader.read(positions, {}, SEGMENT_BYTES)
                records += found
                positions = positions[len(found) :]
        return records

    def _runs(self, positions: list[int]) -> list[Run]:
        runs = []
        for base in {position & ~SLOT_MASK for position in positions}:
            run = self.ledger.run_at(base)
            assert run is not None
            runs.append(run)
        return runs

    def _start_read(self, runs: list[Run], job: Job, done: ReadDone) -> None:
        numbers = {run.base >> SEGMENT_SHIFT for run in runs}
        segments = [self.ledger.segments[number] for number in numbers]
        for segment in segments:
            segment.reads += 1
        self.reads += 1
        # Only these runs need have reached the file: consumers go on while a full disk stalls it.
        written = max([run.last_batch for run in runs], default=0)
        self.after_batch(written, partial(self._submit_read, segments, job, done))

    def _submit_read(self, segments: list[Segment], job: Job, done: ReadDone) -> None:
        self._read_worker.submit(job, partial(self._read_done, segments, job, done))

    def _read_done(
        self, segments: list[Segment], job: Job, done: ReadDone, result: list[Record] | Exception
    ) -> None:
        if isinstance(result, Exception) and is_out_of_descriptors(result):
            self._loop.call_later(RETRY_SECONDS, self._submit_read, segments, job, done)
            return
        for segment in segments:
            segment.reads -= 1
        self.reads -= 1
        if isinstance(result, list | StorageError):
            done(result)
        else:
            done(StorageError(f"cannot read segment {segments[0].number}: {result!r}"))

    def _forget(self, number: int) -> None:
        self._read_worker.submit(partial(self._reader.forget, number), _ignore)

    def _fail(self, error: Exception) -> None:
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
        self._read_worker.stop()
        self._reader.close()


def _unsealed(runs: list[Run]) -> dict[int, bytes]:
    return {run.base: run.index.getvalue() for run in runs if run.index is not None}


def _ignore(result: object) -> None:
    pass
