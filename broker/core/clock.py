"""The one clock that message timers read. It counts microseconds and can be moved forward."""

import time
from collections.abc import Callable
from typing import Final, final

MILLISECOND: Final = 1000
SECOND: Final = 1_000_000


@final
class Clock:
    """It is read as each turn begins, and stands still during the turn."""

    def __init__(self, source: Callable[[], float] = time.time) -> None:
        self.real = 0
        # For timeouts: real time without its jumps. The server reads it many times a second.
        self.steady = 0
        self.now = 0  # Real time, and however far a test has moved it.
        self._source = source
        self._offset = 0
        self.refresh()

    def refresh(self) -> None:
        before = self.real
        self.real = int(self._source() * SECOND)
        self.steady += min(max(self.real - before, 0), SECOND)
        self.now = self.real + self._offset

    def elapsed(self) -> int:
        """Since it was last read."""
        return int(self._source() * SECOND) - self.real

    def shift(self, microseconds: int) -> None:
        self._offset += microseconds
        self.refresh()
