"""A broker that cannot be sure of its state stops, and changes nothing."""

import json

import pytest

from leveret.broker.core.settings import Settings
from leveret.broker.operations import moves
from leveret.storage.errors import StorageError
from leveret.storage.records import NEVER
from tests.crash.machine import Machine
from tests.support.log import OpenLog, disk_with, read_all
from tests.support.topology import dead_letters_to


def depths(disk):
    with Machine(Settings(), disk_with(disk.stored_contents()), pytest.fail) as machine:
        machine.loop.run_for(0.1)
        return {name: queue.depth.count for name, queue in machine.node.vhosts["/"].queues.items()}


def one_message(machine):
    client = machine.connect()
    client.call("queue.declare", queue="dead", durable=True)
    client.call("queue.declare", queue="q", durable=True, arguments=dead_letters_to("dead"))
    client.publish("q", b"m", delivery_mode=2)
    machine.loop.run_for(0.1)
    return client


def bug(*_):
    raise ZeroDivisionError


@pytest.mark.parametrize("road", ["dead letter", "move", "commit"])
def test_a_bug_between_a_settle_and_its_send_writes_neither(road):
    disk, failures = disk_with(), []
    with Machine(Settings(), disk, failures.append) as machine:
        client = one_message(machine)
        context, dead = machine.node.context, machine.node.vhosts["/"].queues["dead"]
        dead.active = False
        context.shared.on_active = lambda queue: queue is dead and bug()
        if road == "move":
            with pytest.raises(ZeroDivisionError):
                machine.ask(moves.move(machine.operations(), "q", "dead", None, lambda: ""))
        elif road == "dead letter":
            client.send("basic.reject", delivery_tag=client.get("q", no_ack=False).delivery_tag)
        else:
            client.call("tx.select")
            for queue in ("q", "dead"):
                client.publish(queue, b"committed", delivery_mode=2)
            client.send("tx.commit")
        machine.loop.run_for(2)
        assert "a bug in Leveret stopped the broker: ZeroDivisionError" in str(*failures)
        with pytest.raises(StorageError, match="a bug in Leveret"):
            machine.stop()
    assert depths(disk) == {"dead": 0, "q": 1}


def test_a_bug_that_has_changed_nothing_costs_only_its_own_connection():
    with Machine(Settings(), disk_with(), pytest.fail) as machine:
        client = one_message(machine)
        machine.node.context.shared.on_active = bug
        client.send("basic.get", queue="dead")
        assert client.expect("connection.close").reply_code == 541
        machine.node.context.shared.on_active = None
        assert machine.connect().get("q").body == b"m"


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda key, value: value.pop("auto_delete"), "the field 'auto_delete' is missing"),
        (lambda key, value: value.update(owner="7"), "the field 'owner' has the wrong type"),
        (lambda key, value: value.update(type="ring"), "does not support ring queues"),
        (lambda key, value: value.update(arguments="ff"), "cannot read the definition"),
        (lambda key, value: key.insert(0, "shelf"), "its kind is unknown"),
    ],
)
def test_a_definition_that_makes_no_sense_stops_the_start_and_drops_nothing(change, problem):
    disk = disk_with()
    with Machine(Settings(), disk, pytest.fail) as machine:
        one_message(machine)
        machine.stop()
    log = OpenLog(disk.contents())
    [record] = [r for r in read_all(log.store, log.store.lanes()[0]) if b'"q"]' in r.envelope]
    key, value = json.loads(record.envelope)
    change(key, value)
    log.store.settle(record.position, 1, 0)
    odd = log.store.append(0, json.dumps([key, value]).encode(), b"", 0, NEVER, True)
    disk = disk_with(log.close())
    with pytest.raises(StorageError, match=problem):
        Machine(Settings(), disk, pytest.fail)

    log = OpenLog(disk.contents())
    log.store.settle(odd, 1, 0)
    log.store.append(0, record.envelope, b"", 0, NEVER, True)
    assert depths(disk_with(log.close())) == {"dead": 0, "q": 1}
