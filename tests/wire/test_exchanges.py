"""Declaring and deleting exchanges and bindings."""

import pytest

from tests.support.amqp import drain, exists, publish, take, temporary_queue
from tests.support.waiting import wait_until

BUILT_IN = {
    "amq.direct": "direct",
    "amq.fanout": "fanout",
    "amq.topic": "topic",
    "amq.headers": "headers",
    "amq.match": "headers",
}


@pytest.mark.parametrize("exchange", BUILT_IN)
def test_built_in_exchange_is_durable_and_routes(channel, queue, unique, exchange):
    channel.exchange_declare(exchange, BUILT_IN[exchange], durable=True)
    key = unique()
    channel.queue_bind(queue, exchange, key, {"key": key})
    publish(channel, key, key.encode(), exchange=exchange, headers={"key": key})
    # Other tests may publish to amq.fanout meanwhile.
    assert key.encode() in drain(channel, queue)


def test_trace_exchange_is_an_internal_topic(channel):
    channel.exchange_declare("amq.rabbitmq.trace", "topic", durable=True, internal=True)
    assert exists(channel.connection, exchange="amq.rabbitmq.trace")


@pytest.mark.parametrize(
    "stem",
    ["with spaces/and slashes", "обмен-🐇", "AMQ.upper", "n" * 242],
    ids=["spaces", "utf-8", "AMQ.", "255 bytes"],
)
def test_any_name(channel, unique, stem):
    name, queue = unique(stem), temporary_queue(channel)
    channel.exchange_declare(name, auto_delete=True)
    channel.queue_bind(queue, name, name)
    publish(channel, name, b"body", exchange=name)
    method = take(channel, queue)[0]
    assert (method.exchange, method.routing_key) == (name, name)


def test_redeclare_keeps_bindings_and_ignores_unknown_arguments(channel, declare, queue):
    exchange = declare.exchange("fanout", arguments={"note": 1})
    channel.queue_bind(queue, exchange)
    channel.exchange_declare(exchange, "fanout", arguments={"note": 2})
    publish(channel, "", b"body", exchange=exchange)
    assert drain(channel, queue) == [b"body"]


def test_passive_declare_checks_no_type_or_flags(raw, declare):
    others = {"type": "unheard-of", "durable": True, "auto_delete": True, "internal": True}
    reply = raw.call("exchange.declare", exchange=declare.exchange(), passive=True, **others)
    assert reply.channel == 1


def test_delete_twice(channel, declare):
    exchange = declare.exchange()
    channel.exchange_delete(exchange)
    channel.exchange_delete(exchange)
    assert not exists(channel.connection, exchange=exchange)


def test_recreated_exchange_has_its_new_type_and_no_bindings(channel, declare, queue):
    exchange = declare.exchange("fanout")
    channel.queue_bind(queue, exchange, "key")
    publish(channel, "key", b"old", exchange=exchange)
    channel.exchange_delete(exchange)
    channel.exchange_declare(exchange, "direct")
    publish(channel, "key", b"unbound", exchange=exchange)
    channel.queue_bind(queue, exchange, "key")
    publish(channel, "key", b"new", exchange=exchange)
    publish(channel, "other", b"unmatched", exchange=exchange)
    assert drain(channel, queue) == [b"old", b"new"]


def test_exchange_is_unused_once_its_queue_is_gone(channel, declare, queue):
    exchange = declare.exchange()
    channel.queue_bind(queue, exchange)
    channel.queue_delete(queue)
    channel.exchange_delete(exchange, if_unused=True)
    assert not exists(channel.connection, exchange=exchange)


@pytest.mark.parametrize("kind", ["direct", "fanout", "topic", "headers"])
def test_bind_and_unbind_take_effect_at_once_and_twice_is_once(channel, declare, queue, kind):
    exchange = declare.exchange(kind)
    publish(channel, "key", b"before", exchange=exchange)
    channel.queue_bind(queue, exchange, "key")
    channel.queue_bind(queue, exchange, "key")
    publish(channel, "key", b"bound", exchange=exchange)
    channel.queue_unbind(queue, exchange, "key")
    publish(channel, "key", b"after", exchange=exchange)
    assert drain(channel, queue) == [b"bound"]


@pytest.mark.parametrize("kind", ["direct", "fanout", "topic", "headers"])
def test_bindings_that_differ_in_arguments_are_separate(channel, declare, queue, kind):
    exchange, headers = declare.exchange(kind), {"a": 1, "b": 2}
    channel.queue_bind(queue, exchange, "key")
    channel.queue_bind(queue, exchange, "key", headers)
    channel.queue_unbind(queue, exchange, "key")
    publish(channel, "key", b"one left", exchange=exchange, headers=headers)
    channel.queue_unbind(queue, exchange, "key", {"b": 2, "a": 1})
    publish(channel, "key", b"none left", exchange=exchange, headers=headers)
    assert drain(channel, queue) == [b"one left"]


def test_unbinding_what_is_not_bound_changes_nothing(channel, declare, queue, unique):
    exchange = declare.exchange()
    channel.queue_bind(queue, exchange, "key")
    channel.queue_unbind(queue, exchange, "other")
    channel.queue_unbind(queue, unique(), "key")
    channel.queue_unbind(unique(), exchange, "key")
    channel.queue_unbind(unique(), unique(), "key")
    publish(channel, "key", b"body", exchange=exchange)
    assert drain(channel, queue) == [b"body"]


def test_auto_delete_exchange_ends_with_its_last_binding(channel, declare, queue):
    exchange = declare.exchange(auto_delete=True)
    channel.queue_unbind(queue, exchange, "never bound")
    channel.queue_bind(queue, exchange, "a")
    channel.queue_bind(queue, exchange, "b")
    channel.queue_unbind(queue, exchange, "a")
    assert exists(channel.connection, exchange=exchange)
    channel.queue_unbind(queue, exchange, "b")
    assert not exists(channel.connection, exchange=exchange)


def test_auto_delete_exchange_ends_with_the_connection_of_its_only_queue(raw, connect, declare):
    exchange, observer = declare.exchange(auto_delete=True), connect()
    queue = raw.call("queue.declare", exclusive=True).queue
    raw.call("queue.bind", queue=queue, exchange=exchange)
    raw.close()
    wait_until(lambda: not exists(observer, exchange=exchange))
