"""The exchanges x-modulus-hash, x-random, x-local-random and x-recent-history."""

import pytest

from tests.support.amqp import channel_error, drain, publish, take, temporary_queue
from tests.support.topology import bound_queue, new_exchange, outcome, outwait, shared_queue

HISTORY = "x-recent-history"
SINCE_4_3 = pytest.mark.differs("before 4.3 it came with the sharding plugin")


def numbers(channel, queue):
    return [int(body) for body in drain(channel, queue)]


def send(channel, exchange, which, **properties):
    publish(channel, "key", *map(str, which), exchange=exchange, **properties)


@pytest.mark.rabbitmq4("3.x has no x-local-random")
@pytest.mark.parametrize(
    "kind", ["x-random", "x-local-random", pytest.param("x-modulus-hash", marks=SINCE_4_3)]
)
def test_each_message_reaches_one_of_the_bound_queues(channel, confirming, kind):
    exchange = new_exchange(channel, kind)
    assert outcome(channel, "key", exchange=exchange) == "returned"
    queues = [bound_queue(channel, exchange) for _ in range(3)]
    channel.queue_unbind(queues[2], exchange, "")
    for number in range(100):
        key = str(number) if kind == "x-modulus-hash" else "same"
        publish(channel, key, str(number), exchange=exchange)
    first, second, unbound = (numbers(channel, queue) for queue in queues)
    assert sorted(first + second) == list(range(100))
    assert min(len(first), len(second)) > 15 and not unbound


@SINCE_4_3
def test_a_modulus_hash_gives_a_key_the_queue_that_it_has_in_rabbitmq(channel, confirming, unique):
    exchange = new_exchange(channel, "x-modulus-hash")
    prefix = unique("shard")
    for number in (2, 0, 1):
        channel.queue_declare(f"{prefix}{number}", exclusive=True)
        channel.queue_bind(f"{prefix}{number}", exchange, "any")
    for number in range(12):
        publish(channel, f"user-{number}", str(number), exchange=exchange)
    shares = [numbers(channel, f"{prefix}{number}") for number in range(3)]
    assert shares == [[0, 2, 4, 5, 6, 7, 11], [1, 8, 9], [3, 10]]  # By `erlang:phash2`.


@pytest.mark.rabbitmq4("3.x has no such exchange")
def test_a_local_random_exchange_takes_only_classic_queues_with_no_key(connect):
    channel = connect().channel()
    exchange = new_exchange(channel, "x-local-random")
    quorum = shared_queue(channel, {"x-queue-type": "quorum"}, durable=True)
    with channel_error(406, "Non empty binding 'key' key not permitted"):
        bound_queue(connect().channel(), exchange, "key")
    with channel_error(406, "Queue type rabbit_quorum_queue not valid for this exchange type"):
        connect().channel().queue_bind(quorum, exchange, "")
    with channel_error(406, "Destination not found"):
        connect().channel().exchange_bind("amq.fanout", exchange, "")
    channel.queue_delete(quorum)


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
