"""`x-max-length`, `x-max-length-bytes` and the three overflow modes."""

import pytest

from tests.support.amqp import Inbox, drain, publish, take, temporary_queue, wait_for_count
from tests.support.topology import (
    all_received,
    bound_queue,
    deaths,
    new_exchange,
    outcome,
    queue_and_dead_letters,
)

pytestmark = pytest.mark.usefixtures("confirming")

REJECT = {"x-overflow": "reject-publish"}


def accepted(channel, queue, *bodies):
    """Publish each body, and return those that were not nacked."""
    return [body for body in bodies if outcome(channel, queue, body) != "nacked"]


@pytest.mark.parametrize("limit", [{"x-max-length": 2}, {"x-max-length-bytes": 2}], ids=str)
@pytest.mark.parametrize(
    ("overflow", "acked", "kept", "dead_lettered"),
    [
        (None, b"abcd", b"cd", b"ab"),
        ("drop-head", b"abcd", b"cd", b"ab"),
        ("reject-publish", b"ab", b"ab", b""),
        ("reject-publish-dlx", b"ab", b"ab", b"cd"),
    ],
)
def test_overflow_modes(channel, limit, overflow, acked, kept, dead_lettered):
    mode = {"x-overflow": overflow} if overflow else {}
    queue, dead = queue_and_dead_letters(channel, limit | mode)
    assert b"".join(accepted(channel, queue, b"a", b"b", b"c", b"d")) == acked
    assert b"".join(drain(channel, queue)) == kept
    letters = [take(channel, dead) for _ in dead_lettered]
    assert b"".join(body for _, _, body in letters) == dead_lettered
    assert all(deaths(properties) == [(queue, "maxlen", 1)] for _, properties, _ in letters)
    assert drain(channel, dead) == []


def test_one_large_message_evicts_as_many_as_it_must(channel):
    queue = temporary_queue(channel, {"x-max-length-bytes": 6})
    publish(channel, queue, b"aa", b"bb", b"cc", b"dddd")
    assert drain(channel, queue) == [b"cc", b"dddd"]


def test_an_oversize_message_evicts_everything_and_itself(channel):
    queue, dead = queue_and_dead_letters(channel, {"x-max-length-bytes": 3})
    publish(channel, queue, b"a", b"bbbb")
    assert drain(channel, queue) == []
    assert [take(channel, dead)[2] for _ in range(2)] == [b"a", b"bbbb"]


def test_only_bodies_count_as_bytes(channel):
    queue = temporary_queue(channel, {"x-max-length-bytes": 2})
    publish(channel, queue, b"a", b"", b"b", headers={"padding": "x" * 1000})
    assert drain(channel, queue) == [b"a", b"", b"b"]


def test_reject_publish_takes_whatever_still_fits(channel):
    queue = temporary_queue(channel, REJECT | {"x-max-length-bytes": 5})
    bodies = b"123456", b"123", b"456", b"45", b"", b"6"
    assert accepted(channel, queue, *bodies) == drain(channel, queue) == [b"123", b"45", b""]


def test_whichever_limit_is_reached_first_applies(channel):
    queue = temporary_queue(channel, {"x-max-length": 2, "x-max-length-bytes": 5})
    publish(channel, queue, b"a", b"b", b"c")
    assert drain(channel, queue) == [b"b", b"c"]
    publish(channel, queue, b"aaa", b"bbb")
    assert drain(channel, queue) == [b"bbb"]


@pytest.mark.parametrize("limit", [{"x-max-length": 1}, {"x-max-length-bytes": 1}], ids=str)
@pytest.mark.parametrize("leaving", ["auto-ack", "unacked", "purge", "expiry"])
def test_a_message_that_is_no_longer_ready_makes_room(channel, limit, leaving):
    queue = temporary_queue(channel, REJECT | limit)
    publish(channel, queue, b"a", expiration="20" if leaving == "expiry" else None)
    if leaving == "purge":
        channel.queue_purge(queue)
    elif leaving != "expiry":
        take(channel, queue, auto_ack=leaving == "auto-ack")
    wait_for_count(channel, queue, 0)
    assert accepted(channel, queue, b"b", b"c") == [b"b"]


@pytest.mark.parametrize("limit", [{"x-max-length": 2}, {"x-max-length-bytes": 2}], ids=str)
@pytest.mark.parametrize(
    ("overflow", "kept"),
    [("drop-head", b"bc"), ("reject-publish", b"abc"), ("reject-publish-dlx", b"abc")],
)
def test_a_requeue_into_a_full_queue(channel, limit, overflow, kept):
    queue = temporary_queue(channel, limit | {"x-overflow": overflow})
    publish(channel, queue, b"a")
    take(channel, queue, auto_ack=False)
    publish(channel, queue, b"b", b"c")
    channel.basic_nack(1)
    assert b"".join(drain(channel, queue)) == kept


def test_a_limit_of_zero_passes_only_what_a_consumer_can_take_now(channel):
    queue = temporary_queue(channel, {"x-max-length": 0})
    publish(channel, queue, b"no consumer")
    channel.basic_qos(prefetch_count=1)
    inbox = Inbox(channel, queue)
    publish(channel, queue, b"taken", b"consumer full")
    assert (all_received(inbox, 1), drain(channel, queue)) == ([b"taken"], [])


def test_a_limit_of_zero_spares_a_burst_that_a_consumer_can_take(channel):
    queue = temporary_queue(channel, {"x-max-length": 0})
    inbox = Inbox(channel, queue)
    bodies = [b"%d" % n for n in range(20)]
    publish(channel.connection.channel(), queue, *bodies)
    assert inbox.wait_for(20) == bodies


def test_a_limit_of_zero_rejects_even_with_a_consumer_waiting(channel):
    queue = temporary_queue(channel, REJECT | {"x-max-length": 0})
    inbox = Inbox(channel, queue)
    assert (accepted(channel, queue, b"a"), all_received(inbox)) == ([], [])


@pytest.mark.parametrize("overflow", ["drop-head", "reject-publish"])
def test_a_burst_does_not_overflow_a_queue_whose_consumer_has_room(channel, overflow):
    queue = temporary_queue(channel, {"x-max-length": 1, "x-overflow": overflow})
    inbox = Inbox(channel, queue)
    bodies = [b"%d" % n for n in range(200)]
    publish(channel.connection.channel(), queue, *bodies)
    assert inbox.wait_for(200) == bodies


def test_one_full_queue_nacks_a_message_that_the_others_keep(channel):
    exchange = new_exchange(channel, "fanout")
    full = bound_queue(channel, exchange, arguments=REJECT | {"x-max-length": 0})
    roomy = bound_queue(channel, exchange)
    assert outcome(channel, "", b"a", exchange) == "nacked"
    assert (drain(channel, full), drain(channel, roomy)) == ([], [b"a"])


def test_without_confirms_a_rejected_message_vanishes_silently(raw):
    arguments = REJECT | {"x-max-length": 1}
    queue = raw.call("queue.declare", exclusive=True, arguments=arguments).queue
    for body in b"a", b"b":
        raw.publish(queue, body, mandatory=True)
    assert (raw.get(queue).body, raw.get(queue)) == (b"a", None)


def test_pipelined_acks_and_nacks_each_cover_the_right_messages(raw, unique):
    full, roomy = unique(), unique()
    raw.call("queue.declare", queue=full, durable=True, arguments=REJECT | {"x-max-length": 0})
    raw.call("queue.declare", queue=roomy, durable=True)
    raw.call("confirm.select")
    targets = dict(enumerate([roomy, roomy, full, roomy, full, full] * 10, start=1))
    for queue in targets.values():
        raw.publish(queue, delivery_mode=2)
    while targets:
        confirm = raw.expect("basic.ack", "basic.nack")
        first = 1 if confirm.multiple else confirm.delivery_tag
        covered = {targets.pop(t) for t in range(first, confirm.delivery_tag + 1) if t in targets}
        assert covered == {roomy if confirm.name == "basic.ack" else full}
    assert [raw.call("queue.delete", queue=q).message_count for q in (full, roomy)] == [0, 30]
