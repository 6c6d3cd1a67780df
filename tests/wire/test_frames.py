"""How messages are cut into frames, and what a malformed frame does."""

import random
import struct

import pytest

from tests.support.amqp import drain, publish, take
from tests.support.raw import (
    BODY,
    FRAME_OVERHEAD,
    HEADER,
    HEARTBEAT,
    METHOD,
    encode_properties,
    frame,
    header_frame,
    method_frame,
    method_payload,
)

SMALL = 8192
ROOM = SMALL - FRAME_OVERHEAD
PUBLISH = method_frame("basic.publish", routing_key="nowhere")
QOS = method_payload("basic.qos")


def noise(size):
    return random.Random(size).randbytes(size)


@pytest.fixture
def bystander(channel, queue):
    """Another connection, which must still work when the test is over."""
    publish(channel, queue, b"before")
    yield
    publish(channel, queue, b"after")
    assert drain(channel, queue) == [b"before", b"after"]


@pytest.mark.parametrize("size", [0, 1, 131063, 131064, 131065, 5_000_000])
def test_body_arrives_whole(channel, queue, size):
    publish(channel, queue, noise(size))
    assert take(channel, queue)[2] == noise(size)


@pytest.mark.parametrize("size", [ROOM, ROOM + 1, 2 * ROOM, 300_000])
@pytest.mark.parametrize("way", ["get", "consume", "return"])
def test_body_is_cut_to_the_receivers_frame_size(dial, queue, unique, way, size):
    receiver = dial().login(frame_max=SMALL)
    if way == "return":
        receiver.publish(unique(), noise(size), mandatory=True)
        message = receiver.expect("basic.return")
    else:
        sender = dial().login()
        sender.call("confirm.select")
        sender.publish(queue, noise(size))
        sender.expect("basic.ack")
        if way == "get":
            message = receiver.get(queue)
        else:
            receiver.call("basic.consume", queue=queue, no_ack=True)
            message = receiver.expect("basic.deliver")
    assert message.body == noise(size)
    assert max(map(len, message.body_frames)) == ROOM


def test_one_message_is_cut_differently_for_each_receiver(dial, raw, declare):
    exchange = declare.exchange("fanout")
    receivers = {size: dial().login(frame_max=size) for size in (SMALL, 20_000, 131072)}
    for receiver in receivers.values():
        queue = receiver.call("queue.declare", exclusive=True).queue
        receiver.call("queue.bind", queue=queue, exchange=exchange)
        receiver.call("basic.consume", queue=queue, no_ack=True)
    raw.publish("", noise(200_000), exchange)
    for size, receiver in receivers.items():
        message = receiver.expect("basic.deliver")
        assert message.body == noise(200_000)
        assert max(map(len, message.body_frames)) <= size - FRAME_OVERHEAD


@pytest.mark.rabbitmq3("4.x refuses a frame_max below 8192")
def test_smallest_frame_size(dial, queue):
    client = dial().login(frame_max=4096)
    client.publish(queue, noise(10_000))
    assert [len(piece) for piece in client.get(queue).body_frames] == [4088, 4088, 1824]


def test_empty_body_has_no_body_frame(raw, queue):
    raw.publish(queue, b"")
    raw.publish(queue, b"next")
    assert raw.get(queue).body_frames == []
    assert raw.get(queue).body == b"next"


def test_body_may_come_in_any_pieces_with_heartbeats_between(raw, queue):
    beat = frame(HEARTBEAT, 0, b"")
    pieces = [frame(BODY, 1, piece) for piece in (b"a", b"", b"\xce\xce", b"bc")]
    raw.write(
        beat.join([method_frame("basic.publish", routing_key=queue), header_frame(5), *pieces])
    )
    assert raw.get(queue).body == b"a\xce\xcebc"


def test_frames_may_be_split_at_any_byte(raw, dial, queue):
    pacer = dial().login()
    data = (
        method_frame("basic.publish", routing_key=queue)
        + header_frame(4, encode_properties(app_id="drip"))
        + frame(BODY, 1, b"body")
    )
    for byte in data:
        raw.write(bytes([byte]))
        # A round trip elsewhere gives the broker a turn in which to read that byte alone.
        pacer.call("basic.qos")
    message = raw.get(queue)
    assert (message.body, message.properties) == (b"body", {"app_id": "drip"})


def test_channels_may_interleave_within_a_message(raw, declare):
    queues = {1: declare.queue(), 2: declare.queue()}
    raw.call("channel.open", 2)
    raw.write(
        *(method_frame("basic.publish", n, routing_key=queues[n]) for n in (1, 2)),
        *(header_frame(2, encode_properties(priority=n), n) for n in (2, 1)),
        *(frame(BODY, n, piece) for n, piece in [(1, b"a"), (2, b"x"), (2, b"y"), (1, b"b")]),
    )
    messages = [raw.get(queues[n], n) for n in (1, 2)]
    assert [(m.body, m.properties["priority"]) for m in messages] == [(b"ab", 1), (b"xy", 2)]


def test_inbound_frame_may_be_eight_bytes_over_and_no_more(dial, queue):
    client = dial().login(frame_max=SMALL)
    start = method_frame("basic.publish", routing_key=queue)
    client.write(start, header_frame(SMALL), frame(BODY, 1, noise(SMALL)))
    assert client.get(queue).body == noise(SMALL)
    client.write(start, header_frame(SMALL + 1), frame(BODY, 1, noise(SMALL + 1)))
    client.expect_close("connection", 501)


def test_properties_larger_than_the_receivers_frames_still_arrive(dial, queue):
    receiver = dial().login(frame_max=SMALL)
    receiver.call("basic.consume", queue=queue, no_ack=True)
    dial().login().publish(queue, b"body", headers={"big": "x" * 20_000})
    assert receiver.expect("basic.deliver").headers["big"].value == "x" * 20_000


def test_half_a_message_from_a_dead_client_is_dropped(raw, channel, queue):
    raw.publish(queue, b"whole")
    assert take(channel, queue)[2] == b"whole"
    raw.write(
        method_frame("basic.publish", routing_key=queue), header_frame(9), frame(BODY, 1, b"half")
    )
    raw.call("connection.close")
    publish(channel, queue, b"next")
    assert drain(channel, queue) == [b"next"]


@pytest.mark.differs("RabbitMQ takes in the whole body before it refuses")
@pytest.mark.parametrize("size", [128 * 2**20 + 1, 2**64 - 1])
def test_oversize_message_is_refused_at_its_header(raw, bystander, size):
    raw.write(PUBLISH, header_frame(size), frame(BODY, 1, b"the first of many"))
    raw.expect_close("channel", 406, f"message size {size} is larger than ...", "basic.publish")
    raw.call("channel.open")


UNREADABLE = {
    "bad frame end": frame(METHOD, 1, QOS, end=b"\x00"),
    "bad body frame end": PUBLISH + header_frame(1) + frame(BODY, 1, b"x", end=b"\x00"),
    "unknown frame type": frame(9, 1, b"abc"),
    "four gigabytes announced": struct.pack(">BHI", METHOD, 1, 0xFFFFFFFF),
    "empty method": frame(METHOD, 1, b""),
    "half a method id": frame(METHOD, 1, QOS[:2]),
    "short content header": PUBLISH + frame(HEADER, 1, b"\x00\x3c\x00\x00"),
    "heartbeat with a payload": frame(HEARTBEAT, 0, b"x"),
}


@pytest.mark.parametrize("case", UNREADABLE)
def test_unreadable_frame(raw, bystander, case):
    raw.write(UNREADABLE[case])
    raw.expect_close("connection", 501)


@pytest.mark.parametrize("method", ["queue.declare", "basic.publish", "basic.ack", "basic.nack"])
@pytest.mark.parametrize("damage", ["truncated", "trailing byte"])
def test_arguments_of_the_wrong_length(raw, bystander, method, damage):
    payload = method_payload(method)
    raw.write(frame(METHOD, 1, payload[:-1] if damage == "truncated" else payload + b"x"))
    raw.expect_close("connection", 501, method=method)


@pytest.mark.parametrize(
    ("method", "argument"),
    [
        ("queue.declare", "queue"),
        ("exchange.declare", "exchange"),
        ("queue.bind", "routing_key"),
        ("basic.consume", "consumer_tag"),
        ("basic.get", "queue"),
    ],
)
def test_name_that_is_not_utf8(raw, bystander, method, argument):
    raw.send(method, **{argument: b"\xff"})
    raw.expect_close("connection", 501, "Malformed UTF-8 in shortstr")


NO_METHOD = "expected method frame, got non method frame instead"
NO_HEADER = "expected content header for class 60, got non content header frame instead"
NO_BODY = "expected content body, got non content body frame instead"
OUT_OF_ORDER = {
    "header without publish": (header_frame(0), NO_METHOD, ""),
    "body without publish": (frame(BODY, 1, b"x"), NO_METHOD, ""),
    "body after an empty message": (PUBLISH + header_frame(0) + frame(BODY, 1, b""), NO_METHOD, ""),
    "body before header": (PUBLISH + frame(BODY, 1, b"x"), NO_HEADER, "basic.publish"),
    "method before header": (PUBLISH + frame(METHOD, 1, QOS), NO_HEADER, "basic.publish"),
    "two publishes": (PUBLISH + PUBLISH, NO_HEADER, "basic.publish"),
    "two headers": (PUBLISH + header_frame(1) * 2, NO_BODY, "basic.publish"),
    "method before body": (PUBLISH + header_frame(1) + PUBLISH, NO_BODY, "basic.publish"),
    "header of another class": (
        PUBLISH + header_frame(0, class_id=50),
        "expected content header for class 60, got one for class 50 instead",
        "basic.publish",
    ),
    "heartbeat off channel 0": (frame(HEARTBEAT, 1, b""), "...", ""),
    "header on channel 0": (header_frame(0, channel=0), "...", ""),
    "body on channel 0": (frame(BODY, 0, b"x"), "...", ""),
}


@pytest.mark.parametrize("case", OUT_OF_ORDER)
def test_frame_out_of_order(raw, bystander, case):
    frames, text, method = OUT_OF_ORDER[case]
    raw.write(frames)
    raw.expect_close("connection", 505, text, method)


def test_body_longer_than_announced_is_not_queued(raw, bystander, queue):
    start = method_frame("basic.publish", routing_key=queue)
    raw.write(start, header_frame(1), frame(BODY, 1, b"xx"), frame(METHOD, 1, QOS))
    # A broker may object at once (501) or at the next method (505).
    assert raw.expect("connection.close").reply_code in (501, 505)


def assert_connection_ends(client):
    """RabbitMQ crashes the connection in these cases, so it has no code worth copying."""
    try:
        assert client.expect("connection.close").reply_code >= 501
    except (EOFError, ConnectionResetError):
        assert client.read_to_end() == b""


@pytest.mark.parametrize(
    "payload",
    [
        b"\x00\x3c\x00\xff",
        b"\x00\xff\x00\x0a",
        method_payload("queue.declare", arguments=b"\x01aZ"),
    ],
    ids=["method", "class", "field type"],
)
def test_method_with_an_unknown_part(raw, bystander, payload):
    raw.write(frame(METHOD, 1, payload))
    assert_connection_ends(raw)


BROKEN_PROPERTIES = {
    "no flags": b"",
    "flag without its value": b"\x80\x00",
    "string past the end": b"\x80\x00\x09ab",
    "trailing bytes": b"\x00\x00xx",
    "table past the end": b"\x20\x00\xff\xff\xff\xff",
    "unknown field type": encode_properties(headers=b"\x01aZ"),
    "field past its table": encode_properties(headers=b"\x01aS\x00\x00\x00\x03x", app_id="abc"),
    "element past its array": encode_properties(headers=b"\x01aA\x00\x00\x00\x02I\x00"),
}


@pytest.mark.parametrize("case", BROKEN_PROPERTIES)
def test_broken_properties_reach_no_consumer(raw, bystander, queue, case):
    raw.write(
        method_frame("basic.publish", routing_key=queue), header_frame(0, BROKEN_PROPERTIES[case])
    )
    assert_connection_ends(raw)
