"""Publisher confirms, and the return of mandatory messages."""

import pika
import pytest

from tests.support.amqp import drain, message_count, publish


def expect_confirms(client, numbers):
    """Read acks until each of `numbers` is confirmed. None may be confirmed twice."""
    waiting = set(numbers)
    while waiting:
        ack = client.expect("basic.ack")
        assert ack.delivery_tag in waiting
        waiting.remove(ack.delivery_tag)
        if ack.multiple:
            waiting = {number for number in waiting if number > ack.delivery_tag}


@pytest.mark.parametrize("durable", [False, True])
def test_one_by_one_each_is_in_the_queue_when_confirmed(connect, channel, declare, durable):
    queue, observer = declare.queue(durable=durable), connect().channel()
    channel.confirm_delivery()
    for count in range(1, 11):
        publish(channel, queue, b"body", delivery_mode=2)
        assert message_count(observer, queue) == count


@pytest.mark.parametrize("durable", [False, True])
def test_in_batches(raw, channel, declare, durable):
    queue = declare.queue(durable=durable)
    raw.call("confirm.select")
    for first in range(1, 1000, 200):
        batch = range(first, first + 200)
        for _ in batch:
            raw.publish(queue, b"body", delivery_mode=2)
        expect_confirms(raw, batch)
        assert message_count(channel, queue) == batch[-1]


def test_mixed_destinations_are_each_confirmed_once(raw, declare, unique):
    keys = [declare.queue(durable=True), declare.queue(), unique()]
    raw.call("confirm.select")
    for number in range(300):
        raw.publish(keys[number % 3], delivery_mode=1 + number % 2)
    expect_confirms(raw, range(1, 301))
    assert raw.call("queue.purge", queue=keys[0]).message_count == 100


def test_one_confirm_covers_all_queues(raw, channel, declare):
    exchange = declare.exchange("fanout")
    queues = [declare.queue(durable=durable) for durable in (True, True, False)]
    for queue in queues:
        channel.queue_bind(queue, exchange)
    raw.call("confirm.select")
    for number in (1, 2):
        raw.publish("", exchange=exchange, delivery_mode=2)
        expect_confirms(raw, [number])
        assert [message_count(channel, queue) for queue in queues] == [number] * 3


def test_numbering_starts_at_the_first_select(raw, queue):
    raw.publish(queue)
    for number in (1, 2):
        raw.call("confirm.select")
        raw.publish(queue)
        assert raw.expect("basic.ack").delivery_tag == number


def test_numbering_is_per_channel(raw, queue):
    raw.call("channel.open", 2)
    for number in (1, 2):
        raw.call("confirm.select", number)
    for number, tag in [(1, 1), (1, 2), (2, 1), (1, 3)]:
        raw.publish(queue, channel=number)
        ack = raw.expect("basic.ack")
        assert (ack.channel, ack.delivery_tag) == (number, tag)


def test_confirms_owed_to_a_closed_channel_do_not_reach_its_successor(raw, declare):
    queue = declare.queue(durable=True)
    raw.call("confirm.select")
    for _ in range(50):
        raw.publish(queue, delivery_mode=2)
    raw.send("channel.close")
    while raw.expect("basic.ack", "channel.close-ok").name == "basic.ack":
        pass
    raw.call("channel.open")
    raw.call("confirm.select")
    raw.publish(queue, delivery_mode=2)
    expect_confirms(raw, [1])
    raw.call("basic.qos")


@pytest.mark.parametrize("arguments", [{"x-max-length": 0}, {"x-message-ttl": 0}], ids=str)
def test_message_that_its_queue_drops_is_confirmed_and_not_returned(raw, declare, arguments):
    queue = declare.queue(arguments, durable=True)
    raw.call("confirm.select")
    raw.publish(queue, mandatory=True, delivery_mode=2)
    expect_confirms(raw, [1])


def test_persistent_message_held_by_a_consumer_is_confirmed(raw, dial, declare):
    queue, worker = declare.queue(durable=True), dial().login()
    worker.call("basic.consume", queue=queue)
    raw.call("confirm.select")
    raw.publish(queue, b"body", delivery_mode=2)
    assert worker.expect("basic.deliver").body == b"body"
    expect_confirms(raw, [1])


@pytest.mark.parametrize("kind", ["direct", "fanout", "topic", "headers"])
def test_unroutable_mandatory_message_comes_back(raw, declare, kind):
    exchange = declare.exchange(kind)
    raw.publish("key", b"dropped", exchange)
    raw.publish("key", b"body", exchange, mandatory=True, message_id="m")
    back = raw.expect("basic.return")
    assert (back.reply_code, back.reply_text) == (312, "NO_ROUTE")
    assert (back.exchange, back.routing_key) == (exchange, "key")
    assert (back.body, back.properties) == (b"body", {"message_id": "m"})


def test_each_return_precedes_its_confirm(raw, declare, unique):
    keys = [unique(), declare.queue(durable=True)]
    raw.call("confirm.select")
    for number in range(1, 101):
        raw.publish(keys[number % 2], b"%d" % number, mandatory=True, delivery_mode=2)
    unconfirmed, returned = set(range(1, 101)), []
    while unconfirmed:
        reply = raw.expect("basic.return", "basic.ack")
        if reply.name == "basic.return":
            assert int(reply.body) in unconfirmed
            returned.append(int(reply.body))
        else:
            unconfirmed -= set(range(reply.delivery_tag) if reply.multiple else ())
            unconfirmed.remove(reply.delivery_tag)
    assert returned == list(range(2, 101, 2))


def test_pika_raises_for_an_unroutable_mandatory_message(channel, queue, unique):
    channel.confirm_delivery()
    with pytest.raises(pika.exceptions.UnroutableError):
        channel.basic_publish("", unique(), b"lost", mandatory=True)
    channel.basic_publish("", queue, b"routed", mandatory=True)
    assert drain(channel, queue) == [b"routed"]
