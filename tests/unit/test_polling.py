"""The loop polls only while answers and syncs come quickly, and never for long."""

import os
import queue
import sys
from types import SimpleNamespace

import pytest

from leveret.broker.core.clock import Clock
from leveret.broker.core.turns import Turns
from leveret.broker.runtime.polling import Poller
from leveret.storage.worker import ThreadWorker
from tests.crash.loop import VirtualLoop
from tests.support.log import OpenLog

POLL = 45  # Microseconds that each poll takes here.


class Polled:
    """A poller whose polls a test runs itself, beside a store whose disk takes no time."""

    def __init__(self, window=200):
        self.log = OpenLog()
        self._pending = []
        self._now = 1.0
        self.drift = 0  # Microseconds that pass whenever the clock is read.
        self._clock = Clock(self._read)
        turns = Turns(SimpleNamespace(call_soon=self._pending.append), self._clock)
        self.poller = Poller(turns, self.log.store, window)

    def _read(self):
        self._now += self.drift / 1e6
        return self._now

    def wait(self, microseconds):
        self._now += microseconds / 1e6
        self._clock.refresh()

    def polls(self):
        """How often it polls if nothing happens."""
        polls = 0
        while self._pending:
            self.wait(POLL)
            self._pending.pop()()
            polls += 1
        return polls

    def begin_batch(self, size, reads):
        for _ in range(reads):
            self.poller.heard()
        self.log.append(bytes(size))
        self.log.store.when_durable(lambda: None)
        self.log.loop.run_until(self.log.store.is_writing)


@pytest.mark.parametrize(
    ("gaps", "window", "polls"),
    [([50] * 9, 200, 5), ([500] * 9, 200, 0), ([50] * 9 + [500] * 2, 200, 0), ([50] * 9, 0, 0)],
)
def test_polling_for_a_client(gaps, window, polls):
    polled = Polled(window)
    for gap in gaps:
        polled.poller.sent(10)
        polled.wait(gap)
        polled.poller.heard()
        polled.polls()
    polled.poller.sent(10)
    assert polled.polls() == polls


@pytest.mark.parametrize(
    ("syncs", "size", "reads", "window", "polls"),
    [
        pytest.param([150] * 9, 10, 1, 200, 18, id="for 800 us at most, if the disk hangs"),
        pytest.param([5000] * 9, 10, 1, 200, 0, id="a slow disk"),
        pytest.param([150] * 9 + [5000] * 2, 10, 1, 200, 0, id="a disk that became slow"),
        pytest.param([150] * 9, 10_000, 1, 200, 0, id="a large batch"),
        pytest.param([150] * 9, 10, 20, 200, 0, id="a busy loop"),
        pytest.param([150] * 9, 10, 0, 200, 0, id="no client has asked for it"),
        pytest.param([150] * 9, 10, 1, 0, 0, id="turned off"),
    ],
)
def test_polling_for_a_sync(syncs, size, reads, window, polls):
    polled = Polled(window)
    for microseconds in syncs:
        polled.begin_batch(10, 1)
        polled.wait(microseconds)
        polled.log.sync()
        polled.polls()
    polled.begin_batch(size, reads)
    assert polled.polls() == polls


def test_polling_rests_ever_longer_while_giving_way_costs_a_time_slice():
    polled = Polled(window=10_000)

    def polls_after_a_reply():
        polled.poller.heard()
        polled.poller.sent(10)
        return polled.polls()

    for _ in range(9):
        polled.poller.sent(10)
        polled.poller.heard()
    for calm, rest in [(0, 8), (0, 32), (0, 128), (0, 512), (0, 1000), (50, 8)]:
        polled.wait(calm * 1000)
        polled.drift = 2000
        assert polls_after_a_reply() == 1
        polled.drift = 0
        polled.poller.heard()
        polled.wait((rest - 3) * 1000)
        assert polls_after_a_reply() == 0
        polled.poller.heard()
        polled.wait(2000)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a thread choose its core")
def test_a_worker_gets_all_its_cores_back():
    seen = queue.SimpleQueue()
    worker = ThreadWorker(VirtualLoop(), "test")

    def placement(sharing):
        worker.share_core(sharing)
        worker.submit(lambda: seen.put((os.sched_getaffinity(0), os.sched_getscheduler(0))), print)
        return seen.get(timeout=10)

    ours = os.sched_getaffinity(0), os.sched_getscheduler(0)
    cores, policy = placement(True)
    assert (len(cores), policy) == (1, os.SCHED_BATCH)
    assert placement(False) == ours
    assert (os.sched_getaffinity(0), os.sched_getscheduler(0)) == ours
    worker.stop()
