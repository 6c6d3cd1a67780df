"""What all connections hold together is bounded, however many they are, and the rest go on."""

import asyncio
import contextlib
from random import Random
from types import SimpleNamespace

import pytest

from leveret.broker.core.buffers import NARROW_BYTES
from leveret.broker.core.settings import Settings
from leveret.broker.management.uploads import Uploads
from tests.crash.machine import Machine
from tests.overload.conftest import MIB, count, message
from tests.support.api import Api
from tests.support.log import disk_with
from tests.support.memory import memory
from tests.support.raw import BODY, frame, header_frame, method_frame
from tests.support.waiting import wait_until

LIMIT = 8 * MIB


@pytest.fixture
def machine(tmp_path):
    """Its limit holds for what it counts, and not for the memory of the tests' process."""
    settings = Settings(memory_limit_bytes=LIMIT, disk_free_limit_bytes=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("leveret.broker.state.alarms.Alarms.memory_used", lambda alarms: 0)
        with Machine(settings, disk_with(), pytest.fail) as machine:
            machine.node.settings.data_dir = tmp_path  # The disk is not in memory.
            yield machine


class Deaf:
    """Makes a client's socket take nothing more, as a transport would show it."""

    def __init__(self, client):
        self.waiting = self._high = 0
        self._wire = wire = client._wire
        wire.write, wire.get_write_buffer_size = self._write, lambda: self.waiting
        wire.set_write_buffer_limits = lambda high: setattr(self, "_high", high)
        self._high = 512 * 1024

    def _write(self, data):
        self.waiting += len(data)
        if self.waiting > self._high:
            self._wire._connection.pause_writing()

    def is_dropped(self):
        return self._wire.is_closing()


def frames_of(queue, body, channel=1, step=100_000):
    parts = [frame(BODY, channel, body[at : at + step]) for at in range(0, len(body), step)]
    publish = method_frame("basic.publish", channel, routing_key=queue)
    return b"".join([publish, header_frame(len(body), channel=channel), *parts])


def test_slow_publishers_keep_to_the_budget_and_their_messages_arrive_whole(machine):
    context, clients = machine.node.context, [machine.connect() for _ in range(30)]
    clients[0].call("queue.declare", queue="q")
    bodies = [Random(number).randbytes(500_000) for number in range(len(clients))]
    sent, most = [frames_of("q", body) for body in bodies], 0
    for at in range(0, len(sent[0]), 30_000):
        for client, data in zip(clients, sent, strict=True):
            client.write(data[at : at + 30_000])
        machine.loop.run_for(0.05)
        most = max(most, context.memory.used + context.buffers.total())
    machine.loop.run_for(1)
    assert most < LIMIT // 3
    assert sorted(clients[0].drain("q")) == sorted(bodies)
    assert context.memory.used == context.buffers.total() == 0


@pytest.mark.parametrize("when", [0, 0.0005, 0.0015, 0.003])
def test_a_publisher_that_leaves_in_mid_message_leaves_nothing(machine, when):
    context, client = machine.node.context, machine.connect()
    data = frames_of("nowhere", bytes(3 * MIB))
    client.write(data[:-10])
    machine.loop.run_for(0.5)
    client.write(data[-10:])
    machine.loop.run_for(when)
    client.close()
    machine.loop.run_for(1)
    assert context.memory.used == context.memory.half_sent_reads.under_way == 0
    assert context.buffers.total() == 0 and list(context.store.lanes()) == [0]


def test_an_alarm_evicts_half_sent_messages(machine):
    context, client = machine.node.context, machine.connect()
    client.call("queue.declare", queue="q")
    data = frames_of("q", body := Random(0).randbytes(400_000))
    client.write(data[:350_000])
    machine.loop.run_for(0.1)
    assert context.memory.used == 300_000
    machine.node.alarms.forced.add("memory")
    machine.loop.run_for(1.2)  # An idle broker looks once a second.
    assert context.memory.used == 0
    machine.node.alarms.forced.clear()
    client.write(data[350_000:])
    machine.loop.run_for(0.2)
    assert client.get("q").body == body


def test_with_no_disk_half_sent_messages_are_refused_before_they_raise_the_alarm(machine):
    machine.node.settings.data_dir = None
    clients = [machine.connect() for _ in range(20)]
    for client in clients:
        client.write(frames_of("q", bytes(500_000))[:-10])
        machine.loop.run_for(0.05)
    assert LIMIT // 3 < machine.node.context.memory.unfinished <= LIMIT // 2
    assert clients[-1].expect("connection.close").reply_code == 506


def test_a_limit_of_nothing_blocks_publishers_and_drops_no_consumer(machine):
    client, consumer = machine.connect(), machine.connect()
    client.call("queue.declare", queue="q")
    consumer.call("basic.consume", queue="q")
    deaf = Deaf(consumer)
    client.publish("q", bytes(MIB))
    machine.loop.run_for(1)
    machine.node.alarms.memory_limit = 0
    machine.node.alarms.forced.add("memory")
    machine.loop.run_for(40)
    assert deaf.waiting > MIB and not deaf.is_dropped()


def test_open_transactions_wait_in_the_log_once_there_are_many(machine):
    memory, clients = machine.node.context.memory, [machine.connect() for _ in range(40)]
    clients[0].call("queue.declare", queue="q")
    for client in clients:
        client.call("tx.select")
        client.write(message("q", bytes(100_000)) * 2)
    machine.loop.run_for(1)
    assert memory.unfinished + memory.used < LIMIT // 2
    for client in clients:
        client.call("tx.commit")
    assert count(clients[0], "q") == 80


def test_stream_readers_that_stop_get_less_and_less(machine):
    got = []
    client = machine.connect(got.append)
    client.call("queue.declare", queue="s", durable=True, arguments={"x-queue-type": "stream"})
    client.write(message("s", bytes(4000)) * 200)
    readers, deaf = [machine.connect() for _ in range(40)], []
    for reader in [*readers, client]:
        reader.call("basic.qos", prefetch_count=1000)
        deaf += [] if reader is client else [Deaf(reader)]
        reader.send("basic.consume", queue="s", arguments={"x-stream-offset": "first"})
    machine.loop.run_for(2)
    assert sum(each.waiting for each in deaf) < LIMIT // 16 + 40 * 4 * NARROW_BYTES
    assert sum(method.name == "basic.deliver" for method in got) == 200


def test_a_large_prefetch_is_not_filled_while_many_deliveries_await_answers(machine):
    client, memory = machine.connect(), machine.node.context.memory
    client.call("queue.declare", queue="q")
    client.write(message("q", b"m") * 1500)
    memory.packed += LIMIT // 8 + 1
    machine.loop.run_for(0.1)
    client.call("basic.qos", prefetch_count=2000)
    client.call("basic.consume", queue="q")
    machine.loop.run_for(1)
    assert count(client, "q") == 500
    memory.packed -= LIMIT // 8 + 1
    machine.loop.run_for(1)
    assert count(client, "q") == 0


@pytest.mark.parametrize("size", [100_000, 400_000])
def test_large_messages_wait_for_readers_that_stop_and_then_those_are_dropped(
    machine, caplog, size
):
    client, consumers = machine.connect(), [machine.connect() for _ in range(30)]
    for queue in ("q", "other", "small"):
        client.call("queue.declare", queue=queue)
    for consumer in consumers:
        consumer.call("basic.consume", queue="q")
    deaf = [Deaf(consumer) for consumer in consumers]
    for queue in ["q"] * 30 + ["other"]:
        client.publish(queue, bytes(size))
    client.publish("small", b"goes on")
    machine.loop.run_for(10)
    assert sum(each.waiting for each in deaf) < LIMIT // 4 + 2 * size
    assert client.get("small").body == b"goes on"
    assert "clients have not read 2 MiB" in caplog.text
    assert not any(each.is_dropped() for each in deaf)
    client.call("queue.purge", queue="q")
    assert len(client.get("other").body) == size
    assert any(each.is_dropped() for each in deaf) and "has read nothing for 30 s" in caplog.text


def test_a_reader_that_stops_is_kept_while_nobody_needs_its_memory(machine):
    client, consumer = machine.connect(), machine.connect()
    client.call("queue.declare", queue="q")
    consumer.call("basic.consume", queue="q")
    deaf = Deaf(consumer)
    client.publish("q", bytes(3 * MIB))
    machine.loop.run_for(40)
    assert deaf.waiting > 3 * MIB and not deaf.is_dropped()


def test_unread_returns_and_direct_replies_share_one_limit(machine):
    server, callers = machine.connect(), [machine.connect() for _ in range(10)]
    server.call("queue.declare", queue="rpc")
    for caller in callers:
        caller.call("basic.consume", queue="amq.rabbitmq.reply-to", no_ack=True)
        caller.publish("rpc", b"", reply_to="amq.rabbitmq.reply-to")
        count(caller, "rpc")
    deaf = [Deaf(caller) for caller in callers]
    for caller in callers:
        server.write(message(server.get("rpc").properties["reply_to"], bytes(10_000)) * 100)
        for _ in range(100):
            caller.publish("nowhere", bytes(10_000), mandatory=True)
    machine.loop.run_for(2)
    assert sum(each.waiting for each in deaf) < LIMIT // 4 + 10 * 64 * 1024


def test_sockets_are_read_in_small_pieces_while_much_input_is_held(start):
    too_much = 1 << 60
    daemon = start(
        f"vm_memory_high_watermark.absolute = 160MiB\ndisk_free_limit.absolute = {too_much}\n"
    )
    clients, before = [daemon.login("connection.blocked") for _ in range(300)], memory(daemon)
    for client in clients:
        client.socket.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            client.socket.send(message("q", bytes(10_000)) * 25)
        client.socket.settimeout(30)
        client.expect("connection.blocked")
    assert memory(daemon) - before < 20 * MIB


def test_a_huge_message_is_in_memory_once_and_is_not_kept(start):
    daemon = start("message_memory = 4MiB\n")
    client, body = daemon.login(), b"x" * 48 * MIB
    api = Api.at(daemon.http_url)
    api.get("/api/overview")
    before = memory(daemon)
    client.call("queue.declare", queue="q")
    client.publish("q", body)
    assert count(client, "q") == 1
    wait_until(lambda: memory(daemon) - before < 24 * MIB)
    (got,) = api.post("/api/queues/%2F/q/get", count=1, ackmode="ack_requeue_false")
    assert got["payload"].encode() == body
    assert memory(daemon, "VmHWM") - before < 72 * MIB
    wait_until(lambda: memory(daemon) - before < 24 * MIB)


async def test_large_request_bodies_take_turns_and_any_one_is_let_in():
    uploads, first = Uploads(), SimpleNamespace(at_end=[])
    await uploads._admit(first, 60 * MIB, 256 * MIB)
    second = asyncio.create_task(uploads._admit(SimpleNamespace(at_end=[]), MIB, 256 * MIB))
    await asyncio.sleep(0)
    assert not second.done()
    first.at_end.pop()()
    await second
