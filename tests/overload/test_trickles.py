"""Queues that get a message now and then, beside a flood, cost no memory for each message."""

import contextlib
from random import Random

import pytest

from leveret.broker.core.settings import Settings
from leveret.broker.lanes.cursor import Cursor
from leveret.storage.errors import StorageError
from tests.crash import faults
from tests.crash.loop import Crash
from tests.crash.machine import Machine
from tests.support.log import disk_with

# Each flood fills a segment, and so small a budget finds any number of runs too many.
SETTINGS = Settings(
    segment_bytes=8000,
    message_memory_bytes=1000,
    memory_limit_bytes=1 << 40,
    disk_free_limit_bytes=0,
)
KINDS = ["stream", "classic", "quorum"]


def declare(client):
    for kind in KINDS:
        client.call("queue.declare", queue=kind, durable=True, arguments={"x-queue-type": kind})
        client.call("queue.bind", queue=kind, exchange="amq.fanout")
    client.call("queue.declare", queue="flood", durable=True, arguments={"x-max-length": 1})
    return client


def trickle(machine, client, numbers, padding=b""):
    for number in numbers:
        client.publish("", number.to_bytes(4) + padding, "amq.fanout", delivery_mode=2)
        client.publish("flood", bytes(8000), delivery_mode=2)
        machine.loop.run_for(0.06)


def lane_of(machine, kind):
    return machine.node.vhosts["/"].queues[kind].front()


def contents(machine, kind):
    got, total = [], lane_of(machine, kind).count
    client = machine.connect(lambda method: method.name == "basic.deliver" and got.append(method))
    client.call("basic.qos", prefetch_count=10_000)
    arguments = {"x-stream-offset": "first"} if kind == "stream" else {}
    client.call("basic.consume", queue=kind, arguments=arguments)
    machine.loop.run_until(lambda: len(got) == total)
    numbers = [int.from_bytes(each.body[:4]) for each in got]
    if kind == "stream":
        assert [each.properties["headers"]["x-stream-offset"].value for each in got] == numbers
    return numbers


def test_few_runs_hold_a_trickle_before_and_after_a_restart():
    disk, total = disk_with(), 300
    with Machine(SETTINGS, disk, pytest.fail) as machine:
        trickle(machine, declare(machine.connect()), range(total))
        store = machine.node.context.store
        assert all(len(lane_of(machine, kind).stretches) < 20 for kind in KINDS)
        assert sum(map(len, store.lanes().values())) < 80
        # Each message's copies were written a few times at most.
        assert store.appended < total * (3 + 4 * len(KINDS))
        machine.stop()
    with Machine(SETTINGS, disk, pytest.fail) as machine:
        for kind in KINDS:
            assert len(lane_of(machine, kind).stretches) < 20
            assert contents(machine, kind) == list(range(total))


@pytest.mark.parametrize("seed", range(8))
def test_a_crash_leaves_each_message_once_and_in_its_place(seed):
    random, disk, total = Random(seed), disk_with(seed=seed), 0
    for _ in range(3):
        with contextlib.suppress(Crash, StorageError), Machine(SETTINGS, disk, id) as machine:
            client = declare(machine.connect())
            assert lane_of(machine, "stream").count >= total
            total = lane_of(machine, "stream").count
            disk.arm("crash", random.randrange(150, 700))
            for number in range(total, total + 40):
                trickle(machine, client, [number])
                total = number
        faults.end_life(disk, random)
        disk.disarm()
    with Machine(SETTINGS, disk, pytest.fail) as machine:
        expected = list(range(max(lane_of(machine, "stream").count, total)))
        assert [contents(machine, kind) for kind in KINDS] == [expected] * len(KINDS)


def test_messages_that_an_operator_has_listed_keep_their_ids():
    with Machine(SETTINGS, disk_with(), pytest.fail) as machine:
        client = declare(machine.connect())
        trickle(machine, client, range(5))
        lane = lane_of(machine, "classic")
        Cursor(lane)
        listed = [position for stretch in lane.stretches for position in stretch.positions()]
        trickle(machine, client, range(5, 40))
        assert all(map(machine.node.context.store.is_live, listed)) and len(lane.stretches) < 20


def test_large_bodies_that_queues_share_are_not_copied():
    with Machine(SETTINGS, disk_with(), pytest.fail) as machine:
        trickle(machine, declare(machine.connect()), range(20), bytes(10_000))
        assert all(len(lane_of(machine, kind).stretches) >= 20 for kind in KINDS)
