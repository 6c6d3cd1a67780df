"""Runs disk work away from the event loop, one job at a time and in order."""

import queue
import threading
from collections.abc import Callable
from typing import Any, Protocol

from leveret.storage.cores import ANY_CORE, confine, current_core

Job = Callable[[], Any]
# Called on the loop with the job's result, or with the exception that it raised.
Done = Callable[[Any], None]


class Cancellable(Protocol):
    def cancel(self) -> None: ...


class Loop(Protocol):
    """What the broker's core needs of an event loop, so that a test can stand in for one."""

    def call_soon(self, callback: Callable[..., object], /, *args: Any) -> Cancellable: ...

    def call_soon_threadsafe(
        self, callback: Callable[..., object], /, *args: Any
    ) -> Cancellable: ...

    def call_later(
        self, delay: float, callback: Callable[..., object], /, *args: Any
    ) -> Cancellable: ...


class Worker(Protocol):
    def submit(self, job: Job, done: Done) -> None: ...

    def share_core(self, sharing: bool) -> None:
        """Work on the core that the caller is on now, or again on any."""

    def stop(self) -> None:
        """Wait for the running job. No other starts, and no `done` is called, afterwards."""


def outcome(job: Job) -> Any:
    try:
        return job()
    except Exception as error:
        return error


class LoopWorker:
    """For a disk that never blocks."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._stopped = False

    def submit(self, job: Job, done: Done) -> None:
        self._loop.call_soon(self._run, job, done)

    def share_core(self, sharing: bool) -> None:
        pass

    def _run(self, job: Job, done: Done) -> None:
        if not self._stopped:
            done(outcome(job))

    def stop(self) -> None:
        self._stopped = True


class ThreadWorker:
    """A bare thread, because an executor's futures cost more than a sync on a fast disk."""

    def __init__(self, loop: Loop, name: str) -> None:
        self._loop = loop
        self._jobs: queue.SimpleQueue[tuple[Job, Done] | None] = queue.SimpleQueue()
        self._stopped = False
        self._core = ANY_CORE
        self._thread = threading.Thread(target=self._work, name=f"leveret-{name}", daemon=True)
        self._thread.start()

    def submit(self, job: Job, done: Done) -> None:
        self._jobs.put((job, done))

    def share_core(self, sharing: bool) -> None:
        core = current_core() if sharing else ANY_CORE
        if core != self._core:
            self._core = core
            assert self._thread.native_id is not None
            confine(self._thread.native_id, core)

    def _work(self) -> None:
        while (item := self._jobs.get()) and not self._stopped:
            self._loop.call_soon_threadsafe(self._report, item[1], outcome(item[0]))
            del item  # The item may hold a large batch, and the next job may be long in coming.

    def _report(self, done: Done, result: Any) -> None:
        if not self._stopped:
            done(result)

    def stop(self) -> None:
        self._stopped = True
        self._jobs.put(None)
        self._thread.join()
