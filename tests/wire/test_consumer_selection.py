"""Which consumer is served: exclusive, by priority, or the single active one."""

import pytest

from tests.support.amqp import (
    Inbox,
    channel_error,
    consumer_count,
    drain,
    message_count,
    publish,
    temporary_queue,
)
from tests.support.topology import all_received, named, round_trip, shared_queue

SINGLE = {"x-single-active-consumer": True}


def consumer(channel, queue, priority=None, prefetch=0, **options):
    """An inbox on a new channel of the same connection."""
    own = channel.connection.channel()
    own.basic_qos(prefetch_count=prefetch)
    arguments = None if priority is None else {"x-priority": priority}
    return Inbox(own, queue, arguments=arguments, **options)


@pytest.mark.parametrize(("first", "second"), [(True, False), (False, True), (True, True)])
def test_an_exclusive_consumer_is_alone(channel, connect, first, second):
    queue = shared_queue(channel, auto_delete=True)
    inbox = consumer(channel, queue, exclusive=first)
    with channel_error(403, f"{named('queue', queue)} in exclusive use"):
        Inbox(connect().channel(), queue, exclusive=second)
    publish(channel, queue, b"a")
    assert inbox.wait_for(1) == [b"a"]


@pytest.mark.parametrize("end", ["cancel", "close"])
def test_exclusive_use_ends_with_the_consumer(channel, end):
    queue = temporary_queue(channel)
    first = consumer(channel, queue, exclusive=True)
    if end == "cancel":
        first.channel.basic_cancel(first.tag)
    else:
        first.channel.close()
    consumer(channel, queue)
    consumer(channel, queue)
    assert consumer_count(channel, queue) == 2


def test_an_exclusive_consumer_does_not_bar_get(channel):
    queue = temporary_queue(channel)
    consumer(channel, queue, prefetch=1, exclusive=True)
    publish(channel, queue, b"a", b"b")
    assert drain(channel, queue) == [b"b"]


@pytest.mark.parametrize(("low", "high"), [(None, 1), (-1, None), (-7, -3), (5, 2**40)])
def test_the_higher_priority_gets_everything_while_it_has_room(channel, low, high):
    queue = temporary_queue(channel)
    lower, higher = consumer(channel, queue, low), consumer(channel, queue, high)
    publish(channel, queue, b"a", b"b", b"c")
    assert (higher.wait_for(3), all_received(lower)) == ([b"a", b"b", b"c"], [])


def test_lower_priorities_take_the_overflow_in_rank_order(channel):
    queue = temporary_queue(channel)
    low, high, middle = (consumer(channel, queue, rank, prefetch=1) for rank in (1, 3, 2))
    publish(channel, queue, b"a", b"b", b"c")
    assert [inbox.wait_for(1) for inbox in (high, middle, low)] == [[b"a"], [b"b"], [b"c"]]
    for inbox in low, high:
        inbox.channel.basic_ack(1)
        round_trip(inbox.channel)
    publish(channel, queue, b"d")
    assert high.wait_for(2) == [b"a", b"d"]


def test_equal_priorities_take_turns(channel):
    queue = temporary_queue(channel)
    first, low, second = (consumer(channel, queue, rank) for rank in (5, 1, 5))
    publish(channel, queue, b"a", b"b", b"c", b"d")
    assert (first.wait_for(2), second.wait_for(2)) == ([b"a", b"c"], [b"b", b"d"])
    assert all_received(low) == []


def test_a_lower_priority_inherits_from_a_lost_higher_one(channel):
    queue = temporary_queue(channel)
    low, high = consumer(channel, queue), consumer(channel, queue, 1)
    publish(channel, queue, b"a")
    high.wait_for(1)
    high.channel.close()
    publish(channel, queue, b"b")
    assert sorted(low.wait_for(2)) == [b"a", b"b"]


@pytest.mark.parametrize(("value", "kind"), [("1", "longstr"), (True, "bool")])
def test_a_priority_must_be_an_integer(channel, value, kind):
    queue = temporary_queue(channel)
    reason = f'"expected integer, got {kind}"'
    with channel_error(406, f"invalid arg 'x-priority' for {named('queue', queue)}: {reason}"):
        consumer(channel, queue, value)
    assert consumer_count(channel, queue) == 0


def test_unknown_consumer_arguments_are_ignored_but_stream_ones_are_not(channel):
    queue = temporary_queue(channel)
    Inbox(channel, queue, arguments={"x-note": 1, "x-cancel-on-ha-failover": True})
    with channel_error(406, f"invalid arg 'x-stream-offset' for {named('queue', queue)}..."):
        Inbox(channel, queue, arguments={"x-stream-offset": "first"})


def test_a_standby_gets_nothing_even_while_the_active_one_is_full(channel):
    queue = temporary_queue(channel, SINGLE)
    active, standby = consumer(channel, queue, prefetch=1), consumer(channel, queue)
    channel.confirm_delivery()
    publish(channel, queue, b"a", b"b", b"c")
    assert (all_received(active, 1), all_received(standby)) == ([b"a"], [])
    assert (message_count(channel, queue), consumer_count(channel, queue)) == (2, 2)
    assert drain(channel, queue) == [b"b", b"c"]


def test_the_successor_of_a_client_that_dies_starts_with_what_it_held(channel, raw):
    queue = shared_queue(channel, SINGLE, auto_delete=True)
    raw.call("basic.qos", prefetch_count=2)
    raw.call("basic.consume", queue=queue)
    successor, last = consumer(channel, queue), consumer(channel, queue)
    publish(channel, queue, b"a", b"b", b"c")
    assert [raw.expect("basic.deliver").body for _ in range(2)] == [b"a", b"b"]
    raw.close()
    assert successor.wait_for(3) == [b"a", b"b", b"c"]
    assert [method.redelivered for method, _, _ in successor.deliveries] == [True, True, False]
    assert all_received(last) == []


@pytest.mark.rabbitmq4("3.10 leaves the backlog waiting")
def test_a_cancelled_active_consumer_hands_over_at_once_and_keeps_what_it_holds(channel):
    queue = temporary_queue(channel, SINGLE)
    active, standby = consumer(channel, queue, prefetch=1), consumer(channel, queue)
    publish(channel, queue, b"a", b"b")
    active.wait_for(1)
    active.channel.basic_cancel(active.tag)
    assert all_received(standby, 1) == [b"b"]
    active.channel.basic_nack(1)
    assert standby.wait_for(2) == [b"b", b"a"]


def test_a_standby_can_leave_and_a_newcomer_can_start_over(channel):
    queue = temporary_queue(channel, SINGLE)
    active, standby = consumer(channel, queue, auto_ack=True), consumer(channel, queue)
    standby.channel.basic_cancel(standby.tag)
    publish(channel, queue, b"a")
    assert active.wait_for(1) == [b"a"]
    active.channel.close()
    publish(channel, queue, b"b")
    assert consumer(channel, queue).wait_for(1) == [b"b"]


def test_priority_picks_the_successor_but_does_not_unseat(channel):
    queue = temporary_queue(channel, SINGLE)
    active, low, high = (consumer(channel, queue, rank) for rank in (0, 0, 5))
    publish(channel, queue, b"a")
    assert active.wait_for(1) == [b"a"]
    active.channel.basic_cancel(active.tag)
    publish(channel, queue, b"b")
    assert (high.wait_for(1), all_received(low)) == ([b"b"], [])


def test_single_active_false_takes_turns(channel):
    queue = temporary_queue(channel, {"x-single-active-consumer": False})
    first, second = consumer(channel, queue), consumer(channel, queue)
    publish(channel, queue, b"a", b"b")
    assert (first.wait_for(1), second.wait_for(1)) == ([b"a"], [b"b"])


def test_a_single_active_queue_takes_no_exclusive_consumer(channel):
    queue = temporary_queue(channel, SINGLE)
    with channel_error(403, f"{named('queue', queue)} in exclusive use"):
        consumer(channel, queue, exclusive=True)


@pytest.mark.parametrize("arguments", [{}, SINGLE], ids=["plain", "single active"])
def test_deleting_the_queue_cancels_every_consumer_and_frees_its_tag(channel, raw, arguments):
    queue = shared_queue(channel, arguments)
    for tag in "ab":
        raw.call("basic.consume", queue=queue, consumer_tag=tag)
    channel.queue_delete(queue)
    cancels = [raw.expect("basic.cancel") for _ in range(2)]
    assert sorted((c.consumer_tag, c.nowait) for c in cancels) == [("a", True), ("b", True)]
    raw.call("queue.declare", exclusive=True)
    raw.call("basic.consume", consumer_tag="a")
