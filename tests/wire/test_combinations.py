"""Features that meet: each test crosses at least two."""

import pytest

from tests.support.amqp import (
    Inbox,
    drain,
    exists,
    publish,
    take,
    temporary_queue,
    wait_for_count,
)
from tests.support.topology import (
    all_received,
    bound_queue,
    dead_letters_to,
    deaths,
    new_exchange,
    outcome,
    outwait,
    queue_and_dead_letters,
    round_trip,
    shared_queue,
)
from tests.support.waiting import wait_until


@pytest.mark.parametrize("levels", [{}, {"x-max-priority": 5}], ids=["plain", "priority"])
def test_a_message_held_past_its_ttl_expires_only_when_requeued(channel, levels):
    queue, dead = queue_and_dead_letters(channel, levels)
    inbox = Inbox(channel, queue)
    publish(channel, queue, b"acked", b"requeued", priority=5, expiration="30")
    publish(channel, queue, b"lasting", priority=1)
    inbox.wait_for(3)
    outwait(channel.connection.channel(), 40)
    assert drain(channel, dead) == []
    channel.basic_ack(1)
    channel.basic_nack(3, multiple=True)
    assert all_received(inbox, 4)[3:] == [b"lasting"]
    _, properties, body = take(channel, dead)
    assert (body, deaths(properties)) == (b"requeued", [(queue, "expired", 1)])


@pytest.mark.parametrize("settle", ["ack", "nack", "reject", "recover", "commit"])
def test_settling_after_the_queue_was_deleted_touches_nothing(channel, unique, settle):
    queue, dead = unique(), temporary_queue(channel)
    channel.queue_declare(queue, exclusive=True, arguments=dead_letters_to(dead))
    publish(channel, queue, b"old")
    take(channel, queue, auto_ack=False)
    assert channel.queue_delete(queue).method.message_count == 0
    channel.queue_declare(queue, exclusive=True, arguments=dead_letters_to(dead))
    other = channel.connection.channel()
    publish(other, queue, b"new")
    take(other, queue, auto_ack=False)
    if settle == "commit":
        channel.tx_select()
        channel.basic_ack(1)
        channel.tx_commit()
    elif settle == "recover":
        channel.basic_recover(requeue=True)
    else:
        options = {"requeue": False} if settle == "reject" else {}
        getattr(channel, f"basic_{settle}")(1, **options)
    assert (drain(channel, queue), drain(channel, dead)) == ([], [])
    other.close()
    assert take(channel, queue)[2] == b"new"


def test_a_deleted_queues_deliveries_hold_global_prefetch_until_acked(raw):
    raw.call("basic.qos", prefetch_count=1, global_=True)
    first, second = (raw.call("queue.declare", exclusive=True).queue for _ in range(2))
    raw.call("basic.consume", queue=first)
    raw.publish(first)
    raw.expect("basic.deliver")
    raw.send("queue.delete", queue=first, nowait=True)
    raw.expect("basic.cancel")
    raw.publish(second, b"waiting")
    raw.call("basic.consume", queue=second)
    raw.call("exchange.declare", exchange="amq.direct", passive=True)
    raw.send("basic.ack", delivery_tag=1)
    assert raw.expect("basic.deliver").body == b"waiting"


def test_one_multiple_nack_dead_letters_each_message_by_its_own_queue(channel):
    pairs = [queue_and_dead_letters(channel) for _ in range(2)]
    for number in range(6):
        queue = pairs[number % 2][0]
        publish(channel, queue, str(number))
        take(channel, queue, auto_ack=False)
    channel.basic_nack(0, multiple=True, requeue=False)
    for (_, dead), expected in zip(pairs, [b"024", b"135"], strict=True):
        assert b"".join(take(channel, dead)[2] for _ in range(3)) == expected


def test_a_shared_message_dies_separately_in_each_queue(channel):
    exchange, dead = new_exchange(channel, "fanout"), temporary_queue(channel)
    dying = [
        bound_queue(channel, exchange, "", dead_letters_to(dead) | arguments)
        for arguments in ({"x-message-ttl": 0}, {"x-max-length": 0})
    ]
    lasting = bound_queue(channel, exchange)
    publish(channel, "k", b"a", exchange=exchange, headers={"n": 1}, expiration="3600000")
    histories = [deaths(take(channel, dead)[1]) for _ in dying]
    assert sorted(histories) == sorted([[(dying[0], "expired", 1)], [(dying[1], "maxlen", 1)]])
    method, properties, _ = take(channel, lasting)
    assert (method.routing_key, properties.headers) == ("k", {"n": 1})
    assert properties.expiration == "3600000"


def test_a_dead_letter_that_a_full_queue_rejects_is_lost_without_a_nack(channel):
    full = temporary_queue(channel, {"x-max-length": 0, "x-overflow": "reject-publish"})
    queue = temporary_queue(channel, dead_letters_to(full) | {"x-message-ttl": 0})
    channel.confirm_delivery()
    assert outcome(channel, queue) == "acked"
    assert (drain(channel, queue), drain(channel, full)) == ([], [])


def test_a_dead_letter_can_push_another_over_a_limit(channel):
    middle, end = queue_and_dead_letters(channel, {"x-max-length": 1})
    front = temporary_queue(channel, dead_letters_to(middle) | {"x-message-ttl": 0})
    publish(channel, front, b"a", b"b")
    _, properties, body = take(channel, end)
    assert (body, deaths(properties)) == (b"a", [(middle, "maxlen", 1), (front, "expired", 1)])
    assert drain(channel, middle) == [b"b"]


def test_a_transaction_overflows_and_ranks_as_if_published_at_commit(channel):
    queue, dead = queue_and_dead_letters(channel, {"x-max-priority": 3, "x-max-length": 2})
    channel.tx_select()
    for body, priority in (b"a", 3), (b"b", 1), (b"c", 2):
        publish(channel, queue, body, priority=priority)
    channel.tx_commit()
    assert (drain(channel, queue), take(channel, dead)[2]) == ([b"c", b"b"], b"a")


def test_a_transactional_move_between_queues_can_be_retried(channel):
    source, target = temporary_queue(channel), temporary_queue(channel)
    publish(channel, source, b"a")
    channel.tx_select()
    method, _, body = take(channel, source, auto_ack=False)
    for end in channel.tx_rollback, channel.tx_commit:
        publish(channel, target, body)
        channel.basic_ack(method.delivery_tag)
        end()
    channel.basic_recover(requeue=True)
    assert (drain(channel, source), drain(channel, target)) == ([], [b"a"])


def test_a_ttl_of_zero_finds_the_one_consumer_with_room(channel):
    queue, dead = queue_and_dead_letters(channel, {"x-message-ttl": 0})
    channel.basic_qos(prefetch_count=1)
    low, high = (Inbox(channel, queue, arguments={"x-priority": rank}) for rank in (0, 1))
    publish(channel, queue, b"a", b"b", b"c")
    assert (high.wait_for(1), low.wait_for(1), take(channel, dead)[2]) == ([b"a"], [b"b"], b"c")


def test_a_ttl_of_zero_does_not_reach_a_standby(channel):
    arguments = {"x-message-ttl": 0, "x-single-active-consumer": True}
    queue, dead = queue_and_dead_letters(channel, arguments)
    channel.basic_qos(prefetch_count=1)
    active, standby = Inbox(channel, queue), Inbox(channel, queue)
    publish(channel, queue, b"a", b"b")
    assert take(channel, dead)[2] == b"b"
    assert (active.wait_for(1), all_received(standby)) == ([b"a"], [])


def test_purge_neither_dead_letters_nor_takes_unacked_messages(channel):
    queue, dead = queue_and_dead_letters(channel)
    publish(channel, queue, b"held", b"purged")
    take(channel, queue, auto_ack=False)
    assert channel.queue_purge(queue).method.message_count == 1
    channel.basic_reject(1, requeue=False)
    assert (take(channel, dead)[2], drain(channel, dead)) == (b"held", [])


def test_an_auto_delete_queue_outlives_its_active_consumer_while_a_standby_waits(channel):
    queue = shared_queue(channel, {"x-single-active-consumer": True}, auto_delete=True)
    active, standby = Inbox(channel, queue), Inbox(channel, queue)
    channel.basic_cancel(active.tag)
    publish(channel, queue, b"a")
    assert standby.wait_for(1) == [b"a"]
    channel.basic_cancel(standby.tag)
    wait_until(lambda: not exists(channel.connection, queue))
    channel.basic_ack(1)
    round_trip(channel)


def test_a_closing_channel_requeues_past_a_limit_into_dead_letters(channel):
    queue, dead = queue_and_dead_letters(channel, {"x-max-length": 1})
    holder = channel.connection.channel()
    inbox = Inbox(holder, queue)
    publish(channel, queue, b"a", b"b", b"c")
    inbox.wait_for(3)
    holder.close()
    wait_for_count(channel, dead, 2)
    assert (drain(channel, dead), drain(channel, queue)) == ([b"a", b"b"], [b"c"])
