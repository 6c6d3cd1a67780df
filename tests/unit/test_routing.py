"""The indexed matchers, against the plainest possible statement of their rules."""

from hypothesis import given
from hypothesis import strategies as st

from leveret.broker.core.message import Message
from leveret.broker.routing.exchange import Exchange
from leveret.broker.routing.resources import Binding, Resource
from leveret.protocol.properties import header_from_python
from leveret.protocol.strings import make_address
from leveret.protocol.tables import table_from_python
from tests.model.routing import topic_matches


def keys(*words):
    return st.lists(st.sampled_from(words), max_size=5).map(".".join)


def bound(kind, specs):
    """An exchange with one binding, to a destination of its own, for each key and arguments."""
    exchange = Exchange("x", kind, False, False, False, {}, 1, None)
    bindings = [
        Binding(exchange, Resource(str(number), False, None), key, table_from_python(arguments))
        for number, (key, arguments) in enumerate(specs)
    ]
    for binding in bindings:
        exchange.bind(binding)
    return exchange, bindings


def matches(exchange, key="", headers=None):
    header = header_from_python(0, {"headers": headers or {}})
    found = []
    exchange.matcher.match(key, Message(make_address("x", key), header, b"", 0), found)
    return {int(binding.destination.name) for binding in found}


def unbind_some(exchange, bindings, random):
    """Returns the numbers of those that are left."""
    left = {number for number in range(len(bindings)) if random.random() < 0.7}
    for number, binding in enumerate(bindings):
        if number not in left:
            exchange.unbind(binding)
    return left


def words_of(key):
    return key.split(".") if key else []


@given(
    st.lists(keys("a", "b", "", "*", "#"), max_size=12),
    st.lists(keys("a", "b", "c", "", "*", "#"), min_size=5, max_size=10),
    st.randoms(),
)
def test_topic(patterns, published, random):
    exchange, bindings = bound("topic", [(pattern, {}) for pattern in patterns])
    left = unbind_some(exchange, bindings, random)
    for key in published:
        expected = {n for n in left if topic_matches(words_of(patterns[n]), words_of(key))}
        assert matches(exchange, key) == expected


def headers_match(arguments, headers):
    mode = arguments.get("x-match", "all")
    hits = [
        name in headers and (value is None or repr(headers[name]) == repr(value))
        for name, value in arguments.items()
        if name != "x-match" and (mode.endswith("-with-x") or not name.startswith("x-"))
    ]
    return all(hits) if mode.startswith("all") else any(hits)


pairs = st.dictionaries(st.sampled_from(["a", "b", "x-c"]), st.sampled_from([1, True, "1", None]))
modes = st.sampled_from(["all", "any", "all-with-x", "any-with-x"]).map(lambda m: {"x-match": m})


@given(
    st.lists(st.tuples(pairs, st.just({}) | modes), max_size=10),
    st.lists(pairs, min_size=5, max_size=10),
    st.randoms(),
)
def test_headers(rules, published, random):
    arguments = [wanted | mode for wanted, mode in rules]
    exchange, bindings = bound("headers", [("", each) for each in arguments])
    left = unbind_some(exchange, bindings, random)
    for headers in published:
        expected = {number for number in left if headers_match(arguments[number], headers)}
        assert matches(exchange, headers=headers) == expected


@given(st.lists(keys("a", "b", "*"), max_size=8), keys("a", "b", "*"), st.randoms())
def test_direct_and_fanout(binding_keys, key, random):
    for kind in ("direct", "fanout"):
        exchange, bindings = bound(kind, [(each, {}) for each in binding_keys])
        left = unbind_some(exchange, bindings, random)
        expected = {n for n in left if kind == "fanout" or binding_keys[n] == key}
        assert matches(exchange, key) == expected


@given(st.lists(st.integers(1, 20), min_size=1, max_size=5), st.integers(1, 20))
def test_a_new_hash_binding_takes_keys_only_for_itself(weights, added):
    before, _ = bound("x-consistent-hash", [(str(weight), {}) for weight in weights])
    after, _ = bound("x-consistent-hash", [(str(weight), {}) for weight in [*weights, added]])
    for key in map(str, range(20)):
        assert len(matches(before, key)) == 1
        assert matches(after, key) in (matches(before, key), {len(weights)})
