"""Consuming, getting, prefetch, acknowledging and redelivery."""

import pytest

from tests.support.amqp import (
    Inbox,
    consumer_count,
    drain,
    publish,
    wait_for_count,
)
from tests.support.raw import header_frame
from tests.support.waiting import wait_until


def fill(client, queue, letters, **properties):
    for letter in letters:
        client.publish(queue, letter.encode(), **properties)


def deliveries(client, count):
    return [client.expect("basic.deliver") for _ in range(count)]


def letters(messages):
    """The bodies as one string, in upper case where redelivered."""
    return "".join(m.body.decode().upper() if m.redelivered else m.body.decode() for m in messages)


def remaining(client, queue):
    return letters(iter(lambda: client.get(queue), None))


def hold(client, queue, count):
    """Get messages without acknowledging them."""
    return [client.get(queue, no_ack=False) for _ in range(count)]


def test_consumer_gets_the_backlog_and_then_new_messages(connect, channel, queue):
    bodies = [b"%d" % number for number in range(2000)]
    publish(channel, queue, *bodies[:1000])
    inbox = Inbox(connect().channel(), queue, auto_ack=True)
    publish(channel, queue, *bodies[1000:])
    assert inbox.wait_for(2000) == bodies
    assert [method.delivery_tag for method, _, _ in inbox.deliveries] == list(range(1, 2001))


def test_consume_ok_precedes_the_first_delivery(raw, queue):
    fill(raw, queue, "a")
    reply = raw.call("basic.consume", queue=queue, consumer_tag="étiquette")
    assert reply.consumer_tag == "étiquette"
    message = raw.expect("basic.deliver")
    assert (message.consumer_tag, message.delivery_tag) == ("étiquette", 1)
    assert (message.exchange, message.routing_key, message.redelivered) == ("", queue, False)


def test_generated_consumer_tags(raw, queue):
    tags = {raw.call("basic.consume", queue=queue).consumer_tag for _ in range(5)}
    assert len(tags) == 5
    assert all(tag.startswith("amq.ctag-") for tag in tags)


def test_consumer_tag_is_free_on_another_channel_and_after_a_cancel(raw, channel, queue):
    raw.call("channel.open", 2)
    raw.call("basic.consume", 1, queue=queue, consumer_tag="t")
    raw.call("basic.consume", 2, queue=queue, consumer_tag="t")
    raw.call("basic.cancel", consumer_tag="t")
    raw.call("basic.consume", 1, queue=queue, consumer_tag="t")
    assert consumer_count(channel, queue) == 2


def test_no_local_is_ignored(raw, queue):
    raw.call("basic.consume", queue=queue, no_local=True)
    fill(raw, queue, "a")
    assert letters(deliveries(raw, 1)) == "a"


def test_get_reports_what_is_left(raw, queue):
    assert raw.get(queue) is None
    fill(raw, queue, "abc")
    assert [(m.body, m.message_count) for m in hold(raw, queue, 3)] == [
        (b"a", 2),
        (b"b", 1),
        (b"c", 0),
    ]
    assert raw.get(queue) is None


def test_delivery_tags_count_per_channel_over_all_queues_and_modes(raw, declare):
    first, second = declare.queue(), declare.queue()
    fill(raw, first, "abc")
    fill(raw, second, "d")
    tags = [raw.get(first).delivery_tag, raw.get(first, no_ack=False).delivery_tag]
    raw.call("basic.consume", queue=second, no_ack=True)
    assert [*tags, raw.expect("basic.deliver").delivery_tag] == [1, 2, 3]
    raw.call("channel.open", 2)
    assert raw.get(first, 2).delivery_tag == 1


@pytest.mark.parametrize("auto_ack", [False, True])
def test_round_robin(connect, channel, queue, auto_ack):
    inboxes = [Inbox(connect().channel(), queue, auto_ack=auto_ack) for _ in range(3)]
    publish(channel, queue, *(bytes([number]) for number in range(30)))
    shares = [b"".join(inbox.wait_for(10)) for inbox in inboxes]
    assert shares == [bytes(range(first, 30, 3)) for first in range(3)]


def test_prefetch_of_one_passes_over_a_busy_worker(dial, queue):
    busy, quick = dial().login(), dial().login()
    for worker in (busy, quick):
        worker.call("basic.qos", prefetch_count=1)
        worker.call("basic.consume", queue=queue)
    fill(quick, queue, "abcde")
    for letter in "bcde":
        message = quick.expect("basic.deliver")
        assert letters([message]) == letter
        quick.send("basic.ack", delivery_tag=message.delivery_tag)
    assert letters(deliveries(busy, 1)) == "a"


@pytest.mark.parametrize("settle", ["basic.ack", "basic.nack", "basic.reject"])
def test_settling_frees_one_place_in_the_prefetch_window(raw, queue, settle):
    fill(raw, queue, "abcde")
    raw.call("basic.qos", prefetch_count=2)
    raw.call("basic.consume", queue=queue)
    assert letters(deliveries(raw, 2)) == "ab"
    raw.send(settle, delivery_tag=2)
    assert letters(deliveries(raw, 1)) == "c"
    # Gets are exempt from prefetch.
    assert letters(hold(raw, queue, 2)) == "de"


def test_prefetch_is_per_consumer_and_fixed_when_it_starts(raw, queue):
    fill(raw, queue, "abcde")
    raw.call("basic.qos", prefetch_count=1)
    raw.call("basic.consume", queue=queue, consumer_tag="narrow")
    assert deliveries(raw, 1)[0].consumer_tag == "narrow"
    raw.call("basic.qos", prefetch_count=2)
    raw.call("basic.consume", queue=queue, consumer_tag="wide")
    assert [m.consumer_tag for m in deliveries(raw, 2)] == ["wide", "wide"]
    assert remaining(raw, queue) == "de"


def test_auto_ack_ignores_prefetch_and_requeues_nothing(raw, channel, queue):
    fill(raw, queue, "abc")
    raw.call("basic.qos", prefetch_count=1)
    raw.call("basic.consume", queue=queue, no_ack=True)
    assert letters(deliveries(raw, 3)) == "abc"
    raw.call("channel.close")
    wait_until(lambda: consumer_count(channel, queue) == 0)
    assert drain(channel, queue) == []


def test_multiple_ack_frees_the_windows_of_several_consumers(raw, declare):
    raw.call("basic.qos", prefetch_count=1)
    for queue, content in [(declare.queue(), "ab"), (declare.queue(), "xy")]:
        fill(raw, queue, content)
        raw.call("basic.consume", queue=queue)
        deliveries(raw, 1)
    raw.send("basic.ack", delivery_tag=2, multiple=True)
    assert sorted(letters(deliveries(raw, 2))) == ["b", "y"]


# With a to d held as tags 1 to 4 and e still ready: what is sent, what the queue then holds,
# and what comes back when the channel closes.
SETTLEMENTS = {
    "ack": ([("ack", 2)], "e", "ACD"),
    "ack multiple": ([("ack", 3, "multiple")], "e", "D"),
    "ack everything": ([("ack", 0, "multiple")], "e", ""),
    "ack multiple over a gap": ([("ack", 2), ("ack", 3, "multiple")], "e", "D"),
    "ack backwards": ([("ack", 4), ("ack", 3), ("ack", 1)], "e", "B"),
    "ack everything twice": ([("ack", 0, "multiple")] * 2, "e", ""),
    "reject": ([("reject", 2)], "e", "ACD"),
    "reject and requeue": ([("reject", 2, "requeue")], "Be", "ACD"),
    "nack": ([("nack", 2)], "e", "ACD"),
    "nack multiple": ([("nack", 3, "multiple")], "e", "D"),
    "nack and requeue": ([("nack", 2, "requeue")], "Be", "ACD"),
    "nack multiple and requeue": ([("ack", 2), ("nack", 3, "multiple", "requeue")], "ACe", "D"),
    "requeue everything": ([("nack", 0, "multiple", "requeue")], "ABCDe", ""),
    "requeue in any order": ([("reject", tag, "requeue") for tag in (3, 1, 4, 2)], "ABCDe", ""),
}


@pytest.mark.parametrize("case", SETTLEMENTS)
def test_settlement(raw, queue, case):
    steps, ready, returned = SETTLEMENTS[case]
    fill(raw, queue, "abcde")
    hold(raw, queue, 4)
    for method, tag, *flags in steps:
        raw.send(f"basic.{method}", delivery_tag=tag, **dict.fromkeys(flags, True))
    assert remaining(raw, queue) == ready
    raw.call("channel.close")
    raw.call("channel.open")
    wait_until(lambda: raw.call("queue.declare", queue=queue).message_count >= len(returned))
    assert remaining(raw, queue) == returned


def test_requeued_message_returns_to_its_consumer_under_a_new_tag(raw, queue):
    fill(raw, queue, "ab")
    raw.call("basic.qos", prefetch_count=1)
    raw.call("basic.consume", queue=queue)
    first = raw.expect("basic.deliver")
    raw.send("basic.nack", delivery_tag=1, requeue=True)
    second = raw.expect("basic.deliver")
    assert (letters([first, second]), second.delivery_tag) == ("aA", 2)


ENDINGS = {
    "channel close": lambda client: client.call("channel.close"),
    "connection close": lambda client: client.call("connection.close"),
    "channel error": lambda client: client.send("basic.ack", delivery_tag=99),
    "connection error": lambda client: (
        client.write(header_frame(0)),
        client.expect_close("connection", 505),
    ),
    "dead socket": lambda client: client.close(),
}


@pytest.mark.parametrize("durable", [False, True], ids=["transient", "durable"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_lost_consumers_messages_return_in_order(raw, dial, channel, declare, ending, durable):
    queue, worker = declare.queue(durable=durable), dial().login()
    worker.call("basic.qos", prefetch_count=4)
    fill(worker, queue, "abcdefg", delivery_mode=2)
    worker.call("basic.consume", queue=queue)
    deliveries(worker, 4)
    worker.send("basic.ack", delivery_tag=2)
    assert letters(deliveries(worker, 1)) == "e"
    ENDINGS[ending](worker)
    wait_for_count(channel, queue, 6)
    assert consumer_count(channel, queue) == 0
    assert remaining(raw, queue) == "ACDEfg"


def test_messages_of_two_lost_consumers_merge_into_the_original_order(raw, dial, channel, queue):
    workers = [dial().login(), dial().login()]
    for worker in workers:
        worker.call("basic.qos", prefetch_count=3)
        worker.call("basic.consume", queue=queue)
    fill(raw, queue, "abcdefg")
    assert [letters(deliveries(worker, 3)) for worker in workers] == ["ace", "bdf"]
    for worker in workers:
        worker.close()
    wait_for_count(channel, queue, 7)
    assert remaining(raw, queue) == "ABCDEFg"


def test_waiting_consumer_takes_over_from_a_dead_one(raw, dial, queue):
    worker = dial().login()
    worker.call("basic.consume", queue=queue)
    fill(raw, queue, "abc")
    deliveries(worker, 3)
    raw.call("basic.consume", queue=queue)
    worker.close()
    assert letters(deliveries(raw, 3)) == "ABC"


def test_cancel_stops_deliveries_and_leaves_held_messages_to_be_settled(raw, queue):
    raw.call("basic.consume", queue=queue, consumer_tag="t")
    fill(raw, queue, "ab")
    deliveries(raw, 2)
    assert raw.call("basic.cancel", consumer_tag="t").consumer_tag == "t"
    fill(raw, queue, "c")
    assert remaining(raw, queue) == "c"
    raw.send("basic.ack", delivery_tag=1)
    raw.send("basic.reject", delivery_tag=2, requeue=True)
    assert remaining(raw, queue) == "B"


def test_cancel_amid_a_flow_loses_nothing_and_nothing_follows_cancel_ok(raw, channel, queue):
    for _ in range(500):
        raw.publish(queue)
    wait_for_count(channel, queue, 500)
    raw.call("basic.consume", queue=queue, consumer_tag="t", no_ack=True)
    raw.send("basic.cancel", consumer_tag="t")
    delivered = 0
    while raw.expect("basic.deliver", "basic.cancel-ok").name == "basic.deliver":
        delivered += 1
    assert raw.call("queue.purge", queue=queue).message_count == 500 - delivered


def test_cancelling_an_unknown_consumer_is_no_error(raw):
    assert raw.call("basic.cancel", consumer_tag="unknown").consumer_tag == "unknown"


def test_deleting_a_queue_cancels_consumers_and_tells_those_who_asked(dial, channel, declare):
    queue, told, untold = declare.queue(), dial().login(), dial().login(capabilities=())
    for client in (untold, told):
        client.call("basic.consume", queue=queue, consumer_tag="t")
    channel.queue_delete(queue)
    cancel = told.expect("basic.cancel")
    assert (cancel.consumer_tag, cancel.nowait) == ("t", True)
    untold.call("basic.qos")
    told.call("basic.consume", queue=declare.queue(), consumer_tag="t")


def test_delete_ok_comes_before_the_cancel_that_it_causes(raw, queue):
    raw.call("basic.consume", queue=queue, consumer_tag="mine")
    raw.call("queue.delete", queue=queue)
    assert raw.expect("basic.cancel").consumer_tag == "mine"


def test_exclusive_consumer_lets_go_when_cancelled(connect, channel, queue):
    sole = Inbox(channel, queue, exclusive=True, auto_ack=True)
    publish(channel, queue, b"first")
    assert sole.wait_for(1) == [b"first"]
    channel.basic_cancel(sole.tag)
    publish(channel, queue, b"second")
    assert Inbox(connect().channel(), queue).wait_for(1) == [b"second"]


def test_consumer_that_stops_reading_leaves_the_backlog_in_the_queue(raw, dial, queue):
    # Far more than the sockets' buffers hold.
    count, size = 1500, 32_000
    stalled = dial().login()
    stalled.call("basic.consume", queue=queue, no_ack=True)
    for number in range(count):
        raw.publish(queue, number.to_bytes(2, "big") + bytes(size))
    # A get is answered after the publishes before it, so its count is the settled one.
    ahead = raw.get(queue)
    assert ahead.message_count > count // 3
    numbers = [int.from_bytes(stalled.expect("basic.deliver").body[:2]) for _ in range(count - 1)]
    assert numbers == [n for n in range(count) if n != int.from_bytes(ahead.body[:2])]
