"""Retained messages."""

import pytest

from tests.support.mqtt import IF_NEW, NEVER
from tests.support.operator import Operator
from tests.support.waiting import wait_until

only_ours = pytest.mark.differs("it needs a Leveret of its own")


def retained_at(client, topic):
    """RabbitMQ confirms a message before it has retained it."""
    client.subscribe((topic, 1))
    return None if client.has_nothing() else client.message()


def test_a_new_subscriber_gets_the_last_one_until_it_is_cleared(dial, client, topic):
    client.publish(topic, b"old", retain=True)
    client.publish(topic, b"new", retain=True)
    client.publish(topic, b"not retained")

    def is_new():
        message = retained_at(dial().connect(), topic)
        return message and (message.body, message.retain, message.qos) == (b"new", True, 1)

    wait_until(is_new)
    client.publish(topic, b"", retain=True)
    wait_until(lambda: retained_at(dial().connect(), topic) is None)


@pytest.mark.differs("there only a filter without wildcards gets them")
def test_wildcards_options_and_properties(dial, topic):
    client = dial(5).connect()
    for qos, name in enumerate(("a/x", "b.c/x", "d/x")):
        client.publish(f"{topic}/{name}", b"kept", qos, retain=True, pairs=[("k", name)])
    client.publish(f"{topic}/a/y", b"other", retain=True)
    client.subscribe((f"{topic}/+/x", 1 | IF_NEW), ids=[5])
    assert [(m.topic, m.qos, m.retain, m.properties) for m in client.messages(3)] == [
        (f"{topic}/{name}", qos, True, {"pairs": [("k", name)], "ids": [5]})
        for name, qos in (("a/x", 0), ("b.c/x", 1), ("d/x", 1))
    ]
    client.subscribe((f"{topic}/+/x", IF_NEW), (f"{topic}/#", NEVER), f"$share/g/{topic}/#")
    client.subscribe((f"{topic}/d/x", 2))
    assert (client.message().qos, client.has_nothing()) == (2, True)


@pytest.mark.differs("there only a filter without wildcards gets them")
@pytest.mark.parametrize("qos", [0, 1])
def test_many_are_fed_as_the_client_takes_them(broker, dial, client, topic, qos):
    names = [f"{topic}/{number:04}" for number in range(1200)]
    for name in names:
        client.post(name, bytes(5000), 1, retain=True)
    for _ in names:
        client.expect("PUBACK")
    slow = dial().connect(topic)
    slow.subscribe((f"{topic}/#", qos))
    queue = Operator(broker).call("GET", "queues", "/", f"mqtt-subscription-{topic}qos{qos}")
    assert queue["messages"] < 100
    assert [each.topic for each in slow.messages(len(names))] == names


@pytest.mark.differs("there only a filter without wildcards gets them")
def test_one_that_is_retained_during_the_feed_comes_once(dial, client, topic):
    names = [f"{topic}/{number:03}" for number in range(200)]
    for name in [*names, f"{topic}/replaced", f"{topic}/unchanged"]:
        client.publish(name, b"old", retain=True)
    slow = dial().connect()
    slow.subscribe((f"{topic}/#", 2))
    for name in ("added", "replaced"):
        client.publish(f"{topic}/{name}", b"new", 2, retain=True)
    got = [(each.topic, each.body, each.retain) for each in slow.messages(len(names) + 3)]
    assert [each for each in got if each[0] not in names] == [
        (f"{topic}/added", b"new", False),
        (f"{topic}/replaced", b"new", False),
        (f"{topic}/unchanged", b"old", True),
    ]
    assert slow.has_nothing()


@only_ours
def test_they_outlast_a_crash_and_a_start_without_mqtt(start):
    broker = start()
    client = broker.dial().resume("c")
    for topic, body in (("a", b"old"), ("a", b"new"), ("b", b"gone"), ("b", b""), ("$c", b"x")):
        client.publish(topic, body, retain=True)
    config, broker.config = broker.config, ""
    broker.crash_and_restart()
    broker.config = config
    broker.crash_and_restart()
    client = broker.dial().resume("c")
    client.subscribe("#")
    assert (client.is_present, client.bodies(1), client.has_nothing()) == (True, [b"new"], True)


@only_ours
def test_they_are_bounded(start):
    limit = "mqtt.retained_message_store.max_"
    broker = start(f"{limit}messages = 2", f"{limit}size_bytes = 1000")
    client = broker.dial().connect()
    sizes = [("a", 1), ("b", 1), ("c", 1), ("b", 2000), ("b", 2), ("a", 0), ("c", 3)]
    reasons = [client.publish(topic, bytes(size), retain=True) for topic, size in sizes]
    assert reasons == [16, 16, 151, 151, 16, 16, 16]
    client.subscribe("#")
    assert client.bodies(2) == [bytes(2), bytes(3)]
    assert "refuses retained messages: mqtt.retained_message_store.max_messages" in broker.log


@only_ours
def test_they_expire(embedded):
    client = embedded.dial().connect()
    for seconds in (100, 1000):
        client.publish(str(seconds), b"x", retain=True, expiry=seconds)
    embedded.clock.advance(400)
    client.subscribe("#")
    message = client.message()
    assert (message.topic, 570 < message.properties["expiry"] <= 600) == ("1000", True)
