"""Makes batches durable, in order. This is the one road by which records reach the disk."""

import logging
from collections import deque
from collections.abc import Callable
from functools import partial

from leveret.storage.disk import RESERVE, Disk
from leveret.storage.errors import is_disk_full, will_pass
from leveret.storage.records import Payload
from leveret.storage.retries import Retries
from leveret.storage.runs import Run
from leveret.storage.segments import SegmentWriter
from leveret.storage.worker import Job, Loop

log = logging.getLogger("leveret.storage")


class Log:
    """A step is tried again after an error that `will_pass`. Any other error is final."""

    def __init__(
        self, loop: Loop, disk: Disk, writer: SegmentWriter, on_failure: Callable[[Exception], None]
    ) -> None:
        self.disk_full = False
        # A write has found the disk full, even if the reserve made up for it. `Store` resets this.
        self.ran_out = False
        self.retries = Retries(log, "the log is being written again")
        self._loop = loop
        self._disk = disk
        self._writer = writer
        self._on_failure = on_failure
        self._worker = disk.worker(loop, "log")
        self._steps: deque[tuple[Job, Callable[[], None] | None]] = deque()

    def append(self, batch: Payload, share_core: bool, durable: Callable[[], None]) -> None:
        self._worker.share_core(share_core)
        self._add(lambda: self._writer.commit(batch.pieces, batch.digest), durable)

    def roll(self, runs: list[Run], rolled: Callable[[int], None]) -> None:
        """Seal the segment and start the next. `rolled` gets the sealed file's size."""
        size = 0

        def seal() -> None:
            nonlocal size
            self._writer.seal(runs)
            size = self._writer.end

        self._add(seal, None)
        self._add(self._next_segment, lambda: rolled(size))

    def _next_segment(self) -> None:
        old = self._writer
        # The index is not one of the log's batches, so the next batch reuses its number.
        self._writer = SegmentWriter.create(self._disk, old.header.number + 1, old.next_batch - 1)
        old.file.close()

    def _add(self, job: Job, done: Callable[[], None] | None) -> None:
        self._steps.append((job, done))
        if len(self._steps) == 1:
            self._start()

    def _start(self) -> None:
        job = partial(self._attempt, self._steps[0][0])
        self._worker.submit(partial(with_reserve, self._disk, job), self._finished)

    def _attempt(self, job: Job) -> None:
        try:
            job()
        except OSError as error:
            self.ran_out |= is_disk_full(error)
            raise

    def _finished(self, result: object) -> None:
        if not isinstance(result, Exception):
            self.disk_full = False
            self.retries.succeeded()
            _, done = self._steps.popleft()
            if self._steps:
                self._start()
            if done:
                done()
        elif will_pass(result):
            self.disk_full = is_disk_full(result)
            cause = "the disk is full" if self.disk_full else result
            seconds = self.retries.failed(f"{cause}; nothing is confirmed meanwhile")
            self._loop.call_later(seconds, self._start)
        else:
            self._on_failure(result)

    def close(self) -> None:
        self._worker.stop()
        self._writer.file.close()


def with_reserve(disk: Disk, job: Job) -> object:
    """Give up the reserve file for a job that finds the disk full.

    Space is only freed after acknowledgements are written, so a full disk needs a way to do that.
    """
    try:
        return job()
    except OSError as error:
        if not is_disk_full(error):
            raise
    disk.remove(RESERVE)
    return job()
