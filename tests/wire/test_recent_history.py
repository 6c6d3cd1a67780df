"""The exchange `x-recent-history`."""

import pytest

from tests.support.amqp import channel_error, take, temporary_queue
from tests.support.topology import bound_queue, new_exchange, outcome, outwait
from tests.wire.test_plugin_exchanges import numbers, send

HISTORY = "x-recent-history"


@pytest.mark.parametrize(("arguments", "kept"), [({}, 20), ({"x-recent-history-length": 3}, 3)])
def test_a_new_binding_gets_the_latest_messages_and_then_the_rest(
    channel, confirming, arguments, kept
):
    exchange = new_exchange(channel, HISTORY, arguments)
    early = bound_queue(channel, exchange, "other")
    send(channel, exchange, range(25))
    late = bound_queue(channel, exchange)
    send(channel, exchange, [25])
    assert numbers(channel, early) == list(range(26))
    assert numbers(channel, late) == list(range(25 - kept, 26))


def test_the_history_has_what_was_returned_but_not_what_asked_to_stay_out(channel, confirming):
    exchange = new_exchange(channel, HISTORY)
    assert outcome(channel, "key", b"1", exchange) == "returned"
    send(channel, exchange, [2], headers={"x-recent-history-no-store": True})
    send(channel, exchange, [3], headers={"x-recent-history-no-store": False})
    assert numbers(channel, bound_queue(channel, exchange)) == [1, 3]


@pytest.mark.differs("RabbitMQ gives an exchange the history in reverse")
def test_a_bound_exchange_routes_the_history_by_its_old_keys(channel, confirming):
    exchange, onward = new_exchange(channel, HISTORY), new_exchange(channel)
    queue, other = bound_queue(channel, onward, "key"), bound_queue(channel, onward, "other")
    send(channel, exchange, [1, 2])
    channel.exchange_bind(onward, exchange, "")
    assert (numbers(channel, queue), numbers(channel, other)) == ([1, 2], [])


def test_the_history_is_given_once_for_a_binding_and_ends_with_its_exchange(channel, confirming):
    exchange = new_exchange(channel, HISTORY)
    send(channel, exchange, [1])
    queue = bound_queue(channel, exchange)
    channel.queue_bind(queue, exchange, "")
    assert numbers(channel, queue) == [1]
    channel.exchange_delete(exchange)
    channel.exchange_declare(exchange, HISTORY)
    assert numbers(channel, bound_queue(channel, exchange)) == []


def test_a_ttl_counts_from_the_binding(channel, confirming):
    exchange, queue = new_exchange(channel, HISTORY), temporary_queue(channel)
    send(channel, exchange, [1], expiration="1000")
    outwait(channel, 1100)
    channel.queue_bind(queue, exchange, "")
    assert take(channel, queue)[2] == b"1"


@pytest.mark.differs("RabbitMQ's history has a message even if it is rolled back")
def test_only_committed_messages_enter_the_history(channel):
    exchange = new_exchange(channel, HISTORY)
    channel.tx_select()
    send(channel, exchange, [1])
    channel.tx_rollback()
    send(channel, exchange, [2])
    channel.tx_commit()
    assert numbers(channel, bound_queue(channel, exchange)) == [2]


@pytest.mark.parametrize("length", [0, -1, "5"])
def test_the_length_of_a_history_is_a_positive_integer(channel, length):
    with channel_error(406, "Invalid argument ..."):
        new_exchange(channel, HISTORY, {"x-recent-history-length": length})
