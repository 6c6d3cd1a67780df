"""Declaring, purging and deleting queues, and how long each kind lives."""

import pytest

from tests.support.amqp import (
    Inbox,
    consumer_count,
    drain,
    exists,
    message_count,
    publish,
    take,
    temporary_queue,
    wait_for_count,
)
from tests.support.raw import Field
from tests.support.waiting import wait_until


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("delivery_mode", [1, 2])
def test_first_in_first_out(channel, declare, durable, delivery_mode):
    queue = declare.queue(durable=durable)
    bodies = [b"%d" % number for number in range(50)]
    publish(channel, queue, *bodies, delivery_mode=delivery_mode)
    assert drain(channel, queue) == bodies


def test_persistent_and_transient_messages_share_one_order(channel, declare):
    queue = declare.queue(durable=True)
    for number in range(20):
        publish(channel, queue, bytes([number]), delivery_mode=1 + number % 2)
    assert b"".join(drain(channel, queue)) == bytes(range(20))


@pytest.mark.parametrize(
    "stem",
    ["with spaces ", "a/b\\c", "очередь-队列-🐇", "AMQ.upper", "amq", "'\"<&%#*", "n" * 242],
    ids=["spaces", "slashes", "utf-8", "AMQ.", "amq", "punctuation", "255 bytes"],
)
def test_any_name(channel, unique, stem):
    name = unique(stem)
    declared = channel.queue_declare(name, exclusive=True).method
    assert (declared.queue, declared.message_count, declared.consumer_count) == (name, 0, 0)
    publish(channel, name, b"body")
    assert take(channel, name)[0].routing_key == name


def test_line_breaks_are_dropped_from_a_declared_name(raw, unique):
    name = unique()
    assert raw.call("queue.declare", queue=f"\n{name}\r\n", exclusive=True).queue == name


def test_server_named_queues_are_distinct(channel):
    names = {temporary_queue(channel) for _ in range(20)}
    assert len(names) == 20
    assert all(name.startswith("amq.gen-") for name in names)


def test_queue_and_exchange_may_share_a_name(channel, declare):
    name = declare.exchange("fanout")
    channel.queue_declare(name, exclusive=True)
    channel.queue_bind(name, name)
    publish(channel, "", b"body", exchange=name)
    channel.exchange_delete(name)
    assert drain(channel, name) == [b"body"]


def test_redeclare_keeps_the_queue_and_counts_ready_messages_and_consumers(channel, queue):
    publish(channel, queue, b"held", b"ready", b"ready")
    channel.basic_qos(prefetch_count=1)
    Inbox(channel, queue).wait_for(1)
    wait_for_count(channel, queue, 2)
    declared = channel.queue_declare(queue).method
    assert (declared.message_count, declared.consumer_count) == (2, 1)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"x-unknown": 1}, {"x-unknown": 2, "other": "x"}),
        ({"x-max-length": Field("b", 9)}, {"x-max-length": Field("l", 9)}),
        ({"x-message-ttl": Field("u", 60000)}, {"x-message-ttl": Field("I", 60000)}),
        ({"x-queue-type": "classic"}, {}),
        ({}, {"x-queue-type": "classic"}),
    ],
    ids=["unknown", "length width", "ttl width", "classic first", "classic second"],
)
def test_equivalent_arguments(raw, declare, first, second):
    queue = declare.queue(first)
    assert raw.call("queue.declare", queue=queue, arguments=second).queue == queue


def test_passive_declare_checks_no_flags_or_arguments(raw, queue):
    others = {"durable": True, "exclusive": True, "auto_delete": True}
    arguments = {"x-message-ttl": -1}
    reply = raw.call("queue.declare", queue=queue, passive=True, arguments=arguments, **others)
    assert reply.queue == queue


def test_durability_of_an_exclusive_queue_is_not_compared(raw, unique):
    name = unique()
    raw.call("queue.declare", queue=name, exclusive=True, durable=True)
    assert raw.call("queue.declare", queue=name, exclusive=True).queue == name


def test_purge_drops_ready_messages_and_spares_unacknowledged_ones(channel, queue):
    publish(channel, queue, b"held", b"a", b"b")
    held = take(channel, queue, auto_ack=False)[0]
    assert channel.queue_purge(queue).method.message_count == 2
    assert channel.queue_purge(queue).method.message_count == 0
    channel.basic_reject(held.delivery_tag, requeue=True)
    assert drain(channel, queue) == [b"held"]


def test_delete_counts_ready_messages(channel, queue):
    publish(channel, queue, b"held", b"a", b"b")
    take(channel, queue, auto_ack=False)
    assert channel.queue_delete(queue).method.message_count == 2
    assert not exists(channel.connection, queue)


@pytest.mark.parametrize("stem", ["missing", "amq.missing"])
def test_deleting_a_missing_queue_is_no_error(channel, unique, stem):
    assert channel.queue_delete(unique(stem)).method.message_count == 0


def test_unacknowledged_messages_do_not_prevent_a_conditional_delete(channel, queue):
    publish(channel, queue, b"held")
    take(channel, queue, auto_ack=False)
    channel.queue_delete(queue, if_empty=True, if_unused=True)
    assert not exists(channel.connection, queue)


def test_recreated_queue_inherits_no_messages_or_bindings(channel, declare, queue):
    exchange = declare.exchange("fanout")
    channel.queue_bind(queue, exchange)
    publish(channel, queue, b"acked", b"requeued", b"ready")
    tags = [take(channel, queue, auto_ack=False)[0].delivery_tag for _ in range(2)]
    channel.queue_delete(queue)
    channel.queue_declare(queue)
    channel.basic_ack(tags[0])
    channel.basic_reject(tags[1], requeue=True)
    publish(channel, "", b"by the old binding", exchange=exchange)
    publish(channel, queue, b"new")
    assert drain(channel, queue) == [b"new"]


def test_exclusive_queue_belongs_to_the_connection_and_takes_anyones_messages(connect):
    owner = connect()
    with owner.channel() as first:
        queue = temporary_queue(first)
    publish(connect().channel(), queue, b"from outside")
    assert take(owner.channel(), queue)[2] == b"from outside"


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("ending", ["close", "socket"])
def test_exclusive_queue_ends_with_its_connection(raw, connect, unique, durable, ending):
    name, observer = unique(), connect()
    raw.call("queue.declare", queue=name, exclusive=True, durable=durable)
    assert exists(observer, name)
    if ending == "close":
        raw.call("connection.close")
    raw.close()
    wait_until(lambda: not exists(observer, name))


def test_auto_delete_queue_ends_with_its_last_consumer(channel, declare):
    queue = declare.queue(auto_delete=True)
    first, second = Inbox(channel, queue), Inbox(channel, queue)
    channel.basic_cancel(first.tag)
    assert consumer_count(channel, queue) == 1
    channel.basic_cancel(second.tag)
    wait_until(lambda: not exists(channel.connection, queue))


@pytest.mark.parametrize("ending", ["channel.close", "connection.close", "socket"])
def test_auto_delete_queue_ends_when_its_consumer_is_lost(raw, connect, declare, ending):
    queue, observer = declare.queue(auto_delete=True), connect()
    raw.call("basic.consume", queue=queue)
    if ending == "socket":
        raw.close()
    else:
        raw.call(ending)
    wait_until(lambda: not exists(observer, queue))


def test_auto_delete_queue_that_never_had_a_consumer_stays(connect, channel, queue):
    channel.queue_delete(queue)
    with connect() as visitor:
        visit = visitor.channel()
        visit.queue_declare(queue, auto_delete=True)
        publish(visit, queue, b"got", b"left")
        take(visit, queue)
    assert message_count(channel, queue) == 1
