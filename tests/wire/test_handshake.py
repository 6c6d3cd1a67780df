"""Opening, tuning, keeping alive and closing a connection, and its channels."""

import contextlib
import time

import pika
import pytest

from tests.support.amqp import drain, publish, wait_for_count
from tests.support.raw import (
    HEARTBEAT,
    METHOD,
    PROTOCOL_HEADER,
    Field,
    frame,
    method_frame,
    method_payload,
    table_entries,
)

CAPABILITIES = [
    "authentication_failure_close",
    "basic.nack",
    "connection.blocked",
    "consumer_cancel_notify",
    "consumer_priorities",
    "direct_reply_to",
    "exchange_exchange_bindings",
    "per_consumer_qos",
    "publisher_confirms",
]
BEAT = frame(HEARTBEAT, 0, b"")


def assert_turned_away(client):
    """RabbitMQ hangs up without a word here; giving the reason first is as good."""
    try:
        client.expect("connection.close")
        client.send("connection.close-ok")
    except (EOFError, ConnectionError):
        return
    assert client.read_to_end() == b""


def test_start_offers_version_mechanisms_and_locale(dial):
    start = dial().start()
    assert (start.channel, start.major, start.minor, start.locales) == (0, 0, 9, "en_US")
    assert {"PLAIN", "AMQPLAIN"} <= set(start.mechanisms.split())


def test_start_describes_the_server(dial):
    properties = dial().start().server_properties
    for name in ("product", "version", "platform", "cluster_name", "copyright", "information"):
        assert properties[name].kind == "S" and properties[name].value
    announced = properties["capabilities"].value
    assert {name: announced.get(name) for name in CAPABILITIES} == dict.fromkeys(
        CAPABILITIES, Field("t", True)
    )


@pytest.mark.differs("Leveret gives the RabbitMQ that clients may assume, and its own name")
def test_identity(dial):
    properties = dial().start().server_properties
    assert (properties["product"].value, properties["version"].value) == ("RabbitMQ", "4.2.0")
    assert "Leveret" in properties["information"].value and properties["leveret_version"].value


def test_tune_offers_the_defaults(dial):
    client = dial()
    client.authenticate()
    tune = client.expect("connection.tune")
    assert (tune.channel_max, tune.frame_max, tune.heartbeat) == (2047, 131072, 60)


def test_amqplain_login(dial):
    client = dial()
    response = table_entries({"LOGIN": client.user, "PASSWORD": client.password})
    client.authenticate(mechanism="AMQPLAIN", response=response)
    client.tune()
    assert client.call("connection.open", virtual_host=client.vhost).channel == 0


@pytest.mark.parametrize(
    "start_ok",
    [
        {"client_properties": {}},
        {"client_properties": {"capabilities": "none", "connection_name": 5}},
        {"locale": "fr_FR"},
    ],
    ids=["no properties", "odd properties", "another locale"],
)
def test_login_needs_only_credentials(dial, start_ok):
    client = dial()
    client.authenticate(**start_ok)
    client.tune()
    client.call("connection.open", virtual_host=client.vhost)
    assert client.call("channel.open").channel == 1


def test_whole_handshake_sent_without_waiting(dial):
    client = dial()
    response = f"\0{client.user}\0{client.password}"
    client.write(
        PROTOCOL_HEADER,
        method_frame("connection.start-ok", 0, mechanism="PLAIN", response=response),
        method_frame("connection.tune-ok", 0, channel_max=10, frame_max=131072),
        method_frame("connection.open", 0, virtual_host=client.vhost),
        method_frame("channel.open"),
    )
    assert [client.receive().name for _ in range(4)] == [
        "connection.start",
        "connection.tune",
        "connection.open-ok",
        "channel.open-ok",
    ]


@pytest.mark.parametrize(
    ("mechanism", "response"),
    [
        ("PLAIN", "\0guest\0wrong"),
        ("PLAIN", "\0guest\0"),
        ("PLAIN", "\0nobody\0guest"),
        ("AMQPLAIN", table_entries({"LOGIN": "guest", "PASSWORD": "wrong"})),
    ],
    ids=["password", "empty password", "user", "amqplain"],
)
def test_refused_login(dial, mechanism, response):
    client = dial()
    client.authenticate(mechanism=mechanism, response=response)
    text = f"Login was refused using authentication mechanism {mechanism}. ..."
    client.expect_close("connection", 403, text, method="")
    assert client.read_to_end() == b""


def test_pika_reports_a_refused_login(broker_url):
    parameters = pika.URLParameters(broker_url)
    parameters.credentials = pika.PlainCredentials("guest", "wrong")
    with pytest.raises(pika.exceptions.ProbableAuthenticationError, match="ACCESS_REFUSED"):
        pika.BlockingConnection(parameters)


def test_refused_login_is_silent_unless_the_client_asked_to_be_told(dial):
    client = dial()
    client.authenticate(capabilities=(), response="\0guest\0wrong")
    assert client.read_to_end() == b""


@pytest.mark.parametrize(
    "start_ok",
    [
        {"mechanism": "UNHEARD-OF"},
        {"response": "no separators"},
        {"mechanism": "AMQPLAIN", "response": b"\x05junk"},
    ],
    ids=["mechanism", "plain response", "amqplain response"],
)
def test_unreadable_login(dial, start_ok):
    client = dial()
    client.authenticate(**start_ok)
    assert_turned_away(client)


def test_login_cannot_be_skipped(dial):
    client = dial()
    client.start()
    client.send("connection.open", virtual_host=client.vhost)
    assert_turned_away(client)


def test_channel_cannot_open_before_the_connection(dial):
    client = dial()
    client.authenticate()
    client.tune()
    client.send("channel.open")
    assert_turned_away(client)


@pytest.mark.parametrize(
    "tuning", [{"frame_max": 131073}, {"frame_max": 4095}, {"channel_max": 2048}], ids=str
)
def test_tuning_outside_the_limits(dial, tuning):
    client = dial()
    client.authenticate()
    client.tune(**tuning)
    # The broker may have hung up already.
    with contextlib.suppress(ConnectionError):
        client.send("connection.open", virtual_host=client.vhost)
    assert_turned_away(client)


def test_unknown_vhost(dial, unique):
    client, vhost = dial(), unique()
    client.authenticate()
    client.tune()
    client.send("connection.open", virtual_host=vhost)
    client.expect_close("connection", 530, f"vhost {vhost} not found", "connection.open")
    assert client.read_to_end() == b""


def test_unknown_protocol_version_is_told_ours(dial):
    client = dial()
    client.write(b"AMQP\x00\x00\x09\x02")
    assert client.read_to_end() == PROTOCOL_HEADER


def test_other_protocol_is_told_that_this_is_amqp(dial):
    client = dial()
    client.write(b"GET / HT")
    # 4.x names AMQP 1.0, which it prefers.
    assert client.read_to_end() in (PROTOCOL_HEADER, b"AMQP\x03\x01\x00\x00")


def test_unfinished_handshake_is_dropped(dial):
    mute, stalled = dial(), dial()
    stalled.start()
    for client in (mute, stalled):
        client.socket.settimeout(30)
        assert_turned_away(client)


def test_heartbeats_come_while_idle_and_silence_ends_the_connection(dial):
    client = dial().login(heartbeat=1)
    began = time.monotonic()
    client.call("basic.qos")
    received = client.read_to_end()
    assert time.monotonic() - began > 1.5
    assert len(received) >= 2 * len(BEAT)
    assert received.replace(BEAT, b"") == b""


def test_any_traffic_keeps_a_connection_alive_and_heartbeat_zero_needs_none(dial, unique):
    beating, publishing = dial().login(heartbeat=1), dial().login(heartbeat=1)
    idle = dial().login(heartbeat=0)
    # Longer than the three intervals after which a silent client is gone.
    deadline = time.monotonic() + 3.5
    while time.monotonic() < deadline:
        assert beating.read_frame() == (HEARTBEAT, 0, b"")
        beating.write(BEAT)
        publishing.publish(unique())
    beating.call("basic.qos")
    publishing.call("basic.qos")
    idle.send("basic.qos")
    assert idle.read_frame() == (METHOD, 1, method_payload("basic.qos-ok"))


def test_close_is_answered(raw):
    assert raw.call("connection.close", reply_code=200, reply_text="bye").channel == 0


def test_the_client_is_left_to_hang_up_after_its_close(raw):
    raw.call("connection.close")
    raw.socket.settimeout(0.3)
    with pytest.raises(TimeoutError):
        raw.socket.recv(1)


@pytest.mark.parametrize("scope", ["channel", "connection"])
def test_publishes_before_a_close_are_kept(raw, channel, queue, scope):
    bodies = [b"%d" % number for number in range(200)]
    for body in bodies:
        raw.publish(queue, body)
    raw.call(f"{scope}.close")
    wait_for_count(channel, queue, len(bodies))
    assert drain(channel, queue) == bodies


def test_many_channels_work_side_by_side(connect, queue):
    connection = connect()
    channels = [connection.channel() for _ in range(100)]
    for channel in channels:
        publish(channel, queue, b"%d" % channel.channel_number)
    wait_for_count(channels[0], queue, 100)
    taken = [channel.basic_get(queue, auto_ack=True) for channel in channels]
    assert {method.delivery_tag for method, _, _ in taken} == {1}
    assert sorted(int(body) for _, _, body in taken) == list(range(1, 101))


def test_channel_max_limits_how_many_are_open_and_not_their_numbers(dial):
    client = dial().login(channel_max=2)
    assert client.call("channel.open", 65535).channel == 65535
    client.call("channel.close", 65535)
    client.call("channel.open", 900)
    client.send("channel.open", 2)
    text = "number of channels opened (2) has reached the negotiated channel_max (2)"
    client.expect_close("connection", 530, text, method="")


@pytest.mark.rabbitmq4("3.x allows 4096 bytes")
def test_a_frame_before_the_login_may_have_8192_bytes(dial):
    modest, greedy = dial(), dial()
    modest.authenticate(client_properties={"note": "x" * 8000})
    modest.expect("connection.tune")
    greedy.authenticate(client_properties={"note": "x" * 8200})
    with contextlib.suppress(ConnectionError):
        assert method_payload("connection.tune")[:4] not in greedy.read_to_end()
