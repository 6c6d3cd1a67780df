"""A dead letter may circle only if a client rejects it on each lap."""

import pytest

from tests.support.amqp import drain, publish, take, temporary_queue, wait_for_count
from tests.support.topology import bound_queue, dead_letters_to, deaths, new_exchange

AUTOMATIC = {
    "expired": {"x-message-ttl": 0},
    "maxlen": {"x-max-length": 0},
}


def assert_nothing_more_comes(channel, queue):
    """Outwait a further lap by letting a marker expire into the queue."""
    timer = temporary_queue(channel, dead_letters_to(queue) | {"x-message-ttl": 50})
    publish(channel, timer, b"marker")
    assert take(channel, queue)[2] == b"marker"


def reject(channel, queue):
    method, properties, _ = take(channel, queue, auto_ack=False)
    channel.basic_reject(method.delivery_tag, requeue=False)
    return properties


@pytest.mark.parametrize(
    "size", [1, 2, pytest.param(3, marks=pytest.mark.rabbitmq4("3.10 reorders older deaths"))]
)
@pytest.mark.parametrize("reason", AUTOMATIC)
def test_an_automatic_cycle_ends_after_one_lap_and_others_still_get_the_letter(
    channel, reason, size
):
    exchanges = [new_exchange(channel, "fanout") for _ in range(size)]
    ring = [
        bound_queue(channel, source, "", AUTOMATIC[reason] | {"x-dead-letter-exchange": target})
        for source, target in zip(exchanges, exchanges[1:] + exchanges[:1], strict=True)
    ]
    watcher = bound_queue(channel, exchanges[0])
    publish(channel, ring[0], b"a")
    assert deaths(take(channel, watcher)[1]) == [(queue, reason, 1) for queue in reversed(ring)]
    assert_nothing_more_comes(channel, watcher)


@pytest.mark.parametrize(
    ("overflow", "kept"), [("drop-head", b"c"), ("reject-publish-dlx", b"a")], ids=str
)
def test_a_full_queue_that_dead_letters_to_itself_settles(channel, overflow, kept):
    arguments = {"x-max-length": 1, "x-overflow": overflow, "x-dead-letter-exchange": ""}
    queue = temporary_queue(channel, arguments)
    publish(channel, queue, b"a", b"b", b"c")
    assert drain(channel, queue) == [kept]


def test_a_queue_can_reject_to_its_own_tail_for_ever(channel):
    queue = temporary_queue(channel, {"x-dead-letter-exchange": ""})
    publish(channel, queue, b"a")
    for _ in range(30):
        reject(channel, queue)
    assert deaths(take(channel, queue)[1]) == [(queue, "rejected", 30)]


def test_a_retry_loop_through_a_waiting_queue_counts_its_laps(channel, unique):
    work, waiting = unique(), unique()
    channel.queue_declare(work, exclusive=True, arguments=dead_letters_to(waiting))
    arguments = dead_letters_to(work) | {"x-message-ttl": 5}
    channel.queue_declare(waiting, exclusive=True, arguments=arguments)
    publish(channel, work, b"a")
    reject(channel, work)
    for lap in 1, 2, 3:
        properties = reject(channel, work)
        assert deaths(properties) == [(waiting, "expired", lap), (work, "rejected", lap)]
        assert properties.headers["x-first-death-queue"] == work


def test_a_rejection_before_the_cycle_does_not_keep_it_going(channel):
    exchange = new_exchange(channel, "fanout")
    looping = bound_queue(
        channel, exchange, "", {"x-message-ttl": 0, "x-dead-letter-exchange": exchange}
    )
    watcher = bound_queue(channel, exchange)
    entry = temporary_queue(channel, dead_letters_to(looping))
    publish(channel, entry, b"a")
    reject(channel, entry)
    assert deaths(take(channel, watcher)[1]) == [(looping, "expired", 1), (entry, "rejected", 1)]
    assert_nothing_more_comes(channel, watcher)


def test_a_long_chain_is_not_a_cycle(channel):
    queue = end = temporary_queue(channel)
    for _ in range(40):
        queue = temporary_queue(channel, dead_letters_to(queue) | {"x-max-length": 0})
    publish(channel, queue, b"a")
    wait_for_count(channel, end, 1)
    assert len(deaths(take(channel, end)[1])) == 40


@pytest.mark.rabbitmq4("3.10 believes a publisher's x-death")
def test_a_death_that_its_publisher_wrote_is_no_cycle(channel):
    work = temporary_queue(channel)
    waiting = temporary_queue(channel, dead_letters_to(work) | {"x-message-ttl": 0})
    publish(
        channel,
        waiting,
        b"a",
        headers={"x-death": [{"queue": work, "reason": "expired", "count": 1}]},
    )
    assert take(channel, work)[2] == b"a"
