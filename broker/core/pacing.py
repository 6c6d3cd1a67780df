"""A coroutine's long work in short slices, so that messages keep flowing meanwhile."""

import asyncio
import heapq
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any, TypeVar

from leveret.broker.core.coroutines import called_back
from leveret.broker.core.turns import Turns

_SLICE_SECONDS = 0.002
_SLICE_STEPS = 256  # Where the clock stands still, as in a simulation.
_SORTED_AT_ONCE = 2048

T = TypeVar("T")


class Pace:
    """What `Job.yields` is to background work. Loops that share a pace share its slices.

    Work that `writes` to the log also gives way once its turn is spent, and waits while the log is
    backlogged.
    """

    def __init__(self, turns: Turns, writes: bool = False) -> None:
        self._turns = turns
        self._writes = writes
        self._seconds = turns.clock.source
        self._began = self._seconds()
        self._steps = 0

    def is_due(self) -> bool:
        """Count a step. Returns whether the work must `pause` before the next."""
        self._steps += 1
        elapsed = self._seconds() - self._began
        if not 0 <= elapsed < _SLICE_SECONDS or (not elapsed and self._steps >= _SLICE_STEPS):
            return True
        return self._writes and self._turns.is_busy()

    async def pause(self) -> None:
        await (called_back(self._turns.when_room) if self._writes else asyncio.sleep(0))
        self._began, self._steps = self._seconds(), 0

    async def over(self, items: Iterable[T]) -> AsyncIterator[T]:
        """Others run between items, so `items` must not be a view of something that they change."""
        for item in items:
            yield item
            if self.is_due():
                await self.pause()

    def chunks(self, items: list[T], size: int = 256) -> AsyncIterator[list[T]]:
        """For work on each item that takes less time than counting a step would."""
        return self.over(items[first : first + size] for first in range(0, len(items), size))

    async def sorted(self, items: list[T], key: Callable[[T], Any]) -> list[T]:
        """Each key is taken once, since it may change while others run."""
        keys = [key(item) async for chunk in self.chunks(items, 8) for item in chunk]
        places = list(range(len(items)))
        runs = [
            sorted(chunk, key=keys.__getitem__)
            async for chunk in self.chunks(places, _SORTED_AT_ONCE)
        ]
        return [items[place] async for place in self.over(heapq.merge(*runs, key=keys.__getitem__))]
