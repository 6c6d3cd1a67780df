"""Where expired, evicted and rejected messages go, and the history that they carry."""

import time

import pytest

from tests.support.amqp import Inbox, drain, publish, take, wait_for_count
from tests.support.raw import Field
from tests.support.topology import dead_letters_to, queue_and_dead_letters
from tests.support.waiting import wait_until

CAUSES = {"expired": {"x-message-ttl": 1}, "maxlen": {"x-max-length": 0}, "rejected": {}}


def next_message(client, queue):
    return wait_until(lambda: client.get(queue))


def reject_next(client, queue):
    message = wait_until(lambda: client.get(queue, no_ack=False))
    client.send("basic.reject", delivery_tag=message.delivery_tag)
    return message


def deaths(message):
    assert message.headers["x-death"].kind == "A"
    entries = message.headers["x-death"].value
    assert {entry.kind for entry in entries} == {"F"}
    return [entry.value for entry in entries]


def history(message):
    return [(d["queue"].value, d["reason"].value, d["count"].value) for d in deaths(message)]


def summary(message, which):
    return [message.headers[f"x-{which}-death-{part}"] for part in ("reason", "queue", "exchange")]


def strings(*values):
    return [Field("S", value) for value in values]


@pytest.fixture
def dead(declare):
    return declare.queue()


@pytest.mark.parametrize("durable", [False, True], ids=["transient", "durable"])
@pytest.mark.parametrize("cause", CAUSES)
def test_death_is_recorded_in_exact_wire_types(raw, declare, cause, durable):
    entrance, graveyard = declare.exchange(), declare.exchange()
    arguments = {"x-dead-letter-exchange": graveyard, "x-dead-letter-routing-key": "after"}
    source = declare.queue(arguments | CAUSES[cause], durable=durable)
    dead = declare.queue(durable=durable)
    raw.call("queue.bind", queue=source, exchange=entrance, routing_key="before")
    raw.call("queue.bind", queue=dead, exchange=graveyard, routing_key="after")
    began = int(time.time())
    raw.publish("before", b"body", entrance, delivery_mode=2)
    if cause == "rejected":
        reject_next(raw, source)

    message = next_message(raw, dead)
    assert (message.exchange, message.routing_key, message.body) == (graveyard, "after", b"body")
    [death] = deaths(message)
    when = death.pop("time")
    assert when.kind == "T" and began - 1 <= when.value <= time.time() + 1
    assert death == {
        "count": Field("l", 1),
        "reason": Field("S", cause),
        "queue": Field("S", source),
        "exchange": Field("S", entrance),
        "routing-keys": Field("A", strings("before")),
    }
    assert summary(message, "first") == strings(cause, source, entrance)
    assert raw.get(source) is None
    assert raw.get(dead) is None


def test_routing_key_is_kept_unless_the_queue_sets_one(channel, declare, dead):
    graveyard = declare.exchange()
    source = declare.queue({"x-dead-letter-exchange": graveyard, "x-max-length": 0})
    channel.queue_bind(dead, graveyard, source)
    publish(channel, source, b"body")
    assert take(channel, dead)[0].routing_key == source


def test_empty_dead_letter_key_replaces_the_original(channel, declare, dead):
    graveyard = declare.exchange("fanout")
    channel.queue_bind(dead, graveyard)
    source = declare.queue(
        dead_letters_to("") | {"x-dead-letter-exchange": graveyard, "x-max-length": 0}
    )
    publish(channel, source, b"body")
    assert take(channel, dead)[0].routing_key == ""


@pytest.mark.parametrize("cause", CAUSES)
def test_expiration_moves_into_the_history_and_all_else_is_kept(raw, declare, dead, cause):
    source = declare.queue(dead_letters_to(dead) | CAUSES[cause])
    headers = {"a": Field("u", 7), "z": Field("A", [Field("b", -1), Field("x", b"\xff")])}
    kept = {"content_type": "a/b", "priority": 3, "message_id": "m", "user_id": raw.user}
    raw.publish(source, bytes(200_000), expiration="600000", headers=headers, **kept)
    if cause == "rejected":
        reject_next(raw, source)
    message = next_message(raw, dead)
    assert deaths(message)[0]["original-expiration"] == Field("S", "600000")
    assert {name: message.headers[name] for name in headers} == headers
    assert message.properties == kept | {"headers": message.headers}
    assert message.body == bytes(200_000)


def test_message_ttl_does_not_follow_it_into_the_next_queue(channel, declare, dead):
    source = declare.queue(dead_letters_to(dead))
    publish(channel, source, b"first", expiration="0")
    publish(channel, source, b"later", expiration="30")
    wait_for_count(channel, dead, 2)
    assert drain(channel, dead) == [b"first", b"later"]


def test_dead_letter_is_not_flagged_redelivered(raw, declare, dead):
    source = declare.queue(dead_letters_to(dead))
    raw.publish(source)
    raw.send("basic.reject", delivery_tag=raw.get(source, no_ack=False).delivery_tag, requeue=True)
    assert reject_next(raw, source).redelivered
    message = next_message(raw, dead)
    assert not message.redelivered
    assert history(message) == [(source, "rejected", 1)]


@pytest.mark.parametrize("cause", CAUSES)
def test_dead_letters_keep_their_order(connect, channel, declare, dead, cause):
    source = declare.queue(dead_letters_to(dead) | CAUSES[cause])
    inbox = Inbox(connect().channel(), dead)
    bodies = [b"%d" % number for number in range(100)]
    publish(channel, source, *bodies)
    if cause == "rejected":
        Inbox(channel, source).wait_for(100)
        channel.basic_nack(100, multiple=True, requeue=False)
    assert inbox.wait_for(100) == bodies


def test_max_length_dead_letters_the_oldest(channel, declare, dead):
    source = declare.queue(dead_letters_to(dead) | {"x-max-length": 2})
    publish(channel, source, b"1", b"2", b"3", b"4")
    assert drain(channel, source) == [b"3", b"4"]
    assert Inbox(channel, dead).wait_for(2) == [b"1", b"2"]


def test_ack_purge_and_delete_make_no_dead_letters(channel, declare, dead):
    source, marker = (
        declare.queue(dead_letters_to(dead)),
        declare.queue(dead_letters_to(dead) | {"x-max-length": 0}),
    )
    publish(channel, source, b"acked", b"purged")
    channel.basic_ack(take(channel, source, auto_ack=False)[0].delivery_tag)
    channel.queue_purge(source)
    publish(channel, source, b"deleted")
    channel.queue_delete(source)
    publish(channel, marker, b"marker")
    assert take(channel, dead)[2] == b"marker"


def test_dead_letter_exchange_is_looked_up_at_each_death(raw, declare, dead):
    graveyard = declare.exchange("fanout")
    raw.call("exchange.delete", exchange=graveyard)
    source = declare.queue({"x-dead-letter-exchange": graveyard})
    raw.publish(source, b"dropped")
    reject_next(raw, source)
    assert raw.get(source) is None
    raw.call("exchange.declare", exchange=graveyard, type="fanout")
    raw.call("queue.bind", queue=dead, exchange=graveyard)
    raw.publish(source, b"kept")
    reject_next(raw, source)
    assert next_message(raw, dead).body == b"kept"


def test_dead_letter_exchange_may_be_internal_and_match_on_headers(channel, declare, dead):
    graveyard = declare.exchange("headers", internal=True)
    source = declare.queue({"x-dead-letter-exchange": graveyard, "x-max-length": 0})
    channel.queue_bind(dead, graveyard, "", {"kind": "wanted"})
    for kind in ("other", "wanted"):
        publish(channel, source, kind.encode(), headers={"kind": kind})
    assert take(channel, dead)[2] == b"wanted"


def test_death_in_one_queue_leaves_the_other_copy_untouched(raw, declare, dead, queue):
    exchange, source = (
        declare.exchange("fanout"),
        declare.queue(dead_letters_to(dead) | CAUSES["maxlen"]),
    )
    for name in (source, queue):
        raw.call("queue.bind", queue=name, exchange=exchange)
    raw.publish("key", exchange=exchange, expiration="600000")
    next_message(raw, dead)
    copy = raw.get(queue)
    assert (copy.routing_key, copy.properties) == ("key", {"expiration": "600000"})


@pytest.fixture
def twice_dead(raw, declare, dead):
    """A message that expired in one queue and was evicted from a second, and those queues."""
    second = declare.queue(dead_letters_to(dead) | CAUSES["maxlen"])
    first = declare.queue(dead_letters_to(second) | CAUSES["expired"])
    raw.publish(first)
    return next_message(raw, dead), first, second


def test_latest_death_comes_first_and_the_first_is_remembered(twice_dead):
    message, first, second = twice_dead
    assert history(message) == [(second, "maxlen", 1), (first, "expired", 1)]
    assert [d["routing-keys"].value for d in deaths(message)] == [strings(second), strings(first)]
    assert summary(message, "first") == strings("expired", first, "")


@pytest.mark.rabbitmq4("3.x has no x-last-death headers")
def test_last_death_headers(twice_dead):
    message, _, second = twice_dead
    assert summary(message, "last") == strings("maxlen", second, "")


def test_retry_loop_counts_each_round(raw, unique):
    work, wait = unique("work"), unique("wait")
    raw.call("queue.declare", queue=work, exclusive=True, arguments=dead_letters_to(wait))
    raw.call(
        "queue.declare",
        queue=wait,
        exclusive=True,
        arguments=dead_letters_to(work) | CAUSES["expired"],
    )
    raw.publish(work)
    reject_next(raw, work)
    for count in (1, 2, 3):
        message = reject_next(raw, work)
        assert history(message) == [(wait, "expired", count), (work, "rejected", count)]
        assert [death["count"].kind for death in deaths(message)] == ["l", "l"]


def test_cycle_without_a_rejection_is_cut_but_other_queues_get_the_message(raw, declare, dead):
    loop = declare.exchange("fanout")
    source = declare.queue({"x-dead-letter-exchange": loop} | CAUSES["expired"])
    for queue in (source, dead):
        raw.call("queue.bind", queue=queue, exchange=loop)
    for body in (b"first", b"second", b"third"):
        raw.publish(source, body)
        message = next_message(raw, dead)
        assert (message.body, history(message)) == (body, [(source, "expired", 1)])


@pytest.mark.rabbitmq3("4.x starts a new history")
def test_history_sent_by_a_publisher_is_counted_on_from(raw, declare, dead):
    source = declare.queue(dead_letters_to(dead))
    entry = {"reason": "rejected", "time": Field("T", 5), "exchange": "", "routing-keys": ["k"]}
    # Clients that republish a message encode its count in the narrowest type that fits.
    earlier = [entry | {"queue": name, "count": Field("b", 4)} for name in ("elsewhere", source)]
    raw.publish(source, headers={"x-death": earlier})
    reject_next(raw, source)
    message = next_message(raw, dead)
    assert history(message) == [(source, "rejected", 5), ("elsewhere", "rejected", 4)]
    latest = deaths(message)[0]
    assert (latest["count"], latest["time"]) == (Field("l", 5), Field("T", 5))


def test_history_that_is_not_an_array_is_replaced(raw, declare, dead):
    source = declare.queue(dead_letters_to(dead) | CAUSES["maxlen"])
    raw.publish(source, headers={"x-death": "junk"})
    assert history(next_message(raw, dead)) == [(source, "maxlen", 1)]


@pytest.mark.rabbitmq4("3.x loses such a message")
def test_history_with_malformed_entries_still_gains_the_new_death(raw, declare, dead):
    source = declare.queue(dead_letters_to(dead) | CAUSES["maxlen"])
    junk = [1, {}, {"queue": 2, "reason": None}, {"queue": source, "reason": "maxlen", "count": ""}]
    raw.publish(source, headers={"x-death": junk})
    latest = next_message(raw, dead).headers["x-death"].value[0].value
    assert (latest["queue"], latest["count"].kind) == (Field("S", source), "l")


@pytest.mark.rabbitmq3("4.x drops an x-death that a publisher sends")
def test_the_repeated_entries_of_an_old_history_are_merged(channel):
    queue, dead = queue_and_dead_letters(channel, {"x-max-length": 0})
    here, there = {"queue": queue, "reason": "maxlen"}, {"queue": "there", "reason": "expired"}
    counted = {"queue": "there", "reason": "rejected", "count": 7}
    publish(channel, queue, b"", headers={"x-death": [here, there, counted, here, there, here]})
    entries = take(channel, dead)[1].headers["x-death"]
    latest, *earlier = [(each["queue"], each["reason"], each["count"]) for each in entries]
    assert latest == (queue, "maxlen", 4)
    assert sorted(earlier) == [("there", "expired", 2), ("there", "rejected", 7)]
