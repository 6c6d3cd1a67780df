"""Alarms stop publishers, and only them, and end by themselves."""

import shutil

from tests.overload.conftest import MIB, count, memory, message, send_until_stalled
from tests.support.waiting import wait_until

BODY = bytes(100_000)


def test_the_memory_alarm_blocks_a_publisher_until_a_consumer_has_drained(start):
    daemon = start("vm_memory_high_watermark.absolute = 120MiB\nmessage_memory = 4GiB\n")
    publisher, consumer = daemon.login("connection.blocked", heartbeat=0), daemon.login()
    consumer.call("queue.declare", queue="q")
    one = message("q", BODY)
    sent = send_until_stalled(publisher, one, 2000 * MIB)
    assert publisher.expect("connection.blocked").reason == "low on memory"
    assert "memory alarm raised" in daemon.log
    assert memory(daemon) < 400 * MIB

    waiting = count(consumer, "q")
    consumer.call("basic.consume", queue="q", no_ack=True)
    for _ in range(waiting):
        consumer.expect("basic.deliver")
    publisher.expect("connection.unblocked")
    publisher.write(one[sent % len(one) :])
    for _ in range(sent // len(one) + 1 - waiting):
        assert consumer.expect("basic.deliver").body == BODY


def test_the_disk_alarm_blocks_publishers_and_nobody_else(start, tmp_path):
    too_much = shutil.disk_usage(tmp_path).total * 2
    daemon = start(f"disk_free_limit.absolute = {too_much}\n")
    told, untold = daemon.login("connection.blocked", heartbeat=1), daemon.login()
    other = daemon.login("connection.blocked")
    other.call("queue.declare", queue="q", durable=True)
    for publisher in (told, untold):
        publisher.write(message("q", b"held back"))
    assert told.expect("connection.blocked").reason == "low on disk"
    # It sends no heartbeats, and could not be heard if it did, yet it is kept for 3 s and more.
    for _ in range(7):
        assert told.read_frame()[0] == 8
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
