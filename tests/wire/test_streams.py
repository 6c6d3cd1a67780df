"""What a client can see of `x-queue-type: stream`."""

from datetime import datetime

import pika
import pytest

from tests.support.amqp import Inbox, channel_error, connection_error, publish
from tests.support.streams import STREAM, offsets, read
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("confirming")

FIVE = [b"0", b"1", b"2", b"3", b"4"]


@pytest.fixture
def stream(declare, channel):
    name = declare.queue(STREAM, durable=True)
    publish(channel, name, *FIVE)
    return name


def up_to_a_last_one(channel, stream, inbox, count):
    """What came before one more message, which shows that nothing else is on its way."""
    publish(channel, stream, b"end", headers={"x-stream-filter-value": "end"})
    *bodies, last = inbox.wait_for(count + 1)
    assert last == b"end"
    return bodies


@pytest.mark.parametrize(
    ("flags", "flaw"),
    [
        ({}, "non-durable"),
        ({"durable": True, "exclusive": True}, "exclusive-owner"),
        ({"durable": True, "auto_delete": True}, "auto-delete"),
    ],
)
def test_it_must_be_durable_and_shared(channel, unique, flags, flaw):
    with channel_error(406, f"invalid property '{flaw}' for queue ..."):
        channel.queue_declare(unique("s"), arguments=STREAM, **flags)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("x-max-age", age) for age in ("10", "1d", 10, "0s", "1.5h", "1h30m")],
        *[("x-max-length-bytes", size) for size in (-1, "1")],
        ("x-stream-max-segment-size-bytes", -1),
        ("x-initial-cluster-size", 0),
        *[(f"x-{name}", 1) for name in ("message-ttl", "expires", "max-length", "max-priority")],
        ("x-dead-letter-exchange", "x"),
        ("x-overflow", "drop-head"),
        ("x-single-active-consumer", True),
        ("x-delivery-limit", 1),
    ],
)
def test_invalid_arguments_are_named(channel, unique, name, value):
    with channel_error(406, f"invalid arg '{name}' for queue ..."):
        channel.queue_declare(unique("s"), durable=True, arguments=STREAM | {name: value})


def test_its_own_arguments_are_taken_and_compared(channel, declare):
    arguments = STREAM | {
        "x-max-age": "7D",
        "x-max-length-bytes": 10**10,
        "x-stream-max-segment-size-bytes": 10**8,
        "x-stream-filter-size-bytes": 32,
        "x-initial-cluster-size": 5,
        "x-queue-leader-locator": "balanced",
    }
    name = declare.queue(arguments, durable=True)
    with channel_error(406, "inequivalent arg 'x-max-age' ..."):
        channel.queue_declare(name, durable=True, arguments=arguments | {"x-max-age": "8D"})


def test_a_consumer_needs_a_prefetch(channel, stream):
    with channel_error(406, f"consumer prefetch count is not set for stream queue '{stream}' ..."):
        Inbox(channel, stream)


@pytest.mark.parametrize(
    ("act", "text"),
    [
        (lambda c, s: Inbox(c, s, auto_ack=True), "automatic acknowledgement not supported by "),
        (lambda c, s: c.basic_get(s), "basic.get not supported by stream queues"),
        (lambda c, s: c.queue_purge(s), "queue.purge not supported by stream queues"),
        (lambda c, s: (c.basic_qos(0, 5, True), Inbox(c, s)), "queue "),
    ],
)
def test_nothing_may_take_a_message_out(channel, stream, act, text):
    channel.basic_qos(prefetch_count=1)
    with connection_error(540, f"{text}..."):
        act(channel, stream)


@pytest.mark.parametrize(
    ("offset", "expected"),
    [
        *[(start, FIVE) for start in ("first", 0, -5, "1h", datetime(2020, 1, 1))],
        ("last", FIVE[4:]),
        (3, FIVE[3:]),
        *[(start, []) for start in (None, "next", 5, datetime(2100, 1, 1))],
    ],
)
def test_where_a_consumer_starts(channel, stream, offset, expected):
    inbox = read(channel, stream, offset)
    assert up_to_a_last_one(channel, stream, inbox, len(expected)) == expected
    assert offsets(inbox) == list(range(5 - len(expected), 6))


def test_an_offset_ahead_is_waited_for(channel, stream):
    inbox = read(channel, stream, 7)
    publish(channel, stream, b"5", b"6", b"7")
    assert inbox.wait_for(1) == [b"7"]


@pytest.mark.parametrize("offset", ["3", "0s"])
def test_an_invalid_offset_is_named(channel, stream, offset):
    with channel_error(406, "invalid arg 'x-stream-offset' for queue ..."):
        read(channel, stream, offset)


@pytest.mark.differs("RabbitMQ closes the connection with 541, or ignores the argument")
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("x-stream-offset", value) for value in ("FIRST", True, [1])],
        *[("x-stream-filter", value) for value in (1, [1], [])],
    ],
)
def test_nonsense_closes_only_the_channel(channel, stream, name, value):
    channel.basic_qos(prefetch_count=1)
    with channel_error(406, f"invalid arg '{name}' for queue ..."):
        Inbox(channel, stream, arguments={name: value})


def test_every_consumer_reads_everything(connect, channel, stream):
    inboxes = [read(connect().channel(), stream, "first") for _ in range(3)]
    publish(channel, stream, b"5")
    assert [inbox.wait_for(6) for inbox in inboxes] == [[*FIVE, b"5"]] * 3


@pytest.mark.parametrize(
    "answer",
    [
        lambda channel: channel.basic_ack(2, True),
        lambda channel: channel.basic_nack(2, True, requeue=True),
        lambda channel: channel.basic_nack(2, True, requeue=False),
        lambda channel: channel.basic_recover(requeue=True),
    ],
)
def test_any_answer_frees_the_prefetch_and_nothing_comes_again(connect, channel, stream, answer):
    inbox = read(channel, stream, "first", prefetch=2)
    inbox.wait_for(2)
    answer(channel)
    assert inbox.wait_for(4) == FIVE[:4]
    assert not any(method.redelivered for method, _, _ in inbox.deliveries)
    assert read(connect().channel(), stream, "first").wait_for(5) == FIVE


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"x-stream-filter": "end"}, []),
        ({"x-stream-filter": ["a", "end"]}, [b"a"]),
        ({"x-stream-filter": ["b", "end"], "x-stream-match-unfiltered": True}, [*FIVE, b"b"]),
        ({"x-stream-match-unfiltered": True}, [*FIVE, b"a", b"b"]),
    ],
)
def test_filters(channel, stream, arguments, expected):
    for value in "ab":
        publish(channel, stream, value.encode(), headers={"x-stream-filter-value": value})
    inbox = read(channel, stream, "first", **arguments)
    assert up_to_a_last_one(channel, stream, inbox, len(expected)) == expected


def test_a_message_keeps_its_address_and_properties_and_does_not_expire(channel, declare):
    stream, exchange = declare.queue(STREAM, durable=True), declare.exchange("fanout")
    channel.queue_bind(stream, exchange)
    properties = {"content_type": "a/b", "priority": 3, "expiration": "0", "message_id": "m"}
    headers = {"n": 1, "x-stream-offset": 99}
    publish(channel, "key", b"body", exchange=exchange, headers=headers, **properties)
    inbox = read(channel, stream, "first")
    inbox.wait_for(1)
    [(method, got, _)] = inbox.deliveries
    assert (method.exchange, method.routing_key) == (exchange, "key")
    assert {name: getattr(got, name) for name in properties} == properties
    assert got.headers == {"n": 1, "x-stream-offset": 0}


@pytest.mark.differs("RabbitMQ drops nested headers, and `cluster_id`")
def test_every_header_survives(channel, declare):
    stream = declare.queue(STREAM, durable=True)
    headers = {"table": {"list": [1, "two"]}, "bytes": b"\xff", "none": None}
    publish(channel, stream, b"", headers=headers, cluster_id="c")
    inbox = read(channel, stream, "first")
    inbox.wait_for(1)
    properties = inbox.deliveries[0][1]
    assert (properties.headers, properties.cluster_id) == (headers | {"x-stream-offset": 0}, "c")


def test_it_takes_dead_letters_and_transactions(connect, channel, declare):
    stream = declare.queue(STREAM, durable=True)
    into_stream = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": stream}
    inbox = read(channel, stream, "first")
    publish(channel, declare.queue({"x-message-ttl": 0} | into_stream, durable=True), b"dead")
    inbox.wait_for(1)
    other = connect().channel()
    other.tx_select()
    publish(other, stream, b"rolled back")
    other.tx_rollback()
    publish(other, stream, b"committed")
    other.tx_commit()
    assert inbox.wait_for(2) == [b"dead", b"committed"]


@pytest.mark.differs("RabbitMQ removes whole segments, and skips an offset for each")
def test_a_size_limit_keeps_the_newest_and_leaves_no_gap(channel, declare):
    stream = declare.queue(STREAM | {"x-max-length-bytes": 2500}, durable=True)
    unconfirmed = channel.connection.channel()
    publish(unconfirmed, stream, *[b"%010d" % number for number in range(3000)])
    publish(channel, stream, b"%010d" % 3000)
    inbox = read(channel, stream, 17, prefetch=1000)
    assert list(map(int, inbox.wait_for(250))) == offsets(inbox) == list(range(2751, 3001))
    publish(channel, stream, bytes(5000))
    assert inbox.wait_for(251)[-1] == bytes(5000), "even one that is over the limit by itself"


@pytest.mark.differs("RabbitMQ deletes it all the same")
def test_the_conditions_of_a_delete_count(channel, stream):
    with channel_error(406, f"queue '{stream}' in vhost '/' not empty"):
        channel.queue_delete(stream, if_empty=True)


def test_deleting_it_cancels_its_consumers(connect, channel, stream):
    cancelled = []
    channel.add_on_cancel_callback(cancelled.append)
    read(channel, stream, "first", prefetch=2).wait_for(2)
    connect().channel().queue_delete(stream)
    wait_until(lambda: channel.connection.process_data_events(0) or cancelled)
    channel.basic_ack(2, True)
    assert isinstance(cancelled[0].method, pika.spec.Basic.Cancel)


@pytest.mark.parametrize("name", ["x-stream-offset", "x-stream-filter"])
def test_other_queues_refuse_its_consumer_arguments(channel, queue, name):
    with channel_error(406, f"invalid arg '{name}' for queue ..."):
        Inbox(channel, queue, arguments={name: "first"})


def test_a_null_filter_is_no_filter(channel, stream):
    inbox = read(channel, stream, "first", **{"x-stream-filter": None})
    assert up_to_a_last_one(channel, stream, inbox, 5) == FIVE


@pytest.mark.parametrize(("word", "expected"), [(b"first", FIVE), (b"next", [])])
def test_the_word_for_an_offset_may_come_as_bytes(channel, stream, word, expected):
    inbox = read(channel, stream, word)
    assert up_to_a_last_one(channel, stream, inbox, len(expected)) == expected
