"""Properties and headers reach the consumer as the publisher wrote them."""

import datetime
import decimal

import pika
import pytest

from tests.support.amqp import publish, take
from tests.support.raw import Field, encode_properties

PROPERTIES = {
    "content_type": "application/json",
    "content_encoding": "gzip",
    "headers": {"name": "value"},
    "delivery_mode": 2,
    "priority": 255,
    "correlation_id": "c" * 255,
    "reply_to": "réponses",
    "expiration": "600000",
    "message_id": "идентификатор",
    "timestamp": 1_700_000_000,
    "type": "order.placed",
    "user_id": "guest",
    "app_id": "shop",
    "cluster_id": "east",
}
FIELDS = {
    "t": [True, False],
    "b": [-128, 127],
    "B": [0, 255],
    "s": [-(2**15), 2**15 - 1],
    "u": [0, 2**16 - 1],
    "I": [-(2**31), 2**31 - 1],
    "i": [0, 2**32 - 1],
    "l": [-(2**63), 1, 2**63 - 1],
    "f": [1.5, -0.0],
    "d": [0.1, 1e308],
    "D": [(2, 12345), (0, 0)],
    "S": ["", "雪", b"\xff\x00\xce", "x" * 70_000],
    "x": [b"", b"\x00\xff"],
    "T": [0, 1_700_000_000],
    "A": [[], [Field("b", 1), "two", [None], {"k": Field("u", 3)}]],
    "F": [{}, {"inner": {"deeper": [Field("s", -1)]}}],
    "V": [None],
}


def assert_passed_on(raw, queue, **properties):
    """Check each of the three ways by which a message reaches a client."""
    sent = encode_properties(**properties)
    raw.publish(queue, b"body", property_bytes=sent)
    assert raw.get(queue).property_bytes == sent
    raw.publish(f"not-{queue}", b"body", mandatory=True, property_bytes=sent)
    assert raw.expect("basic.return").property_bytes == sent
    raw.call("basic.consume", queue=queue, no_ack=True)
    raw.publish(queue, b"body", property_bytes=sent)
    assert raw.expect("basic.deliver").property_bytes == sent


def test_no_properties(raw, queue):
    assert_passed_on(raw, queue)


def test_all_properties(raw, queue):
    assert_passed_on(raw, queue, **PROPERTIES)


@pytest.mark.parametrize("name", PROPERTIES)
def test_each_property_alone(raw, queue, name):
    assert_passed_on(raw, queue, **{name: PROPERTIES[name]})


def test_empty_properties_stay_present(raw, queue):
    assert_passed_on(raw, queue, content_type="", headers={}, priority=0, reply_to="", timestamp=0)


def test_strings_may_hold_any_bytes(raw, queue):
    assert_passed_on(
        raw, queue, content_type=b"\xff", correlation_id=b"\x00\xfe", headers={"": 1, b"\xff": 2}
    )


@pytest.mark.parametrize("kind", FIELDS)
def test_field_keeps_its_wire_type(raw, queue, kind):
    headers = {f"h{index}": Field(kind, value) for index, value in enumerate(FIELDS[kind])}
    # What follows the table shows whether the broker stepped over it rightly.
    assert_passed_on(raw, queue, headers=headers, expiration="600000", user_id=raw.user)


def test_deeply_nested_tables(raw, queue):
    headers = {}
    for _ in range(90):
        headers = {"in": headers}
    assert_passed_on(raw, queue, headers=headers)


@pytest.mark.differs("RabbitMQ has no limit on nesting")
def test_tables_nested_past_the_limit_are_refused(raw, queue):
    entries = b""
    for _ in range(5000):
        entries = b"\x01kF" + len(entries).to_bytes(4, "big") + entries
    raw.publish(queue, headers=entries)
    assert raw.expect("channel.close", "connection.close").reply_code != 541


@pytest.mark.rabbitmq3("4.x sorts headers and drops repeated names")
def test_headers_keep_their_order_and_repeats(raw, queue):
    assert_passed_on(raw, queue, headers=[("z", 1), ("a", 2), ("m", 3), ("a", 4)])


@pytest.mark.rabbitmq4("3.x refuses a delivery mode other than 1 or 2")
@pytest.mark.parametrize("mode", [0, 7])
def test_unknown_delivery_mode_is_passed_on(raw, queue, mode):
    assert_passed_on(raw, queue, delivery_mode=mode)


def test_persistent_message_keeps_its_properties_when_requeued(raw, declare):
    queue = declare.queue(durable=True)
    raw.publish(queue, b"body", **PROPERTIES)
    raw.send("basic.reject", delivery_tag=raw.get(queue, no_ack=False).delivery_tag, requeue=True)
    assert raw.get(queue).property_bytes == encode_properties(**PROPERTIES)


def test_pika_reads_back_what_it_wrote(channel, queue):
    headers = {
        "text": "ünï",
        "bytes": b"\xff",
        "flag": True,
        "small": -1,
        "large": 2**40,
        "price": decimal.Decimal("12.34"),
        "when": datetime.datetime(2024, 5, 6, 7, 8, 9, tzinfo=datetime.UTC),
        "list": [1, "a", None],
        "table": {"inner": {}},
    }
    properties = PROPERTIES | {"headers": headers}
    publish(channel, queue, b"body", **properties)
    assert take(channel, queue)[1] == pika.BasicProperties(**properties)
