"""The message's cost, the clock, and the budget of a turn."""

import pytest

from leveret.broker.core.clock import Clock
from leveret.broker.core.message import Message
from leveret.broker.core.turns import Turns


def test_blind_copies_count_towards_memory():
    hidden = Message(b"", b"", b"", 0)
    hidden.copies = ["k" * 100_000]
    assert hidden.cost() > 100_000


def test_timeouts_ignore_a_jump_of_the_wall_clock():
    times = iter([1000.0, 1000.5, 5000.0, 10.0, 10.25])
    clock = Clock(lambda: next(times))
    before = clock.steady
    for _ in range(4):
        clock.refresh()
    assert clock.steady - before == 1_750_000


@pytest.mark.parametrize("put_off", [Turns.defer, Turns.at_end])
def test_work_that_is_put_off_counts_towards_its_turn(put_off):
    turns, done = Turns(None, Clock(lambda: 0.0)), []
    with turns:
        for _ in range(5000):
            if not turns.is_spent():
                put_off(turns, lambda: done.append(None))
    assert 100 < len(done) < 1000
