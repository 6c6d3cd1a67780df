"""Alarms stop publishers, and only them, and end by themselves."""

import shutil

import pytest

from leveret.broker.core.settings import Settings
from tests.crash.machine import Machine
from tests.overload.conftest import MIB, count, message
from tests.support.api import Api
from tests.support.log import disk_with
from tests.support.memory import memory
from tests.support.raw import HEARTBEAT
from tests.support.waiting import wait_until

BODY = bytes(100_000)


def test_a_backlog_stays_below_the_memory_alarm_whatever_its_budget(start):
    daemon = start("vm_memory_high_watermark.absolute = 120MiB\nmessage_memory = 4GiB\n")
    client, one = daemon.login(), message("q", BODY)
    client.call("queue.declare", queue="q")
    for _ in range(total := 300 * MIB // len(BODY)):
        client.write(one)
    assert count(client, "q") == total
    assert "memory alarm" not in daemon.log


def test_a_memory_alarm_that_a_backlog_raised_clears_with_no_consumer(start):
    daemon = start("message_memory = 256MiB\n")
    api, client, one = Api(daemon), daemon.login(), message("q", BODY)
    client.call("queue.declare", queue="q")
    api.get("overview")  # The first request loads the HTTP server, which stays in memory.
    idle = memory(daemon)
    client.write(one * (total := 80 * MIB // len(BODY)))
    assert count(client, "q") == total
    api.put("settings/vm_memory_high_watermark.absolute", value=idle + 40 * MIB)
    wait_until(lambda: "memory alarm raised" in daemon.log)
    client.write(one)
    wait_until(lambda: count(client, "q") == total + 1)
    wait_until(lambda: "memory alarm cleared" in daemon.log)


def test_too_many_ids_hold_up_their_own_publisher_and_raise_no_alarm():
    settings = Settings(memory_limit_bytes=1 << 40)
    with Machine(settings, disk_with(), pytest.fail) as machine:
        publisher, other = machine.connect(), machine.connect()
        other.call("queue.declare", queue="q", arguments={"x-message-deduplication": True})
        machine.node.context.memory.pin((1 << 38) - 1000)  # Just short of a quarter.
        for number in range(30):
            publisher.publish("q", b"", headers={"x-deduplication-header": number})
        machine.loop.run_for(1)
        held = count(other, "q")
        assert 10 < held < 15 and not machine.node.alarms.raised
        other.call("queue.purge", queue="q")
        machine.loop.run_for(1)
        assert count(other, "q") == held


@pytest.mark.parametrize("bodies", ["shared", "distinct"])
def test_consumers_that_do_not_read_large_messages_raise_no_alarm(start, bodies):
    daemon = start("vm_memory_high_watermark.absolute = 200MiB\nmessage_memory = 1MiB\n")
    client, names = daemon.login(), [f"q{number}" for number in range(40)]
    for name in (*names, "small"):
        client.call("queue.declare", queue=name)
    for name in names:
        client.call("queue.bind", queue=name, exchange="amq.fanout")
    for name in names if bodies == "distinct" else [""]:
        client.publish(name, bytes(12 * MIB), "" if name else "amq.fanout")
    client.publish("small", b"goes on")
    client.call("basic.qos")
    consumers = [daemon.login() for _ in names]
    for consumer, name in zip(consumers, names, strict=True):
        consumer.call("basic.consume", queue=name, no_ack=True)
    least = len(names) if bodies == "shared" else 4
    wait_until(lambda: sum(not count(client, name) for name in names) >= least)
    assert client.get("small").body == b"goes on"
    for consumer in consumers:
        assert len(consumer.expect("basic.deliver").body) == 12 * MIB
    assert "memory alarm" not in daemon.log and memory(daemon, "VmHWM") < 200 * MIB


def test_the_disk_alarm_blocks_publishers_and_nobody_else(start, tmp_path):
    too_much = shutil.disk_usage(tmp_path).total * 2
    daemon = start(f"disk_free_limit.absolute = {too_much}\n")
    other = daemon.login("connection.blocked")
    other.call("queue.declare", queue="q", durable=True)
    # Until it is blocked, `told` must not be silent for long.
    untold, told = daemon.login(), daemon.login("connection.blocked", heartbeat=1)
    for publisher in (told, untold):
        publisher.write(message("q", b"held back"))
    assert told.expect("connection.blocked").reason == "low on disk"
    # It sends no heartbeats, and could not be heard if it did, yet it is kept for 3 s and more.
    for _ in range(7):
        assert told.read_frame()[0] == HEARTBEAT
    assert count(other, "q") == 0
    assert daemon.stop() == 0
    told.expect_close("connection", 320)


def test_an_alarm_does_not_keep_a_dead_publisher(start, tmp_path):
    daemon = start(f"disk_free_limit.absolute = {shutil.disk_usage(tmp_path).total * 2}\n")
    publisher = daemon.login("connection.blocked", heartbeat=1)
    publisher.write(message("q", b"held back"))
    publisher.expect("connection.blocked")
    publisher.close()
    wait_until(lambda: "the client's socket closed" in daemon.log)
