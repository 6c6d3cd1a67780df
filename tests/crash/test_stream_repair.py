"""A repair leaves a stream's surviving messages at their offsets."""

import pytest

from leveret.broker.core.settings import Settings
from leveret.broker.lanes.numbers import CATALOG_LANE
from leveret.broker.state.policies import Policy
from leveret.storage.offline.check import check
from leveret.storage.offline.repair import repair
from tests.crash.machine import Machine
from tests.support.log import disk_with

EACH_LIFE = 2500  # Three runs in one segment.
TOTAL = 3 * EACH_LIFE


def body(number):
    return b"<%d>" % number


def start(disk):
    return Machine(Settings(), disk, pytest.fail)


def publish(machine, numbers):
    client = machine.connect()
    client.call("queue.declare", queue="s", durable=True, arguments={"x-queue-type": "stream"})
    for number in numbers:
        client.publish("s", body(number), delivery_mode=2)
        if number % 100 == 0:
            machine.loop.run_for(0.01)
    machine.loop.run_for(0.1)


@pytest.fixture(scope="module")
def files():
    """The definitions are in a segment of their own, and each later life has left one."""
    disk = disk_with()
    for first in range(-EACH_LIFE, TOTAL, EACH_LIFE):
        with start(disk) as machine:
            publish(machine, range(max(first, 0), first + EACH_LIFE))
            machine.stop()
    return disk.contents()


def read_all(machine):
    """Bodies by offset."""
    events = []
    client = machine.connect(events.append)
    client.call("basic.qos", prefetch_count=65535)
    client.call("basic.consume", queue="s", arguments={"x-stream-offset": "first"})
    machine.loop.run_for(1)
    deliveries = [each for each in events if each.name == "basic.deliver"]
    return {each.properties["headers"]["x-stream-offset"].value: each.body for each in deliveries}


def damaged(files, how, first, last):
    [name] = [name for name, data in files.items() if body(first) in data]
    data = files[name]
    begin, end = data.index(body(first)), data.index(body(last)) + 1
    if how == "missing":
        return {each: files[each] for each in files if each != name}
    rest = b"" if how == "cut off" else bytes(end - begin) + data[end:]
    return files | {name: data[:begin] + rest}


@pytest.mark.parametrize(
    ("how", "first", "last"),
    [
        ("missing", 0, 2499),
        ("missing", 2500, 4999),
        ("cut off", 3000, 4999),
        ("zeroed", 0, 10),
        ("zeroed", 1000, 2200),
        ("zeroed", 2400, 2499),
        ("zeroed", 2500, 3700),
        ("zeroed", 6900, 7200),
        ("zeroed", 7450, 7499),
    ],
)
def test_the_messages_that_are_left_keep_their_offsets(files, how, first, last):
    disk = disk_with(damaged(files, how, first, last))
    repair(disk, check(disk))
    expected = {number: body(number) for number in range(TOTAL) if not first <= number <= last}
    for following in (TOTAL, TOTAL + 1):
        with start(disk) as machine:
            publish(machine, [following])
            expected[following] = body(following)
            assert read_all(machine) == expected
            machine.stop()


def test_the_notes_on_runs_leave_with_their_messages(files):
    with start(disk_with(files)) as machine:
        store = machine.node.store
        with machine.node.turns:
            machine.admin.set_policy("/", Policy("p", "s", "all", 0, {"max-length-bytes": 1}))
        machine.loop.run_for(1)
        lanes = store.lanes()
        del lanes[CATALOG_LANE]
        # The newest message, the first offset, and the note on one run.
        assert [sum(run.live for run in runs) for runs in lanes.values()] == [1, 1, 1]
        machine.connect().call("queue.delete", queue="s")
        machine.loop.run_for(1)
        assert list(store.lanes()) == [CATALOG_LANE]
