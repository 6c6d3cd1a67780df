"""The exchanges x-modulus-hash, x-random and x-local-random."""

import pytest

from tests.support.amqp import channel_error, drain, publish
from tests.support.topology import bound_queue, new_exchange, outcome, shared_queue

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
