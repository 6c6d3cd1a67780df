"""Queues with `x-max-priority`."""

import random

import pytest

from tests.support.amqp import Inbox, drain, publish, take, temporary_queue, wait_for_count
from tests.support.topology import dead_letters_to, deaths, outcome, queue_and_dead_letters

LEVELS = {"x-max-priority": 5}


def publish_ranked(channel, queue, **priorities):
    """Each keyword is a body, and its value that message's priority."""
    for body, priority in priorities.items():
        publish(channel, queue, body, priority=priority)


@pytest.mark.parametrize("maximum", [1, 5, 255])
def test_higher_first_and_in_arrival_order_within_a_level(channel, maximum):
    queue = temporary_queue(channel, {"x-max-priority": maximum})
    priorities = random.Random(maximum).choices([None, 0, 1, 2, 5, 6, 254, 255], k=100)
    for number, priority in enumerate(priorities):
        publish(channel, queue, str(number), priority=priority)
    wait_for_count(channel, queue, 100)
    inbox = Inbox(channel, queue, auto_ack=True)
    order = sorted(range(100), key=lambda n: -min(priorities[n] or 0, maximum))
    assert [int(body) for body in inbox.wait_for(100)] == order
    assert [p.priority for _, p, _ in inbox.deliveries] == [priorities[n] for n in order]


@pytest.mark.parametrize("arguments", [{}, {"x-max-priority": 0}], ids=str)
def test_a_queue_without_levels_ignores_priority(channel, arguments):
    queue = temporary_queue(channel, arguments)
    publish_ranked(channel, queue, low=1, high=9)
    assert drain(channel, queue) == [b"low", b"high"]


def test_a_newcomer_overtakes_what_is_not_yet_delivered(channel):
    queue = temporary_queue(channel, LEVELS)
    channel.basic_qos(prefetch_count=1)
    channel.confirm_delivery()
    inbox = Inbox(channel, queue)
    publish_ranked(channel, queue, first=1, waiting=1, urgent=5)
    for tag in 1, 2:
        inbox.wait_for(tag)
        channel.basic_ack(tag)
    assert inbox.wait_for(3) == [b"first", b"urgent", b"waiting"]


def test_a_requeued_message_returns_to_its_place_in_its_own_level(channel):
    queue = temporary_queue(channel, LEVELS)
    publish_ranked(channel, queue, a=1, b=1, c=1, d=3)
    for _ in range(3):
        take(channel, queue, auto_ack=False)
    publish_ranked(channel, queue, e=5, f=3, g=2)
    for tag in 3, 1, 2:
        channel.basic_nack(tag)
    assert b"".join(drain(channel, queue)) == b"edfgabc"


def test_counts_and_purge_cover_all_levels(channel):
    queue = temporary_queue(channel, LEVELS)
    publish_ranked(channel, queue, a=0, b=2, c=4, d=5)
    assert take(channel, queue, auto_ack=False)[0].message_count == 3
    assert channel.queue_purge(queue).method.message_count == 3
    channel.basic_nack(1)
    assert drain(channel, queue) == [b"d"]


def test_drop_head_drops_the_highest_priority(channel):
    queue, dead = queue_and_dead_letters(channel, LEVELS | {"x-max-length": 2})
    publish_ranked(channel, queue, low=1, high=5, later=1, middle=3)
    assert drain(channel, queue) == [b"low", b"later"]
    assert [take(channel, dead)[2] for _ in range(2)] == [b"high", b"middle"]


def test_reject_publish_makes_no_room_for_a_higher_priority(channel):
    queue = temporary_queue(channel, LEVELS | {"x-max-length": 1, "x-overflow": "reject-publish"})
    channel.confirm_delivery()
    assert [outcome(channel, queue, priority=p) for p in (0, 5)] == ["acked", "nacked"]


def test_a_queue_ttl_empties_every_level(channel):
    queue, dead = queue_and_dead_letters(channel, LEVELS | {"x-message-ttl": 30})
    publish_ranked(channel, queue, a=0, b=5, c=3)
    letters = [take(channel, dead)[1] for _ in range(3)]
    assert sorted(letter.priority for letter in letters) == [0, 3, 5]
    assert [deaths(letter) for letter in letters] == [[(queue, "expired", 1)]] * 3


def test_dead_letters_are_ranked_by_the_queue_they_enter(channel):
    dead = temporary_queue(channel, LEVELS)
    queue = temporary_queue(channel, dead_letters_to(dead) | {"x-message-ttl": 0})
    publish_ranked(channel, queue, low=1, high=4)
    wait_for_count(channel, dead, 2)
    assert drain(channel, dead) == [b"high", b"low"]
