"""The x-delayed-message exchange."""

import time

import pytest

from tests.support.amqp import Inbox, channel_error, drain, publish, take, temporary_queue
from tests.support.raw import Field
from tests.support.topology import (
    HOUR,
    bound_queue,
    deaths,
    new_exchange,
    outcome,
    outwait,
    queue_and_dead_letters,
)

pytestmark = pytest.mark.differs("RabbitMQ needs a plugin to delay messages")

DELAYED = "x-delayed-message"


def delayed_exchange(channel, kind="direct", arguments=None):
    return new_exchange(channel, DELAYED, {"x-delayed-type": kind} | (arguments or {}))


def send(channel, exchange, body, delay, key="k", headers=None, **properties):
    headers = {"x-delay": delay} | (headers or {})
    publish(channel, key, body, exchange=exchange, headers=headers, **properties)


def arrivals(channel, queue, count):
    return [take(channel, queue)[2] for _ in range(count)]


@pytest.fixture
def exchange(channel):
    return delayed_exchange(channel)


@pytest.fixture
def queue(channel, exchange):
    return bound_queue(channel, exchange, "k")


def test_a_message_arrives_when_due_with_only_its_delay_negated(channel, exchange, queue):
    inbox = Inbox(channel, queue)
    start = time.monotonic()
    send(channel, exchange, b"x" * 200_000, 200, headers={"n": 1}, message_id="m")
    assert inbox.wait_for(1) == [b"x" * 200_000]
    assert time.monotonic() - start >= 0.195
    method, properties, _ = inbox.deliveries[0]
    assert (method.exchange, method.routing_key, method.redelivered) == (exchange, "k", False)
    assert (properties.headers, properties.message_id) == ({"x-delay": -200, "n": 1}, "m")


def test_messages_come_in_order_of_due_time(channel, exchange, queue):
    for body, delay in (b"never", HOUR), (b"third", 600), (b"second", 300), (b"first", 0):
        send(channel, exchange, body, delay)
    assert arrivals(channel, queue, 3) == [b"first", b"second", b"third"]
    assert drain(channel, queue) == []


def test_equal_delays_keep_their_order(channel, exchange, queue):
    bodies = [b"%d" % n for n in range(500)]
    for body in bodies:
        send(channel, exchange, body, 30)
    assert Inbox(channel, queue).wait_for(500) == bodies


@pytest.mark.parametrize(
    "headers",
    [None, {}, *({"x-delay": v} for v in (0, -HOUR, "soon", "", None, True, [HOUR]))],
    ids=str,
)
def test_without_a_positive_delay_it_is_routed_at_once_unchanged(channel, exchange, queue, headers):
    publish(channel, "k", b"a", exchange=exchange, headers=headers)
    _, properties, body = channel.basic_get(queue)
    assert (body, properties.headers) == (b"a", headers)


@pytest.mark.parametrize(
    "delay",
    [
        *(Field(kind, 60) for kind in "bBsuIil"),
        Field("f", 60.9),
        Field("d", 60.9),
        Field("S", "60"),
    ],
    ids=lambda delay: delay.kind,
)
def test_a_delay_may_be_any_number_or_a_numeric_string(raw, unique, delay):
    name = unique()
    raw.call(
        "exchange.declare", exchange=name, type=DELAYED, arguments={"x-delayed-type": "fanout"}
    )
    raw.call("queue.declare", exclusive=True)
    raw.call("queue.bind", exchange=name)
    raw.call("basic.consume", no_ack=True)
    start = time.monotonic()
    raw.publish("", exchange=name, headers={"x-delay": delay})
    assert raw.expect("basic.deliver").headers["x-delay"].value == -60
    assert time.monotonic() - start >= 0.055


@pytest.mark.parametrize("delay", [2**31, 2**32, 2**32 + 1, 180 * 24 * HOUR, 2**63 - 1, "9" * 30])
def test_a_very_long_delay_does_not_wrap_round(channel, exchange, queue, delay):
    send(channel, exchange, b"long", delay)
    send(channel, exchange, b"short", 20)
    assert (arrivals(channel, queue, 1), drain(channel, queue)) == ([b"short"], [])


def test_other_exchanges_ignore_the_header(channel):
    queue = temporary_queue(channel)
    send(channel, "", b"a", HOUR, key=queue)
    assert drain(channel, queue) == [b"a"]


@pytest.mark.parametrize(
    ("kind", "key", "arguments", "expected"),
    [
        ("direct", "a.b", None, [b"hit"]),
        ("topic", "a.*", None, [b"hit"]),
        ("headers", "", {"h": 1}, [b"hit"]),
        ("fanout", "other", None, [b"miss", b"hit"]),
        ("x-consistent-hash", "1", None, [b"miss", b"hit"]),
    ],
)
def test_it_routes_as_the_type_it_names(channel, kind, key, arguments, expected):
    exchange, queue = delayed_exchange(channel, kind), temporary_queue(channel)
    channel.queue_bind(queue, exchange, key, arguments)
    send(channel, exchange, b"miss", 10, key="c.d")
    send(channel, exchange, b"hit", 10, key="a.b", headers={"h": 1})
    assert arrivals(channel, queue, len(expected)) == expected


def test_bindings_are_checked_as_that_types(channel):
    with channel_error(406, "The binding key must be an integer..."):
        bound_queue(channel, delayed_exchange(channel, "x-consistent-hash"), "a")


def test_the_bindings_that_count_are_those_when_it_is_due(channel, exchange, queue):
    late = temporary_queue(channel)
    send(channel, exchange, b"had a route", 500)
    send(channel, exchange, b"had none", 500, key="other")
    channel.queue_unbind(queue, exchange, "k")
    for key in "k", "other":
        channel.queue_bind(late, exchange, key)
    assert arrivals(channel, late, 2) == [b"had a route", b"had none"]
    assert drain(channel, queue) == []


def test_a_held_message_is_confirmed_and_returned_only_if_it_has_no_route(channel, exchange, queue):
    channel.confirm_delivery()
    headers = {"x-delay": HOUR}
    assert outcome(channel, "k", exchange=exchange, headers=headers) == "acked"
    assert outcome(channel, "other", exchange=exchange, headers=headers) == "returned"
    assert channel.queue_purge(queue).method.message_count == 0


def test_deleting_the_exchange_deletes_what_it_holds(channel, exchange, queue):
    send(channel, exchange, b"old", 500)
    channel.exchange_delete(exchange)
    channel.exchange_declare(exchange, DELAYED, arguments={"x-delayed-type": "direct"})
    channel.queue_bind(queue, exchange, "k")
    send(channel, exchange, b"new", 500)
    assert (arrivals(channel, queue, 1), drain(channel, queue)) == ([b"new"], [])


def test_a_held_message_outlives_its_publisher(connect, channel, exchange, queue):
    publisher = connect()
    send(publisher.channel(), exchange, b"a", 100)
    publisher.close()
    assert arrivals(channel, queue, 1) == [b"a"]


def test_cc_and_bcc_are_remembered(channel, exchange):
    queues = [bound_queue(channel, exchange, key) for key in ("cc", "bcc")]
    send(channel, exchange, b"a", 10, headers={"CC": ["cc"], "BCC": ["bcc"]})
    for queue in queues:
        assert take(channel, queue)[1].headers == {"x-delay": -10, "CC": ["cc"]}


def test_the_alternate_exchange_gets_an_unmatched_message_once_when_due(channel):
    alternate = new_exchange(channel, "fanout")
    fallback = bound_queue(channel, alternate)
    exchange = delayed_exchange(channel, "direct", {"alternate-exchange": alternate})
    channel.confirm_delivery()
    for body, delay in (b"long", HOUR), (b"short", 10):
        assert outcome(channel, "k", body, exchange, headers={"x-delay": delay}) == "acked"
    assert (arrivals(channel, fallback, 1), drain(channel, fallback)) == ([b"short"], [])


def test_behind_another_exchange_it_delays_only_its_own_branch(channel, exchange, queue):
    front = new_exchange(channel, "fanout")
    immediate = bound_queue(channel, front)
    channel.exchange_bind(exchange, front)
    send(channel, front, b"long", HOUR)
    send(channel, front, b"short", 10)
    assert (arrivals(channel, queue, 1), drain(channel, queue)) == ([b"short"], [])
    assert drain(channel, immediate) == [b"long", b"short"]


def test_a_cycle_of_delayed_exchanges_delays_once(channel, exchange):
    second = delayed_exchange(channel)
    channel.exchange_bind(second, exchange, "k")
    channel.exchange_bind(exchange, second, "k")
    queue = bound_queue(channel, second, "k")
    send(channel, exchange, b"a", 10)
    assert take(channel, queue)[1].headers == {"x-delay": -10}
    outwait(channel, 50)
    assert drain(channel, queue) == []


def test_it_can_be_a_dead_letter_exchange(channel, exchange, queue):
    arguments = {"x-dead-letter-exchange": exchange, "x-dead-letter-routing-key": "k"}
    source = temporary_queue(channel, arguments | {"x-max-length": 0})
    send(channel, "", b"long", HOUR, key=source)
    send(channel, "", b"short", 10, key=source)
    _, properties, body = take(channel, queue)
    assert (body, deaths(properties)) == (b"short", [(source, "maxlen", 1)])


def test_a_delay_starts_at_commit(channel, exchange, queue):
    tx = channel.connection.channel()
    tx.tx_select()
    send(tx, exchange, b"rolled back", 10)
    tx.tx_rollback()
    send(tx, exchange, b"committed", 100)
    outwait(channel, 120)
    assert drain(channel, queue) == []
    start = time.monotonic()
    tx.tx_commit()
    assert arrivals(channel, queue, 1) == [b"committed"]
    assert time.monotonic() - start >= 0.095


def test_a_ttl_starts_on_release(channel, exchange):
    queue, dead = queue_and_dead_letters(channel)
    channel.queue_bind(queue, exchange, "k")
    start = time.monotonic()
    send(channel, exchange, b"a", 150, expiration="100")
    assert deaths(take(channel, dead)[1]) == [(queue, "expired", 1)]
    assert time.monotonic() - start >= 0.245


def test_a_released_message_meets_the_queues_limit(channel, exchange):
    limit = {"x-max-length": 1, "x-overflow": "reject-publish-dlx"}
    queue, dead = queue_and_dead_letters(channel, limit)
    channel.queue_bind(queue, exchange, "k")
    channel.confirm_delivery()
    for body in b"a", b"b":
        send(channel, exchange, body, 10)
    assert (arrivals(channel, dead, 1), drain(channel, queue)) == ([b"b"], [b"a"])


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({}, "x-delayed-type"),
        ({"x-delayed-type": 1}, "x-delayed-type"),
        ({"x-delayed-type": DELAYED}, "x-delayed-type"),
        ({"x-delayed-type": "sideways"}, "sideways"),
    ],
    ids=str,
)
def test_it_must_name_another_type(raw, unique, arguments, named):
    raw.send("exchange.declare", exchange=unique(), type=DELAYED, arguments=arguments)
    assert f"'{named}'" in raw.expect_close("channel", 406, method="exchange.declare").reply_text


def test_redeclaring_keeps_what_is_held_and_compares_the_type(channel, exchange, queue):
    send(channel, exchange, b"a", 100)
    channel.exchange_declare(exchange, DELAYED, arguments={"x-delayed-type": "direct"})
    assert arrivals(channel, queue, 1) == [b"a"]
    with channel_error(406, "inequivalent arg 'type' ..."):
        channel.exchange_declare(exchange, "direct")
