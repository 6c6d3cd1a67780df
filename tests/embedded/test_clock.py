import time
from datetime import timedelta

import aio_pika
import pika
import pytest

from leveret import Broker
from tests.support.amqp import Inbox, drain, publish

MINUTE_MS = 60_000
DAY = 86_400


def waiting_room(channel, name, ttl_ms, then, **options):
    arguments = {
        "x-message-ttl": ttl_ms,
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": then,
    }
    channel.queue_declare(name, arguments=arguments, **options)


def delayed_exchange(channel, queue, durable=False):
    arguments = {"x-delayed-type": "fanout"}
    channel.exchange_declare("later", "x-delayed-message", durable=durable, arguments=arguments)
    channel.queue_bind(queue, "later")


def counts(broker):
    return {name: queue.ready for name, queue in broker.queues().items()}


def test_a_message_expires_when_its_time_has_come_and_not_before(broker, channel):
    channel.queue_declare("cancel")
    waiting_room(channel, "unpaid", 10 * MINUTE_MS, "cancel")
    publish(channel, "unpaid", b"order")
    broker.clock.advance(timedelta(minutes=9))
    assert counts(broker) == {"unpaid": 1, "cancel": 0}
    broker.clock.advance(60)
    assert drain(channel, "cancel") == [b"order"]


def test_each_link_of_a_chain_starts_at_its_own_time(broker, channel):
    channel.queue_declare("done")
    waiting_room(channel, "third", 10 * MINUTE_MS, "done")
    waiting_room(channel, "second", 10 * MINUTE_MS, "third")
    channel.queue_declare(
        "first", arguments={"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "second"}
    )
    delayed_exchange(channel, "first")
    headers = {"x-delay": 10 * MINUTE_MS}
    publish(channel, "", b"m", exchange="later", headers=headers, expiration=str(10 * MINUTE_MS))
    broker.clock.advance(35 * 60)
    assert counts(broker) == {"first": 0, "second": 0, "third": 1, "done": 0}
    broker.clock.advance(5 * 60)
    history = broker.history()
    assert [(each.cause, each.outcome, each.queues) for each in history] == [
        ("publish", "delayed", []),
        ("delay", "routed", ["first"]),
        ("dead-letter", "routed", ["second"]),
        ("dead-letter", "routed", ["third"]),
        ("dead-letter", "routed", ["done"]),
    ]
    assert [round((each.at - history[0].at) / 60) for each in history] == [0, 10, 20, 30, 40]


def test_a_long_span_releases_messages_in_the_order_of_their_times(broker, channel):
    channel.queue_declare("q")
    delayed_exchange(channel, "q")
    days = [(n * 37) % 300 + 1 for n in range(300)]
    for day in days:
        headers = {"x-delay": day * DAY * 1000}
        publish(channel, "", b"%d" % day, exchange="later", headers=headers)
    broker.clock.advance(100 * 365 * DAY)
    assert [int(message.body) for message in broker.messages("q")] == sorted(days)


def test_a_dead_letter_that_is_retried_every_second_does_not_hold_up_a_long_span(broker, channel):
    arguments = {
        "x-queue-type": "quorum",
        "x-message-ttl": MINUTE_MS,
        "x-overflow": "reject-publish",
        "x-dead-letter-strategy": "at-least-once",
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": "late",
    }
    channel.queue_declare("q", durable=True, arguments=arguments)
    publish(channel, "q", b"m")
    broker.clock.advance(100 * 365 * DAY)
    channel.queue_declare("late")
    broker.clock.advance(1)
    assert counts(broker) == {"q": 0, "late": 1}


def test_an_unused_queue_expires(broker, channel):
    channel.queue_declare("q", arguments={"x-expires": 60 * MINUTE_MS})
    broker.clock.advance(59 * 60)
    assert "q" in broker.queues()
    broker.clock.advance(60)
    assert "q" not in broker.queues()


def test_heartbeats_and_consumer_timeouts_stay_on_real_time(broker, connect):
    channel = connect(broker.url + "?heartbeat=60").channel()
    channel.queue_declare("q")
    publish(channel, "q", b"held")
    inbox = Inbox(channel, "q")
    inbox.wait_for(1)
    broker.clock.advance(DAY)
    # The broker looks at each connection four times a second.
    channel.connection.sleep(0.6)
    publish(channel, "q", b"next")
    assert inbox.wait_for(2) == [b"held", b"next"]
    assert broker.errors() == []


@pytest.mark.parametrize(("count", "size"), [(3000, 10), (12, 1 << 20)])
def test_what_was_written_without_confirms_is_taken_in_first(broker, channel, count, size):
    channel.queue_declare("dead")
    waiting_room(channel, "q", MINUTE_MS, "dead")
    publish(channel, "q", *[bytes(size)] * count)
    broker.clock.advance(60)
    assert counts(broker) == {"q": 0, "dead": count}


def test_chains_finish_when_the_messages_are_on_disk(tmp_path, connect):
    with Broker(data_dir=tmp_path) as broker:
        channel = connect(broker.url).channel()
        channel.queue_declare("done", durable=True)
        waiting_room(channel, "second", MINUTE_MS, "done", durable=True)
        waiting_room(channel, "first", MINUTE_MS, "second", durable=True)
        publish(channel, "first", *[bytes(20_000)] * 600, delivery_mode=2)
        broker.restart()
        broker.clock.advance(120)
        assert counts(broker) == {"first": 0, "second": 0, "done": 600}


def test_a_restart_keeps_the_moved_clock_and_the_deadlines(broker, channel):
    channel.queue_declare("q", durable=True)
    delayed_exchange(channel, "q", durable=True)
    broker.clock.advance(DAY)
    properties = pika.BasicProperties(headers={"x-delay": 10 * MINUTE_MS})
    channel.basic_publish("later", "", b"m", properties)
    broker.clock.advance(5 * 60)
    broker.restart()
    assert broker.clock.now() >= time.time() + DAY
    assert counts(broker) == {"q": 0}
    broker.clock.advance(5 * 60)
    assert counts(broker) == {"q": 1}


def test_each_broker_has_its_own_clock(broker):
    with Broker() as other:
        broker.clock.advance(DAY)
        assert round((broker.clock.now() - other.clock.now()) / DAY) == 1


@pytest.mark.parametrize("span", [-1, float("nan"), float("inf"), 10**400, "5", None, True])
def test_a_span_that_makes_no_sense_is_refused(broker, span):
    with pytest.raises(ValueError, match=r"seconds|1,000 years"):
        broker.clock.advance(span)
    assert broker.clock.now() <= time.time()


async def test_an_async_test_calls_it_directly(broker):
    async with await aio_pika.connect(broker.url) as connection:
        channel = await connection.channel(publisher_confirms=False)
        await channel.declare_queue("q")
        await channel.default_exchange.publish(aio_pika.Message(b"m", expiration=600), "q")
        assert counts(broker) == {"q": 1}
        broker.clock.advance(600)
        assert counts(broker) == {"q": 0}
