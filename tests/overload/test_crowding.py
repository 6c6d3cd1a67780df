"""A queue whose dead letters pile up slows every kind of publisher."""

import pytest

from leveret.broker.core.counters import Traffic
from leveret.broker.core.settings import Settings
from leveret.broker.operations.publisher import Publisher
from leveret.broker.sessions import pauses
from leveret.broker.sessions.one_off import after_publish
from leveret.protocol.properties import header_from_python
from leveret.protocol.strings import make_address
from tests.crash.machine import Machine
from tests.support.log import disk_with
from tests.support.topology import dead_letters_to

BACKLOG = 12_000


@pytest.fixture
def crowded():
    """A broker, and the outbox of its queue `q`, whose backlog has just been cut to nothing."""
    disk = disk_with()
    with Machine(Settings(message_memory_bytes=1 << 20), disk, pytest.fail) as machine:
        client = machine.connect()
        client.call("queue.declare", queue="dead")
        client.call("queue.declare", queue="q", durable=True, arguments=dead_letters_to("dead"))
        for _ in range(BACKLOG):
            client.publish("q", b"m", delivery_mode=2)
        client.call("basic.qos")
        machine.loop.run_for(1)
        client.call("tx.select")
        disk.cache_hits, disk.latency = 0, lambda: 0.1
        with machine.node.turns:
            machine.operations().change_queue_arguments("q", {"x-max-length": b"l" + bytes(8)})
        yield machine, client, machine.node.vhosts["/"].queues["q"].removals.outbox


def test_a_transactional_publisher_is_not_read_after_its_commit(crowded):
    machine, client, outbox = crowded
    for _ in range(500):
        client.publish("q", b"m")
    client.send("tx.commit")
    [session] = machine.sessions.all
    machine.loop.run_until(lambda: outbox.on_its_way.count > BACKLOG)
    assert session.wire.pauses & pauses.WAITING
    machine.loop.run_until(lambda: not session.wire.pauses)
    assert outbox.sent >= 1000


def test_a_publish_over_http_is_answered_only_once_letters_have_left(crowded):
    machine, _, outbox = crowded

    async def publish():
        publisher, header = (
            Publisher(machine.operations(), Traffic(), None),
            header_from_python(0, {}),
        )
        publisher.read_header(header)
        message = publisher.message(make_address("", "q"), header, b"")
        route = publisher.route(message, True)
        await after_publish(machine.node.turns, route, publisher.send(message, route, True))
        return outbox.sent

    assert machine.ask(publish()) >= 2
