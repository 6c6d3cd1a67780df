"""An idle broker is seldom woken, and the first turn brings back the quick ticks."""

import asyncio

import pytest

from leveret.broker.core.clock import Clock
from leveret.broker.core.pulse import Pulse
from leveret.broker.core.turns import Turns
from tests.crash.loop import VirtualLoop


@pytest.mark.parametrize("may_rest, idle_ticks", [(True, 10), (False, 200)])
def test_ticks_follow_the_work(may_rest, idle_ticks):
    loop, ticks = VirtualLoop(), []
    turns = Turns(loop, Clock(loop.time))
    pulse = Pulse(turns, lambda _: ticks.append(loop.now) or may_rest)

    def ticks_in(seconds):
        ticks.clear()
        loop.run_until_complete(asyncio.sleep(seconds))
        return len(ticks)

    ticks_in(1.01)
    assert ticks_in(10) == idle_ticks
    for _ in range(10):
        with turns:
            pass
        assert ticks_in(0.0501) >= 1
    pulse.stop()
    assert ticks_in(10) == 0 and not turns.sleepers
