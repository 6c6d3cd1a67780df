"""Publishing and subscribing, and how messages cross to and from AMQP."""

import os
import time

import pika
import pytest

from tests.support import stomp
from tests.support.amqp import message_count, take, temporary_queue
from tests.support.mqtt import AS_PUBLISHED, NO_LOCAL, packet
from tests.support.operator import Operator
from tests.support.waiting import wait_until

version_5 = pytest.mark.rabbitmq4("version 5 is newer")


def bound_queue(channel, key, arguments=None):
    queue = temporary_queue(channel, arguments)
    channel.queue_bind(queue, "amq.topic", key)
    return queue


@pytest.mark.parametrize(("published", "granted"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_a_message_has_the_lower_qos(dial, version, topic, published, granted):
    client = dial(version).connect(topic[:20])
    assert client.subscribe((topic, granted)) == [granted]
    for number in range(25):
        client.publish(topic, b"%d" % number, published)
    got = [(each.topic, each.body, each.qos) for each in client.messages(25)]
    assert got == [(topic, b"%d" % number, min(published, granted)) for number in range(25)]


@pytest.mark.parametrize(
    ("pattern", "matching"),
    [
        ("T/+", ["T/a", "T/"]),
        ("T/#", ["T", "T/a", "T/", "T/a/b", "T//b"]),
        ("T/+/b", ["T/a/b", "T//b"]),
        ("T/a", ["T/a"]),
    ],
)
def test_wildcards(client, topic, pattern, matching):
    client.subscribe((pattern.replace("T", topic), 1), (f"end-{topic}", 1))
    for name in ("T", "T/a", "T/", "T/a/b", "T//b", "end-T"):
        client.publish(name.replace("T", topic), name.encode())
    assert client.bodies(len(matching) + 1) == [name.encode() for name in [*matching, "end-T"]]


@pytest.mark.parametrize("size", [0, 127, 16_384, 70_000, 3_000_000])
def test_bodies_of_any_size_and_content(client, topic, size):
    body = (bytes(range(256)) * (size // 256 + 1))[:size]
    client.subscribe((topic, 1))
    client.publish(topic, body)
    client.publish(topic, b"next")
    assert client.bodies(2) == [body, b"next"]


def test_nothing_comes_after_unsubscribing(client, topic):
    client.subscribe((f"{topic}/a", 1), (f"{topic}/b", 1))
    client.unsubscribe(f"{topic}/a")
    client.publish(f"{topic}/a", b"a")
    client.publish(f"{topic}/b", b"b")
    assert client.bodies(1) == [b"b"]


def test_subscribing_again_replaces_the_qos(client, topic):
    client.subscribe((topic, 1))
    client.subscribe((topic, 0))
    client.publish(topic, b"once")
    assert client.message().qos == 0
    assert client.has_nothing()


def test_subscriptions_change_alike_among_few_and_many(client, topic):
    names = [f"{topic}/{number}" for number in range(24)]
    for name in names:
        client.subscribe((name, 1))
        client.subscribe((name, 0))
    for name in names[1:]:
        client.unsubscribe(name)
    for name in names:
        client.publish(name)
    found = client.message()
    assert (found.topic, found.qos) == (names[0], 0)
    assert client.has_nothing()


@pytest.mark.parametrize("first", [1, 4, 9, 70, 100_000])
def test_large_publishes_arrive_wherever_a_read_ends(dial, client, topic, version, first):
    client.subscribe((topic, 0))
    sender, bodies = dial(version).connect(), [os.urandom(size) for size in (300_000, 5, 70_000)]
    stream = b"".join(sender.publish_packet(topic, body, 1) for body in bodies)
    sender.socket.sendall(packet("PINGREQ") + stream[:first])
    sender.expect("PINGRESP")
    sender.socket.sendall(stream[first:])
    assert client.bodies(3) == bodies


def test_ten_deliveries_await_an_answer(client, topic):
    client.subscribe((topic, 1))
    for _ in range(11):
        client.publish(topic)
    first = client.messages(10, answers=False)[0]
    assert client.has_nothing()
    client.answer("PUBACK", first.id)
    assert client.message().qos == 1


@pytest.mark.parametrize("qos", [0, 1])
def test_amqp_sees_a_topic_as_a_key_and_the_qos_as_a_delivery_mode(client, channel, topic, qos):
    queue = bound_queue(channel, f"{topic}.#")
    client.publish(f"{topic}/a/b", b"body", qos)
    method, properties, body = take(channel, queue)
    assert (method.exchange, method.routing_key, body) == ("amq.topic", f"{topic}.a.b", b"body")
    assert properties.delivery_mode == qos + 1


@version_5
def test_properties_cross_to_amqp(dial, channel, topic):
    queue, client = bound_queue(channel, topic), dial(5).connect()
    pairs = [("b", "1"), ("a", "2"), ("b", "3"), ("long" * 100, "4")]
    client.publish(
        topic,
        content_type="text/plain",
        correlation=b"id",
        response_topic="a/b",
        expiry=60,
        pairs=pairs,
    )
    client.publish(topic, correlation=b"\xff\0", content_type="tëxt", payload_format=1)
    first, second = (take(channel, queue)[1] for _ in range(2))
    assert {name: value for name, value in vars(first).items() if value is not None} == {
        "content_type": "text/plain",
        "correlation_id": "id",
        "expiration": "60000",
        "timestamp": pytest.approx(time.time(), abs=600),
        "delivery_mode": 2,
        "headers": {"a": "2", "b": "1", "x-reply-to-topic": "a.b"},
    }
    assert (second.content_type, second.correlation_id) == (None, None)
    assert second.headers == {"x-correlation-id": b"\xff\0"}


@version_5
def test_properties_cross_from_amqp(dial, channel, topic):
    client = dial(5).connect()
    client.subscribe((f"{topic}/#", 1))
    headers = {"text": "é", "number": -7, "flag": True, "void": None, "list": [1], "bytes": b"\0"}
    headers["x-reply-to-topic"] = "a.b"
    properties = pika.BasicProperties("text/plain", None, headers, 2, correlation_id="id")
    channel.basic_publish("amq.topic", f"{topic}.x", b"body", properties)
    channel.basic_publish("amq.topic", f"{topic}.y", b"", pika.BasicProperties(expiration="60000"))
    first, second = client.messages(2)
    assert (first.topic, first.qos, first.body) == (f"{topic}/x", 1, b"body")
    assert first.properties == {
        "content_type": "text/plain",
        "correlation": b"id",
        "response_topic": "a/b",
        "pairs": [("text", "é"), ("number", "-7"), ("flag", "true"), ("void", "")],
    }
    assert second.qos == 0


@pytest.mark.differs("there the subscriber's connection crashes")
def test_binary_correlation_data_comes_back_from_amqp(dial, channel, topic):
    client = dial(5).connect()
    client.subscribe(topic)
    properties = pika.BasicProperties(headers={"x-correlation-id": b"\xff\0"})
    channel.basic_publish("amq.topic", topic, b"", properties)
    assert client.message().properties == {"correlation": b"\xff\0"}


@pytest.mark.differs("there such a key goes out as it is")
def test_any_routing_key_makes_a_valid_topic(client, channel, topic):
    client.subscribe(f"{topic}/#")
    channel.basic_publish("amq.topic", f"{topic}.#.a+b.\0.".encode() + b"\xff", b"")
    assert client.message().topic == f"{topic}/*/a*b/*/\ufffd"


@version_5
def test_properties_reach_an_mqtt_subscriber_unchanged(dial, topic):
    client = dial(5).connect()
    client.subscribe((topic, 1))
    sent = {"payload_format": 1, "content_type": "tëxt", "correlation": bytes(300)}
    sent |= {"response_topic": "a/b", "pairs": [("b", "1"), ("a", "2"), ("b", "3"), ("CC", "4")]}
    client.publish(topic, b"x", **sent)
    client.publish(topic, b"longer", **sent)
    assert [(each.body, each.properties) for each in client.messages(2)] == [
        (b"x", sent),
        (b"longer", sent),
    ]


@version_5
def test_a_publisher_hears_of_no_subscribers(dial, topic):
    assert dial(5).connect().publish(topic) == 16


@pytest.mark.differs("RabbitMQ 4.2 gives the reason 131")
def test_a_full_queue_refuses_and_the_connection_goes_on(dial, channel, topic):
    bound_queue(channel, topic, {"x-max-length": 0, "x-overflow": "reject-publish"})
    other = bound_queue(channel, topic)
    new, old = dial(5).connect(), dial(4).connect()
    assert new.publish(topic, qos=2) == 151
    assert message_count(channel, other) == 0  # Or the publisher's next try would be a second copy.
    assert new.publish(topic) == 151
    old.post(topic, qos=1, id=1)
    old.post(f"other-{topic}", qos=1, id=2)
    assert old.expect("PUBACK").id == 2


@version_5
def test_no_local_and_retain_as_published(dial, topic):
    client, other = dial(5).connect(), dial(5).connect()
    client.subscribe((topic, 1 | NO_LOCAL | AS_PUBLISHED))
    other.subscribe((topic, 1))
    client.publish(topic, b"own")
    other.publish(topic, b"", retain=True)
    assert [(each.body, each.retain) for each in other.messages(2)] == [(b"own", 0), (b"", 0)]
    assert (client.message()[-1], client.has_nothing()) == (b"", True)
    other.publish(topic, b"", retain=True)
    assert client.message().retain


@pytest.mark.differs("it has no QoS 2")
@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize(("not_local", "plain"), [(2, 0), (1, 0), (2, 1), (0, 1), (0, 0)])
def test_no_local_leaves_a_message_to_the_other_filters(dial, topic, not_local, plain, named):
    client, other = dial(5).connect(), dial(5).connect()
    for each in (client, other):
        each.subscribe((f"{topic}/#", not_local | NO_LOCAL), **{"ids": [1]} if named else {})
        each.subscribe((f"{topic}/a", plain), **{"ids": [2]} if named else {})
    client.publish(f"{topic}/a", b"own", 2, content_type="text/plain")
    for each, qos, ids in ((client, plain, [2]), (other, max(not_local, plain), [1, 2])):
        got = each.message()
        assert (got.body, got.qos, got.properties["content_type"]) == (b"own", qos, "text/plain")
        assert sorted(got.properties.get("ids", [])) == (ids if named else [])
        assert each.has_nothing()


@version_5
def test_a_delivery_names_the_subscriptions_that_match(dial, topic):
    client = dial(5).connect()
    client.subscribe((f"{topic}/+", 1), ids=[2])
    client.subscribe((f"{topic}/a", 1), ids=[268_435_455])
    client.publish(f"{topic}/a")
    client.publish(f"{topic}/b")
    assert [sorted(each.properties["ids"]) for each in client.messages(2)] == [
        [2, 268_435_455],
        [2],
    ]


@version_5
def test_topic_aliases_in_both_directions(dial, topic):
    client = dial(5).connect(alias_maximum=1)
    client.subscribe((f"{topic}/+", 1))
    client.publish(f"{topic}/a", alias=3)
    client.publish("", alias=3)
    client.publish(f"{topic}/b", alias=3)
    client.publish("", alias=3)
    assert [(each.topic, each.properties) for each in client.messages(4)] == [
        (f"{topic}/a", {"alias": 1}),
        ("", {"alias": 1}),
        *[(f"{topic}/b", {})] * 2,
    ]
    client.post(topic, alias=17)
    assert client.last_words() == 148


@version_5
def test_the_limits_of_a_client_hold(dial, topic):
    client = dial(5).connect(receive_maximum=1, packet_size=100)
    client.subscribe((topic, 1))
    for body in (b"x" * 100, b"first", b"second"):
        client.publish(topic, body)
    first = client.message(answers=False)
    assert (first.body, client.has_nothing()) == (b"first", True)
    client.answer("PUBACK", first.id)
    assert client.bodies(1) == [b"second"]


@pytest.mark.differs("there each QoS has a delivery")
def test_overlapping_filters_make_one_delivery(client, topic):
    client.subscribe((f"{topic}/#", 0), (f"{topic}/a", 2), (f"{topic}/+", 1))
    for name in ("a", "b", "c/d"):
        client.publish(f"{topic}/{name}", qos=2)
    assert [each.qos for each in client.messages(3)] == [2, 1, 0]
    assert client.has_nothing()


@pytest.mark.differs("there a dot comes back as a slash, and a star is a wildcard")
def test_dots_and_stars_are_text(client, topic):
    client.subscribe((f"{topic}/+/z", 1), (f"{topic}/*", 1), (f"{topic}/a/b", 1))
    for name in ("a.b", "a", "10.0.0.1/z", "*"):
        client.publish(f"{topic}/{name}")
    assert [each.topic for each in client.messages(2)] == [f"{topic}/10.0.0.1/z", f"{topic}/*"]


@pytest.mark.differs("there a wildcard matches them")
@pytest.mark.parametrize("qos", [0, 1])
def test_a_leading_wildcard_passes_over_dollar_topics(client, topic, qos):
    client.subscribe((f"+/{topic}", qos), (f"$named/{topic}", qos))
    for first in ("$other", "$named", "plain"):
        client.publish(f"{first}/{topic}", first.encode())
    assert client.bodies(2) == [b"$named", b"plain"]


@pytest.mark.differs("there the drops are counted for the connection")
def test_a_subscriber_that_does_not_read_is_bounded_and_counted(broker, dial, client, topic):
    slow = dial().connect(topic)
    slow.subscribe(topic)
    for _ in range(1500):
        client.post(topic, bytes(10_000))
    client.publish(topic, b"last")
    row = Operator(broker).call("GET", "queues", "/", f"mqtt-subscription-{topic}qos0")
    assert row["messages"] == 200
    assert row["dropped"]["maxlen"] > 0
    assert slow.bodies(1501 - row["dropped"]["maxlen"])[-1] == b"last"


@pytest.mark.differs("it needs a Leveret of its own")
def test_properties_cross_to_stomp_and_back(start):
    broker = start(stomp.LISTENERS)
    client = broker.dial().connect()
    client.subscribe(("reply/1", 1))
    with stomp.Stomp.over_tcp(broker.port_of("stomp")).connect() as other:
        other.subscribe("/topic/ask.*")
        client.publish("ask/1", b"\0\xff", content_type="a/b", correlation=b"7", pairs=[("k", "v")])
        frame = other.expect()
        given = {
            name: frame[name] for name in ("content-type", "correlation-id", "k", "persistent")
        }
        assert (frame["destination"], frame.body) == ("/topic/ask.1", b"\0\xff")
        other.send("SEND", given, frame.body, destination="/topic/reply.1")
        answer = client.message()
    assert (answer.qos, answer.body) == (1, b"\0\xff")
    assert ("k", "v") in answer.properties.pop("pairs")
    assert answer.properties == {"content_type": "a/b", "correlation": b"7"}


@pytest.mark.differs("RabbitMQ has no shared subscriptions")
class TestShared:
    def test_each_group_gets_each_message_once(self, dial, client, topic):
        members = [dial(version).connect() for version in (4, 5, 5)]
        for member, group in zip(members, "aab", strict=True):
            assert member.subscribe((f"$share/{group}/{topic}/+", 2)) == [1]
        for number in range(6):
            client.publish(f"{topic}/x", b"%d" % number)
        assert sorted(members[0].bodies(3) + members[1].bodies(3)) == members[2].bodies(6)
        assert all(member.has_nothing() for member in members)

    def test_what_a_member_leaves_goes_to_another(self, broker, dial, client, topic):
        first, second, text = dial().connect(), dial().connect(), f"$share/g/{topic}"
        first.subscribe((text, 1))
        client.publish(topic, b"job")
        second.subscribe((text, 1))
        first.close()
        assert second.bodies(1) == [b"job"]
        second.unsubscribe(text)
        status = Operator(broker).request("GET", "queues", "/", f"mqtt-share-g/{topic}")[0]
        assert status == 404

    def test_the_receive_maximum_covers_all_queues(self, dial, client, topic):
        member = dial(5).connect(receive_maximum=1)
        member.subscribe((f"$share/g/{topic}", 1), (topic, 1), f"fast-{topic}")
        client.publish(topic)
        client.publish(f"fast-{topic}")
        first, fast = member.messages(2, answers=False)
        assert (fast.qos, member.has_nothing()) == (0, True)
        member.answer("PUBACK", first.id)
        assert member.message().qos == 1

    def test_a_member_is_told_that_its_group_was_deleted(self, broker, dial, topic):
        member = dial().resume(topic)
        member.subscribe((f"$share/g/{topic}", 1))
        Operator(broker).call("DELETE", "queues", "/", f"mqtt-share-g/{topic}")
        member.last_words()
        back = dial().resume(topic)
        assert (back.is_present, back.has_nothing()) == (False, True)

    def test_a_group_waits_for_a_member_whose_session_lasts(self, dial, client, topic):
        member = dial().resume(topic)
        member.subscribe((f"$share/g/{topic}", 1))
        member.disconnect()
        client.publish(topic, b"kept")
        assert dial().resume(topic).bodies(1) == [b"kept"]
        dial().connect(topic)
        wait_until(lambda: dial(5).connect().publish(topic) == 16)
