"""Long work in a coroutine gives way by time, or by steps where the clock stands still."""

import asyncio
import random

import pytest

from leveret.broker.core.clock import Clock
from leveret.broker.core.pacing import Pace
from leveret.broker.core.turns import Turns


@pytest.mark.parametrize(
    ("step_seconds", "longest"),
    [(0, 256), (2**-11, 5), (2**-20, 2098), (-1, 1)],
    ids=["still", "slow steps", "quick steps", "set back"],
)
async def test_others_run_between_the_slices(step_seconds, longest):
    loop, now, slices = asyncio.get_running_loop(), 0.0, [0]
    pace = Pace(Turns(loop, Clock(lambda: now)))
    async for _ in pace.over(range(5000)):
        if not slices[-1]:
            loop.call_soon(slices.append, 0)
        slices[-1] += 1
        now += step_seconds
    assert (sum(slices), max(slices)) == (5000, longest)


async def test_a_sort_in_slices_is_stable():
    pace = Pace(Turns(asyncio.get_running_loop(), Clock()))
    items = random.Random(0).sample(range(5000), 5000)
    assert await pace.sorted(items, lambda n: n % 7) == sorted(items, key=lambda n: n % 7)
