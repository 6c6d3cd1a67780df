"""A paged queue must read its excess to dead-letter it. Nothing that happens meanwhile loses it."""

import pytest
import requests

from leveret.broker.core.settings import Settings
from leveret.broker.state.policies import Policy
from tests.crash.machine import Machine
from tests.overload.conftest import count, message
from tests.support.daemon import Daemon
from tests.support.log import disk_with
from tests.support.raw import RawClient, method_frame
from tests.support.topology import dead_letters_to
from tests.support.waiting import wait_until

KEEPS_ONE = {"x-max-length": 1} | dead_letters_to("dead")
FIVE = [message("q", b"m", delivery_mode=2)] * 5


@pytest.fixture
def daemon(start):
    daemon = start("message_memory = 1\n")
    daemon.login().call("queue.declare", queue="dead")
    return daemon


@pytest.mark.parametrize("method", ["queue.purge", "queue.delete"])
def test_a_purge_or_delete(daemon, method):
    client = daemon.login()
    client.call("queue.declare", queue="q", arguments=KEEPS_ONE)
    client.write(*FIVE, method_frame(method, queue="q"))
    assert client.expect(f"{method}-ok").message_count == 1
    wait_until(lambda: count(client, "dead") == 4)


def test_the_end_of_an_exclusive_queue(daemon):
    owner, other = daemon.login(), daemon.login()
    owner.call("queue.declare", queue="q", exclusive=True, arguments=KEEPS_ONE)
    owner.write(*FIVE, method_frame("connection.close", 0, reply_code=200))
    owner.expect("connection.close-ok")
    wait_until(lambda: count(other, "dead") == 4)


def shedding(machine, flags=None, **arguments):
    """A client of a broker that has four messages still to read for dead-lettering."""
    client = machine.connect()
    client.call("queue.declare", queue="dead", durable=True)
    client.call("queue.declare", queue="q", durable=True, arguments=arguments, **flags or {})
    queue = machine.node.vhosts["/"].queues["q"]
    client.write(*FIVE)
    machine.loop.run_until(lambda: queue.traffic.publish == 5)
    assert queue.depth.count == 1 and queue.removals.outbox.on_its_way.count >= 3
    return client


def paging(disk):
    return Machine(Settings(message_memory_bytes=1), disk, pytest.fail)


def dead_letter_to(machine, exchange):
    definition = {"dead-letter-exchange": exchange, "dead-letter-routing-key": "dead"}
    definition = {"message-ttl": 60_000} if exchange is None else definition
    with machine.node.turns:
        machine.admin.set_policy("/", Policy("p", "^q$", "queues", 0, definition))


@pytest.mark.parametrize("exchange", [None, "missing"])
def test_a_policy_that_changes_the_exchange_applies_to_later_messages_only(exchange):
    with paging(disk_with()) as machine:
        dead_letter_to(machine, "")
        client = shedding(machine, **{"x-max-length": 1})
        dead_letter_to(machine, exchange)
        client.write(*FIVE)
        machine.loop.run_for(9)
        assert (count(client, "q"), count(client, "dead")) == (1, 4)


def test_a_limit_that_is_lifted_brings_none_of_the_excess_back():
    with paging(disk_with()) as machine:
        admin = machine.admin
        definition = {key.removeprefix("x-"): value for key, value in KEEPS_ONE.items()}
        admin.set_policy("/", Policy("limit", "^q$", "queues", 0, definition))
        client = shedding(machine)
        admin.clear_policy("/", "limit")
        machine.loop.run_for(9)
        client.write(*FIVE)
        machine.loop.run_for(9)
        assert (count(client, "q"), count(client, "dead")) == (6, 4)


def test_deliveries_of_a_deleted_queue_are_not_dead_lettered():
    with paging(disk_with()) as machine:
        client = machine.connect()
        client.call("queue.declare", queue="dead", durable=True)
        client.call("queue.declare", queue="q", durable=True, auto_delete=True, arguments=KEEPS_ONE)
        client.call("basic.qos", prefetch_count=5)
        client.call("basic.consume", queue="q", consumer_tag="only")
        cancel = method_frame("basic.cancel", consumer_tag="only", nowait=True)
        reject = method_frame("basic.reject", delivery_tag=1, requeue=False)
        requeue = method_frame("basic.nack", delivery_tag=5, multiple=True, requeue=True)
        client.write(*FIVE, *FIVE, cancel, reject, requeue)
        machine.loop.run_for(9)
        assert count(client, "dead") == 4


def test_a_stop_right_after_the_exchange_is_taken_away(tmp_path):
    with Daemon(tmp_path, config="message_memory = 1\n") as daemon:
        api = f"{daemon.http_url}/api/queues/%2F/q/arguments"
        with RawClient(daemon.url).login() as client:
            for queue in ("q", "dead"):
                client.call("queue.declare", queue=queue, durable=True)
            client.write(*FIVE * 400)
            assert count(client, "q") == 2000
        for arguments in (
            KEEPS_ONE,
            {"x-dead-letter-exchange": None, "x-dead-letter-routing-key": None},
        ):
            requests.patch(
                api, json=arguments, auth=("guest", "guest"), timeout=15
            ).raise_for_status()
        assert daemon.stop() == 0
        with RawClient(daemon.start().url).login() as client:
            wait_until(lambda: (count(client, "q"), count(client, "dead")) == (1, 1999))


@pytest.mark.parametrize("event", ["auto-delete", "another exchange", "no exchange", "purge"])
@pytest.mark.parametrize("end", ["crash", "stop"])
def test_the_excess_arrives_whatever_came_just_before_the_end(event, end):
    disk = disk_with()
    with paging(disk) as machine:
        dead_letter_to(machine, "")
        client = shedding(machine, {"auto_delete": True}, **{"x-max-length": 1})
        outbox = machine.node.vhosts["/"].queues["q"].removals.outbox
        if event == "auto-delete":
            client.send("basic.consume", queue="q", consumer_tag="c", nowait=True)
            client.send("basic.cancel", consumer_tag="c", nowait=True)
        elif event == "purge":
            client.send("queue.purge", queue="q", nowait=True)
        else:
            dead_letter_to(machine, "amq.fanout" if event == "another exchange" else None)
        machine.loop.run_for(0)
        machine.loop.run_until_complete(machine.service.durable())
        assert outbox.on_its_way.count
        if end == "stop":
            machine.stop()
    with paging(disk_with(disk.stored_contents())) as machine:
        machine.loop.run_for(1)
        client = machine.connect()
        assert ("q" in machine.node.vhosts["/"].queues) == (event != "auto-delete")
        letters = list(iter(lambda: client.get("dead"), None))
        assert [letter.headers["x-first-death-queue"].value for letter in letters] == ["q"] * 4
