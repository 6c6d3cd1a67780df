"""Deduplication by `x-deduplication-header`, on exchanges and on queues."""

import time
from typing import NamedTuple

import pytest

from tests.support.amqp import Inbox, drain, publish, take, temporary_queue
from tests.support.topology import (
    HOUR,
    bound_queue,
    dead_letters_to,
    new_exchange,
    outcome,
    outwait,
    queue_and_dead_letters,
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.differs("RabbitMQ needs a plugin to deduplicate")

TYPE = "x-message-deduplication"
ON = {"x-message-deduplication": True}
WINDOW = {"x-cache-size": 100}


class Route(NamedTuple):
    exchange: str
    queue: str


def send(channel, route, *ids, headers=None, **properties):
    """Publish a message for each id, with the id as its body. The key is the queue's name."""
    for id_ in ids:
        table = {"x-deduplication-header": id_} | (headers or {})
        publish(
            channel, route.queue, str(id_), exchange=route.exchange, headers=table, **properties
        )


def offer(channel, route, id_):
    headers = {"x-deduplication-header": id_}
    return outcome(channel, route.queue, id_, route.exchange, headers=headers)


def received(channel, route):
    return b"".join(drain(channel, route.queue)).decode()


@pytest.fixture(params=["exchange type", "exchange argument", "queue"])
def deduplicating(request, channel):
    """Makes a `Route` that remembers ids for a `window`, in each of the three ways."""

    def make(window=WINDOW, queue_arguments=None):
        if request.param == "queue":
            return Route("", temporary_queue(channel, ON | window | (queue_arguments or {})))
        if request.param == "exchange type":
            exchange = new_exchange(channel, TYPE, window)
        else:
            exchange = new_exchange(channel, "topic", ON | window)
        return Route(exchange, bound_queue(channel, exchange, "#", queue_arguments))

    return make


@pytest.fixture
def plain(channel):
    """A queue with no window, which knows an id only while it has the message."""
    return Route("", temporary_queue(channel, ON))


def test_a_retry_is_confirmed_and_dropped_even_after_the_first_was_consumed(channel, deduplicating):
    route = deduplicating()
    channel.confirm_delivery()
    assert [offer(channel, route, id_) for id_ in "aab"] == ["acked"] * 3
    assert received(channel, route) == "ab"
    assert [offer(channel, route, id_) for id_ in "bca"] == ["acked"] * 3
    assert received(channel, route) == "c"


def test_the_first_message_wins_whoever_sends_the_second(channel, connect, deduplicating):
    route = deduplicating()
    for number, publisher in enumerate([channel, connect().channel()]):
        publisher.confirm_delivery()
        send(publisher, route, "a", headers={"n": number})
    assert take(channel, route.queue)[1].headers == {"x-deduplication-header": "a", "n": 0}
    assert received(channel, route) == ""


def test_a_burst_to_a_waiting_consumer(channel, deduplicating):
    route = deduplicating()
    inbox = Inbox(channel, route.queue, auto_ack=True)
    send(channel, route, *list(range(50)) * 4, "end")
    assert inbox.wait_for(51) == [b"%d" % n for n in range(50)] + [b"end"]


def test_messages_without_an_id_all_pass(channel, deduplicating):
    route = deduplicating()
    for headers in None, {"other": 1}:
        publish(
            channel, route.queue, "a", "a", exchange=route.exchange, headers=headers, message_id="m"
        )
    assert received(channel, route) == "aaaa"


def test_ids_are_compared_exactly(channel, deduplicating):
    route = deduplicating()
    ids = [1, "1", 2**40, "a", "A", "a ", "", "é", "x" * 1000 + "1", "x" * 1000 + "2"]
    send(channel, route, *ids, *ids)
    assert drain(channel, route.queue) == [str(id_).encode() for id_ in ids]


def test_each_has_its_own_memory(channel, deduplicating):
    routes = deduplicating(), deduplicating()
    for route in routes:
        send(channel, route, "a")
    assert [received(channel, route) for route in routes] == ["a", "a"]


def test_a_full_window_forgets_the_oldest(channel, deduplicating):
    route = deduplicating({"x-cache-size": 2})
    passed = ""
    for id_ in "abcbca":
        send(channel, route, id_)
        passed += received(channel, route)
    assert passed == "abca"


def test_an_id_is_forgotten_after_its_time_however_often_it_is_retried(channel, deduplicating):
    route = deduplicating(WINDOW | {"x-cache-ttl": 200})
    start = time.monotonic()
    send(channel, route, "a")
    assert received(channel, route) == "a"
    wait_until(lambda: send(channel, route, "a") or received(channel, route))
    assert time.monotonic() - start >= 0.195


def test_only_committed_ids_are_remembered(channel, deduplicating):
    route = deduplicating()
    channel.tx_select()
    send(channel, route, "a")
    channel.tx_rollback()
    send(channel, route, *"bab")
    channel.tx_commit()
    send(channel, route, *"ac")
    channel.tx_commit()
    assert received(channel, route) == "bac"


def test_a_full_queue_acks_a_duplicate_and_a_nacked_id_can_be_retried(channel, deduplicating):
    route = deduplicating(queue_arguments={"x-max-length": 1, "x-overflow": "reject-publish"})
    channel.confirm_delivery()
    assert [offer(channel, route, id_) for id_ in "aab"] == ["acked", "acked", "nacked"]
    assert received(channel, route) == "a"
    assert offer(channel, route, "b") == "acked"
    assert received(channel, route) == "b"


def test_a_duplicate_evicts_nothing_and_is_not_dead_lettered(channel, deduplicating):
    dead = temporary_queue(channel)
    route = deduplicating(queue_arguments=dead_letters_to(dead) | {"x-max-length": 2})
    send(channel, route, *"abb")
    assert (received(channel, route), drain(channel, dead)) == ("ab", [])


def test_the_exchange_type_fans_out(channel):
    exchange = new_exchange(channel, TYPE, WINDOW)
    routes = [Route(exchange, bound_queue(channel, exchange, key)) for key in ("one", "two")]
    for route in routes:
        send(channel, route, "a")
    assert [received(channel, route) for route in routes] == ["a", "a"]


def test_the_argument_leaves_an_exchange_its_own_routing_and_spans_its_keys(channel):
    exchange = new_exchange(channel, "direct", ON | WINDOW)
    first, second = (Route(exchange, temporary_queue(channel)) for _ in range(2))
    for route in first, second:
        channel.queue_bind(route.queue, exchange, route.queue)
    send(channel, first, "a")
    send(channel, second, "a", "b")
    assert (received(channel, first), received(channel, second)) == ("a", "b")


def test_a_message_can_set_its_own_time_on_an_exchange(channel):
    exchange = new_exchange(channel, TYPE, WINDOW | {"x-cache-ttl": 10})
    route = Route(exchange, bound_queue(channel, exchange))
    send(channel, route, "a", headers={"x-cache-ttl": HOUR})
    send(channel, route, "b")
    outwait(channel, 30)
    send(channel, route, "a", "b")
    assert received(channel, route) == "abb"


def test_a_duplicate_does_not_go_to_the_alternate_exchange(channel):
    alternate = new_exchange(channel, "fanout")
    fallback = bound_queue(channel, alternate)
    exchange = new_exchange(channel, TYPE, WINDOW | {"alternate-exchange": alternate})
    route = Route(exchange, bound_queue(channel, exchange))
    send(channel, route, "a", "a")
    assert (received(channel, route), drain(channel, fallback)) == ("a", [])


def test_only_the_branch_that_asks_is_deduplicated(channel):
    front, inner = new_exchange(channel, "fanout"), new_exchange(channel, TYPE, WINDOW)
    channel.exchange_bind(inner, front)
    routes = [
        Route(front, bound_queue(channel, source, "", arguments))
        for source, arguments in [(inner, None), (front, ON), (front, {TYPE: False}), (front, None)]
    ]
    send(channel, routes[0], "a", "a")
    assert [received(channel, route) for route in routes] == ["a", "a", "aa", "aa"]


def test_a_delayed_exchange_holds_one_copy(channel):
    exchange = new_exchange(
        channel, "x-delayed-message", ON | WINDOW | {"x-delayed-type": "fanout"}
    )
    route = Route(exchange, bound_queue(channel, exchange))
    send(channel, route, *"aab", headers={"x-delay": 20})
    assert Inbox(channel, route.queue).wait_for(2) == [b"a", b"b"]


def test_ids_survive_a_redeclare_but_not_a_delete(channel, unique):
    name = unique()
    route, passed = Route(name, name), []
    for delete in False, True, False:
        channel.exchange_declare(name, TYPE, arguments=WINDOW)
        channel.queue_declare(name, exclusive=True, arguments=ON | WINDOW)
        channel.queue_bind(name, name)
        send(channel, route, "a")
        passed.append(received(channel, route))
        if delete:
            channel.exchange_delete(name)
            channel.queue_delete(name)
    assert passed == ["a", "", "a"]


def test_a_queue_knows_an_id_while_its_message_is_ready_unacked_or_requeued(channel, plain):
    send(channel, plain, "a", "a")
    take(channel, plain.queue, auto_ack=False)
    send(channel, plain, "a")
    channel.basic_nack(1)
    send(channel, plain, "a")
    assert received(channel, plain) == "a"


@pytest.mark.parametrize("leaving", ["auto-ack", "ack", "reject", "purge"])
def test_without_a_window_a_queue_forgets_an_id_with_its_message(channel, plain, leaving):
    send(channel, plain, "a")
    if leaving == "purge":
        channel.queue_purge(plain.queue)
    else:
        take(channel, plain.queue, auto_ack=leaving == "auto-ack")
    if leaving == "ack":
        channel.basic_ack(1)
    elif leaving == "reject":
        channel.basic_reject(1, requeue=False)
    send(channel, plain, "a")
    assert received(channel, plain) == "a"


def test_an_expired_or_evicted_message_frees_its_id(channel):
    queue, dead = queue_and_dead_letters(channel, ON | {"x-max-length": 1})
    route = Route("", queue)
    send(channel, route, "a", expiration="10")
    assert take(channel, dead)[2] == b"a"
    send(channel, route, *"ab")
    assert take(channel, dead)[2] == b"a"
    send(channel, route, "a")
    assert take(channel, dead)[2] == b"b"
    assert received(channel, route) == "a"


def test_purge_does_not_free_an_unacked_id(channel, plain):
    send(channel, plain, "a", "b")
    take(channel, plain.queue, auto_ack=False)
    channel.queue_purge(plain.queue)
    send(channel, plain, "a", "b")
    assert received(channel, plain) == "b"


@pytest.mark.parametrize("window", [{"x-cache-size": 1}, {"x-cache-ttl": 10}], ids=str)
def test_a_small_window_does_not_forget_what_is_still_queued(channel, window):
    route = Route("", temporary_queue(channel, ON | window))
    send(channel, route, *"abc")
    outwait(channel, 30)
    send(channel, route, *"abc")
    assert received(channel, route) == "abc"


def test_a_queue_deduplicates_dead_letters(channel, plain):
    source = Route("", temporary_queue(channel, dead_letters_to(plain.queue) | {"x-max-length": 0}))
    send(channel, source, *"aab")
    assert Inbox(channel, plain.queue).wait_for(2) == [b"a", b"b"]


def test_the_plugins_other_spellings_are_accepted(channel):
    arguments = {"x-cache-size": "10", "x-cache-ttl": str(HOUR), "x-cache-persistence": "disk"}
    exchange = new_exchange(channel, TYPE, arguments)
    route = Route(exchange, bound_queue(channel, exchange))
    send(channel, route, "a", "a")
    assert received(channel, route) == "a"


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({}, "x-cache-size"),
        *(({"x-cache-size": size}, "x-cache-size") for size in (0, -1, "many", True)),
        *((WINDOW | {"x-cache-ttl": ttl}, "x-cache-ttl") for ttl in (0, -1, "long")),
        (WINDOW | {"x-cache-persistence": "tape"}, "x-cache-persistence"),
    ],
    ids=str,
)
def test_invalid_exchange_arguments_are_named(raw, unique, arguments, named):
    raw.send("exchange.declare", exchange=unique(), type=TYPE, arguments=arguments)
    assert f"'{named}'" in raw.expect_close("channel", 406, method="exchange.declare").reply_text


@pytest.mark.parametrize("name", ["x-cache-size", "x-cache-ttl"])
def test_invalid_queue_arguments_are_named(raw, name):
    raw.send("queue.declare", exclusive=True, arguments=ON | {name: -1})
    assert f"'{name}'" in raw.expect_close("channel", 406, method="queue.declare").reply_text
