"""Deadlines on one vhost's clock. All of them share one timer of the event loop."""

import heapq
from collections.abc import Callable
from typing import Final, final

from leveret.broker.core.clock import MILLISECOND, SECOND, VhostClock
from leveret.broker.core.turns import Turns
from leveret.storage.records import NEVER
from leveret.storage.worker import Cancellable

# Deadlines are wall-clock times, since they outlive the process, and the wall clock can jump.
_LONGEST_SLEEP: Final = SECOND
_SERIAL_BITS: Final = 60


@final
class Timers:
    def __init__(self, turns: Turns, clock: VhostClock) -> None:
        self._turns = turns
        self._clock = clock
        # A key is a due time and then a serial number. Unlike tuples, plain numbers are nothing
        # that the garbage collector must walk. The heap keeps cancelled keys for a while.
        self._heap: list[int] = []
        self._by_key: dict[int, Timer] = {}
        self._serial = 0
        self._wake_at = NEVER
        self._wake: Cancellable | None = None
        self._stopped = False

    def next_due(self) -> int:
        while self._heap and self._heap[0] not in self._by_key:
            heapq.heappop(self._heap)
        return self._heap[0] >> _SERIAL_BITS if self._heap else NEVER

    def catch_up(self) -> None:
        """The clock has been moved: fire what is due now, and wake in time for the rest."""
        if self._heap:
            self._fire()
        else:
            self._sleep_until(NEVER)

    def stop(self) -> None:
        self._stopped = True
        if self._wake is not None:
            self._wake.cancel()

    def schedule(self, timer: "Timer") -> None:
        self._serial += 1
        timer.key = timer.due << _SERIAL_BITS | self._serial
        self._by_key[timer.key] = timer
        heapq.heappush(self._heap, timer.key)
        if max(timer.due, self._clock.now + MILLISECOND) < self._wake_at:
            self._sleep_until(timer.due)

    def unschedule(self, timer: "Timer") -> None:
        del self._by_key[timer.key]
        if len(self._heap) > 2 * len(self._by_key):
            self._heap = list(self._by_key)
            heapq.heapify(self._heap)

    def _sleep_until(self, due: int) -> None:
        if self._wake is not None:
            self._wake.cancel()
        self._wake = None
        self._wake_at = due
        if due != NEVER and not self._stopped:
            # The loop counts whole milliseconds, and would spin on anything less.
            wait = min(max(due - self._clock.now, MILLISECOND), _LONGEST_SLEEP)
            self._wake_at = self._clock.now + wait
            self._wake = self._turns.call_later(wait / SECOND, self._fire)

    def _fire(self) -> None:
        while self.next_due() <= self._clock.now:
            if self._turns.is_spent():
                self._turns.soon(self._fire)
                return
            self._turns.spent += 2
            timer = self._by_key.pop(heapq.heappop(self._heap))
            timer.due = NEVER
            self._turns.soon(timer.callback)
        self._sleep_until(self.next_due())


@final
class Timer:
    """The callback may come early or after `cancel`, and must look for itself what is due."""

    def __init__(self, timers: Timers, callback: Callable[[], None]) -> None:
        self.callback = callback
        self.due = NEVER
        self.key = 0
        self._timers = timers

    def fire_by(self, due: int) -> None:
        if due < self.due:
            self.cancel()
            self.due = due
            self._timers.schedule(self)

    def cancel(self) -> None:
        if self.due != NEVER:
            self.due = NEVER
            self._timers.unschedule(self)
