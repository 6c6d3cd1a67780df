"""The advance that lets consumers answer at each deadline."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from threading import Event

import aio_pika
import pika
import pytest

from leveret import Broker
from tests.embedded.retries import (
    WHOLE_CHAIN,
    definitions,
    fail,
    next_stop,
    pass_on,
    stops,
    worker,
)
from tests.support.amqp import publish


@pytest.fixture
def broker():
    with Broker(definitions=definitions()) as running:
        yield running


def test_a_thread_is_carried_through_a_whole_chain(broker, channel):
    def slowly(*delivery):
        time.sleep(0.05)
        fail(*delivery)

    with worker(broker.url, slowly):
        publish(channel, "orders", b"17")
        broker.clock.run_for(timedelta(seconds=400), quiet=0)
        assert stops(broker) == WHOLE_CHAIN
    attempts = [each.at for each in broker.history() if each.queues == ["orders"]]
    for delay, before, after in zip((5, 30, 300), attempts, attempts[1:], strict=False):
        assert delay <= after - before < 2 * delay
    assert broker.clock.now() > time.time() + 399


def test_it_goes_no_further_than_asked(broker, channel):
    with worker(broker.url):
        publish(channel, "orders", b"17")
        broker.clock.run_for(100)
        assert stops(broker) == WHOLE_CHAIN[:6]
        broker.clock.run_for(235)
        assert stops(broker) == WHOLE_CHAIN


async def test_a_coroutine_is_carried_through_a_whole_chain(broker):
    async with await aio_pika.connect(broker.url) as connection:
        channel = await connection.channel()

        async def charge(order):
            async with order.process():
                attempt = order.headers.get("attempt", 0)
                again = aio_pika.Message(order.body, headers={"attempt": attempt + 1})
                await channel.default_exchange.publish(again, next_stop(attempt))

        await (await channel.get_queue("orders")).consume(charge)
        await channel.default_exchange.publish(aio_pika.Message(b"17"), "orders")
        await broker.clock.run_for_async(400)
        assert stops(broker) == WHOLE_CHAIN


@pytest.mark.parametrize("auto_ack", [False, True])
def test_the_quiet_time_covers_what_follows_an_answer(broker, channel, auto_ack):
    def answer_first(channel, method, properties, body):
        if not auto_ack:
            channel.basic_ack(method.delivery_tag)
        time.sleep(0.02)
        pass_on(channel, properties, body)

    with worker(broker.url, answer_first, auto_ack=auto_ack):
        publish(channel, "orders", b"17")
        broker.clock.run_for(400, quiet=0.7)
        assert stops(broker) == WHOLE_CHAIN


def test_the_timeout_names_who_holds_what_and_leaves_the_clock_there(broker, channel):
    parameters = pika.URLParameters(broker.url)
    parameters.client_properties = {"connection_name": "billing"}
    with pika.BlockingConnection(parameters) as stuck:
        stuck.channel(7).basic_consume("orders", lambda *_: None, consumer_tag="charger")
        publish(channel, "retry.300", b"first", b"second")
        publish(channel, "orders", b"third")
        with pytest.raises(TimeoutError) as caught:
            broker.clock.run_for(400, timeout=0.05)
        first, second, *report = str(caught.value).splitlines()
        assert first == (
            "the clock stopped after 0.0 s of 400 s, since consumers were not done within 0.05 s:"
        )
        assert second.startswith(
            "  consumer 'charger' holds 1 message of queue 'orders' (the oldest: b'third'), "
            "on channel 7 of connection 127.0.0.1:"
        )
        assert second.endswith("('billing')")
        assert "  'retry.300': 2 ready, 0 unacked, 0 consumers" in report
        broker.clock.advance(400)  # This waits for nobody.
        assert broker.queues()["orders"].unacked == 3


def test_a_consumer_that_requeues_for_ever_times_out(broker, channel):
    with worker(broker.url, lambda channel, method, *_: channel.basic_nack(method.delivery_tag)):
        publish(channel, "retry.300", b"poison")
        with pytest.raises(TimeoutError, match=r"(?s)after (2\d\d\.\d|300\.0) s of 400 s.*poison"):
            broker.clock.run_for(400, timeout=0.1)


def test_a_streams_reader_is_waited_for_but_not_what_the_stream_keeps(broker, channel):
    channel.queue_declare("events", durable=True, arguments={"x-queue-type": "stream"})
    channel.basic_qos(prefetch_count=9)
    channel.basic_consume("events", lambda *_: None)
    publish(channel, "events", b"paid")
    with pytest.raises(TimeoutError, match="holds 1 message of queue 'events'"):
        broker.clock.run_for(400, timeout=0.05, quiet=5)
    channel.basic_ack(1)
    broker.clock.run_for(400)


def test_what_a_test_took_with_basic_get_holds_nothing_up(broker, channel):
    publish(channel, "orders", b"17")
    assert channel.basic_get("orders")[2] == b"17"
    broker.clock.run_for(400)


def test_other_controls_work_while_it_waits(broker, channel):
    holding, go_on = Event(), Event()

    def look_and_hold(*delivery):
        assert broker.queues()["orders"].unacked == 1
        holding.set()
        go_on.wait()
        fail(*delivery)

    with worker(broker.url, look_and_hold), ThreadPoolExecutor() as pool:
        publish(channel, "retry.300", b"17")
        running = pool.submit(broker.clock.run_for, 700, timeout=30)
        holding.wait()
        with broker.fresh_vhost() as other:
            other.clock.run_for(60)
        go_on.set()
        running.result()
        assert stops(broker) == ["retry.300", *WHOLE_CHAIN]


async def test_blocking_the_consumers_own_loop_is_explained(broker):
    async with await aio_pika.connect(broker.url) as connection:
        channel = await connection.channel()
        await (await channel.get_queue("orders")).consume(aio_pika.IncomingMessage.ack)
        await channel.default_exchange.publish(aio_pika.Message(b"17"), "retry.300")
        with pytest.raises(TimeoutError, match="Await its _async form"):
            broker.clock.run_for(400, timeout=0.05)


@pytest.mark.parametrize("bad", [{"seconds": -1}, {"timeout": "soon"}, {"quiet": float("nan")}])
def test_a_bad_value_is_refused(broker, bad):
    with pytest.raises(ValueError, match="number of seconds"):
        broker.clock.run_for(**{"seconds": 1} | bad)


@pytest.mark.parametrize("how", ["reset", "delete"])
def test_it_does_not_wait_for_a_message_whose_queue_is_gone(broker, channel, how):
    publish(channel, "orders", b"17")
    next(channel.consume("orders"))
    with pytest.raises(TimeoutError, match="holds 1 message"):
        broker.clock.run_for(10, timeout=0.01)
    if how == "reset":
        broker.reset()
    else:
        channel.queue_delete("orders")
    broker.clock.run_for(10)
    assert broker.clock.now() > time.time() + 9
