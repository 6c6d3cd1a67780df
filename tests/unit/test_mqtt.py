"""MQTT's codec and the search for retained topics, each against a plain one."""

import io
import re
from bisect import bisect_left
from itertools import product
from random import Random

import pytest

from leveret.broker.state.retained import Search
from leveret.protocol.mqtt.errors import MqttError
from leveret.protocol.mqtt.properties import IN_PUBLISH, decode_properties
from leveret.protocol.mqtt.reader import PacketReader
from leveret.protocol.mqtt.topics import Topics
from leveret.protocol.mqtt.writer import PacketWriter
from tests.support.mqtt import Packets, read_packet

TOPICS = Topics(False)
# Around the dot in the order of bytes, since a search jumps by that order.
LEVELS = ["", "a", "a-", "a.b", "a0", "ab", "b", "*", "$s", "é", " ", "a*"]


def name(random, more=()):
    return "/".join(random.choices([*LEVELS, *more], k=random.randint(1, 4))) or "a"


def a_filter(random):
    return name(random, "++++") + random.choice(["", "", "/#"]) if random.random() < 0.9 else "#"


def matches(text, topic):
    wanted, levels = text.split("/"), topic.split("/")
    if topic.startswith("$") and wanted[0] in ("+", "#"):
        return False
    if wanted[-1] == "#":
        wanted, levels = wanted[:-1], levels[: len(wanted) - 1]
    return len(wanted) == len(levels) and all(map(lambda a, b: a in ("+", b), wanted, levels))


def some_properties(random):
    text = "é" * random.choice([0, 1, 70, 9000])
    possible = {"payload_format": 1, "expiry": random.getrandbits(32), "content_type": text}
    possible |= {"correlation": random.randbytes(3), "pairs": [("k", text), ("k", "")], "alias": 9}
    return {key: value for key, value in possible.items() if random.random() < 0.4}


@pytest.mark.parametrize("seed", range(30))
def test_publishes_survive_reading_in_any_pieces_and_writing(seed):
    random = Random(seed)
    client, reader, writer = Packets(random.choice([4, 5])), PacketReader(1 << 20), PacketWriter()
    writer.version = client.version
    stream = b"".join(
        client.publish_packet(
            name(random),
            random.randbytes(random.choice([0, 100, 120, 16_370, 16_384])),
            random.randrange(3),
            random.random() < 0.5,
            **some_properties(random),
        )
        for _ in range(10)
    )
    source = io.BytesIO(stream)
    while piece := source.read(random.choice([1, 2, 7, 5000])):
        reader.feed(piece)
        while reader.advance():
            fields = reader.fields
            topic, number = fields.text(), fields.packet_id() if reader.head & 6 else 0
            block = decode_properties(fields.block() if client.version == 5 else b"", IN_PUBLISH)
            assert writer.publish(reader.head & 15, topic, number, block.encode(), fields.rest())
    sent, written = io.BytesIO(stream), io.BytesIO(b"".join(writer.take()))
    for _ in range(10):
        assert read_packet(written, client.version) == read_packet(sent, client.version)
    assert not written.read()


@pytest.mark.parametrize(("version", "qos"), [(4, 0), (4, 1), (5, 0), (5, 2)])
def test_the_front_of_a_publish_is_taken_once_it_has_all_come(version, qos):
    client, body = Packets(version), bytes(200)
    front, whole = (client.publish_packet("a/b", each, qos, id=7, alias=3) for each in (b"", body))
    for size in range(3, len(whole)):
        reader = PacketReader(1000)
        reader.feed(b"\xc0\0" + whole[:size])
        assert (reader.advance(), reader.advance()) == (True, False)
        start = len(whole) - len(body) if size >= len(whole) - len(body) else 0
        assert reader.take_front(version == 5) == (front if start else b"")
        assert (reader.awaited, reader.take_left()) == (len(whole) - start, whole[start:size])


def test_a_wildcard_is_a_whole_level_and_a_hash_the_last():
    for text in ("".join(each) for size in range(1, 6) for each in product("a/+#", repeat=size)):
        if re.fullmatch(r"((\+|a*)/)*(\+|#|a*)", text):
            TOPICS.filter_key(text.encode())
        else:
            with pytest.raises(MqttError, match="misplaced wildcard"):
                TOPICS.filter_key(text.encode())


def test_topics_and_filters_come_back_from_their_keys():
    random = Random(0)
    for _ in range(2000):
        topic, text = name(random).encode(), a_filter(random).encode()
        assert TOPICS.topic_of(TOPICS.topic_key(topic)) == topic
        assert TOPICS.filter_of(TOPICS.filter_key(text)) == text


def found_by(text, keys):
    """The matching keys, and how many were looked at."""
    search, found, steps = Search(TOPICS.filter_key(text.encode())), [], 0
    while search.start is not None and (at := bisect_left(keys, search.start)) < len(keys):
        steps += 1
        found += [keys[at]] * search.matches(keys[at])
    return found, steps


@pytest.mark.parametrize("seed", range(10))
def test_a_search_finds_what_its_filter_matches(seed):
    random = Random(seed)
    topics = {TOPICS.topic_key(each.encode()): each for each in (name(random) for _ in range(600))}
    keys = sorted(topics)
    for text in (a_filter(random) for _ in range(40)):
        assert found_by(text, keys)[0] == [key for key in keys if matches(text, topics[key])], text


def test_a_search_jumps_over_what_cannot_match():
    keys = sorted(b"site%d.device%d.state" % (a, b) for a in range(10) for b in range(1000))
    found, steps = found_by("+/device500/#", keys)
    assert (len(found), steps <= 40) == (10, True)
