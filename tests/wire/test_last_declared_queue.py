"""An empty queue name stands for the queue last declared on the channel."""

import pytest


def test_every_method_that_takes_a_queue_accepts_it(raw, unique):
    key = unique()
    raw.call("queue.declare", exclusive=True)
    queue = raw.call("queue.declare", exclusive=True).queue
    raw.call("queue.bind", exchange="amq.direct", routing_key=key)
    raw.publish(key, b"got", exchange="amq.direct")
    raw.publish(key, b"purged", exchange="amq.direct")
    assert raw.get("").body == b"got"
    assert raw.call("queue.purge").message_count == 1

    raw.call("queue.unbind", exchange="amq.direct", routing_key=key)
    raw.publish(key, b"unbound", exchange="amq.direct")
    raw.call("basic.consume", consumer_tag="t", no_ack=True)
    raw.publish(queue, b"consumed")
    assert raw.expect("basic.deliver").body == b"consumed"
    raw.call("basic.cancel", consumer_tag="t")

    raw.call("queue.delete")
    raw.send("basic.get")
    raw.expect_close("channel", 404, f"no queue '{queue}' in vhost '/'")


def test_an_empty_key_then_stands_for_its_name(raw, unique):
    exchange = unique()
    raw.call("exchange.declare", exchange=exchange, type="direct")
    queue = raw.call("queue.declare", exclusive=True).queue
    raw.call("queue.bind", exchange=exchange)
    raw.publish("", b"empty key", exchange=exchange)
    raw.publish(queue, b"name as key", exchange=exchange)
    assert raw.get(queue).body == b"name as key"

    raw.call("queue.unbind", exchange=exchange)
    raw.call("exchange.delete", exchange=exchange, if_unused=True)


def test_a_passive_declare_counts(raw):
    first = raw.call("queue.declare", exclusive=True).queue
    raw.publish(first, b"first")
    raw.call("queue.declare", exclusive=True)
    raw.call("queue.declare", queue=first, passive=True)
    assert raw.get("").body == b"first"


def test_a_passive_declare_takes_the_empty_name_literally(raw):
    raw.call("queue.declare", exclusive=True)
    raw.send("queue.declare", passive=True)
    raw.expect_close("channel", 404, "no queue '' in vhost '/'", "queue.declare")


@pytest.mark.parametrize("method", ["basic.get", "basic.consume", "queue.purge", "queue.delete"])
def test_another_channels_queue_does_not_count(raw, method):
    raw.call("channel.open", 2)
    raw.call("queue.declare", 2, exclusive=True)
    raw.send(method)
    raw.expect_close("channel", 404, "no previously declared queue", method)
