"""Long work in short slices, so that messages keep flowing meanwhile."""

import asyncio
import heapq
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any, TypeVar

_SLICE_SECONDS = 0.002
_SORTED_AT_ONCE = 2048

T = TypeVar("T")


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """Others run between items, so `items` must not be a view of something that they change."""
    pause_at = time.monotonic() + _SLICE_SECONDS
    for item in items:
        yield item
        if time.monotonic() > pause_at:
            await asyncio.sleep(0)
            pause_at = time.monotonic() + _SLICE_SECONDS


def in_chunks(items: list[T], size: int = 256) -> AsyncIterator[list[T]]:
    """For work on each item that takes less time than `paced` itself would."""
    return paced(items[first : first + size] for first in range(0, len(items), size))


async def paced_sort(items: list[T], key: Callable[[T], Any]) -> list[T]:
    """Each key is taken once, since it may change while others run."""
    keys = [key(item) async for item in paced(items)]
    places = range(len(items))
    runs = [
        sorted(places[first : first + _SORTED_AT_ONCE], key=keys.__getitem__)
        async for first in paced(places[::_SORTED_AT_ONCE])
    ]
    return [items[place] async for place in paced(heapq.merge(*runs, key=keys.__getitem__))]
