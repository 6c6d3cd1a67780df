"""Time to live, set on the queue or on the message."""

import time

import pytest

from tests.support.amqp import Inbox, drain, publish, take, wait_for_count
from tests.support.topology import HOUR

# So that a count of zero cannot mean "not there yet".
pytestmark = pytest.mark.usefixtures("confirming")

TEN_YEARS_MS = 315_360_000_000


@pytest.fixture
def elapse(connect, declare):
    """Waits until the broker's own clock has moved on by so many milliseconds."""
    channel, timer = connect().channel(), declare.queue()
    channel.confirm_delivery()

    def elapse(milliseconds):
        publish(channel, timer, b"", expiration=str(milliseconds))
        wait_for_count(channel, timer, 0)

    return elapse


@pytest.mark.parametrize("durable", [False, True], ids=["transient", "durable"])
@pytest.mark.parametrize(
    ("queue_ttl", "expiration"),
    [(150, None), (None, "150"), (150, str(HOUR)), (HOUR, "150")],
    ids=["queue", "message", "queue shorter", "message shorter"],
)
def test_message_expires_unprompted_and_not_early(channel, declare, queue_ttl, expiration, durable):
    queue = declare.queue({"x-message-ttl": queue_ttl} if queue_ttl else None, durable=durable)
    began = time.monotonic()
    publish(channel, queue, b"a", b"b", expiration=expiration, delivery_mode=2)
    wait_for_count(channel, queue, 0)
    assert time.monotonic() - began > 0.14
    assert drain(channel, queue) == []


@pytest.mark.parametrize("expiration", [str(TEN_YEARS_MS), str(2**32 + 1), "+600000", "0600000"])
def test_long_lived_message_is_delivered(channel, declare, elapse, expiration):
    queue = declare.queue({"x-message-ttl": TEN_YEARS_MS})
    publish(channel, queue, b"body", expiration=expiration)
    elapse(10)
    assert int(take(channel, queue)[1].expiration) == int(expiration)


def test_messages_expire_one_after_another_up_to_a_live_one(channel, queue):
    for expiration in ("30", "60", "90", None):
        publish(channel, queue, str(expiration).encode(), expiration=expiration)
    wait_for_count(channel, queue, 1)
    assert drain(channel, queue) == [b"None"]


@pytest.mark.parametrize("way", ["get", "consume"])
def test_stale_message_behind_the_head_is_not_delivered(channel, queue, elapse, way):
    publish(channel, queue, b"head")
    publish(channel, queue, b"stale", expiration="10")
    publish(channel, queue, b"tail")
    elapse(30)
    received = drain(channel, queue) if way == "get" else Inbox(channel, queue).wait_for(2)
    assert received == [b"head", b"tail"]


def test_short_ttl_takes_effect_when_the_long_one_before_it_is_taken(channel, queue):
    publish(channel, queue, b"long", expiration=str(HOUR))
    publish(channel, queue, b"short", expiration="100")
    assert take(channel, queue)[2] == b"long"
    wait_for_count(channel, queue, 0)


@pytest.mark.parametrize("on", ["queue", "message"])
def test_ttl_zero_reaches_only_a_consumer_with_room(raw, declare, elapse, on):
    queue = declare.queue({"x-message-ttl": 0} if on == "queue" else None)
    properties = {"expiration": "0"} if on == "message" else {}
    raw.publish(queue, b"no consumer", **properties)
    assert raw.get(queue) is None
    raw.call("basic.qos", prefetch_count=2)
    raw.call("basic.consume", queue=queue)
    for body in (b"room", b"room", b"full"):
        raw.publish(queue, body, **properties)
    assert [raw.expect("basic.deliver").body for _ in range(2)] == [b"room", b"room"]
    elapse(10)
    assert raw.get(queue) is None


def test_held_message_does_not_expire_until_it_is_requeued(raw, declare, elapse):
    dead = declare.queue()
    queue = declare.queue(
        {"x-message-ttl": 50, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead}
    )
    raw.call("basic.consume", queue=queue, consumer_tag="t")
    for body in (b"acked", b"requeued"):
        raw.publish(queue, body)
        raw.expect("basic.deliver")
    elapse(80)
    assert raw.get(dead) is None
    raw.call("basic.cancel", consumer_tag="t")
    raw.send("basic.ack", delivery_tag=1)
    # The requeue does not restart its time.
    raw.send("basic.reject", delivery_tag=2, requeue=True)
    assert raw.get(queue) is None
    raw.call("basic.consume", queue=dead)
    assert raw.expect("basic.deliver").body == b"requeued"


def test_each_copy_has_its_own_queues_ttl(channel, declare):
    exchange = declare.exchange("fanout")
    brief, lasting = declare.queue({"x-message-ttl": 20}), declare.queue()
    for queue in (brief, lasting):
        channel.queue_bind(queue, exchange)
    publish(channel, "", b"body", exchange=exchange)
    wait_for_count(channel, brief, 0)
    assert drain(channel, lasting) == [b"body"]
