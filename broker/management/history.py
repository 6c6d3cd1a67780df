"""The past values of counters: an hour of them finely and a day coarsely, in bounded memory.

Time goes in ticks. An owner's history is one array of rows, each a tick and the values from then
on, so an idle owner costs nothing more. When the rows outgrow their budget, all steps are doubled.
"""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

from leveret.broker.core.pacing import Pace

TICK_SECONDS = 5
HOUR, DAY = 3600 // TICK_SECONDS, 86400 // TICK_SECONDS
COARSE_TICKS = 300 // TICK_SECONDS
MOST_SAMPLES = 1000
# A request for an hour begins up to one step earlier.
_FINE_TICKS = HOUR + 2 * COARSE_TICKS

Owner = TypeVar("Owner", bound=Hashable)
Values = Sequence[int]


class Span(NamedTuple):
    """What a request asks for, in seconds."""

    age: int
    step: int


def _steps_in(ticks: int, step: int) -> int:
    return -(-ticks // step)


def _with_row(rows: "array[int]", row: Values) -> "array[int]":
    """Four bytes to a number, until one needs eight."""
    if rows.typecode == "I" and max(row) >> 32:
        rows = array("Q", rows)
    rows.extend(row)
    return rows


class History(Generic[Owner]):
    """`width_of` gives the number of an owner's values, none of which is negative."""

    def __init__(self, budget_bytes: int, width_of: Callable[[Owner], int]) -> None:
        self.budget_bytes = budget_bytes
        self.used_bytes = 0
        self.coarseness = 1  # What the steps are multiplied by.
        self.rows: dict[Owner, array[int]] = {}
        self._width_of = width_of
        self._thinned_at = 0

    def begin(self, owner: Owner, values: Values) -> None:
        """Unless it has a history, these are its values for all the time before."""
        if owner not in self.rows:
            self._replace(owner, _with_row(array("I"), (0, *values)))

    def _replace(self, owner: Owner, rows: "array[int]") -> None:
        if (old := self.rows.get(owner)) is not None:
            self.used_bytes -= len(old) * old.itemsize
        self.rows[owner] = rows
        self.used_bytes += len(rows) * rows.itemsize

    def forget(self, owner: Owner) -> None:
        if (rows := self.rows.pop(owner, None)) is not None:
            self.used_bytes -= len(rows) * rows.itemsize

    def last(self, owner: Owner) -> Values:
        return self.rows[owner][-self._width_of(owner) :]

    def unchanged_since(self, owner: Owner, values: tuple[int, ...]) -> int:
        """The tick of its last row if that has these values, or else 0."""
        rows = self.rows.get(owner)
        return rows[-len(values) - 1] if rows and tuple(rows[-len(values) :]) == values else 0

    def record(self, owner: Owner, tick: int, values: tuple[int, ...]) -> None:
        """The owner must have had its `begin`."""
        rows, start = self.rows[owner], -len(values) - 1
        if tuple(rows[start + 1 :]) == values:
            return
        self.used_bytes -= len(rows) * rows.itemsize
        if _steps_in(rows[start], self.coarseness) >= _steps_in(tick, self.coarseness):
            del rows[start:]
        rows = self.rows[owner] = _with_row(rows, (tick, *values))
        self.used_bytes += len(rows) * rows.itemsize

    async def thin(self, tick: int, pace: Pace) -> None:
        """Drop the rows that are too old or too close together. Call it at every tick."""
        if tick - self._thinned_at < COARSE_TICKS and self.used_bytes <= self.budget_bytes:
            return
        self._thinned_at = tick
        if self.used_bytes < self.budget_bytes // 4:
            self.coarseness = max(self.coarseness // 2, 1)
        while True:
            async for owner in pace.over(list(self.rows)):
                if owner in self.rows:
                    self._thin_one(owner, tick)
            # With some room to spare, or the next tick would begin again.
            if self.used_bytes <= self.budget_bytes * 7 // 8 or self.coarseness > DAY:
                return
            self.coarseness *= 2

    def _thin_one(self, owner: Owner, now: int) -> None:
        """Of the rows in one step the last stays, so the values at whole steps remain exact."""
        rows, width = self.rows[owner], self._width_of(owner) + 1
        if len(rows) == width:
            return
        ticks = rows[::width]
        fine, coarse = self.coarseness, self.coarseness * COARSE_TICKS
        oldest = max(bisect_right(ticks, now - DAY - coarse) - 1, 0)
        kept = array(rows.typecode)
        for number in range(oldest, len(ticks) - 1):
            tick, following = ticks[number], ticks[number + 1]
            step = coarse if following < now - _FINE_TICKS else fine
            if -tick // step != -following // step:
                kept += rows[number * width : (number + 1) * width]
        self._replace(owner, kept + rows[-width:])

    def ticks_for(self, span: Span, first: int, latest: int) -> range:
        """The newest first. They are further apart than was asked, if no closer ones are kept."""
        age = min(max(span.age, 0) // TICK_SECONDS, DAY, latest - first)
        kept = self.coarseness * (1 if age <= HOUR else COARSE_TICKS)
        step = max(_steps_in(span.step, TICK_SECONDS), _steps_in(age, MOST_SAMPLES - 1))
        step = _steps_in(step, kept) * kept
        newest = latest // step * step
        if newest < first or step > DAY:
            return range(latest, latest - 1, -1)
        return range(newest, max(newest - age, first) - 1, -step)

    def values_at(self, owner: Owner, ticks: range) -> list[Values]:
        rows, width = self.rows[owner], self._width_of(owner) + 1
        known = rows[::width]
        starts = (max(bisect_right(known, tick) - 1, 0) * width for tick in ticks)
        return [rows[start + 1 : start + width] for start in starts]
