import asyncio
import socket
import sys
import threading

import aio_pika
import pytest

from leveret import QueueState
from leveret.broker.controls.history import MAX_BYTES, MAX_RECORDS
from tests.support.amqp import channel_error, drain, publish
from tests.support.waiting import wait_until


def test_messages_are_shown_and_stay_as_they_were(broker, channel):
    channel.queue_declare("q", arguments={"x-max-priority": 5})
    publish(channel, "q", b"low")
    publish(channel, "q", b'{"id": 7}', priority=3, headers={"tenant": "a"}, message_id="m7")
    high, low = broker.messages("q")
    assert (high.exchange, high.routing_key, high.json()) == ("", "q", {"id": 7})
    assert high.properties == {"headers": {"tenant": "a"}, "priority": 3, "message_id": "m7"}
    assert (high.headers, low.headers, low.body) == ({"tenant": "a"}, {}, b"low")
    assert broker.messages("q", limit=1) == [high]
    method, _, body = channel.basic_get("q")
    assert (body, method.redelivered) == (high.body, False)
    assert broker.queues() == {"q": QueueState(ready=1, unacked=1, consumers=0)}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can be told to ACK at once")
def test_writes_that_nagles_algorithm_holds_back_are_taken_in(broker, channel):
    client = channel.connection._impl._transport._sock
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, False)
    for turn in range(1, 30):
        channel.queue_declare("q")
        publish(channel, "q", b"1", b"2")
        assert broker.queues()["q"].ready == 2 * turn


def test_an_unknown_name_lists_those_that_exist(broker, channel):
    channel.queue_declare("orders")
    with pytest.raises(LookupError, match=r"(?s)no queue 'order'.*'orders': 0 ready"):
        broker.messages("order")
    with pytest.raises(LookupError, match="no queue 'order'"):
        broker.wait_until_empty("order")
    with pytest.raises(LookupError, match=r"no vhost 'v'; there are \['/'\]"):
        broker.queues(vhost="v")


def test_the_history_says_where_each_message_went(broker, channel):
    channel.queue_declare("all")
    channel.queue_declare("once", arguments={"x-message-deduplication": True})
    channel.queue_declare("full", arguments={"x-max-length": 0, "x-overflow": "reject-publish"})
    for queue, key in [("all", "a.*"), ("once", "a.once"), ("full", "a.full")]:
        channel.queue_bind(queue, "amq.topic", key)
    same = {"x-deduplication-header": "1"}
    for key in ["a.once", "a.once", "a.full", "b"]:
        publish(channel, key, b"m", exchange="amq.topic", headers=same)
    publish(channel, "once", b"m", headers=same)
    assert [(m.routing_key, m.outcome, sorted(m.queues)) for m in broker.history()] == [
        ("a.once", "routed", ["all", "once"]),
        ("a.once", "routed", ["all"]),
        ("a.full", "nacked", ["all"]),
        ("b", "unroutable", []),
        ("once", "duplicate", []),
    ]
    broker.clear_history()
    assert broker.history() == []


def test_the_history_keeps_the_latest_within_its_limits(broker, channel):
    publish(channel, "nowhere", *[b"%d" % n for n in range(MAX_RECORDS + 5)])
    assert [int(m.body) for m in broker.history()] == list(range(5, MAX_RECORDS + 5))
    publish(channel, "nowhere", *[bytes(MAX_BYTES // 4)] * 5)
    assert [len(m.body) for m in broker.history()] == [MAX_BYTES // 4] * 3


def test_a_wait_finds_a_message_that_comes_later(broker, channel, connect):
    def later():
        other = connect().channel()
        other.queue_declare("q")
        publish(other, "q", b"1", b"2")

    thread = threading.Timer(0.05, later)
    thread.start()
    assert broker.wait_for_message("q", lambda m: m.json() == 2, timeout=30).body == b"2"
    thread.join()


def test_a_wait_finds_a_message_that_was_consumed_or_is_older_than_the_history(broker, channel):
    channel.queue_declare("q")
    publish(channel, "q", b"consumed")
    drain(channel, "q")
    publish(channel, "q", b"waiting")
    assert broker.wait_for_message("q", timeout=0).body == b"consumed"
    broker.clear_history()
    assert broker.wait_for_message("q", timeout=0).body == b"waiting"


def test_a_timeout_explains_itself(broker, channel):
    channel.queue_declare("q")
    publish(channel, "q", b"other")
    publish(channel, "order.craeted", b"lost", exchange="amq.topic")
    with channel_error(404):
        channel.queue_bind("q", "orders")
    with pytest.raises(TimeoutError) as caught:
        broker.wait_for_message("q", lambda m: m.body == b"wanted", timeout=0.01)
    assert str(caught.value).splitlines() == [
        "no matching message reached queue 'q' in 0.01 s: 1 did, but none matched",
        "queues:",
        "  'q': 1 ready, 0 unacked, 0 consumers",
        "unroutable messages:",
        "  publish to exchange 'amq.topic' with key 'order.craeted', b'lost': unroutable",
        "channel errors:",
        "  channel 1 closed with 404: \"NOT_FOUND - no exchange 'orders' in vhost '/'\"",
        "latest other messages:",
        "  publish to exchange '' with key 'q', b'other': to 'q'",
    ]
    assert [(error.channel, error.code) for error in broker.errors()] == [(1, 404)]
    with pytest.raises(TimeoutError, match="there is no such queue"):
        broker.wait_for_message("absent", timeout=0)


def test_a_queue_is_not_empty_until_its_messages_are_acknowledged(broker, channel):
    channel.queue_declare("q")
    publish(channel, "q", b"m")
    tag = channel.basic_get("q")[0].delivery_tag
    with pytest.raises(TimeoutError, match=r"'q' was not empty after 0.01 s: 0 ready, 1 unacked"):
        broker.wait_until_empty("q", timeout=0.01)
    channel.basic_ack(tag)
    broker.wait_until_empty("q", timeout=0)


def test_a_match_function_fails_in_the_test_and_cannot_deadlock(broker, channel):
    channel.queue_declare("q")
    publish(channel, "q", b"{}")
    with pytest.raises(KeyError):
        broker.wait_for_message("q", lambda m: m.json()["id"])
    with pytest.raises(RuntimeError, match="cannot call it"):
        broker.wait_for_message("q", lambda m: broker.queues())
    assert broker.queues()["q"].ready == 1


def test_a_publisher_that_never_pauses_does_not_hold_a_look_up(broker, channel, connect):
    channel.queue_declare("q", arguments={"x-max-length": 1})
    enough = threading.Event()

    def flood():
        other = connect().channel()
        while not enough.is_set():
            publish(other, "q", b"m")

    thread = threading.Thread(target=flood)
    thread.start()
    try:
        wait_until(lambda: broker.queues()["q"].ready)
        broker.clock.advance(1)
    finally:
        enough.set()
        thread.join()


async def test_async_waits_let_the_applications_consumer_run(broker):
    async with await aio_pika.connect(broker.url) as connection:
        channel = await connection.channel()
        requests = await channel.declare_queue("requests")
        await channel.declare_queue("replies")

        async def answer(request):
            async with request.process():
                await asyncio.sleep(0.02)
                await channel.default_exchange.publish(aio_pika.Message(b"pong"), "replies")

        await requests.consume(answer)
        await channel.default_exchange.publish(aio_pika.Message(b"ping"), "requests")
        with pytest.raises(TimeoutError, match="Await its _async form"):
            broker.wait_for_message("replies", timeout=0.05)
        assert (await broker.wait_for_message_async("replies", timeout=30)).body == b"pong"
        await broker.wait_until_empty_async("requests", timeout=30)
        with pytest.raises(TimeoutError, match="'replies' was not empty"):
            await broker.wait_until_empty_async("replies", timeout=0)
