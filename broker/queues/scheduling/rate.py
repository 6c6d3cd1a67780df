"""Spaces a queue's deliveries."""

import math
from typing import Final, final

from leveret.broker.core.clock import SECOND

_SAVED_SECONDS: Final = 0.1
_ALMOST_ONE: Final = 1 - 1e-9  # Sums of fractions fall just short.


@final
class Rate:
    def __init__(self, per_second: float, now: int) -> None:
        self.per_second = per_second
        self._credit = 1.0  # In deliveries.
        self._counted_at = now

    def change(self, per_second: float, now: int) -> None:
        self._count(now)
        self.per_second = per_second

    def _count(self, now: int) -> None:
        earned = max(now - self._counted_at, 0) * self.per_second / SECOND
        self._credit = min(self._credit + earned, max(self.per_second * _SAVED_SECONDS, 1.0))
        self._counted_at = now

    def next_at(self, now: int) -> int:
        """When a delivery is allowed, which may be `now`."""
        self._count(now)
        if self._credit >= _ALMOST_ONE:
            return now
        return now + math.ceil((_ALMOST_ONE - self._credit) * SECOND / self.per_second)

    def spend(self) -> None:
        self._credit -= 1.0
