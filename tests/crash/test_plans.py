"""A plan is applied whole or not at all, wherever the power fails and whatever clients do."""

import itertools

import pytest

from leveret.broker.core.settings import Settings
from leveret.broker.definitions.exporting import export_definitions
from leveret.broker.definitions.importing import Import
from leveret.broker.definitions.planning import Plan
from tests.crash.machine import Machine
from tests.crash.test_large_changes import after_each_sync, depths
from tests.support.definitions import binding, exchange, policy, queue
from tests.support.log import disk_with

NAMES = [f"q{number}" for number in range(300)]
# The queue `spared` would lose its message under the new policy with its old arguments.
OLD = {
    "policies": [policy("old", "^q", {"max-length": 7})],
    "queues": [*(queue(name + end) for name in NAMES for end in ("", "-old")), queue("spared")],
    "exchanges": [exchange("old", "direct"), exchange("x", "direct")],
    "bindings": [binding("old", name, name) for name in NAMES],
}
NEW = {
    "policies": [policy("new", "^spared$", {"max-length": 0})],
    "queues": [
        *(queue(name + end, max_length=9) for name in NAMES for end in ("", "-new")),
        queue("spared", overflow="reject-publish"),
    ],
    "exchanges": [exchange("x", "direct", arguments={"alternate-exchange": "amq.fanout"})],
    "bindings": [binding("x", name, name) for name in NAMES],
}


@pytest.fixture
def disk():
    disk = disk_with()
    disk.latency = lambda: 0
    return disk


@pytest.fixture
def machine(disk):
    with Machine(Settings(), disk, pytest.fail) as machine:
        machine.ask(Import(machine.node, OLD).in_turns())
        machine.connect().publish("spared", b"m", delivery_mode=2)
        machine.loop.run_for(0.1)
        yield machine


def applying(machine, destroy_messages=False, meanwhile=lambda: None):
    async def apply():
        with Plan(machine.node, NEW, prune=True) as plan:
            await plan.make()
            assert not plan.problems
            meanwhile()
            return await plan.apply(destroy_messages)

    return machine.loop.spawn(machine.request(apply()))


def defined(node):
    document = export_definitions(node)
    return {name: sorted(map(str, document[name])) for name in NEW}


@pytest.mark.parametrize("destroy_messages", [False, True])
def test_a_large_plan_is_whole_or_absent_after_any_batch(machine, disk, destroy_messages):
    if destroy_messages:
        machine.connect().publish("q299-old", b"m", delivery_mode=2)
        machine.loop.run_for(0.1)
    before, task, outcomes = defined(machine.node), applying(machine, destroy_messages), []
    for node in after_each_sync(machine, disk, task.done, 100):
        outcomes.append(defined(node))
        assert depths(node)["spared"] == 1
    after = defined(machine.node)
    assert [key for key, _ in itertools.groupby(outcomes)] == [before, after]
    assert outcomes.count(after) > 3
    assert (task.result().refusal, task.result().overtaken) == ("", [])
    assert depths(machine.node) == {each["name"]: 0 for each in NEW["queues"]} | {"spared": 1}


def test_a_change_between_planning_and_committing_stops_everything(machine):
    task = applying(machine, meanwhile=lambda: machine.admin.clear_policy("/", "old"))
    before = defined(machine.node) | {"policies": []}
    machine.loop.run_until(task.done)
    assert task.result().refusal == "policy 'old' in vhost '/' has changed meanwhile"
    assert defined(machine.node) == before


def test_a_message_that_comes_before_the_commit_stops_everything(machine):
    client, before = machine.connect(), defined(machine.node)
    task = applying(machine, meanwhile=lambda: client.publish("q7-old", b"m"))
    machine.loop.run_until(task.done)
    assert "'q7-old' in vhost '/' has got messages" in task.result().refusal
    assert defined(machine.node) == before


def test_a_client_is_served_after_the_commit_and_its_message_keeps_its_queue(machine, disk):
    events = []
    client = machine.connect(events.append)
    client.call("confirm.select")
    task = applying(machine)
    machine.loop.run_until(lambda: machine.node.registry.commits_under_way)
    client.publish("q299-old", b"late", delivery_mode=2)
    machine.loop.run_until(lambda: events[-1].name == "basic.ack")
    assert not task.done()
    for node in after_each_sync(machine, disk, task.done):
        assert depths(node)["q299-old"] == 1
    assert [change.record.name for change in task.result().overtaken] == ["q299-old"]
