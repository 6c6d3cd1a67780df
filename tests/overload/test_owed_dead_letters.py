"""A paged queue must read what it drops. Nothing that happens meanwhile may discard that."""

import pytest

from leveret.broker.policies import Policy
from leveret.broker.settings import Settings
from tests.crash.machine import Machine
from tests.overload.conftest import count, message
from tests.support.log import disk_with
from tests.support.raw import method_frame
from tests.support.waiting import wait_until

KEEPS_ONE = {"x-max-length": 1, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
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
    assert count(client, "dead") == 4


def test_the_end_of_an_exclusive_queue(daemon):
    owner, other = daemon.login(), daemon.login()
    owner.call("queue.declare", queue="q", exclusive=True, arguments=KEEPS_ONE)
    owner.write(*FIVE, method_frame("connection.close", 0, reply_code=200))
    owner.expect("connection.close-ok")
    wait_until(lambda: count(other, "dead") == 4)


def owing(machine, **arguments):
    """A client of a broker that is still reading four messages to drop."""
    client = machine.connect(lambda method: None)
    client.call("queue.declare", queue="dead", durable=True)
    client.call("queue.declare", queue="q", durable=True, arguments=arguments)
    client.write(*FIVE)
    machine.loop.run_until(lambda: machine.node.admin.vhosts["/"].queues["q"].depth.count == 5)
    return client


def paging(disk):
    return Machine(Settings(message_memory_bytes=1), disk, pytest.fail)


def test_a_policy_that_takes_the_dead_letter_exchange_away():
    with paging(disk_with()) as machine:
        admin = machine.node.admin
        definition = {"dead-letter-exchange": "", "dead-letter-routing-key": "dead"}
        admin.set_policy("/", Policy("bury", "^q$", "queues", 0, definition))
        client = owing(machine, **{"x-max-length": 1})
        admin.set_policy("/", Policy("bury", "^q$", "queues", 0, {"message-ttl": 60_000}))
        machine.loop.run_for(1)
        client.write(*FIVE)
        machine.loop.run_for(1)
        assert (count(client, "q"), count(client, "dead")) == (1, 4)


def test_a_purge_as_the_broker_stops():
    disk = disk_with()
    with paging(disk) as machine:
        client = owing(machine, **KEEPS_ONE)
        machine.node.commons.stopping = True
        client.send("queue.purge", queue="q")
        machine.stop(client)
    with paging(disk_with(disk.contents())) as machine:
        client = machine.connect(lambda method: None)
        machine.loop.run_for(1)
        assert count(client, "dead") == 4
