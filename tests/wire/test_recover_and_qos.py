"""basic.recover, and prefetch limits shared by a channel."""

import pytest

from tests.support.amqp import Inbox, drain, publish, take, temporary_queue
from tests.support.topology import all_received


def filled_queue(channel, count=8):
    queue = temporary_queue(channel)
    publish(channel, queue, *(b"%d" % n for n in range(count)))
    return queue


def test_recover_returns_messages_to_their_places(channel):
    queue = filled_queue(channel, 4)
    for _ in range(3):
        take(channel, queue, auto_ack=False)
    channel.basic_ack(2)
    channel.basic_recover(requeue=True)
    again = [take(channel, queue) for _ in range(3)]
    assert [(body, method.redelivered, method.delivery_tag) for method, _, body in again] == [
        (b"0", True, 4),
        (b"2", True, 5),
        (b"3", False, 6),
    ]


def test_recover_covers_every_queue_but_only_its_own_channel(channel):
    first, second = filled_queue(channel, 2), filled_queue(channel, 1)
    take(channel.connection.channel(), first, auto_ack=False)
    take(channel, first, auto_ack=False)
    take(channel, second, auto_ack=False)
    channel.basic_recover(requeue=True)
    assert (drain(channel, first), drain(channel, second)) == ([b"1"], [b"0"])


@pytest.mark.parametrize("global_qos", [False, True])
def test_recover_frees_prefetch(channel, global_qos):
    channel.basic_qos(prefetch_count=2, global_qos=global_qos)
    inbox = Inbox(channel, filled_queue(channel))
    inbox.wait_for(2)
    channel.basic_recover(requeue=True)
    assert all_received(inbox, 4) == [b"0", b"1", b"0", b"1"]


def test_a_recovered_tag_is_unknown(raw):
    queue = raw.call("queue.declare", exclusive=True).queue
    raw.publish(queue)
    raw.get(queue, no_ack=False)
    raw.call("basic.recover", requeue=True)
    raw.send("basic.ack", delivery_tag=1)
    raw.expect_close("channel", 406, "unknown delivery tag 1", "basic.ack")


def test_recover_async_requeues_without_a_reply(raw):
    queue = raw.call("queue.declare", exclusive=True).queue
    raw.publish(queue)
    raw.get(queue, no_ack=False)
    raw.send("basic.recover-async", requeue=True)
    assert raw.get(queue).redelivered


@pytest.mark.parametrize("method", ["basic.recover", "basic.recover-async"])
def test_recover_without_requeue_is_not_implemented(raw, method):
    raw.send(method, requeue=False)
    raw.expect_close("connection", 540, "requeue=false", method)


def test_a_global_limit_is_shared_across_queues(channel):
    channel.basic_qos(prefetch_count=3, global_qos=True)
    first = Inbox(channel, filled_queue(channel, 2))
    first.wait_for(2)
    second = Inbox(channel, filled_queue(channel))
    assert all_received(second, 1) == [b"0"]
    channel.basic_ack(1)
    assert all_received(second, 2) == [b"0", b"1"]


def test_a_global_limit_belongs_to_one_channel(channel):
    channel.basic_qos(prefetch_count=1, global_qos=True)
    queue = filled_queue(channel, 4)
    assert all_received(Inbox(channel, queue), 1) == [b"0"]
    assert Inbox(channel.connection.channel(), queue).wait_for(3) == [b"1", b"2", b"3"]


@pytest.mark.parametrize(("limit", "delivered"), [(3, 3), (0, 8)])
def test_raising_a_global_limit_resumes_delivery(channel, limit, delivered):
    channel.basic_qos(prefetch_count=1, global_qos=True)
    inbox = Inbox(channel, filled_queue(channel))
    inbox.wait_for(1)
    channel.basic_qos(prefetch_count=limit, global_qos=True)
    assert len(all_received(inbox, delivered)) == delivered


def test_a_lowered_global_limit_holds_until_enough_is_acked(channel):
    channel.basic_qos(prefetch_count=3, global_qos=True)
    inbox = Inbox(channel, filled_queue(channel))
    inbox.wait_for(3)
    channel.basic_qos(prefetch_count=1, global_qos=True)
    channel.basic_ack(2, multiple=True)
    assert len(all_received(inbox)) == 3
    channel.basic_ack(3)
    assert len(all_received(inbox, 4)) == 4


@pytest.mark.parametrize(("global_qos", "delivered"), [(True, 2), (False, 5)])
def test_only_a_global_limit_reaches_a_running_consumer(channel, global_qos, delivered):
    queue = filled_queue(channel, 1)
    inbox = Inbox(channel, queue)
    inbox.wait_for(1)
    channel.basic_qos(prefetch_count=2, global_qos=global_qos)
    publish(channel, queue, b"a", b"b", b"c", b"d")
    assert len(all_received(inbox, delivered)) == delivered


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        pytest.param([(2, False), (3, True)], (2, 1), id="both limits hold"),
        pytest.param([(3, True), (2, False)], (2, 2), id="a later consumer limit replaces it"),
        pytest.param([(3, True), (0, False)], (8, 0), id="even a limit of none"),
    ],
)
def test_a_global_limit_with_a_consumer_limit(channel, settings, shares):
    queue = filled_queue(channel)
    for count, global_qos in settings:
        channel.basic_qos(prefetch_count=count, global_qos=global_qos)
    assert tuple(len(all_received(Inbox(channel, queue), n)) for n in shares) == shares


def test_get_is_outside_a_global_limit(channel):
    channel.basic_qos(prefetch_count=2, global_qos=True)
    queue = filled_queue(channel)
    take(channel, queue, auto_ack=False)
    inbox = Inbox(channel, queue)
    assert all_received(inbox, 2) == [b"1", b"2"]
    channel.basic_ack(1)
    assert all_received(inbox) == [b"1", b"2"]
    assert take(channel, queue, auto_ack=False)[2] == b"3"


def test_a_cancelled_consumers_messages_still_count_globally(channel):
    channel.basic_qos(prefetch_count=1, global_qos=True)
    queue = filled_queue(channel)
    first = Inbox(channel, queue)
    first.wait_for(1)
    channel.basic_cancel(first.tag)
    second = Inbox(channel, queue)
    assert all_received(second) == []
    channel.basic_ack(1)
    assert all_received(second, 1) == [b"1"]


def test_a_full_global_prefetch_holds_back_a_consumer_that_does_not_acknowledge(channel):
    acked, unacked = temporary_queue(channel), temporary_queue(channel)
    channel.basic_qos(prefetch_count=1, global_qos=True)
    holder, free = Inbox(channel, acked), Inbox(channel, unacked, auto_ack=True)
    publish(channel, acked, b"fills it")
    holder.wait_for(1)
    publish(channel, unacked, b"a", b"b")
    assert all_received(free) == []
    channel.basic_ack(1)
    assert free.wait_for(2) == [b"a", b"b"]
