"""Which queues a message reaches, for each type of exchange."""

import itertools

import pytest

from tests.model.routing import topic_matches
from tests.support.amqp import drain, publish, take, temporary_queue
from tests.support.raw import Field


def bound_queue(channel, exchange, *keys):
    queue = temporary_queue(channel)
    for key in keys:
        channel.queue_bind(queue, exchange, key)
    return queue


def publish_keys(channel, exchange, keys):
    for key in keys:
        publish(channel, key, key.encode(), exchange=exchange)


def received_keys(channel, queue):
    return [body.decode() for body in drain(channel, queue)]


def test_default_exchange_routes_by_queue_name(channel, unique):
    first, second = temporary_queue(channel), temporary_queue(channel)
    publish_keys(channel, "", [first, unique(), "", second])
    assert received_keys(channel, first) == [first]
    method = take(channel, second)[0]
    assert (method.exchange, method.routing_key) == ("", second)


def test_direct_matches_the_exact_key(channel, declare):
    exchange = declare.exchange("direct")
    errors = bound_queue(channel, exchange, "error")
    both = bound_queue(channel, exchange, "error", "info")
    odd = bound_queue(channel, exchange, "", "#", "*")
    publish_keys(channel, exchange, ["error", "info", "ERROR", "error.x", "", "#"])
    assert received_keys(channel, errors) == ["error"]
    assert received_keys(channel, both) == ["error", "info"]
    assert received_keys(channel, odd) == ["", "#"]


def test_fanout_ignores_keys_and_gives_each_queue_one_copy(channel, declare):
    exchange = declare.exchange("fanout")
    queues = [bound_queue(channel, exchange, *keys) for keys in ([""], ["a"], ["a", "b"])]
    publish_keys(channel, exchange, ["a", "other"])
    assert [received_keys(channel, queue) for queue in queues] == [["a", "other"]] * 3


def test_copies_are_settled_apart(channel, declare):
    exchange = declare.exchange("fanout")
    queues = [declare.queue(durable=True) for _ in range(3)]
    for queue in queues:
        channel.queue_bind(queue, exchange)
    publish(channel, "", b"body", exchange=exchange, delivery_mode=2)
    channel.basic_ack(take(channel, queues[0], auto_ack=False)[0].delivery_tag)
    channel.basic_reject(take(channel, queues[1], auto_ack=False)[0].delivery_tag, requeue=True)
    assert drain(channel, queues[0]) == []
    assert [take(channel, queue)[0].redelivered for queue in queues[1:]] == [True, False]


def test_routing_key_may_hold_any_bytes(raw, declare, queue):
    exchange = declare.exchange("topic")
    raw.call("queue.bind", queue=queue, exchange=exchange, routing_key="a.*")
    raw.publish(b"a.\xff\x00", exchange=exchange)
    assert raw.get(queue).routing_key.encode(errors="surrogateescape") == b"a.\xff\x00"


# Pattern: the keys that it matches, and keys that it does not.
TOPICS = {
    "a.b": (["a.b"], ["a", "a.b.c", "A.b", "a.b.", "a.*", "a.#", "#"]),
    "": ([""], ["a", "."]),
    "*": (["a", "*", "#"], ["", "a.b", "."]),
    "#": (["", "a", "a.b.c", "."], []),
    "*.*": (["a.b", ".", "a.", ".b"], ["", "a", "a.b.c"]),
    "a.*": (["a.b", "a."], ["a", "a.b.c", "b.a"]),
    "a.#": (["a", "a.", "a.b", "a.b.c"], ["", "ab", "b.a"]),
    "#.a": (["a", ".a", "b.c.a", "a.a"], ["a.b", "ba"]),
    "a.#.b": (["a.b", "a.x.b", "a.b.x.b", "a..b"], ["a", "a.b.x"]),
    "a.*.b": (["a.x.b", "a..b"], ["a.b", "a.x.y.b"]),
    "#.*": (["a", "a.b.c"], [""]),
    "#.#": (["", "a", "a.b"], []),
    "#.b.#": (["b", "a.b", "b.c", "b.b.b"], ["", "a.c"]),
    "a*.#b": (["a*.#b"], ["ab.b", "a.b", "a*.b"]),
    "**": (["**"], ["a", "*"]),
    "a..b": (["a..b"], ["a.b", "a.x.b"]),
    "é.*": (["é.雪"], ["e.x"]),
}


@pytest.mark.parametrize("pattern", TOPICS)
def test_topic_pattern(channel, declare, pattern):
    matching, others = TOPICS[pattern]
    exchange = declare.exchange("topic")
    queue = bound_queue(channel, exchange, pattern)
    publish_keys(channel, exchange, others + matching)
    assert received_keys(channel, queue) == matching


def test_all_short_patterns_on_one_exchange_before_and_after_unbinding_half(channel, declare):
    exchange = declare.exchange("topic")
    patterns = [p for size in (1, 2, 3) for p in itertools.product("a*#", repeat=size)]
    keys = [k for size in range(4) for k in itertools.product("ab", repeat=size)]
    queues = {pattern: bound_queue(channel, exchange, ".".join(pattern)) for pattern in patterns}
    for unbound in ([], patterns[::2]):
        for pattern in unbound:
            channel.queue_unbind(queues[pattern], exchange, ".".join(pattern))
        publish_keys(channel, exchange, map(".".join, keys))
        for pattern, queue in queues.items():
            expected = [] if pattern in unbound else [k for k in keys if topic_matches(pattern, k)]
            assert received_keys(channel, queue) == list(map(".".join, expected)), pattern


def test_topic_gives_one_copy_however_many_bindings_match(channel, declare):
    exchange = declare.exchange("topic")
    queue = bound_queue(channel, exchange, "#", "a.*", "*.b", "a.b", "#.#")
    publish_keys(channel, exchange, ["a.b"])
    assert received_keys(channel, queue) == ["a.b"]


@pytest.mark.differs("the bound on a pattern's cost is Leveret's own promise")
def test_many_hashes_against_a_long_key(channel, declare):
    exchange = declare.exchange("topic")
    queue = bound_queue(channel, exchange, "#.a." * 40 + "z")
    publish_keys(channel, exchange, ["a." * 120 + "y", "a." * 120 + "z"])
    assert received_keys(channel, queue) == ["a." * 120 + "z"]


A, B, AB = {"a": 1}, {"b": 2}, {"a": 1, "b": 2}
# Binding arguments, the headers that match them, and headers that do not.
HEADERS = {
    "all": ({"x-match": "all"} | AB, [AB, AB | {"c": 3}], [A, {"a": 1, "b": 3}, {}, None]),
    "all by default": (AB, [AB], [A, B]),
    "any": ({"x-match": "any"} | AB, [A, B, AB, {"a": 9, "b": 2}], [{"a": 2}, {"c": 1}, None]),
    "all of nothing": ({"x-match": "all"}, [None, {}, A], []),
    "any of nothing": ({"x-match": "any"}, [], [None, {}, A]),
    "all skips x-": ({"x-a": 1} | B, [B, B | {"x-a": 9}], [{"x-a": 1}]),
    "any skips x-": ({"x-match": "any", "x-a": 1} | B, [B], [{"x-a": 1}]),
    "all-with-x": ({"x-match": "all-with-x", "x-a": 1} | B, [B | {"x-a": 1}], [B, {"x-a": 1}]),
    "any-with-x": ({"x-match": "any-with-x", "x-a": 1} | B, [B, {"x-a": 1}], [{"x-a": 2}]),
    "integer widths": (A, [{"a": Field(kind, 1)} for kind in "bBsuIil"], [{"a": "1"}, {"a": True}]),
    "boolean": ({"a": True}, [{"a": True}], [{"a": 1}, {"a": False}, {"a": "true"}]),
    "case": ({"a": "x"}, [{"a": "x"}], [{"A": "x"}, {"a": "X"}]),
    "string and bytes": ({"a": "x"}, [{"a": b"x"}], [{"a": ["x"]}]),
    "void tests presence": ({"a": None}, [A, {"a": None}], [B, None]),
    "array": ({"a": [1, "x"]}, [{"a": [1, "x"]}], [{"a": ["x", 1]}, A]),
    "table": ({"a": B}, [{"a": B}], [{"a": A}, B]),
}


@pytest.mark.parametrize("case", HEADERS)
def test_headers_binding(raw, declare, queue, case):
    arguments, matching, others = HEADERS[case]
    exchange = declare.exchange("headers")
    raw.call("queue.bind", queue=queue, exchange=exchange, routing_key="a", arguments=arguments)
    for headers in others + matching:
        properties = {} if headers is None else {"headers": headers}
        raw.publish("ignored", repr(headers).encode(), exchange, **properties)
    received = [message.body.decode() for message in iter(lambda: raw.get(queue), None)]
    assert received == [repr(headers) for headers in matching]


def test_headers_gives_one_copy_however_many_bindings_match(channel, declare, queue):
    exchange = declare.exchange("headers")
    for arguments in (A, B, AB, {"x-match": "any"} | AB):
        channel.queue_bind(queue, exchange, "", arguments)
    publish(channel, "", b"body", exchange=exchange, headers=AB)
    assert drain(channel, queue) == [b"body"]
