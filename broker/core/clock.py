"""The time that messages go by, in microseconds. A test can move it, for all vhosts or for one."""

import time
from collections.abc import Callable
from typing import Final, final

MILLISECOND: Final = 1000
SECOND: Final = 1_000_000


@final
class Clock:
    """The time is read as each turn begins, and stands still during the turn."""

    def __init__(self, source: Callable[[], float] = time.time) -> None:
        self.real = 0
        # For timeouts: real time without its jumps. The server refreshes the clock many times a
        # second, so a step back, or one of more than a second, is taken for a jump.
        self.steady = 0
        self.now = 0  # Real time, and however far a test has moved it.
        self.leads: dict[str, int] = {}  # How much further a test has moved single vhosts.
        self.source = source
        self._offset = 0
        self.refresh()

    def refresh(self) -> None:
        before = self.real
        self.real = int(self.source() * SECOND)
        self.steady += min(max(self.real - before, 0), SECOND)
        self.now = self.real + self._offset

    def elapsed(self) -> int:
        """The microseconds since the last `refresh`."""
        return int(self.source() * SECOND) - self.real

    def shift(self, microseconds: int) -> None:
        self._offset += microseconds
        self.refresh()

    def continued(self) -> "Clock":
        """A clock for the broker's next start, moved as far as tests have moved this one."""
        clock = Clock(self.source)
        clock.leads = dict(self.leads)
        clock.shift(self._offset)
        return clock


@final
class VhostClock:
    """The broker's clock as one vhost sees it. Its queues, exchanges and links read no other."""

    def __init__(self, clock: Clock, vhost: str) -> None:
        self._clock = clock
        self._vhost = vhost
        self._lead = clock.leads.get(vhost, 0)

    @property
    def now(self) -> int:
        return self._clock.now + self._lead

    @property
    def steady(self) -> int:
        return self._clock.steady

    def shift(self, microseconds: int) -> None:
        self._lead = self._clock.leads[self._vhost] = self._lead + microseconds

    def forget(self) -> None:
        """The vhost is deleted, and a new one of its name starts at the broker's time."""
        self._clock.leads.pop(self._vhost, None)
