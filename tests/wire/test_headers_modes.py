"""The four `x-match` modes of a headers exchange."""

import pytest

from tests.support.amqp import channel_error, drain, publish, take, temporary_queue
from tests.support.topology import new_exchange


def matching(channel, binding, messages):
    """The names of the `messages`, each a table of headers, that the binding lets through."""
    exchange, queue = new_exchange(channel, "headers"), temporary_queue(channel)
    channel.queue_bind(queue, exchange, "ignored", binding)
    for name, headers in messages.items():
        publish(channel, "", name, exchange=exchange, headers=headers)
    return [body.decode() for body in drain(channel, queue)]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        (None, ["ab", "abx", "ab, other x"]),
        ("all", ["ab", "abx", "ab, other x"]),
        ("any", ["a", "ab", "abx", "ab, other x"]),
        ("all-with-x", ["abx"]),
        ("any-with-x", ["a", "x", "ab", "abx", "ab, other x"]),
    ],
)
def test_modes(channel, mode, expected):
    pairs = {"a": 1, "b": 2, "x-c": 3}
    messages = {
        "none": None,
        "other a": {"a": 9},
        "a": {"a": 1},
        "x": {"x-c": 3},
        "ab": {"a": 1, "b": 2, "extra": 0},
        "abx": pairs,
        "ab, other x": pairs | {"x-c": 9},
    }
    assert matching(channel, pairs | ({"x-match": mode} if mode else {}), messages) == expected


@pytest.mark.parametrize(
    ("mode", "matches"),
    [("all", True), ("all-with-x", True), ("any", False), ("any-with-x", False)],
)
def test_a_binding_with_no_pairs_and_x_match_is_never_one(channel, mode, matches):
    messages = {"none": None, "empty": {}, "same mode": {"x-match": mode}}
    assert matching(channel, {"x-match": mode}, messages) == (list(messages) if matches else [])


@pytest.mark.parametrize("mode", ["all", "any", "all-with-x", "any-with-x"])
def test_a_void_value_asks_only_for_presence(channel, mode):
    messages = {"value": {"a": 3}, "void": {"a": None}, "absent": {"b": 3}}
    assert matching(channel, {"x-match": mode, "a": None}, messages) == ["value", "void"]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (1, ["integer"]),
        (True, ["boolean"]),
        ("1", ["string", "bytes"]),
        ([1], ["array"]),
        ({"k": 1}, ["table"]),
    ],
    ids=repr,
)
def test_values_match_within_their_kind(channel, value, expected):
    values = {"integer": 1, "boolean": True, "string": "1", "bytes": b"1"}
    values |= {"array": [1], "table": {"k": 1}, "void": None}
    messages = {name: {"a": each} for name, each in values.items()}
    assert matching(channel, {"a": value}, messages) == expected


def test_bindings_that_differ_only_in_mode_are_separate(channel):
    exchange, queue = new_exchange(channel, "headers"), temporary_queue(channel)
    for mode in "all", "any":
        channel.queue_bind(queue, exchange, "k", {"x-match": mode, "a": 1, "b": 2})
    channel.queue_unbind(queue, exchange, "k", {"b": 2, "a": 1, "x-match": "any"})
    publish(channel, "", b"one", exchange=exchange, headers={"a": 1})
    publish(channel, "", b"both", exchange=exchange, headers={"a": 1, "b": 2})
    assert drain(channel, queue) == [b"both"]


def test_dead_letters_can_be_sorted_by_their_reason(channel):
    exchange = new_exchange(channel, "headers")
    sorted_by = {reason: temporary_queue(channel) for reason in ("maxlen", "rejected")}
    for reason, queue in sorted_by.items():
        binding = {"x-match": "all-with-x", "x-first-death-reason": reason}
        channel.queue_bind(queue, exchange, "", binding)
    source = temporary_queue(channel, {"x-max-length": 0, "x-dead-letter-exchange": exchange})
    publish(channel, source, b"a")
    assert take(channel, sorted_by["maxlen"])[2] == b"a"
    assert drain(channel, sorted_by["rejected"]) == []


@pytest.mark.parametrize("mode", ["ALL", "", "any-with-y", 1, None], ids=repr)
def test_any_other_mode_is_refused(channel, mode):
    what = "value" if isinstance(mode, str) else "type"
    with channel_error(406, f"Invalid x-match field {what} ..."):
        matching(channel, {"x-match": mode}, {})


def test_other_exchange_types_do_not_look_at_it(channel):
    exchange, queue = new_exchange(channel), temporary_queue(channel)
    channel.queue_bind(queue, exchange, "k", {"x-match": "nonsense"})
    publish(channel, "k", b"a", exchange=exchange)
    assert drain(channel, queue) == [b"a"]
