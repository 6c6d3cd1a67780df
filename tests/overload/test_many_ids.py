"""A window of deduplication ids holds all that it was asked to, whatever the memory."""

from random import Random

import pytest

from leveret.broker.core.settings import Settings
from leveret.broker.lanes import id_table
from leveret.broker.lanes.numbers import ID_PAGES, SEEN_IDS, split_lane_number
from tests.crash.machine import Machine
from tests.support.log import disk_with

SETTINGS = Settings(memory_limit_bytes=1 << 40, segment_bytes=200_000, disk_free_limit_bytes=0)
EIGHTH = 1 << 37


def open_window(machine, exchange, size):
    client, window = machine.connect(), {"x-message-deduplication": True, "x-cache-size": size}
    client.call("queue.declare", queue="q", durable=True, arguments=None if exchange else window)
    if exchange:
        client.call("exchange.declare", exchange="x", type="fanout", durable=True, arguments=window)
        client.call("queue.bind", queue="q", exchange="x")
    client.call("basic.consume", queue="q", no_ack=True)
    machine.node.context.memory.remembered += EIGHTH
    return client


def passing(machine, client, exchange, numbers, mode=2):
    traffic = machine.node.vhosts["/"].queues["q"].traffic
    before = traffic.publish
    for number in numbers:
        headers = {"x-deduplication-header": number}
        client.publish("q", b"", exchange, delivery_mode=mode, headers=headers)
    machine.loop.run_for(1)
    assert not client.errors
    return traffic.publish - before


def live_records(machine, use):
    lanes = machine.node.context.store.lanes().items()
    return sum(run.live for n, runs in lanes if split_lane_number(n)[1] == use for run in runs)


@pytest.mark.parametrize("exchange", ["", "x"])
def test_ids_beyond_their_share_of_memory_are_found_in_the_log(exchange):
    disk, total = disk_with(), 3000
    with Machine(SETTINGS, disk, pytest.fail) as machine:
        client = open_window(machine, exchange, 10**9)
        assert passing(machine, client, exchange, range(total)) == total
        assert passing(machine, client, exchange, range(0, total, 3)) == 0
        assert machine.node.context.memory.remembered - EIGHTH < 1100 * 48
    disk.cut_power()
    with Machine(SETTINGS, disk, pytest.fail) as machine:
        assert machine.node.context.memory.remembered < 1100 * 48
        client = open_window(machine, exchange, 10**9)
        assert passing(machine, client, exchange, range(1, total + 30, 3)) == 10
        if exchange:
            client.call("exchange.delete", exchange="x")
        else:
            client.call("queue.delete", queue="q")
        machine.loop.run_for(1)
        assert live_records(machine, SEEN_IDS) == live_records(machine, ID_PAGES) == 0
        assert machine.node.context.memory.pinned == 0


@pytest.mark.parametrize("seed", range(3))
def test_a_window_in_the_log_is_exact_through_crashes(seed, monkeypatch):
    monkeypatch.setattr(id_table, "_FEWEST_KEPT", 20)  # A compiled build keeps its own figure.
    random, disk, size = Random(seed), disk_with(seed=seed), [300, 1200, 1500][seed]
    window = {}  # Whether each id is persistent, oldest first.
    for _ in range(3):
        with Machine(SETTINGS, disk, pytest.fail) as machine:
            client = open_window(machine, "x", size)
            for mode in (2, 1, 2, 2):
                numbers, new = [random.randrange(3 * size) for _ in range(300)], 0
                for number in numbers:
                    if number not in window or (mode == 2 and not window[number]):
                        window.pop(number, None)
                        window[number], new = mode == 2, new + 1
                        if len(window) > size:
                            del window[next(iter(window))]
                assert passing(machine, client, "x", numbers, mode) == new
            assert live_records(machine, SEEN_IDS) == len(window)
        disk.cut_power()
        window = {number: True for number, persistent in window.items() if persistent}
