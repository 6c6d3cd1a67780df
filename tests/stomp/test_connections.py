"""Logins, rights, heart-beats, and what ends a connection."""

import os

import pytest
from websocket import ABNF

from tests.support.api import Api
from tests.support.operator import own_vhost
from tests.support.stomp import encode
from tests.support.waiting import wait_until


@pytest.fixture
def operator(broker, unique):
    with own_vhost(broker, unique("v")) as operator:
        yield operator


@pytest.mark.parametrize(
    ("headers", "words"),
    [
        ({"login": "guest", "passcode": "wrong"}, "Access refused for user 'guest'"),
        ({"host": "localhost"}, "Virtual host 'localhost' access denied"),
    ],
)
def test_a_bad_connect(dial, headers, words):
    assert dial().refusal(**headers) == words


def test_versions_are_agreed(dial):
    assert dial().connect("1.0,1.1,9.9").connected["version"] == "1.1"
    client = dial()
    client.send("STOMP", accept_version="9.9")
    assert client.expect("ERROR")["version"] == "1.0,1.1,1.2"


def test_permissions_and_topic_permissions(dial, operator, unique):
    user = operator.add_user(unique(), configure="^stomp-")
    operator.permit_topics(user, "^{username}\\.", "^public\\.")
    for command, allowed, refused in (
        ("SEND", f"/topic/{user}.a", "/topic/public.a"),
        ("SUBSCRIBE", "/topic/public.#", "/topic/#"),
        ("SUBSCRIBE", "/exchange/amq.direct/a", "/queue/new"),
    ):
        client = dial().connect(login=user, passcode="secret", host=operator.vhost)
        client.call(command, destination=allowed, id=1)
        client.send(command, destination=refused, id=2)
        assert client.expect("ERROR")["message"] == "access_refused"
        client.expect_end()
    wait_until(lambda: operator.call("GET", "queues", operator.vhost) == [])


@pytest.mark.differs("there it goes on receiving")
@pytest.mark.parametrize("lost", ["topic", "exchange"])
def test_a_subscriber_that_loses_its_source_is_closed(dial, operator, unique, lost):
    user = operator.add_user(unique())
    losing, keeping = (
        dial().connect(login=user, passcode="secret", host=operator.vhost) for _ in range(2)
    )
    losing.call("SUBSCRIBE", destination="/topic/secret.#", id=1)
    keeping.call("SUBSCRIBE", destination="/exchange/amq.direct/secret", id=1)
    if lost == "topic":
        operator.permit_topics(user, read="^public")
    else:
        operator.permit(user, read="^stomp-|^amq.direct$")
    assert losing.expect("ERROR")["message"] == "access_refused"
    losing.expect_end()
    keeping.call("UNSUBSCRIBE", id=1)


@pytest.mark.differs("RabbitMQ lists a connection only seconds later")
@pytest.mark.parametrize(("way", "protocol"), [("tcp", "STOMP 1.2"), ("web", "Web STOMP 1.2")])
def test_the_api_shows_and_closes_it(broker, dial, operator, way, protocol):
    api, client = Api(broker, operator.vhost), dial(way).connect(host=operator.vhost)
    client.subscribe("/queue/jobs", ack="client")
    client.publish("/queue/jobs")
    client.expect()
    [row], [channel] = api.get("vhosts/V/connections"), api.get("vhosts/V/channels")
    assert (row["protocol"], row["user"]) == (protocol, "guest")
    assert (channel["messages_unacknowledged"], channel["message_stats"]["publish"]) == (1, 1)
    assert [each["consumer_tag"] for each in api.get("consumers/V")] == ["T_s"]
    api.request("DELETE", f"connections/{row['name']}", headers={"X-Reason": "enough"})
    assert b"enough" in client.expect("ERROR").body
    client.expect_end()


@pytest.mark.differs("RabbitMQ says only that access is denied")
def test_a_connection_limit_is_named(dial, operator):
    operator.call("PUT", "vhost-limits", operator.vhost, "max-connections", body={"value": 1})
    dial().connect(host=operator.vhost)
    assert "connection limit (1) is reached" in dial().refusal(host=operator.vhost)


def test_heart_beats_in_each_direction(dial):
    hearing = dial().connect(heart_beat="0,1000")
    silent = dial().connect(heart_beat="500,0")
    assert (hearing.connected["heart-beat"], silent.connected["heart-beat"]) == ("1000,0", "0,1000")
    silent.expect_end()
    hearing.call("BEGIN", transaction="t")
    assert hearing.heartbeats > 0 == silent.heartbeats


@pytest.mark.differs("RabbitMQ hangs up without a word")
@pytest.mark.parametrize("way", ["tcp", "web"])
@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"SEND\nno colon\n\n\0", "has no value"),
        (b"SEND\na:\\x\n\n\0", "unknown escape"),
        (b"SEND\ncontent-length:1\n\nxx\0", "longer than its content-length"),
        (b"SEND\ncontent-length:-1\n\n\0", "is not a number"),
        (b"SEND\ncontent-length:" + b"9" * 20 + b"\n\n\0", "up to 18 digits"),
        (b"SEND\ncontent-length:4194304\n\n", "larger than stomp.max_frame_size, 4194304"),
        (b"SEND\ndestination:/topic/a\n\n" + b"x" * (4 << 20), "larger than stomp.max_frame_size,"),
        (b"SEND\na:" + b"x" * 130_000, "headers take more than"),
        (encode("SEND", dict.fromkeys(map(str, range(1001)))), "more than 1000 headers"),
    ],
    ids=range(9),
)
def test_a_bad_frame_closes_its_own_connection_with_the_reason(dial, client, way, data, words):
    bad = dial(way).connect()
    bad.socket.sendall(data)
    assert words in bad.expect("ERROR").body.decode()
    bad.expect_end()
    client.call("BEGIN", transaction="t")


@pytest.mark.differs("RabbitMQ 4.2 reads on")
@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"CONNECT\n\n" + b"x" * 70_000, "max_frame_size_unauthenticated"),
        # What a page of any site can make a browser send.
        (b"POST / HTTP/1.1\r\nHost: localhost\r\n\r\n\0" + encode("CONNECT"), "must log in"),
    ],
    ids=range(2),
)
def test_little_is_taken_before_the_login(dial, data, words):
    client = dial()
    client.socket.sendall(data)
    assert words in client.expect("ERROR").body.decode()
    client.expect_end()


def test_each_frame_is_a_websocket_message_of_its_own(dial, queue):
    client = dial("web").connect()
    assert client.socket.web.subprotocol == "v12.stomp"
    client.subscribe(queue)
    bodies = [b"a", b"b" * 100_000, "鍵".encode() * 800_000]
    client.socket.web.send(b"".join(encode("SEND", body=b, destination=queue) for b in bodies))
    for body in bodies:
        opcode, data = client.socket.web.recv_data()
        assert (opcode, data[:8], data.split(b"\n\n")[1]) == (1, b"MESSAGE\n", body + b"\0\n")


@pytest.mark.differs("RabbitMQ sends it as text, and a browser then hangs up")
@pytest.mark.parametrize("size", [10, 2_500_000])
def test_a_binary_body_goes_in_a_binary_websocket_message(dial, queue, size):
    client, body = dial("web").connect(), b"\xff" + os.urandom(size)
    client.subscribe(queue)
    client.publish(queue, body)
    opcode, data = client.socket.web.recv_data()
    assert (opcode, data.endswith(body + b"\0\n")) == (ABNF.OPCODE_BINARY, True)


@pytest.mark.differs("RabbitMQ lets it in")
def test_a_page_of_another_site_is_not_the_default_user(dial):
    assert "web_stomp.allow_origins" in dial("web", origin="https://example.com").refusal()
