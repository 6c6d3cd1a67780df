"""No one client can make the broker grow without bound, or hold up another."""

import contextlib
import resource
import socket

import pytest

from tests.overload.conftest import MIB, count, message, send_until_stalled
from tests.support.memory import memory
from tests.support.raw import (
    BODY,
    METHOD,
    PROTOCOL_HEADER,
    RawClient,
    frame,
    header_frame,
    method_frame,
)
from tests.support.waiting import wait_until

SMALL_BUDGET = "message_memory = 4MiB\n"
BODY_64K = bytes(64 * 1024)
DEEP = 3200  # Such bodies make 200 MiB.


def fill(client, queue, total=DEEP, **properties):
    client.call("queue.declare", queue=queue, durable=True)
    for number in range(total):
        client.write(message(queue, number.to_bytes(4) + BODY_64K, **properties))
    assert count(client, queue) == total


@pytest.mark.parametrize("mode", [1, 2], ids=["transient", "persistent"])
def test_a_backlog_waits_on_disk_and_comes_back_in_order(start, mode):
    daemon = start(SMALL_BUDGET)
    client = daemon.login()
    before = memory(daemon)
    fill(client, "deep", delivery_mode=mode)
    client.call("basic.consume", queue="deep", no_ack=True)
    assert [int.from_bytes(client.receive().body[:4]) for _ in range(DEEP)] == list(range(DEEP))
    assert memory(daemon, "VmHWM") - before < 60 * MIB


def test_unlimited_prefetch_on_a_deep_queue_does_not_load_it(start):
    daemon = start(SMALL_BUDGET)
    client = daemon.login()
    before = memory(daemon)
    fill(client, "deep")
    client.call("basic.consume", queue="deep", consumer_tag="all")
    for _ in range(DEEP):
        client.expect("basic.deliver")
    client.send("basic.nack", multiple=True, requeue=True)
    again = [
        (m.redelivered, int.from_bytes(m.body[:4])) for m in (client.receive() for _ in range(DEEP))
    ]
    assert again == [(True, number) for number in range(DEEP)]
    assert memory(daemon, "VmHWM") - before < 60 * MIB


def test_a_consumer_that_never_reads_is_not_written_to(start):
    daemon = start(SMALL_BUDGET)
    publisher, deaf, other = daemon.login(), daemon.login(), daemon.login()
    before = memory(daemon)
    publisher.call("queue.declare", queue="q")
    deaf.call("basic.consume", queue="q", no_ack=True)
    publisher.write(*[message("q", BODY_64K)] * DEEP)
    left = count(publisher, "q")
    assert left > DEEP * 0.75
    assert memory(daemon, "VmHWM") - before < 60 * MIB
    assert other.get("q").body == BODY_64K
    for _ in range(DEEP - 1):
        deaf.expect("basic.deliver")


def test_a_client_that_never_reads_its_returns_is_not_read_either(start):
    daemon = start()
    deaf, other = daemon.login(), daemon.login()
    before = memory(daemon)
    unroutable = (
        method_frame("basic.publish", routing_key="nowhere", mandatory=True)
        + header_frame(len(BODY_64K))
        + frame(BODY, 1, BODY_64K)
    )
    assert send_until_stalled(deaf, unroutable, 400 * MIB) < 100 * MIB
    assert memory(daemon, "VmHWM") - before < 60 * MIB
    other.call("queue.declare", queue="alive")


def test_an_endless_transaction_is_refused(start):
    client = start("max_transaction_size = 1MiB\n").login()
    client.call("queue.declare", queue="q")
    client.call("tx.select")
    client.write(*[message("q", BODY_64K)] * 17)
    client.expect_close(
        "channel", 406, "transaction is larger than max_transaction_size (1048576..."
    )
    client.call("channel.open")
    assert count(client, "q") == 0


def test_half_sent_messages_on_many_channels_are_refused(start):
    daemon = start("max_message_size = 1048576\n")
    client, other = daemon.login(), daemon.login()
    for channel in range(2, 42):
        client.call("channel.open", channel)
    for channel in range(2, 42):
        publish = method_frame("basic.publish", channel, routing_key="q")
        client.write(publish, header_frame(MIB, channel=channel), frame(BODY, channel, BODY_64K))
    client.expect_close("connection", 506, "half-sent messages take more than 2097152 bytes...")
    other.call("queue.declare", queue="alive")


def test_announcing_large_bodies_allocates_nothing(start):
    daemon = start()
    client = daemon.login()
    before = memory(daemon, "VmSize")
    for channel in range(2, 102):
        client.call("channel.open", channel)
        publish = method_frame("basic.publish", channel, routing_key="q")
        client.write(publish, header_frame(128 * MIB, channel=channel), frame(BODY, channel, b"x"))
    client.write(method_frame("basic.publish", routing_key="q"), header_frame(1 << 60))
    client.expect_close("channel", 406, f"message size {1 << 60} is larger than...")
    assert memory(daemon, "VmSize") - before < 128 * MIB


def test_a_body_in_one_byte_frames_arrives_whole(start):
    client = start().login()
    client.call("queue.declare", queue="q")
    body = bytes(range(250)) * 20
    parts = [frame(BODY, 1, bytes([byte])) for byte in body]
    client.write(method_frame("basic.publish", routing_key="q"), header_frame(len(body)), *parts)
    assert client.get("q").body == body


def test_a_handshake_that_trickles_is_cut_off(start):
    daemon = start("handshake_timeout = 300\n")
    with RawClient(daemon.url) as client:
        client.start()
        client.write(frame(METHOD, 0, bytes(8000))[:7])

        def is_cut_off():
            try:
                client.write(b"\0")
            except OSError:
                return True

        wait_until(is_cut_off)
    assert "the handshake timed out" in daemon.log


def test_limits_hold_before_login(start):
    daemon = start()
    deep = {}
    for _ in range(101):
        deep = {"t": deep}
    with RawClient(daemon.url) as client:
        client.authenticate(client_properties=deep)
        client.expect_close("connection", 501, "tables are nested more than 100 deep")
    with RawClient(daemon.url) as client:
        client.start()
        client.write(b"\x01\x00\x00\x7f\xff\xff\xff")
        client.expect_close("connection", 501)


def test_running_out_of_descriptors_refuses_only_new_connections(start):
    daemon = start("segment_size = 1MiB\nmessage_memory = 1MiB\n")
    client = daemon.login()
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (100, 100))
    with contextlib.ExitStack() as crowd:
        served = 0
        for _ in range(150):
            extra = crowd.enter_context(socket.create_connection(("127.0.0.1", daemon.port), 15))
            with contextlib.suppress(ConnectionError):
                extra.sendall(PROTOCOL_HEADER)
                served += bool(extra.recv(1))
        assert 0 < served < 100
        # This needs files of its own: new segments, checkpoints and reads from the log.
        fill(client, "q", 100, delivery_mode=2)
        assert [int.from_bytes(client.get("q").body[:4]) for _ in range(100)] == list(range(100))
    assert "refusing connections" in daemon.log

    def logs_in():
        with contextlib.suppress(OSError, EOFError):
            return daemon.login()

    wait_until(logs_in)
