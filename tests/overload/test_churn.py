"""What comes and goes leaves nothing behind."""

import gc
import sys

import pytest

from leveret.broker.core.settings import Settings
from leveret.broker.management.rates import Rates
from leveret.storage.memory_disk import MemoryDisk
from tests.crash.machine import Machine
from tests.support.raw import method_frame

ARGUMENTS = {"x-expires": 10**8, "x-message-ttl": 10**8, "x-dead-letter-exchange": "amq.fanout"}


def live_one_life(machine, number):
    client = machine.connect()
    name = f"name-{number}"
    delayed = {"x-delayed-type": "topic"}
    client.call("exchange.declare", exchange=name, type="x-delayed-message", arguments=delayed)
    client.call("queue.declare", queue=name, durable=True, auto_delete=True, arguments=ARGUMENTS)
    client.call("queue.declare", queue=f"own-{number}", exclusive=True)
    for exchange in ("amq.topic", "amq.direct", "amq.headers", name):
        key = f"a.{number}.#"
        client.call(
            "queue.bind", queue=name, exchange=exchange, routing_key=key, arguments={name: 1}
        )
    client.call("confirm.select")
    client.publish("later", b"x", exchange=name, headers={"x-delay": 10**8})
    for _ in range(3):
        client.publish(name, b"x", delivery_mode=2, expiration="100000000")
    client.call("basic.qos", prefetch_count=1)
    client.call("basic.consume", queue=name)
    client.call("basic.consume", queue="amq.rabbitmq.reply-to", no_ack=True)
    client.call("exchange.delete", exchange=name)
    client.write(method_frame("basic.publish", routing_key=name))
    client.close()


def test_connections_queues_and_bindings_leak_nothing(caplog):
    caplog.set_level("ERROR", "leveret")  # Or pytest would keep a record of each life.
    with Machine(Settings(segment_bytes=16 * 1024), MemoryDisk(), pytest.fail) as machine:

        def blocks_after(numbers):
            for number in numbers:
                live_one_life(machine, number)
            machine.loop.run_for(15)
            gc.collect()
            return sys.getallocatedblocks()

        warm = blocks_after(range(400))
        # Anything kept of each life would add a block for each, at least.
        assert blocks_after(range(400, 1000)) - warm < 400
        assert machine.node.context.memory.used == 0
        assert not machine.sessions.all and not machine.node.vhosts["/"].queues


def test_a_deleted_queue_is_not_held_until_the_next_sample():
    with Machine(Settings(), MemoryDisk(), pytest.fail) as machine:
        rates, client = Rates(machine.sessions), machine.connect()
        client.call("queue.declare", queue="q")
        client.publish("q", b"")
        client.call("basic.qos")
        queue = machine.node.vhosts["/"].queues["q"]
        assert queue in rates._newer
        rates.of_destinations.begin(queue, rates._newer[queue])  # As a sample would.
        client.call("queue.delete", queue="q")
        assert queue not in {*rates.of_destinations.rows, *rates._older, *rates._newer}
