"""A paged queue must read what it drops. Nothing that happens meanwhile may discard that."""

import pytest
import requests

from leveret.broker.core.settings import Settings
from leveret.broker.state.policies import Policy
from tests.crash.machine import Machine
from tests.overload.conftest import count, message
from tests.support.daemon import Daemon
from tests.support.log import disk_with
from tests.support.raw import RawClient, method_frame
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


def bury_in(machine, exchange):
    definition = {"dead-letter-exchange": exchange, "dead-letter-routing-key": "dead"}
    definition = {"message-ttl": 60_000} if exchange is None else definition
    machine.node.admin.set_policy("/", Policy("bury", "^q$", "queues", 0, definition))


@pytest.mark.parametrize("exchange", [None, "missing"])
def test_a_policy_that_changes_the_exchange_applies_to_later_messages_only(exchange):
    with paging(disk_with()) as machine:
        bury_in(machine, "")
        client = owing(machine, **{"x-max-length": 1})
        bury_in(machine, exchange)
        client.write(*FIVE)
        machine.loop.run_for(1)
        assert (count(client, "q"), count(client, "dead")) == (1, 4)
        assert not machine.node.commons.owing


def test_a_limit_that_is_lifted_leaves_no_debt():
    with paging(disk_with()) as machine:
        admin = machine.node.admin
        definition = {key.removeprefix("x-"): value for key, value in KEEPS_ONE.items()}
        admin.set_policy("/", Policy("limit", "^q$", "queues", 0, definition))
        client = owing(machine)
        admin.set_policy("/", Policy("limit", "^q$", "queues", 0, {"max-length": 5}))
        machine.loop.run_for(1)
        client.write(*FIVE)
        machine.loop.run_for(1)
        assert (count(client, "q"), count(client, "dead")) == (5, 0)


def test_deliveries_of_a_deleted_queue_are_not_dead_lettered():
    with paging(disk_with()) as machine:
        client = machine.connect(lambda method: None)
        client.call("queue.declare", queue="dead", durable=True)
        client.call("queue.declare", queue="q", durable=True, auto_delete=True, arguments=KEEPS_ONE)
        client.call("basic.qos", prefetch_count=5)
        client.call("basic.consume", queue="q", consumer_tag="only")
        cancel = method_frame("basic.cancel", consumer_tag="only", nowait=True)
        reject = method_frame("basic.reject", delivery_tag=1, requeue=False)
        requeue = method_frame("basic.nack", delivery_tag=5, multiple=True, requeue=True)
        client.write(*FIVE, *FIVE, cancel, reject, requeue)
        machine.loop.run_for(1)
        assert count(client, "dead") == 4
        assert not machine.node.commons.owing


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
            assert (count(client, "q"), count(client, "dead")) == (1, 1999)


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
