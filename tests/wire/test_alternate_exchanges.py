"""`alternate-exchange` takes what an exchange's own bindings do not match."""

import pytest

from tests.support.amqp import channel_error, drain, exists, publish, take, temporary_queue
from tests.support.topology import bound_queue, named, new_exchange, outcome


def falling_back_to(channel, alternate, kind="direct"):
    return new_exchange(channel, kind, {"alternate-exchange": alternate})


@pytest.fixture
def alternate(channel):
    return new_exchange(channel, "fanout")


@pytest.fixture
def fallback(channel, alternate):
    """The queue behind `alternate`."""
    return bound_queue(channel, alternate)


def test_only_unmatched_messages_go_there_and_they_are_unchanged(channel, alternate, fallback):
    exchange = falling_back_to(channel, alternate)
    queue = bound_queue(channel, exchange, "known")
    channel.confirm_delivery()
    for key in "known", "unknown":
        assert outcome(channel, key, key, exchange) == "acked"
    method, properties, _ = take(channel, fallback)
    assert (method.exchange, method.routing_key, properties.headers) == (exchange, "unknown", None)
    assert (drain(channel, queue), drain(channel, fallback)) == ([b"known"], [])


@pytest.mark.parametrize("kind", ["direct", "fanout", "topic", "headers", "x-consistent-hash"])
def test_every_type_can_have_one(channel, alternate, fallback, kind):
    publish(channel, "k", b"a", exchange=falling_back_to(channel, alternate, kind))
    assert drain(channel, fallback) == [b"a"]


def test_a_chain_stops_at_the_first_match(channel, alternate, fallback):
    middle = falling_back_to(channel, alternate, "topic")
    front = falling_back_to(channel, middle)
    queue = bound_queue(channel, middle, "a.*")
    for key in "a.1", "b.1":
        publish(channel, key, key, exchange=front)
    assert (drain(channel, queue), drain(channel, fallback)) == ([b"a.1"], [b"b.1"])


def test_it_is_looked_up_for_each_message(channel, unique):
    alternate = unique()
    exchange = falling_back_to(channel, alternate)
    channel.confirm_delivery()
    assert outcome(channel, "k", exchange=exchange) == "returned"
    channel.exchange_declare(alternate, "fanout")
    assert outcome(channel, "k", exchange=exchange) == "returned"
    bound_queue(channel, alternate)
    assert outcome(channel, "k", exchange=exchange) == "acked"
    channel.exchange_delete(alternate)
    assert outcome(channel, "k", exchange=exchange) == "returned"


@pytest.mark.parametrize("size", [1, 3])
def test_a_circle_of_alternates_returns_the_message(channel, unique, size):
    names = [unique() for _ in range(size)]
    for index, name in enumerate(names):
        channel.exchange_declare(name, arguments={"alternate-exchange": names[index - 1]})
    channel.confirm_delivery()
    assert outcome(channel, "k", exchange=names[0]) == "returned"


def test_a_match_that_leads_to_no_queue_is_still_a_match(channel, alternate, fallback):
    exchange = falling_back_to(channel, alternate)
    channel.exchange_bind(new_exchange(channel), exchange, "k")
    channel.confirm_delivery()
    assert outcome(channel, "k", exchange=exchange) == "returned"
    assert drain(channel, fallback) == []


def test_an_inner_exchange_uses_its_alternate_though_the_outer_matched(
    channel, alternate, fallback
):
    outer = new_exchange(channel, "fanout")
    queue = bound_queue(channel, outer)
    channel.exchange_bind(falling_back_to(channel, alternate), outer)
    publish(channel, "k", b"a", exchange=outer)
    assert drain(channel, queue) == drain(channel, fallback) == [b"a"]


def test_a_match_on_a_cc_key_is_enough(channel, alternate, fallback):
    exchange = falling_back_to(channel, alternate)
    queue = bound_queue(channel, exchange, "copy")
    publish(channel, "unknown", b"a", exchange=exchange, headers={"CC": ["copy"]})
    assert (drain(channel, queue), drain(channel, fallback)) == ([b"a"], [])


def test_a_full_queue_does_not_divert_to_it(channel, alternate, fallback):
    exchange = falling_back_to(channel, alternate)
    bound_queue(channel, exchange, "k", {"x-max-length": 0, "x-overflow": "reject-publish"})
    channel.confirm_delivery()
    assert outcome(channel, "k", exchange=exchange) == "nacked"
    assert drain(channel, fallback) == []


def test_dead_letters_use_it(channel, alternate, fallback):
    exchange = falling_back_to(channel, alternate)
    queue = temporary_queue(channel, {"x-message-ttl": 0, "x-dead-letter-exchange": exchange})
    publish(channel, queue, b"a")
    assert take(channel, fallback)[0].exchange == exchange


def test_it_is_not_a_binding(channel, alternate):
    exchange = falling_back_to(channel, alternate)
    channel.exchange_delete(alternate, if_unused=True)
    channel.exchange_delete(exchange, if_unused=True)
    assert not exists(channel.connection, exchange=exchange)


@pytest.mark.parametrize(("value", "kind"), [(1, "signedint"), (None, "void")])
def test_its_name_must_be_a_string(channel, unique, value, kind):
    name = unique()
    text = f"invalid type '{kind}' for arg 'alternate-exchange' in {named('exchange', name)}"
    with channel_error(406, text):
        channel.exchange_declare(name, arguments={"alternate-exchange": value})


@pytest.mark.parametrize(
    ("current", "received", "text"),
    [
        ("a", "b", "received 'b' but current is 'a'"),
        (None, "b", "received the value 'b' of type 'longstr' but current is none"),
        ("a", None, "received none but current is the value 'a' of type 'longstr'"),
    ],
)
def test_it_is_the_only_argument_compared_on_redeclare(channel, current, received, text):
    def arguments(alternate):
        return {"alternate-exchange": alternate} if alternate else {}

    name = new_exchange(channel, arguments=arguments(current) | {"note": 1})
    channel.exchange_declare(name, arguments=arguments(current) | {"note": 2})
    prefix = f"inequivalent arg 'alternate-exchange' for {named('exchange', name)}"
    with channel_error(406, f"{prefix}: {text}"):
        channel.exchange_declare(name, arguments=arguments(received))
