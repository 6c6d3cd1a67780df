"""A commit or an import that takes many turns is all or nothing, wherever the power fails."""

import itertools
from functools import partial

import pytest

from leveret.broker.core.jobs import Steps
from leveret.broker.core.settings import Settings
from leveret.broker.definitions.exporting import export_definitions
from leveret.broker.definitions.importing import Import
from leveret.broker.lanes.numbers import CATALOG_LANE
from leveret.broker.state.records import VhostDeletion
from tests.crash.machine import Machine
from tests.support.definitions import binding, policy, queue
from tests.support.log import disk_with
from tests.support.topology import dead_letters_to

MANY = 7000


def after_each_sync(machine, disk, is_done, density=16):
    """What a broker starts with if the power fails after the first batches, and some later ones."""
    store = machine.node.store

    def has_synced(durable):
        # Turns take no virtual time, so all would lie in one batch unless each were awaited.
        store.when_durable(lambda: None)
        return store.durable > durable or is_done()

    for restarts in itertools.count():
        durable, done = store.durable, is_done()
        with Machine(Settings(), disk_with(disk.stored_contents()), pytest.fail) as restarted:
            restarted.loop.run_for(1)
            yield restarted.node
        if done:
            return
        machine.loop.run_until(partial(has_synced, durable + restarts**2 // density))


def depths(node):
    return {name: each.total() for name, each in node.vhosts["/"].queues.items()}


@pytest.fixture
def disk():
    disk = disk_with()
    disk.latency = lambda: 0
    return disk


@pytest.fixture(params=[1 << 26, 1 << 21], ids=["in memory", "paged"])
def machine(request, disk):
    with Machine(Settings(message_memory_bytes=request.param), disk, pytest.fail) as machine:
        yield machine


def open_transaction(machine, events, **target_arguments):
    """It holds all of `old`, acknowledges most, rejects 100 and publishes as many to `new`."""
    client = machine.connect(events.append)
    client.call("queue.declare", queue="dead", durable=True)
    client.call("queue.declare", queue="old", durable=True, arguments=dead_letters_to("dead"))
    client.call("queue.declare", queue="new", durable=True, arguments=target_arguments)
    for _ in range(MANY):
        client.publish("old", b"old", delivery_mode=2)
    client.call("basic.consume", queue="old", consumer_tag="c")
    machine.loop.run_until(lambda: machine.node.vhosts["/"].queues["old"].unacked == MANY)
    client.call("basic.cancel", consumer_tag="c")
    client.call("tx.select")
    client.send("basic.reject", delivery_tag=50, requeue=True)
    client.send("basic.nack", delivery_tag=101, multiple=True, requeue=False)
    client.send("basic.ack", delivery_tag=MANY, multiple=True)
    for number in range(MANY):
        client.publish("new", b"%d" % number, delivery_mode=2)
    client.call("basic.qos")
    machine.loop.run_for(0.1)
    return client


BEFORE = {"dead": 0, "old": MANY, "new": 0}
AFTER = {"dead": 100, "old": 1, "new": MANY}


def test_a_large_commit_is_whole_or_absent_after_any_batch(machine, disk):
    events = []
    client = open_transaction(machine, events)
    client.send("tx.commit")
    restarts = after_each_sync(machine, disk, lambda: events[-1].name == "tx.commit-ok")
    outcomes = [depths(node) for node in restarts]
    assert [key for key, _ in itertools.groupby(outcomes)] == [BEFORE, AFTER]
    assert outcomes.count(AFTER) > 3
    client.expect("tx.commit-ok")
    assert [client.get("new").body for _ in range(MANY)] == [b"%d" % n for n in range(MANY)]


def test_a_large_commit_keeps_its_routes_across_a_crash(machine, disk):
    events = []
    client, operator = machine.connect(events.append), machine.connect()
    for name in ("even", "odd", "later"):
        client.call("queue.declare", queue=name, durable=True)
        client.call("queue.bind", queue=name, exchange="amq.direct", routing_key=name)
    client.call("tx.select")
    for number in range(MANY):
        client.publish(("even", "odd")[number % 2], b"m", "amq.direct", delivery_mode=2)
    client.call("basic.qos")
    operator.call("queue.unbind", queue="even", exchange="amq.direct", routing_key="even")
    operator.call("queue.bind", queue="later", exchange="amq.direct", routing_key="odd")
    client.send("tx.commit")
    restarts = after_each_sync(machine, disk, lambda: events[-1].name == "tx.commit-ok")
    outcomes = [tuple(depths(node).values()) for node in restarts]
    whole = (MANY // 2, MANY // 2, 0)
    assert set(outcomes) == {(0, 0, 0), whole} and outcomes.count(whole) > 2


def test_after_a_crash_a_commit_reaches_no_queue_that_it_would_not_have(machine, disk):
    events = []
    client, operator = machine.connect(events.append), machine.connect()
    for name in ("rebound", "unbound"):
        client.call("queue.declare", queue=name, durable=True)
        client.call("queue.bind", queue=name, exchange="amq.fanout")
    client.call("tx.select")
    for _ in range(MANY):
        client.publish("", b"m", "amq.fanout", delivery_mode=2)
    client.call("basic.qos")
    for name in ("rebound", "unbound", "later"):
        operator.call("queue.delete", queue=name)
        operator.call("queue.declare", queue=name, durable=True)
    for name in ("rebound", "later"):
        operator.call("queue.bind", queue=name, exchange="amq.fanout")
    client.send("tx.commit")
    restarts = after_each_sync(machine, disk, lambda: events[-1].name == "tx.commit-ok")
    outcomes = [tuple(depths(node).values()) for node in restarts]
    assert set(outcomes) <= {(0, 0, 0), (MANY, 0, 0)} and outcomes.count((MANY, 0, 0)) > 2


@pytest.mark.parametrize("turns", [0, 2, 4, 8, 16])
def test_a_large_commit_is_whole_or_absent_if_its_client_vanishes(machine, turns):
    client = open_transaction(machine, [], **{"x-max-length": MANY, "x-overflow": "reject-publish"})
    client.send("tx.commit")
    counter = itertools.count()
    machine.loop.run_until(lambda: next(counter) > turns)
    client.close()
    machine.loop.run_for(2)
    assert depths(machine.node) in (BEFORE, AFTER)
    is_full = machine.node.vhosts["/"].queues["new"].is_full_for(1, 0)
    assert is_full == (depths(machine.node) == AFTER)
    assert machine.node.context.memory.unfinished == 0
    assert len(machine.node.store.lanes()) == 1 + sum(map(bool, depths(machine.node).values()))


def test_a_large_commit_keeps_the_room_that_it_was_promised(machine):
    client = open_transaction(machine, [], **{"x-max-length": MANY, "x-overflow": "reject-publish"})
    events = []
    other = machine.connect(events.append)
    other.call("confirm.select")
    client.send("tx.commit")
    machine.loop.run_until(machine.node.turns.has_chores)
    other.publish("new", b"late")
    client.expect("tx.commit-ok")
    assert events[-1].name == "basic.nack"
    assert depths(machine.node) == AFTER


def test_a_large_commit_is_refused_whole(machine):
    limit = {"x-max-length": MANY - 1, "x-overflow": "reject-publish"}
    client = open_transaction(machine, [], **limit)
    client.send("tx.commit")
    assert client.expect("channel.close").reply_code == 406
    machine.loop.run_for(1)
    assert depths(machine.node) == BEFORE
    assert not machine.node.vhosts["/"].queues["new"].is_full_for(MANY - 1, 0)


def test_a_large_import_is_whole_or_absent_after_any_batch(machine, disk):
    client = machine.connect()
    client.call("queue.declare", queue="old", durable=True)
    client.publish("old", b"spared", delivery_mode=2)
    names = [f"q{number}" for number in range(800)]
    document = {
        "policies": [
            policy("low", ".", {"max-length": 0}),
            policy("high", ".", {"max-length": 9}, "/", 1),
        ],
        "queues": [queue(name) for name in names],
        "bindings": [binding("amq.direct", name, name) for name in names],
    }
    machine.loop.run_for(0.1)
    before = export_definitions(machine.node)
    task = machine.loop.spawn(machine.request(Import(machine.node, document).in_turns()))
    outcomes = []
    for node in after_each_sync(machine, disk, task.done, 100):
        outcomes.append(export_definitions(node))
        assert depths(node)["old"] == 1
    after = export_definitions(machine.node)
    assert [key for key, _ in itertools.groupby(outcomes)] == [before, after]
    assert outcomes.count(after) > 3
    assert task.result().counts == {"policies": 2, "queues": 800, "bindings": 800}


def test_a_large_vhost_is_deleted_over_many_turns_and_only_once(machine, disk):
    node, names = machine.node, [f"q{number}" for number in range(2000)]
    document = {
        "queues": [queue(name) for name in names],
        "bindings": [binding("amq.direct", name, name) for name in names],
    }
    machine.ask(Import(node, document).in_turns())
    vhost, finished, left = node.vhosts["/"], [], []
    with node.turns:
        for _ in range(2):
            steps = machine.admin.deleting_vhost("/")
            Steps(node.turns, steps, partial(finished.append, True)).run()
    machine.loop.run_until(lambda: left.append(len(vhost.queues)) or len(finished) == 2)
    assert max(earlier - later for earlier, later in itertools.pairwise(left)) <= 650
    assert (left[0], left[-1]) == (2000, 0)
    machine.loop.run_for(1)
    with Machine(Settings(), disk_with(disk.stored_contents()), pytest.fail) as restarted:
        assert restarted.node.vhosts == {}


def test_a_start_finishes_the_deletion_of_a_vhost_after_any_batch(machine, disk, caplog):
    node, names = machine.node, [f"q{number}" for number in range(1500)]
    document = {
        "policies": [policy("short", ".", {"max-length": 9})],
        "queues": [queue(name) for name in names],
        "bindings": [binding("amq.direct", name, name) for name in names],
    }
    machine.ask(Import(node, document).in_turns())
    client = machine.connect()
    for name in names[::100]:
        client.publish(name, b"gone", delivery_mode=2)
    machine.loop.run_for(0.1)
    before, finished, outcomes = export_definitions(node), [], []
    with node.turns:
        Steps(node.turns, machine.admin.deleting_vhost("/"), partial(finished.append, True)).run()
        machine.admin.put_vhost("/", description="A change meanwhile must not bring it back.")
    for restarted in after_each_sync(machine, disk, lambda: finished):
        outcomes.append(export_definitions(restarted))
        if not restarted.vhosts:
            assert list(restarted.store.lanes()) == [CATALOG_LANE]
    after = export_definitions(node)
    assert [key for key, _ in itertools.groupby(outcomes)] == [before, after]
    assert outcomes.count(after) > 3
    assert "a repair lost" not in caplog.text


def test_an_old_deletion_that_a_repair_brings_back_spares_a_new_vhost(machine, disk):
    machine.connect().call("queue.declare", queue="kept", durable=True)
    with machine.node.turns:
        machine.node.registry.catalog.put(VhostDeletion("/"))
    machine.loop.run_for(1)
    with Machine(Settings(), disk_with(disk.stored_contents()), pytest.fail) as restarted:
        assert depths(restarted.node) == {"kept": 0}
