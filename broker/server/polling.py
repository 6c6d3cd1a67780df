"""Keeps the loop awake for a moment while clients answer quickly.

Waking a sleeping core can take longer than serving a request, most of all in a virtual machine.
"""

import os
from typing import Final, final

from leveret.broker.clock import Clock
from leveret.storage.store import Store

# Polling starts at half of this many quick answers more than slow ones.
_MOST_CREDIT: Final = 8


@final
class Poller:
    """`window` is how long to poll after a write, in microseconds."""

    def __init__(self, clock: Clock, store: Store, window: int) -> None:
        self._clock = clock
        self._store = store
        self._window = window
        self._sent_at = 0
        self._credit = 0
        self._polling = False

    def heard(self) -> None:
        if self._sent_at:
            quick = self._clock.real - self._sent_at < self._window
            self._credit = min(self._credit + 1, _MOST_CREDIT) if quick else self._credit >> 1
            self._sent_at = 0

    def sent(self) -> None:
        if self._window:
            self._clock.refresh()
            self._sent_at = self._clock.real
            if not self._polling and 2 * self._credit >= _MOST_CREDIT:
                self._polling = True
                self._clock.loop.call_soon(self._poll)

    def _poll(self) -> None:
        """With a callback pending, the loop looks at its sockets without waiting."""
        self._clock.refresh()
        waiting = 0 <= self._clock.real - self._sent_at < self._window
        # The disk's threads need the interpreter, and perhaps this core.
        self._polling = waiting and not self._store.is_busy()
        if self._polling:
            os.sched_yield()
            self._clock.loop.call_soon(self._poll)
