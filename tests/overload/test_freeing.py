"""A process goes on after `stop_app` or the end of a leader's term, and must free the old state.

The compiled build hides deliveries from the garbage collector, so only there can this fail.
"""

import gc
import weakref

import pytest

from leveret.broker.core.settings import Settings
from tests.crash.machine import Machine
from tests.support.log import disk_with

# More than a few turns give back.
MANY = 30_000


def node_after_a_stop_with_many_deliveries():
    with Machine(Settings(), disk_with(), pytest.fail) as machine:
        client = machine.connect()
        client.call("queue.declare", queue="q")
        client.call("basic.consume", queue="q")
        for _ in range(MANY):
            client.publish("q")
        queue = machine.node.vhosts["/"].queues["q"]
        machine.loop.run_until(lambda: queue.unacked == MANY)
        machine.stop()
        assert queue.unacked, "all were given back, so this shows nothing"
        return weakref.ref(machine.node)


def test_a_broker_that_stops_while_it_gives_deliveries_back_is_freed():
    node = node_after_a_stop_with_many_deliveries()
    gc.collect()
    assert node() is None
