"""The x-consistent-hash exchange. Which queue a key picks is the broker's own business."""

import pytest

from tests.support.amqp import channel_error, drain, publish, temporary_queue
from tests.support.topology import bound_queue, new_exchange, outcome

HASH = "x-consistent-hash"


def ring(channel, weights, arguments=None):
    exchange = new_exchange(channel, HASH, arguments)
    return exchange, [bound_queue(channel, exchange, str(weight)) for weight in weights]


def placement(channel, exchange, queues, count=200, message=lambda n: (str(n), {})):
    """Publish `message(n)`, a key and properties, for each n. Returns the n in each queue."""
    for number in range(count):
        key, properties = message(number)
        publish(channel, key, str(number), exchange=exchange, **properties)
    shares = [{int(body) for body in drain(channel, queue)} for queue in queues]
    assert sorted(number for share in shares for number in share) == list(range(count))
    return shares


def test_keys_are_spread_by_weight_and_always_the_same_way(channel):
    exchange, queues = ring(channel, [1, 1, 6])
    shares = placement(channel, exchange, queues, 400)
    # Expected: 50, 50 and 300. The bounds are over five standard deviations away.
    assert [15 < len(share) < 90 for share in shares[:2]] == [True, True]
    assert 250 < len(shares[2]) < 350
    assert placement(channel, exchange, queues, 400) == shares


def test_a_new_queue_takes_keys_without_moving_others_and_gives_them_back(channel):
    exchange, queues = ring(channel, [1, 2, 1])
    before = placement(channel, exchange, queues)
    added = bound_queue(channel, exchange, "1")
    *after, taken = placement(channel, exchange, [*queues, added])
    assert taken and after == [share - taken for share in before]
    channel.queue_unbind(added, exchange, "1")
    assert placement(channel, exchange, queues) == before


def test_a_deleted_queues_keys_go_to_the_rest(channel):
    exchange, queues = ring(channel, [2, 3, 2])
    channel.queue_delete(queues.pop(1))
    assert all(placement(channel, exchange, queues))


@pytest.mark.parametrize("weight", ["1", "10"])
def test_binding_a_queue_again_adds_no_weight(channel, weight):
    exchange, queues = ring(channel, [1, 1])
    before = placement(channel, exchange, queues, 50)
    channel.queue_bind(queues[0], exchange, weight)
    assert placement(channel, exchange, queues, 50) == before


@pytest.mark.parametrize(
    ("arguments", "properties"),
    [
        ({"hash-header": "h"}, lambda n: {"headers": {"h": str(n)}}),
        ({"hash-header": "h"}, lambda n: {"headers": {"h": n}}),
        ({"hash-property": "message_id"}, lambda n: {"message_id": str(n)}),
        ({"hash-property": "correlation_id"}, lambda n: {"correlation_id": str(n)}),
        ({"hash-property": "timestamp"}, lambda n: {"timestamp": n}),
    ],
    ids=["string header", "integer header", "message_id", "correlation_id", "timestamp"],
)
def test_a_header_or_property_can_replace_the_key(channel, arguments, properties):
    exchange, queues = ring(channel, [1, 1], arguments)
    shares = placement(channel, exchange, queues, 50, lambda n: ("same", properties(n)))
    assert all(shares)
    assert placement(channel, exchange, queues, 50, lambda n: (str(n), properties(n))) == shares


@pytest.mark.parametrize("arguments", [{"hash-header": "h"}, {"hash-property": "message_id"}])
def test_messages_that_lack_it_all_go_to_one_queue(channel, arguments):
    shares = placement(channel, *ring(channel, [1, 1, 1], arguments), 30)
    assert sorted(map(len, shares)) == [0, 0, 30]


def test_cc_keys_play_no_part(channel):
    exchange, queues = ring(channel, [1, 1, 1])
    shares = placement(
        channel, exchange, queues, 30, lambda n: ("k", {"headers": {"CC": [f"{n}"]}})
    )
    assert sorted(map(len, shares)) == [0, 0, 30]


def test_it_works_between_other_exchanges(channel):
    front, back = new_exchange(channel, "fanout"), new_exchange(channel, "fanout")
    exchange, queues = ring(channel, [1])
    channel.exchange_bind(exchange, front)
    channel.exchange_bind(back, exchange, "1")
    assert all(placement(channel, front, [*queues, bound_queue(channel, back)], 50))


def test_an_emptied_ring_has_no_route_until_it_is_bound_again(channel):
    exchange, (queue,) = ring(channel, [3])
    channel.confirm_delivery()
    channel.queue_unbind(queue, exchange, "3")
    assert outcome(channel, "k", exchange=exchange) == "returned"
    channel.queue_bind(queue, exchange, "2")
    assert outcome(channel, "k", exchange=exchange) == "acked"


@pytest.mark.parametrize(
    ("weight", "text"),
    [
        *((weight, "must be an integer...") for weight in ("a", "", "1.5", " 1", "1_0", "١")),
        *((weight, "must be greater than 0") for weight in ("0", "-1")),
    ],
)
def test_a_weight_is_a_positive_integer(channel, weight, text):
    exchange, queue = new_exchange(channel, HASH), temporary_queue(channel)
    with channel_error(406, f"The binding key {text}"):
        channel.queue_bind(queue, exchange, weight)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"hash-property": "app_id"}, "Unsupported property: app_id"),
        (
            {"hash-header": "h", "hash-property": "message_id"},
            "hash-header and hash-property are mutually exclusive",
        ),
        *(
            pytest.param({name: 1}, "...", marks=pytest.mark.differs("RabbitMQ fails with 541"))
            for name in ("hash-header", "hash-property")
        ),
    ],
)
def test_invalid_arguments(channel, arguments, text):
    with channel_error(406, text):
        new_exchange(channel, HASH, arguments)
