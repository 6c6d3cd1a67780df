"""Held messages survive the broker, and are released exactly once."""

import signal
import time

import pytest

from tests.support.amqp import Inbox, drain, message_count, publish, take
from tests.support.topology import HOUR
from tests.support.waiting import wait_until


def declare(channel):
    arguments = {"x-delayed-type": "direct"}
    channel.exchange_declare("later", "x-delayed-message", durable=True, arguments=arguments)
    channel.queue_declare("due", durable=True)
    channel.queue_bind("due", "later", "k")


@pytest.fixture(autouse=True)
def _declared(reconnect):
    declare(reconnect())


def send(channel, body, delay, key="k", headers=None, delivery_mode=2):
    headers = {"x-delay": delay} | (headers or {})
    publish(channel, key, body, exchange="later", headers=headers, delivery_mode=delivery_mode)


def released_by_now(channel):
    """All that is in the queue once a marker has shown that nothing earlier is still held."""
    send(channel, b"marker", 1)
    bodies = []
    wait_until(lambda: bodies.extend(drain(channel, "due")) or b"marker" in bodies)
    bodies.remove(b"marker")
    return bodies


def sleep_until(moment):
    time.sleep(max(0, moment - time.monotonic()))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=lambda how: how.name)
def test_a_held_message_comes_no_earlier_and_intact(daemon, reconnect, how):
    channel = reconnect()
    start = time.monotonic()
    send(channel, b"months", 180 * 24 * HOUR)
    send(channel, b"soon", 1500, key="other", headers={"BCC": ["k"], "n": 1})
    daemon.stop(how)
    daemon.start()
    channel = reconnect()
    method, properties, body = take(channel, "due")
    assert time.monotonic() - start >= 1.495
    assert (body, method.exchange, method.routing_key) == (b"soon", "later", "other")
    assert properties.headers == {"x-delay": -1500, "n": 1}
    assert released_by_now(channel) == []


def test_what_fell_due_meanwhile_is_released_in_order_whatever_its_delivery_mode(daemon, reconnect):
    channel = reconnect()
    send(channel, b"second", 1000)
    send(channel, b"first", 500, delivery_mode=1)
    all_due = time.monotonic() + 1
    daemon.kill()
    sleep_until(all_due)
    daemon.start()
    assert released_by_now(reconnect()) == [b"first", b"second"]


def test_a_released_message_is_not_released_again(daemon, reconnect):
    channel = reconnect()
    for body in b"consumed", b"waiting":
        send(channel, body, 10)
    wait_until(lambda: message_count(channel, "due") == 2)
    consumer = channel.connection.channel()
    consumer.tx_select()
    consumer.basic_ack(take(consumer, "due", auto_ack=False)[0].delivery_tag)
    consumer.tx_commit()
    for _ in range(2):
        daemon.crash_and_restart()
    assert released_by_now(reconnect()) == [b"waiting"]


def test_kills_amid_releases_leave_each_message_once_in_each_queue(daemon, reconnect):
    channel = reconnect()
    channel.queue_declare("copy", durable=True)
    channel.queue_bind("copy", "later", "k")
    publisher = channel.connection.channel()
    publisher.tx_select()
    count = 1000
    for number in range(count):
        send(publisher, str(number), 1 + 2 * number)
    publisher.tx_commit()
    for released in 50, 500:
        wait_until(lambda c=channel, enough=released: message_count(c, "due") >= enough)
        daemon.crash_and_restart()
        channel = reconnect()
    # Due after all the others, so a second copy of any would come before it.
    wait_until(lambda: message_count(channel, "due") >= count)
    send(channel, str(count), 1)
    for queue in "due", "copy":
        bodies = Inbox(channel, queue, auto_ack=True).wait_for(count + 1)
        assert sorted(map(int, bodies)) == list(range(count + 1))


def test_what_a_deleted_exchange_held_does_not_come_back(daemon, reconnect):
    channel = reconnect()
    send(channel, b"deleted", 500)
    due = time.monotonic() + 0.5
    channel.exchange_delete("later")
    declare(channel)
    daemon.crash_and_restart()
    sleep_until(due)
    assert released_by_now(reconnect()) == []
