"""STOMP and WebSocket clients keep to the budgets that all connections share."""

import contextlib
import socket
from random import Random
from types import SimpleNamespace

import pytest
from websocket import ABNF

import leveret
from tests.overload.conftest import MIB, count, send_until_stalled
from tests.support.api import Api
from tests.support.memory import memory, reset_peak
from tests.support.stomp import LISTENERS, Stomp, encode
from tests.support.waiting import wait_until


def test_half_sent_bodies_wait_in_the_log_and_arrive_whole(start):
    daemon = start(LISTENERS + "message_memory = 4MiB")
    ways = [(Stomp.over_tcp, "stomp"), (Stomp.over_websocket, "web_stomp")] * 15
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(way(daemon.port_of(kind))).connect() for way, kind in ways]
        before, noise = memory(daemon), Random(0).randbytes(4_000_000)
        for number, client in enumerate(clients):
            frame = encode("SEND", body=noise[number:], destination="q", receipt=1)
            client.socket.sendall(frame[:-1])
        api = Api(daemon)
        wait_until(lambda: min(each["recv_oct"] for each in api.get("connections")) > 4_000_000)
        assert memory(daemon) - before < 80 * MIB  # They have sent 114 MiB.
        for client in clients:
            client.socket.sendall(b"\0")
            client.expect("RECEIPT")
        clients[0].send("SUBSCRIBE", destination="q", id=1)
        for number in range(len(clients)):
            assert clients[0].expect().body == noise[number:]


def test_a_websocket_that_reads_nothing_is_sent_little_and_then_not_read(start):
    daemon = start(LISTENERS)
    with (
        Stomp.over_websocket(daemon.port_of("web_stomp")).connect() as deaf,
        Stomp.over_tcp(daemon.port_of("stomp")).connect() as sender,
    ):
        deaf.subscribe("/queue/q")
        for _ in range(400):
            sender.publish("/queue/q", b"x" * 100_000)
        sender.call("BEGIN", transaction="t")
        assert Api(daemon).get("queues/V/q")["messages_ready"] > 200
        before = memory(daemon)
        frames = [(b"p" * 125, ABNF.OPCODE_PING), (encode("NO", receipt="r" * 9999), 1)]
        flood = b"".join(ABNF.create_frame(*each).format() for each in frames)
        beneath = SimpleNamespace(socket=deaf.socket.web.sock)
        assert send_until_stalled(beneath, flood, 200 * MIB) < 100 * MIB
        assert memory(daemon) - before < 40 * MIB
        sender.call("SEND", destination="/queue/other")


@pytest.mark.parametrize(("unit", "opcode"), [("€".encode(), ABNF.OPCODE_TEXT), (b"\xff" * 3, 2)])
def test_a_large_message_is_copied_once_for_a_websocket_and_stays_one(start, unit, opcode):
    daemon, body = start(LISTENERS + "message_memory = 256MiB"), unit * (16 * MIB)
    with Stomp.over_websocket(daemon.port_of("web_stomp")).connect() as page:
        sender = daemon.login()
        sender.call("queue.declare", queue="q")
        sender.publish("q", body)
        assert count(sender, "q") == 1
        reset_peak(daemon)
        before = memory(daemon)
        page.send("SUBSCRIBE", destination="/amq/queue/q", id=1)
        kind, frame = page.socket.web.recv_data()
        assert (kind, frame.partition(b"\n\n")[2] == body + b"\0\n") == (opcode, True)
        assert memory(daemon, "VmHWM") - before < 1.5 * len(body)


def test_a_websockets_request_is_forgotten_once_it_is_answered(start):
    daemon, headers = start(LISTENERS), [f"h{number}: v" for number in range(1400)]
    with contextlib.ExitStack() as stack:

        def connect():
            page = Stomp.over_websocket(daemon.port_of("web_stomp"), header=headers)
            stack.enter_context(page).connect()

        connect()
        before = memory(daemon)
        for _ in range(100):
            connect()
        assert memory(daemon) - before < 8 * MIB


def test_a_websockets_unfinished_request_counts_as_buffered():
    with leveret.Broker(protocols=["web_stomp"]) as broker:
        buffers = broker._service.node.context.buffers
        with socket.create_connection(("127.0.0.1", broker.port_of("web_stomp"))) as slow:
            slow.sendall(b"GET /ws HTTP/1.1\r\ncookie: ".ljust(15_000, b"x"))
            wait_until(lambda: buffers.total() == 15_000)
        wait_until(lambda: buffers.total() == 0)
