"""An event loop on a thread of its own, which other threads hand coroutines to."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")


class LoopThread:
    def __init__(self) -> None:
        self._loop = uvloop.new_event_loop()
        self._closed = False
        # Work is either refused or on the loop before its stop, so that nobody waits for ever.
        self._door = threading.Lock()
        # A daemon, so that a broker that nobody stopped does not keep the process alive.
        self._thread = threading.Thread(target=self._run, name="leveret", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        # On leaving, the runner cancels what is left, ends the executor and closes the loop.
        with asyncio.Runner(loop_factory=lambda: self._loop):
            self._loop.run_forever()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if threading.current_thread() is self._thread:
            work.close()
            raise RuntimeError("a match function runs inside the broker, and cannot call it")
        with self._door:
            if self._closed:
                work.close()
                raise RuntimeError("the broker has been stopped")
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def close(self) -> None:
        with self._door:
            self._closed = True
            self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
