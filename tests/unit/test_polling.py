"""The loop polls only while answers come quickly, and never for long."""

from types import SimpleNamespace

import pytest

from leveret.broker.clock import Clock
from leveret.broker.server.polling import Poller
from tests.support.log import OpenLog


def polls_after(gaps, window=200):
    """How often it polls after the last of some replies that were answered after these gaps."""
    pending, now = [], [1.0]
    loop = SimpleNamespace(call_soon=pending.append)
    clock = Clock(loop, lambda: now[0])
    poller = Poller(clock, OpenLog().store, window)
    for gap in gaps:
        poller.sent()
        now[0] += gap / 1e6
        clock.refresh()
        poller.heard()
        while pending:
            pending.pop()()
    poller.sent()
    polls = 0
    while pending:
        now[0] += 45 / 1e6
        pending.pop()()
        polls += 1
    return polls


@pytest.mark.parametrize(
    ("gaps", "window", "polls"),
    [([50] * 9, 200, 5), ([500] * 9, 200, 0), ([50] * 9 + [500] * 2, 200, 0), ([50] * 9, 0, 0)],
)
def test_polling(gaps, window, polls):
    assert polls_after(gaps, window) == polls
