"""Frames, destinations, and what becomes of headers between STOMP and AMQP."""

import os

import pika
import pytest
import stomp

from tests.support.amqp import channel_error
from tests.support.stomp import encode
from tests.support.waiting import wait_until


@pytest.mark.parametrize("way", ["tcp", "web"])
@pytest.mark.parametrize("version", ["1.0", "1.1", "1.2"])
def test_a_message_comes_back(dial, queue, way, version):
    client = dial(way).connect(version)
    assert client.connected["version"] == version
    assert client.connected["server"].startswith("RabbitMQ/")
    client.subscribe(queue, ack="client-individual")
    client.publish(queue, "naïve".encode(), colour="red")
    message = client.expect()
    assert message.body == "naïve".encode()
    own = f"T_s@@{client.connected['session']}@@1"
    assert message.headers == {
        "subscription": "s",
        "destination": queue,
        "message-id": own,
        "redelivered": "false",
        **({"ack": own} if version == "1.2" else {}),
        "colour": "red",
        "content-length": "6",
    }


def test_stomp_py(broker, queue):
    got = []
    listener = stomp.ConnectionListener()
    listener.on_message = got.append
    connection = stomp.Connection12([("127.0.0.1", broker.stomp_port)], vhost="/")
    connection.set_listener("", listener)
    connection.connect("guest", "guest", wait=True)
    connection.subscribe(queue, "1", ack="client")
    transaction = connection.begin()
    connection.send(queue, "second", transaction=transaction, headers={"k": "c:\nd"})
    connection.send(queue, "first", persistent="true")
    connection.commit(transaction)
    wait_until(lambda: len(got) == 2)
    assert ([each.body for each in got], got[1].headers["k"]) == (["first", "second"], "c:\nd")
    connection.ack(got[1].headers["ack"])
    connection.disconnect()


@pytest.mark.parametrize("size", [0, 1, 20_000, 3_000_000])
def test_a_binary_body(client, queue, size):
    body = b"\0" + os.urandom(size)
    client.subscribe(queue)
    client.publish(queue, body)
    assert client.expect().body == body


def test_a_long_body_with_no_length(client, queue):
    client.subscribe(queue)
    client.publish(queue, b"0123456789" * 100_000)
    assert client.expect().body == b"0123456789" * 100_000


def test_crlf_blank_lines_and_repeated_headers(client, queue):
    client.subscribe(queue)
    frame = f"\r\n\n\0SEND\r\ndestination:{queue}\r\nk:first\r\nk:second\r\nv:a:b\r\n\r\nx\0\r\n"
    for byte in frame.encode():
        client.socket.sendall(bytes([byte]))
    message = client.expect()
    assert (message["k"], message["v"], message.body) == ("first", "a:b", b"x")


def test_version_1_0_drops_spaces_before_a_value(dial, queue):
    client = dial().connect("1.0", login=" guest", passcode=" guest")
    client.call("SUBSCRIBE", destination=f" {queue}")
    client.publish(queue, k="  v")
    message = client.expect()
    assert (message["k"], "subscription" in message.headers) == ("v", False)
    client.call("UNSUBSCRIBE", destination=queue)


PROPERTIES = {
    "content_type": "text/plain",
    "content_encoding": "gzip",
    "delivery_mode": 2,
    "priority": 3,
    "correlation_id": "c:1",
    "reply_to": "/topic/answers",
    "expiration": "60000",
    "message_id": "m1",
    "timestamp": 1700000000,
    "type": "order",
    "user_id": "guest",
    "app_id": "shop",
}
HEADERS = {
    **{name.replace("_", "-"): str(value) for name, value in PROPERTIES.items()},
    "persistent": "true",
    "amqp-message-id": "m1",
}
del HEADERS["delivery-mode"], HEADERS["message-id"]


def test_headers_become_properties(client, channel, name, queue):
    client.call("SEND", HEADERS, b"x", destination=queue, colour="red")
    method, properties, body = channel.basic_get(name, auto_ack=True)
    assert (method.exchange, method.routing_key, body) == ("", name, b"x")
    assert {key: getattr(properties, key) for key in PROPERTIES} == PROPERTIES
    assert properties.headers == {"colour": "red", "receipt": "r1"}


def test_properties_become_headers(client, channel, name, queue):
    client.subscribe(queue)
    own = {"text": "a\nb", "int": 7, "long": -(2**40), "flag": True, "list": [1], "table": {"a": 1}}
    channel.basic_publish("", name, b"x", pika.BasicProperties(headers=own, **PROPERTIES))
    headers = client.expect().headers
    for each in ("subscription", "destination", "message-id", "redelivered", "content-length"):
        del headers[each]
    assert headers == {**HEADERS, "text": "a\nb", "int": "7", "long": str(-(2**40))}


@pytest.mark.differs("RabbitMQ writes these as they are, which cuts the frame short")
def test_a_publisher_cannot_garble_a_frame(client, channel, name, queue):
    client.subscribe(queue)
    own = {"a": "x\0y", "b\0": "x", "": "x", "ack": "x", "content-length": "99", "fine": "yes"}
    channel.basic_publish("", name, b"", pika.BasicProperties(headers=own, correlation_id="\0"))
    assert list(client.expect().headers)[4:] == ["fine"]


@pytest.mark.parametrize(
    ("subscribed", "sent", "seen"),
    [
        ("/topic/N.*", "/topic/N.a", "/topic/N.a"),
        ("/topic/N.#", "/exchange/amq.topic/N.a.b", "/topic/N.a.b"),
        ("/exchange/amq.direct/N%2F1", "/exchange/amq.direct/N%2F1", "/exchange/amq.direct/N%2F1"),
        ("/exchange/amq.direct/Né", "/exchange/amq.direct/Né", "/exchange/amq.direct/N%C3%A9"),
        ("N", "/amq/queue/N", "/queue/N"),
    ],
)
def test_destinations(client, name, subscribed, sent, seen):
    client.subscribe(subscribed.replace("N", name))
    client.publish(sent.replace("N", name))
    assert client.expect()["destination"] == seen.replace("N", name)


def test_a_topic_subscription_has_a_queue_of_its_own(dial, channel, name):
    first, second = dial().connect(), dial().connect()
    first.subscribe(f"/topic/{name}", x_queue_name=name)
    second.subscribe(f"/topic/{name}")
    first.publish(f"/topic/{name}", b"x")
    assert first.expect().body == second.expect().body == b"x"
    assert channel.queue_declare(name, passive=True).method.consumer_count == 1
    first.call("UNSUBSCRIBE", id="s")
    with channel_error(404):
        wait_until(lambda: not channel.queue_declare(name, passive=True))


def test_a_durable_subscription_has_rabbitmqs_name_and_outlives_its_client(dial, channel):
    durable = {"id": "mine", "durable": "true", "auto_delete": "false"}
    queue = "stomp-subscription-50EA1JIUm8Yk5c_Fl0j2_A"
    first = dial().connect()
    first.subscribe("/topic/durable.news", **durable)
    first.disconnect()
    second = dial().connect()
    second.call("SEND", body=b"x", destination="/topic/durable.news")
    assert channel.queue_declare(queue, passive=True).method.message_count == 1
    second.send("SUBSCRIBE", destination="/topic/durable.news", **durable)
    assert second.expect().body == b"x"
    second.call("UNSUBSCRIBE", **durable)
    with channel_error(404):
        channel.queue_declare(queue, passive=True)


def test_the_first_frame_gives_a_queue_its_arguments(client, channel, name, queue):
    client.call("SEND", destination=queue, x_max_length=1, x_message_ttl=" 60000")
    client.call("SEND", destination=queue)
    arguments = {"x-max-length": 1, "x-message-ttl": 60000}
    assert channel.queue_declare(name, durable=True, arguments=arguments).method.message_count == 1


@pytest.mark.differs("RabbitMQ has no schedules")
def test_the_first_frame_gives_a_queue_its_schedule(client, channel, name, queue):
    arguments = {"x-retry-delays": [5, 30], "x-group-by": "header:k", "x-group-concurrency": 2}
    arguments |= {"x-delivery-rate": 50, "x-keep-dropped": 1000}
    client.call("SEND", destination=queue, **arguments | {"x-retry-delays": "5,30"})
    assert channel.queue_declare(name, durable=True, arguments=arguments).method.message_count == 1


@pytest.mark.differs("RabbitMQ loses both messages")
def test_a_send_finds_a_lasting_queue(dial, channel, name, queue):
    client = dial().connect()
    client.call("SEND", destination=queue)
    channel.queue_delete(name)
    client.call("SEND", destination=queue, persistent="false")
    client.disconnect()
    assert channel.queue_declare(name, durable=True).method.message_count == 1


def test_a_temporary_queue_takes_replies(dial, queue):
    asker, server = dial().connect(), dial().connect()
    server.subscribe(queue)
    for _ in range(2):
        asker.publish(queue, reply_to="/temp-queue/answers")
    first, second = (each["reply-to"] for each in server.messages(2))
    assert first == second and first.startswith("/reply-queue/amq.gen-")
    server.publish(first, b"42")
    reply = asker.expect()
    assert (reply["subscription"], reply.body) == ("/temp-queue/answers", b"42")


def test_a_stream_is_read_from_an_offset(client, channel, name):
    channel.queue_declare(name, durable=True, arguments={"x-queue-type": "stream"})
    for number in range(4):
        client.call("SEND", body=b"%d" % number, destination=f"/amq/queue/{name}")
    starts = {"first": 0, "offset=2": 2, "timestamp=1": 0}
    for start, first in starts.items():
        options = {"id": start, "ack": "client", "prefetch_count": 10, "x_stream_offset": start}
        client.send("SUBSCRIBE", destination=f"/amq/queue/{name}", **options)
        got = [(each["x-stream-offset"], each.body) for each in client.messages(4 - first)]
        assert got == [(str(number), b"%d" % number) for number in range(first, 4)]


@pytest.mark.parametrize(
    ("frame", "title"),
    [
        (encode("SEND"), "Missing destination"),
        (encode("SEND", destination="/nowhere/x"), "Unknown destination"),
        (encode("SEND", destination="/queue/a/b"), "Invalid destination"),
        (encode("SEND", destination="/exchange//b"), "Invalid destination"),
        (encode("SEND", destination="/topic/a", message_id="1"), "Invalid header"),
        (encode("SEND", destination="/topic/a", transaction="none"), "Bad transaction"),
        (encode("SUBSCRIBE", destination="/temp-queue/a", id=1), "Invalid destination"),
        (encode("SUBSCRIBE", destination="/topic/a", durable="true"), "Missing Header"),
        (encode("UNSUBSCRIBE", id="none"), "No subscription found"),
        (encode("ACK"), "Missing header"),
        (encode("ACK", id="1"), "Invalid header"),
        (encode("ACK", id="T_a@@b@@1"), "Subscription not found"),
        (encode("COMMIT"), "Missing transaction"),
        (encode("JUMP"), "Bad command"),
    ],
)
def test_a_mistake_is_named_and_the_connection_goes_on(client, frame, title):
    client.socket.sendall(frame)
    assert client.expect("ERROR")["message"] == title
    client.call("BEGIN", transaction="t")


@pytest.mark.differs("RabbitMQ says only 'Processing error', or crashes")
@pytest.mark.parametrize(
    ("command", "headers", "words"),
    [
        ("SEND", {"priority": "high"}, "'priority' must be a whole number"),
        ("SEND", {"type": "x" * 256}, "'type' is longer than 255"),
        ("SEND", {"x" * 256: "x"}, "is longer than 255"),
        ("SEND", {"destination": "/topic/" + "x" * 256}, "is longer than 255"),
        ("SUBSCRIBE", {"id": "x" * 256}, "up to 253 bytes"),
        ("SUBSCRIBE", {"ack": "maybe"}, "'ack' must be"),
        ("SUBSCRIBE", {"x-expires": "soon"}, "'x-expires' must be"),
    ],
)
def test_a_bad_value_is_named_with_its_receipt(client, command, headers, words):
    client.send(command, {"destination": "/topic/a", **headers}, receipt="mine")
    error = client.expect("ERROR")
    assert (error["receipt-id"], words in error.body.decode()) == ("mine", True), error
    client.call("BEGIN", transaction="t")


@pytest.mark.parametrize("command", ["SEND", "SUBSCRIBE"])
def test_a_missing_exchange_ends_the_connection(client, name, command):
    client.send(command, destination=f"/exchange/{name}", id=1)
    error = client.expect("ERROR")
    assert error["message"] == "not_found"
    assert error.body.startswith(f"NOT_FOUND - no exchange '{name}' in vhost '/'".encode())
    client.expect_end()


def test_a_deleted_queue_cancels_its_subscription(client, channel, name, queue):
    client.subscribe(queue)
    channel.queue_delete(name)
    error = client.expect("ERROR")
    assert (error["message"], error["subscription"]) == ("Server cancelled subscription", "s")
    client.subscribe(f"/topic/{name}")
