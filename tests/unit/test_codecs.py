"""Our framer, walkers and encoders, held to pamqp byte for byte."""

import datetime
import json
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pamqp import body, commands, frame, header

from leveret.broker.queues.handovers import Label, encode_label
from leveret.protocol import frames, properties, tables
from leveret.protocol.errors import AmqpError
from leveret.protocol.methods import decode_method, encode_method, method_name
from leveret.protocol.strings import (
    address_exchange,
    address_key,
    clip,
    make_address,
    short_string,
    to_text,
)
from leveret.protocol.writer import FrameWriter
from tests.support import raw

Basic = commands.Basic

# pamqp refuses other characters in an exchange's name, and 3.3 cannot write small negative numbers.
names = st.text("abcXYZ019-_.:", max_size=127)
texts = st.text(max_size=60)
channels = st.integers(1, 65535)
tags = st.integers(0, 2**63 - 1)
scalars = (
    st.none() | st.booleans() | st.integers(0, 2**63 - 1) | st.integers(-(2**63), -200) | texts
)
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3)
)
plain_tables = st.dictionaries(names, values, max_size=4)
filled = st.text(min_size=1, max_size=60)
property_sets = st.fixed_dictionaries(
    {},
    optional={
        "content_type": filled,
        "content_encoding": filled,
        "headers": plain_tables,
        "delivery_mode": st.sampled_from([1, 2]),
        "priority": st.integers(0, 127),
        "correlation_id": filled,
        "reply_to": filled,
        "expiration": filled,
        "message_id": filled,
        "timestamp": st.integers(0, 2**31),
        "type": filled,
        "user_id": filled,
        "app_id": filled,
    },
)


def pamqp_header(size, given_properties):
    fields = {{"type": "message_type"}.get(k, k): v for k, v in given_properties.items()}
    if "timestamp" in fields:
        fields["timestamp"] = datetime.datetime.fromtimestamp(fields["timestamp"], datetime.UTC)
    return header.ContentHeader(0, size, Basic.Properties(**fields))


def written(write, frame_max=131072):
    writer = FrameWriter(frame_max)
    write(writer)
    size = writer.size()
    data = b"".join(writer.take())
    assert len(data) == size
    return data


def framer_at(data):
    framer = frames.Framer(131072)
    framer.feed(data)
    assert framer.advance()
    return framer


@given(channels, texts, tags, st.booleans(), names, texts)
def test_deliver(channel, consumer, tag, again, exchange, key):
    address = make_address(exchange, key)
    ours = written(lambda w: w.deliver(channel, short_string(consumer), tag, again, address))
    assert ours == frame.marshal(Basic.Deliver(consumer, tag, again, exchange, key), channel)


@given(channels, tags, st.booleans(), names, texts, st.integers(0, 2**32 - 1))
def test_get_ok(channel, tag, again, exchange, key, left):
    ours = written(lambda w: w.get_ok(channel, tag, again, make_address(exchange, key), left))
    assert ours == frame.marshal(Basic.GetOk(tag, again, exchange, key, left), channel)


@given(channels, names, texts)
def test_return(channel, exchange, key):
    ours = written(lambda w: w.returned(channel, b"NO_ROUTE", make_address(exchange, key)))
    assert ours == frame.marshal(Basic.Return(312, "NO_ROUTE", exchange, key), channel)


@given(channels, tags, st.booleans(), st.booleans())
def test_confirm(channel, tag, accepted, multiple):
    theirs = Basic.Ack(tag, multiple) if accepted else Basic.Nack(tag, multiple, False)
    ours = written(lambda w: w.confirm(channel, tag, accepted, multiple))
    assert ours == frame.marshal(theirs, channel)


@given(
    channels,
    st.sampled_from([0, 1, 4087, 4088, 4089, 8176, 16383, 16384, 131064, 131065, 300_000]),
    st.sampled_from([4096, 20_000, 131072]),
)
def test_content_is_cut_to_the_frame_size(channel, size, frame_max):
    content = (bytes(range(251)) * (size // 251 + 1))[:size]
    front = frame.marshal(pamqp_header(size, {}), channel)
    room = frame_max - 8
    parts = [body.ContentBody(content[at : at + room]) for at in range(0, size, room)]
    theirs = front + b"".join(frame.marshal(part, channel) for part in parts)
    assert written(lambda w: w.content(channel, front[7:-1], content), frame_max) == theirs


@given(channels, names, texts, st.booleans(), st.booleans())
def test_publish(channel, exchange, key, mandatory, immediate):
    framer = framer_at(
        frame.marshal(Basic.Publish(0, exchange, key, mandatory, immediate), channel)
    )
    address = framer.publish_address()
    assert (framer.channel, framer.method) == (channel, frames.BASIC_PUBLISH)
    assert (address_exchange(address), address_key(address)) == (exchange, key)
    assert framer.bits() == mandatory * frames.MANDATORY | immediate * frames.IMMEDIATE


@given(tags, st.booleans(), st.booleans())
def test_answers(tag, first, second):
    for method, bits in [
        (Basic.Ack(tag, first), first),
        (Basic.Reject(tag, first), first),
        (Basic.Nack(tag, first, second), first | second << 1),
    ]:
        framer = framer_at(frame.marshal(method, 1))
        assert (framer.method, framer.delivery_tag(), framer.bits()) == (method.index, tag, bits)


@given(st.lists(st.tuples(channels, st.binary(min_size=1, max_size=40))), st.integers())
def test_frames_are_the_same_however_the_stream_is_cut(sent, seed):
    random = Random(seed)
    stream = b"".join(frame.marshal(body.ContentBody(data), channel) for channel, data in sent)
    framer = frames.Framer(4096)
    found = []
    while stream:
        cut = random.randint(1, 30)
        framer.feed(stream[:cut])
        stream = stream[cut:]
        # A paused connection can be fed again before it has taken all its frames.
        while (not stream or random.random() < 0.8) and framer.advance():
            if random.random() < 0.2:
                framer.step_back()
            else:
                found.append((framer.channel, framer.payload()))
    assert found == sent


@given(st.integers(0, 2**63 - 1), property_sets)
def test_properties_read_as_pamqp_wrote_them(size, sent):
    data = frame.marshal(pamqp_header(size, sent), 1)[7:-1]
    summary = properties.Summary()
    summary.read(data)
    assert properties.header_to_python(data) == sent
    assert summary.body_size == size
    assert summary.delivery_mode == sent.get("delivery_mode", 1)
    assert summary.priority == sent.get("priority", -1)
    for name in ("reply_to", "expiration", "user_id"):
        at = getattr(summary, f"{name}_at")
        assert (data[at + 1 : at + 1 + data[at]].decode() if at else None) == sent.get(name)


@given(property_sets)
def test_properties_read_by_pamqp_as_we_wrote_them(sent):
    theirs = frame.unmarshal(raw.frame(raw.HEADER, 1, properties.header_from_python(7, sent)))[2]
    assert theirs.body_size == 7
    assert dict(theirs.properties) == dict(pamqp_header(7, sent).properties)


@given(property_sets, st.none() | filled)
def test_changing_one_property_leaves_the_others(sent, reply_to):
    before = frame.marshal(pamqp_header(0, sent), 1)[7:-1]
    after = properties.with_property(
        before, properties.REPLY_TO, short_string(reply_to) if reply_to else b""
    )
    assert after == frame.marshal(pamqp_header(0, sent | {"reply_to": reply_to}), 1)[7:-1]


@given(property_sets, st.data())
def test_a_header_cut_short_is_refused(sent, data):
    whole = frame.marshal(pamqp_header(0, sent), 1)[7:-1]
    with pytest.raises(AmqpError):
        properties.Summary().read(whole[: data.draw(st.integers(0, len(whole) - 1))])


@given(names, st.lists(st.booleans(), min_size=5, max_size=5), plain_tables)
def test_methods_read_and_write_as_in_pamqp(name, bits, arguments):
    theirs = commands.Queue.Declare(0, name, *bits, arguments)
    payload = frame.marshal(theirs, 1)[7:-1]
    method = decode_method(payload)
    ours = vars(method.fields)
    assert method.name == "queue.declare"
    assert ours | {"arguments": tables.table_to_python(ours["arguments"])} == dict(theirs)
    assert encode_method("queue.declare", **ours) == payload


@pytest.mark.parametrize("kind", commands.INDEX_MAPPING.values(), ids=lambda kind: kind.name)
def test_every_method_is_read_as_in_pamqp_and_only_when_whole(kind):
    random = Random(kind.index)
    draws = {
        "bit": lambda: random.random() < 0.5,
        "octet": lambda: random.getrandbits(8),
        "short": lambda: random.getrandbits(16),
        "long": lambda: random.getrandbits(32),
        "longlong": lambda: random.getrandbits(63),
        "shortstr": lambda: "é" * random.randrange(9),
        "longstr": lambda: b"x" * random.randrange(9),
        "table": lambda: random.choice([{}, {"key": tables.text_field("value")}]),
    }
    as_in_pamqp = {"longstr": bytes.decode, "table": tables.table_to_python}
    name = method_name(kind.index)
    for _ in range(20):
        sent = {slot: draws[kind.amqp_type(slot)]() for slot in kind.__slots__}
        payload = encode_method(name, **sent)
        assert vars(decode_method(payload).fields) == sent
        theirs = kind.__new__(kind)
        theirs.unmarshal(payload[4:])
        for slot, value in sent.items():
            convert = as_in_pamqp.get(kind.amqp_type(slot), lambda same: same)
            assert getattr(theirs, slot) == convert(value)
        for broken in [payload + b"\0", *(payload[:size] for size in range(len(payload)))]:
            with pytest.raises(AmqpError):
                decode_method(broken)


@given(names, st.integers(0, 2**32 - 1), st.integers(0, 2**32 - 1))
def test_declare_ok(name, messages, consumers):
    ours = encode_method(
        "queue.declare-ok", queue=name, message_count=messages, consumer_count=consumers
    )
    assert ours == frame.marshal(commands.Queue.DeclareOk(name, messages, consumers), 1)[7:-1]


@pytest.mark.parametrize(("depth", "allowed"), [(100, True), (101, False)])
def test_tables_nest_100_deep(depth, allowed):
    table = {}
    for _ in range(depth - 1):
        table = {"t": table}
    if allowed:
        tables.check_table(raw.table_entries(table))
    else:
        with pytest.raises(AmqpError, match="nested more than 100 deep"):
            tables.check_table(raw.table_entries(table))


@given(st.text(max_size=300))
def test_a_reply_text_always_fits(text):
    clipped = clip(text)
    assert len(clipped.encode()) <= 255
    assert clipped == text or text.startswith(clipped.removesuffix("..."))


def test_a_handover_label_is_the_json_of_its_fields():
    random = Random(0)

    def text():
        return to_text(random.choice([b'"\\\n\0', "é🐇".encode(), b""]) + random.randbytes(4))

    for _ in range(500):
        key = random.choice([None, "", text()])
        owner, at_least_once = random.getrandbits(48), random.random() < 0.5
        exchange, keep = random.choice([None, text()]), random.getrandbits(40)
        label = Label(text(), text(), owner, text(), exchange, key, at_least_once, keep)
        assert encode_label(label) == json.dumps(label).encode()
