"""Exchange-to-exchange bindings, and internal and auto-delete exchanges."""

import itertools

import pytest

from tests.support.amqp import channel_error, drain, exists, publish, take, temporary_queue
from tests.support.topology import bound_queue, named, new_exchange, outcome, round_trip
from tests.support.waiting import wait_until


def test_each_exchange_on_the_way_applies_its_own_rule(channel):
    topic, headers, direct = (new_exchange(channel, k) for k in ("topic", "headers", "direct"))
    channel.exchange_bind(headers, topic, "order.*")
    channel.exchange_bind(direct, headers, arguments={"region": "eu"})
    queue = bound_queue(channel, direct, "order.paid")
    for key, region in itertools.product(("order.paid", "order.sent", "other"), ("us", "eu")):
        publish(channel, key, f"{key} {region}", exchange=topic, headers={"region": region})
    method, _, body = take(channel, queue)
    assert (method.exchange, method.routing_key, body) == (topic, "order.paid", b"order.paid eu")
    assert drain(channel, queue) == []


def test_a_binding_has_a_direction(channel):
    source, destination = new_exchange(channel, "fanout"), new_exchange(channel, "fanout")
    channel.exchange_bind(destination, source)
    upstream, downstream = bound_queue(channel, source), bound_queue(channel, destination)
    publish(channel, "", b"a", exchange=destination)
    assert (drain(channel, upstream), drain(channel, downstream)) == ([], [b"a"])


@pytest.mark.parametrize("size", [1, 2, 5])
def test_exchanges_all_bound_to_each_other_give_each_queue_one_copy(channel, size):
    exchanges = [new_exchange(channel, "fanout") for _ in range(size)]
    for destination, source in itertools.product(exchanges, repeat=2):
        channel.exchange_bind(destination, source)
    everywhere = temporary_queue(channel)
    for exchange in exchanges:
        channel.queue_bind(everywhere, exchange)
    far = bound_queue(channel, exchanges[-1])
    publish(channel, "", b"a", b"b", exchange=exchanges[0])
    assert drain(channel, everywhere) == drain(channel, far) == [b"a", b"b"]


def test_a_change_downstream_affects_the_next_message(channel):
    chain = [new_exchange(channel, "topic") for _ in range(3)]
    for source, destination in itertools.pairwise(chain):
        channel.exchange_bind(destination, source, "#")
    queue = temporary_queue(channel)
    channel.confirm_delivery()
    assert outcome(channel, "k", exchange=chain[0]) == "returned"
    channel.queue_bind(queue, chain[2], "k")
    assert outcome(channel, "k", exchange=chain[0]) == "acked"
    channel.exchange_unbind(chain[2], chain[1], "#")
    assert outcome(channel, "k", exchange=chain[0]) == "returned"


def test_unbind_takes_one_key_however_often_it_was_bound(channel):
    source, destination = new_exchange(channel), new_exchange(channel, "fanout")
    queue = bound_queue(channel, destination)
    for key in "aab":
        channel.exchange_bind(destination, source, key)
    for key in "a", "never bound":
        channel.exchange_unbind(destination, source, key)
    for key in "ab":
        publish(channel, key, key, exchange=source)
    assert drain(channel, queue) == [b"b"]


def test_a_queue_and_an_exchange_of_one_name_are_separate_destinations(channel):
    source, name = new_exchange(channel, "fanout"), new_exchange(channel, "fanout")
    channel.queue_declare(name, exclusive=True)
    behind = bound_queue(channel, name)
    channel.queue_bind(name, source, "k")
    channel.exchange_bind(name, source, "k")
    publish(channel, "", b"both", exchange=source)
    channel.exchange_unbind(name, source, "k")
    publish(channel, "", b"queue", exchange=source)
    assert (drain(channel, name), drain(channel, behind)) == ([b"both", b"queue"], [b"both"])


@pytest.mark.parametrize("end", [0, 1], ids=["source", "destination"])
def test_a_binding_does_not_return_with_a_redeclared_end(channel, end):
    source, destination = ends = new_exchange(channel, "fanout"), new_exchange(channel, "fanout")
    channel.exchange_bind(destination, source)
    channel.exchange_delete(ends[end])
    channel.exchange_declare(ends[end], "fanout")
    queue = bound_queue(channel, destination)
    publish(channel, "", b"a", exchange=source)
    assert drain(channel, queue) == []


@pytest.mark.parametrize("end", ["source", "destination"])
def test_both_ends_must_exist(channel, unique, end):
    ends = {"source": "amq.direct", "destination": "amq.direct", end: unique()}
    channel.exchange_unbind(**ends)
    with channel_error(404, f"no {named('exchange', ends[end])}"):
        channel.exchange_bind(**ends)


@pytest.mark.parametrize("end", ["source", "destination"])
@pytest.mark.parametrize("method", ["exchange.bind", "exchange.unbind"])
def test_neither_end_may_be_the_default_exchange(raw, method, end):
    raw.send(method, **{"source": "amq.direct", "destination": "amq.direct", end: ""})
    raw.expect_close("channel", 403, "operation not permitted on the default exchange", method)


def test_only_the_source_is_in_use(channel):
    source, destination = new_exchange(channel), new_exchange(channel)
    channel.exchange_bind(destination, source)
    with channel_error(406, f"{named('exchange', source)} in use"):
        channel.connection.channel().exchange_delete(source, if_unused=True)
    channel.exchange_delete(destination, if_unused=True)
    channel.exchange_delete(source, if_unused=True)


def test_an_internal_exchange_is_reached_only_from_inside(channel):
    internal = new_exchange(channel, "fanout", internal=True)
    queue = bound_queue(channel, internal)
    front = new_exchange(channel, arguments={"alternate-exchange": internal})
    channel.exchange_bind(internal, front, "bound")
    dying = temporary_queue(channel, {"x-message-ttl": 0, "x-dead-letter-exchange": internal})
    publish(channel, "bound", b"binding", exchange=front)
    publish(channel, "other", b"alternate", exchange=front)
    assert drain(channel, queue) == [b"binding", b"alternate"]
    publish(channel, dying, b"dead letter")
    assert take(channel, queue)[2] == b"dead letter"
    with channel_error(403, f"cannot publish to internal {named('exchange', internal)}"):
        publish(channel, "", b"", exchange=internal)
        round_trip(channel)


def test_auto_delete_waits_for_the_last_binding_from_it(channel):
    exchange = new_exchange(channel, auto_delete=True)
    queue, other = temporary_queue(channel), new_exchange(channel)
    channel.exchange_bind(exchange, other)
    channel.exchange_unbind(exchange, other)
    channel.queue_bind(queue, exchange, "k")
    channel.exchange_bind(other, exchange)
    channel.queue_unbind(queue, exchange, "k")
    assert exists(channel.connection, exchange=exchange)
    channel.exchange_unbind(other, exchange)
    assert not exists(channel.connection, exchange=exchange)


def test_auto_delete_spreads_upstream_from_a_lost_connection(channel, connect):
    chain = [new_exchange(channel, auto_delete=True) for _ in range(3)]
    for source, destination in itertools.pairwise(chain):
        channel.exchange_bind(destination, source)
    leaving = connect()
    bound_queue(leaving.channel(), chain[-1])
    leaving.close()
    wait_until(lambda: not any(exists(channel.connection, exchange=name) for name in chain))


def test_deleting_one_of_a_cycle_of_auto_delete_exchanges_ends_both(channel):
    first, second = (new_exchange(channel, auto_delete=True) for _ in range(2))
    channel.exchange_bind(first, second)
    channel.exchange_bind(second, first)
    channel.exchange_delete(first)
    assert not exists(channel.connection, exchange=second)
