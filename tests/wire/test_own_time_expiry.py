"""Each message expires at its own time, wherever it is in the queue."""

import random
import time

import pytest

from tests.support.amqp import (
    Inbox,
    drain,
    message_count,
    publish,
    take,
    temporary_queue,
    wait_for_count,
)
from tests.support.topology import (
    HOUR,
    dead_letters_to,
    deaths,
    outcome,
    outwait,
    queue_and_dead_letters,
    shared_queue,
)

pytestmark = pytest.mark.differs("RabbitMQ expires messages only at the head of a queue")


@pytest.mark.parametrize(
    ("arguments", "head"),
    [
        pytest.param({}, {"expiration": str(HOUR)}, id="a longer TTL"),
        pytest.param({}, {}, id="no TTL"),
        pytest.param({"x-message-ttl": HOUR}, {}, id="a longer queue TTL"),
        pytest.param({"x-max-priority": 5}, {"priority": 5}, id="a higher priority"),
        pytest.param({"x-max-priority": 5}, {"priority": 0}, id="a lower priority"),
    ],
)
def test_a_short_ttl_does_not_wait_for_a_message_with(channel, arguments, head):
    queue, dead = queue_and_dead_letters(channel, arguments)
    publish(channel, queue, b"before", **head)
    start = time.monotonic()
    publish(channel, queue, b"short", expiration="100", priority=2)
    publish(channel, queue, b"after", **head)
    _, properties, body = take(channel, dead)
    assert time.monotonic() - start >= 0.095
    assert (body, deaths(properties)) == (b"short", [(queue, "expired", 1)])
    assert properties.headers["x-death"][0]["original-expiration"] == "100"
    assert (message_count(channel, queue), drain(channel, queue)) == (2, [b"before", b"after"])


def test_one_queue_can_serve_many_delays(channel):
    queue, dead = queue_and_dead_letters(channel)
    for ttl in HOUR, 600, 300, 0:
        publish(channel, queue, str(ttl), expiration=str(ttl))
    assert [take(channel, dead)[2] for _ in range(3)] == [b"0", b"300", b"600"]


def test_of_a_mixture_each_message_either_expires_or_stays_in_order(channel):
    queue, dead = queue_and_dead_letters(channel)
    ttls = random.Random(1).choices([None, str(HOUR), "0", "5", "20", "60"], k=1000)
    for number, ttl in enumerate(ttls):
        publish(channel, queue, str(number), expiration=ttl)
    lasting = [number for number, ttl in enumerate(ttls) if ttl in (None, str(HOUR))]
    expired = Inbox(channel, dead, auto_ack=True).wait_for(len(ttls) - len(lasting))
    assert sorted([*map(int, expired), *lasting]) == list(range(len(ttls)))
    assert message_count(channel, queue) == len(lasting)
    assert list(map(int, Inbox(channel, queue).wait_for(len(lasting)))) == lasting


def test_it_needs_no_dead_letter_exchange_and_the_counts_agree(channel):
    queue = temporary_queue(channel)
    for ttl in None, "10", None, "10":
        publish(channel, queue, b"", expiration=ttl)
    wait_for_count(channel, queue, 2)
    assert take(channel, queue)[0].message_count == 1
    assert channel.queue_purge(queue).method.message_count == 1


@pytest.mark.parametrize("limit", [{"x-max-length": 2}, {"x-max-length-bytes": 2}], ids=str)
@pytest.mark.parametrize("overflow", ["drop-head", "reject-publish"])
def test_an_expired_message_makes_room(channel, limit, overflow):
    queue, dead = queue_and_dead_letters(channel, limit | {"x-overflow": overflow})
    channel.confirm_delivery()
    publish(channel, queue, b"a")
    publish(channel, queue, b"b", expiration="10")
    take(channel, dead)
    assert outcome(channel, queue, b"c") == "acked"
    assert drain(channel, queue) == [b"a", b"c"]


def test_a_requeued_message_keeps_its_deadline(channel):
    queue, dead = queue_and_dead_letters(channel)
    inbox = Inbox(channel, queue)
    publish(channel, queue, b"head")
    publish(channel, queue, b"overdue", expiration="10")
    publish(channel, queue, b"due later", expiration="300")
    inbox.wait_for(3)
    channel.basic_cancel(inbox.tag)
    outwait(channel, 20)
    channel.basic_nack(3, multiple=True)
    assert sorted(take(channel, dead)[2] for _ in range(2)) == [b"due later", b"overdue"]
    assert (drain(channel, queue), drain(channel, dead)) == ([b"head"], [])


@pytest.mark.parametrize("leaving", ["get", "unacked", "purge", "delete"])
def test_a_message_that_has_left_does_not_expire(channel, leaving):
    queue, dead = queue_and_dead_letters(channel)
    publish(channel, queue, b"head")
    publish(channel, queue, b"behind", expiration="300")
    if leaving in ("get", "unacked"):
        for _ in range(2):
            take(channel, queue, auto_ack=leaving == "get")
    else:
        getattr(channel, f"queue_{leaving}")(queue)
    outwait(channel, 320)
    assert drain(channel, dead) == []


def test_a_quorum_queue_does_the_same(channel):
    dead = temporary_queue(channel)
    queue = shared_queue(channel, dead_letters_to(dead) | {"x-queue-type": "quorum"}, durable=True)
    publish(channel, queue, b"head")
    publish(channel, queue, b"short", expiration="10")
    assert take(channel, dead)[2] == b"short"
    assert channel.queue_delete(queue).method.message_count == 1
