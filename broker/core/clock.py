"""The one clock that message timers read. It counts microseconds and can be moved forward."""

import heapq
import time
from collections.abc import Callable
from typing import Final, final

from leveret.storage.records import NEVER
from leveret.storage.worker import Cancellable, Loop

MILLISECOND: Final = 1000
SECOND: Final = 1_000_000

# Deadlines are wall-clock times, since they outlive the process, and the wall clock can jump.
_LONGEST_SLEEP: Final = SECOND


@final
class Clock:
    """`now` is read once per turn of the loop, by whatever begins the turn."""

    def __init__(self, loop: Loop, source: Callable[[], float] = time.time) -> None:
        self.loop = loop
        self.real = 0
        # For timeouts: real time without its jumps. The server reads it many times a second.
        self.steady = 0
        self.now = 0
        self.chores = 0  # Callbacks given to `soon` that have not run yet.
        self.retry_after = SECOND  # Longer while a test skips ahead, or a year would take ages.
        self._source = source
        self._offset = 0
        self._heap: list[tuple[int, int, Timer]] = []
        self._sequence = 0
        self._stale = 0
        self._wake_at = NEVER
        self._wake: Cancellable | None = None
        self._stopped = False
        self.refresh()

    def refresh(self) -> None:
        before = self.real
        self.real = int(self._source() * SECOND)
        self.steady += min(max(self.real - before, 0), _LONGEST_SLEEP)
        self.now = self.real + self._offset

    def soon(self, chore: Callable[[], None]) -> None:
        """Go on with long work in a later turn, so that others get theirs."""
        self.chores += 1
        self.loop.call_soon(self._run_chore, chore)

    def _run_chore(self, chore: Callable[[], None]) -> None:
        self.chores -= 1
        if not self._stopped:
            self.refresh()
            chore()

    def next_due(self) -> int:
        while self._heap and self._heap[0][2].sequence != self._heap[0][1]:
            heapq.heappop(self._heap)
            self._stale -= 1
        return self._heap[0][0] if self._heap else NEVER

    def shift(self, microseconds: int) -> None:
        """Move forward, and fire the timers that this makes due."""
        self._offset += microseconds
        self._fire()

    def stop(self) -> None:
        self._stopped = True
        if self._wake is not None:
            self._wake.cancel()

    def schedule(self, timer: "Timer") -> None:
        self._sequence += 1
        timer.sequence = self._sequence
        heapq.heappush(self._heap, (timer.due, timer.sequence, timer))
        if timer.due < self._wake_at:
            self._sleep_until(timer.due)

    def unschedule(self, timer: "Timer") -> None:
        timer.sequence = 0
        self._stale += 1
        if self._stale > len(self._heap) // 2:
            self._heap = [item for item in self._heap if item[2].sequence == item[1]]
            heapq.heapify(self._heap)
            self._stale = 0

    def _sleep_until(self, due: int) -> None:
        if self._wake is not None:
            self._wake.cancel()
        self._wake = None
        self._wake_at = due
        if due != NEVER and not self._stopped:
            # The loop counts whole milliseconds, and would spin on anything less.
            wait = min(max(due - self.now, MILLISECOND), _LONGEST_SLEEP)
            self._wake_at = self.now + wait
            self._wake = self.loop.call_later(wait / SECOND, self._fire)

    def _fire(self) -> None:
        self.refresh()
        while self.next_due() <= self.now:
            timer = heapq.heappop(self._heap)[2]
            timer.sequence = 0
            timer.due = NEVER
            self.soon(timer.callback)
        self._sleep_until(self.next_due())


@final
class Timer:
    """Its callback may come early or after `cancel`, and must look for itself what is due."""

    def __init__(self, clock: Clock, callback: Callable[[], None]) -> None:
        self.callback = callback
        self.due = NEVER
        self.sequence = 0
        self._clock = clock

    def fire_by(self, due: int) -> None:
        if due < self.due:
            self.cancel()
            self.due = due
            self._clock.schedule(self)

    def cancel(self) -> None:
        if self.due != NEVER:
            self.due = NEVER
            self._clock.unschedule(self)
