"""A publisher that retries across a restart gets two confirms and one message."""

import signal
import time

import pytest

from tests.support.amqp import Inbox, drain, message_count, take
from tests.support.raw import RawClient
from tests.support.topology import outcome

ON = {"x-message-deduplication": True}
WINDOW = {"x-cache-size": 1000}
WITH_WINDOW = ["exchange type", "exchange argument", "queue with a window"]


def declare(channel, where, window=WINDOW):
    """A durable exchange "in" that leads to a durable queue "out", deduplicating at `where`."""
    kind, exchange_arguments, queue_arguments = {
        "exchange type": ("x-message-deduplication", window, None),
        "exchange argument": ("fanout", ON | window, None),
        "queue with a window": ("fanout", None, ON | window),
        "queue": ("fanout", None, ON),
    }[where]
    channel.exchange_declare("in", kind, durable=True, arguments=exchange_arguments)
    channel.queue_declare("out", durable=True, arguments=queue_arguments)
    channel.queue_bind("out", "in")


def send(channel, ids):
    for id_ in ids:
        headers = {"x-deduplication-header": id_}
        assert outcome(channel, "", id_, "in", headers=headers, delivery_mode=2) == "acked"


def consume_for_good(channel):
    """Take one message, and return once its acknowledgement is on the disk."""
    with channel.connection.channel() as consumer:
        consumer.tx_select()
        consumer.basic_ack(take(consumer, "out", auto_ack=False)[0].delivery_tag)
        consumer.tx_commit()


@pytest.mark.parametrize("where", [*WITH_WINDOW, "queue"])
def test_ids_are_known_after_a_kill_and_after_a_stop(daemon, reconnect, where):
    channel = reconnect()
    declare(channel, where)
    send(channel, "ab")
    consume_for_good(channel)
    for how in signal.SIGKILL, signal.SIGTERM:
        daemon.stop(how)
        daemon.start()
        channel = reconnect()
        send(channel, "abc")
    # With no window, the queue forgot "a" when it was consumed.
    assert b"".join(drain(channel, "out")) == (b"bac" if where == "queue" else b"bc")


@pytest.mark.parametrize("where", ["exchange type", "queue"])
def test_a_kill_amid_publishes_keeps_an_id_only_with_its_message(daemon, reconnect, where):
    declare(reconnect(), where)
    ids = [str(number) for number in range(400)]
    with RawClient(daemon.url).login() as client:
        client.call("confirm.select")
        for id_ in ids[:300]:
            headers = {"x-deduplication-header": id_}
            client.publish("", id_.encode(), "in", headers=headers, delivery_mode=2)
        client.expect("basic.ack")
        daemon.crash_and_restart()
    channel = reconnect()
    send(channel, ids)
    assert message_count(channel, "out") == len(ids)
    assert Inbox(channel, "out").wait_for(len(ids)) == [id_.encode() for id_ in ids]


@pytest.mark.parametrize("where", ["exchange type", "queue with a window"])
def test_a_window_keeps_its_size_and_order(daemon, reconnect, where):
    channel = reconnect()
    declare(channel, where, {"x-cache-size": 2})
    for id_ in "abc":
        send(channel, id_)
        consume_for_good(channel)
    daemon.crash_and_restart()
    channel = reconnect()
    send(channel, "bca")
    assert drain(channel, "out") == [b"a"]


@pytest.mark.parametrize("where", ["exchange type", "queue with a window"])
def test_an_ids_time_runs_while_the_broker_is_down(daemon, reconnect, where):
    channel = reconnect()
    declare(channel, where, WINDOW | {"x-cache-ttl": 500})
    send(channel, "a")
    consume_for_good(channel)
    daemon.kill()
    time.sleep(0.5)
    daemon.start()
    channel = reconnect()
    send(channel, "a")
    assert drain(channel, "out") == [b"a"]


@pytest.mark.parametrize("where", ["exchange type", "queue with a window"])
def test_a_deleted_ones_ids_do_not_come_back(daemon, reconnect, where):
    channel = reconnect()
    declare(channel, where)
    send(channel, "a")
    consume_for_good(channel)
    channel.exchange_delete("in")
    channel.queue_delete("out")
    declare(channel, where)
    daemon.crash_and_restart()
    channel = reconnect()
    send(channel, "a")
    assert drain(channel, "out") == [b"a"]
