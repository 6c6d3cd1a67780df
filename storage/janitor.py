"""Writes checkpoints, and frees the space of settled records, one job at a time.

A segment is only touched once a checkpoint covers it and the settles that justify the change are
durable. Otherwise a crash could need a record that is gone, such as the source of a move.
"""

import contextlib
import logging
from collections.abc import Callable
from functools import partial

from leveret.storage.checkpoint import write_checkpoint
from leveret.storage.compaction import compact
from leveret.storage.disk import Disk
from leveret.storage.errors import DamageError, is_disk_full, is_out_of_descriptors
from leveret.storage.index import Listing, read_directory
from leveret.storage.ledger import Ledger
from leveret.storage.log import with_reserve
from leveret.storage.recovery import RESERVE
from leveret.storage.runs import Segment
from leveret.storage.segments import open_segment, segment_name
from leveret.storage.worker import Job, Loop

# A segment that is being drained will soon go whole, so it gets this many ticks to do so.
_PATIENCE_TICKS = 10
# With less free space than this, the reserve itself could set the disk alarm off for good.
_RESERVE_FROM_SEGMENTS = 8

log = logging.getLogger("leveret.storage")


class Janitor:
    def __init__(
        self,
        loop: Loop,
        disk: Disk,
        ledger: Ledger,
        segment_bytes: int,
        when_durable: Callable[[Callable[[], None]], None],
        forget: Callable[[int], None],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self.free_bytes = disk.free_bytes()
        self._disk = disk
        self._ledger = ledger
        self._segment_bytes = segment_bytes
        self._when_durable = when_durable
        self._forget = forget
        self._on_failure = on_failure
        self._worker = disk.worker(loop, "janitor")
        self._busy = False
        self._covered_below = max(ledger.segments)
        self._checkpoint: tuple[int, list[bytes]] | None = None
        self._on_idle: Callable[[], None] | None = None
        self._seen_settles: dict[int, int] = {}
        self._wasteful_ticks: dict[int, int] = {}
        self._ripe: list[Segment] = []
        self._damaged: set[int] = set()
        self._reserve_due = False

    def checkpoint(self, replay_from: int, runs: list[bytes]) -> None:
        self._checkpoint = (replay_from, runs)
        self._next()

    def finish(self, on_idle: Callable[[], None]) -> None:
        """Call back when the checkpoint is written and the empty segments are gone."""
        self._on_idle = on_idle
        self._next()

    def tick(self) -> None:
        """Look for segments that are mostly garbage."""
        self._ripe = [segment for segment in self._covered() if self._is_ripe(segment)]
        self._reserve_due = True
        self._next()

    def _covered(self) -> list[Segment]:
        return [s for s in self._ledger.segments.values() if s.number < self._covered_below]

    def _is_ripe(self, segment: Segment) -> bool:
        number = segment.number
        quiet = self._seen_settles.get(number) == segment.settles
        self._seen_settles[number] = segment.settles
        if number in self._damaged or (quiet and number not in self._wasteful_ticks):
            return False
        if segment.garbage() <= max(segment.size // 2, self._segment_bytes // 512):
            self._wasteful_ticks.pop(number, None)
            return False
        self._wasteful_ticks[number] = self._wasteful_ticks.get(number, 0) + 1
        return quiet or self._wasteful_ticks[number] >= _PATIENCE_TICKS

    def _next(self) -> None:
        if self._busy:
            return
        if empty := [s for s in self._covered() if not s.runs and not s.reads]:
            self._busy = True
            self._when_durable(partial(self._remove, empty))
        elif self._checkpoint:
            job = partial(write_checkpoint, self._disk, *self._checkpoint)
            done = partial(self._checkpointed, self._checkpoint)
            self._run(partial(with_reserve, self._disk, job), done)
        elif self._on_idle:
            on_idle, self._on_idle = self._on_idle, None
            on_idle()
        elif self._reserve_due:
            self._reserve_due = False
            self._run(self._keep_reserve, self._measured)
        else:
            # A read that began before the seal carries offsets that compaction would change.
            self._ripe = [segment for segment in self._ripe if segment.runs and not segment.reads]
            if self._ripe:
                self._compact(self._ripe.pop())

    def _run(self, job: Job, done: Callable[..., None]) -> None:
        self._busy = True
        self._worker.submit(job, partial(self._finished, done))

    def _finished(self, done: Callable[..., None], result: object) -> None:
        if not isinstance(result, Exception):
            done(result)
            self._busy = False
            self._next()
        elif is_disk_full(result) or is_out_of_descriptors(result):
            # The next tick tries again. There is none at the end, but replay can do without.
            self._busy = False
            if is_disk_full(result):
                self.free_bytes = self._disk.free_bytes()
            if self._on_idle:
                self._checkpoint = None
                self._next()
        else:
            self._on_failure(result)

    def _checkpointed(self, written: tuple[int, list[bytes]], _: object) -> None:
        self._covered_below = written[0]
        if self._checkpoint is written:
            self._checkpoint = None
        self._reserve_due = True

    def _remove(self, segments: list[Segment]) -> None:
        def remove() -> None:
            for segment in segments:
                self._disk.remove(segment_name(segment.number))

        def removed(_: object) -> None:
            for segment in segments:
                del self._ledger.segments[segment.number]
                self._seen_settles.pop(segment.number, None)
                self._wasteful_ticks.pop(segment.number, None)
                self._forget(segment.number)

        self._run(remove, removed)

    def _compact(self, segment: Segment) -> None:
        settled = {base: bytes(run.settled) for base, run in segment.runs.items()}
        job = partial(self._rewrite, segment.number, settled)
        self._busy = True
        done = partial(self._compacted, segment, segment.settles)
        self._when_durable(partial(self._run, job, done))

    def _rewrite(
        self, number: int, settled: dict[int, bytes]
    ) -> tuple[int, dict[int, Listing]] | None:
        try:
            with_reserve(self._disk, partial(compact, self._disk, number, settled))
        except DamageError as damage:
            log.error("cannot compact: %s", damage)
            return None
        with open_segment(self._disk, number) as file:
            return file.size(), read_directory(file)

    def _compacted(
        self, segment: Segment, settles: int, result: tuple[int, dict[int, Listing]] | None
    ) -> None:
        self._wasteful_ticks.pop(segment.number, None)
        self._ripe = [other for other in self._ripe if other is not segment]
        # What was settled meanwhile is still in the file, so the next tick must count it as new.
        self._seen_settles[segment.number] = settles
        if result is None:
            self._damaged.add(segment.number)
            return
        segment.size, directory = result
        for run in segment.runs.values():
            listing = directory[run.base]
            run.filed, run.filed_bytes = listing.count, listing.body_bytes
            run.file_share = listing.file_share
        self._forget(segment.number)

    def _keep_reserve(self) -> int:
        free = self._disk.free_bytes()
        if (
            free > _RESERVE_FROM_SEGMENTS * self._segment_bytes
            and RESERVE not in self._disk.names()
        ):
            with contextlib.closing(self._disk.create(RESERVE)) as file:
                file.allocate(self._segment_bytes)
        return free

    def _measured(self, free_bytes: int) -> None:
        self.free_bytes = free_bytes

    def close(self) -> None:
        self._worker.stop()
