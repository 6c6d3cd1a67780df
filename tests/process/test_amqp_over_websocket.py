"""AMQP over a WebSocket at the HTTP API's port, and with it what holds for every WebSocket."""

import os

import pytest
import websocket
from websocket import ABNF

import leveret
from tests.support.api import Api
from tests.support.daemon import Daemon
from tests.support.raw import PROTOCOL_HEADER, RawClient
from tests.support.waiting import wait_until
from tests.support.websockets import AsSocket, open_websocket


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("web"), config="web_amqp.enabled = true") as daemon:
        Api(daemon).user("app", "", ".*", ".*", ".*")
        yield daemon


def client_of(port, login="guest:guest", **options):
    web = open_websocket(port, "/any/path", **options)
    return RawClient(f"amqp://{login}@unused/", through=AsSocket(web))


@pytest.mark.parametrize("size", [0, 1, 70_000, 3_000_000])
def test_a_message_comes_back_whole(broker, size):
    body = os.urandom(size)
    with client_of(broker.management_port, subprotocols=["amqp"]).login() as client:
        queue = client.call("queue.declare", exclusive=True).queue
        client.publish(queue, body)
        assert client.get(queue).body == body


def test_it_is_a_connection_like_any_other(broker):
    api = Api(broker)
    with client_of(broker.management_port, "app:secret").login() as client:
        [row] = [row for row in api.get("connections") if row["user"] == "app"]
        assert (row["protocol"], row["port"]) == ("AMQP 0-9-1", broker.management_port)
        api.delete(f"connections/{row['name']}")
        client.expect_close("connection", 320)
        assert client.read_to_end() == b""


def test_it_is_off_unless_asked_for():
    with (
        leveret.Broker(management=True) as embedded,
        pytest.raises(websocket.WebSocketBadStatusException),
    ):
        open_websocket(int(embedded.management_url.rpartition(":")[2]), "/api/overview")
    with leveret.Broker(protocols=["web_amqp"]) as embedded:
        client_of(embedded.port_of("web_amqp")).login().close()


@pytest.mark.parametrize(
    "options",
    [
        {"origin": "https://example.com"},
        {"origin": "null"},
        {"origin": "http://localhost.example.com"},
        # After DNS rebinding, the page's origin is the same as the host that it dials.
        {"origin": "http://rebound.example:15672", "host": "rebound.example:15672"},
        {"header": ["X-Forwarded-For: 203.0.113.9"]},
    ],
)
def test_a_page_of_another_site_cannot_be_guest(broker, options):
    with client_of(broker.management_port, **options) as client:
        client.authenticate()
        assert "via localhost, not " in client.expect_close("connection", 403).reply_text
    client_of(broker.management_port, "app:secret", **options).login().close()


@pytest.mark.parametrize("origin", ["http://localhost:3000", "http://127.0.0.1", "http://[::1]:8"])
def test_a_page_of_this_machine_can_be_guest(broker, origin):
    client_of(broker.management_port, origin=origin).login().close()


def test_frames_may_be_cut_anywhere_and_pings_are_answered(broker):
    web = open_websocket(broker.management_port)
    frames = [ABNF.create_frame(b"", ABNF.OPCODE_BINARY, 0)]
    frames += [ABNF.create_frame(b"", ABNF.OPCODE_CONT, 0)] * 2000
    frames += [ABNF.create_frame(b"here?", ABNF.OPCODE_PING)]
    frames += [ABNF.create_frame(bytes([byte]), ABNF.OPCODE_CONT, 0) for byte in PROTOCOL_HEADER]
    web.sock.sendall(b"".join(frame.format() for frame in frames))
    assert web.recv_data(True) == (ABNF.OPCODE_PONG, b"here?")
    assert b"Leveret" in web.recv_data()[1]
    web.shutdown()


def test_a_bad_frame_closes_its_own_connection_with_the_reason(broker):
    with client_of(broker.management_port).login() as bystander:
        web = open_websocket(broker.management_port)
        web.sock.sendall(b"\x82\x01x")  # A client must mask its frames.
        close = web.recv_frame()
        assert (close.opcode, int.from_bytes(close.data[:2])) == (ABNF.OPCODE_CLOSE, 1002)
        assert b"unmasked" in close.data
        wait_until(lambda: "unmasked frame" in broker.log)
        bystander.call("queue.declare", exclusive=True)
        web.shutdown()


def test_what_came_before_a_goodbye_is_served(broker, unique):
    queue = unique()
    with client_of(broker.management_port).login() as client:
        client.call("queue.declare", queue=queue)
        for _ in range(3000):
            client.publish(queue, b"x")
        client.socket.web.close(timeout=15)
    with RawClient(broker.url).login() as client:
        assert client.call("queue.declare", queue=queue, passive=True).message_count == 3000
