"""The target for MQTT's codec, and conversations for the fuzzer to start from."""

import contextlib

from leveret.protocol.errors import AmqpError
from leveret.protocol.mqtt import properties, requests
from leveret.protocol.mqtt.crossing import mqtt_properties, plain_header, with_mqtt_properties
from leveret.protocol.mqtt.fields import Fields
from leveret.protocol.mqtt.reader import PacketReader
from leveret.protocol.mqtt.topics import Topics
from leveret.protocol.properties import Summary
from tests.support.mqtt import Packets, packet

TOPICS = Topics(True)


def _publish(fields):
    topic = fields.binary()
    key = TOPICS.topic_key(topic)
    assert TOPICS.topic_of(key) == topic or b"___" in topic
    fields.packet_id()
    given = properties.decode_properties(fields.block(), properties.IN_PUBLISH)
    header = with_mqtt_properties(plain_header(0, True), given, TOPICS)
    Summary().read(header)
    properties.decode_properties(mqtt_properties(header, TOPICS).encode(), properties.IN_PUBLISH)


def _subscribe(fields):
    for text, _ in requests.decode_subscribe(fields, 5)[1]:
        assert TOPICS.filter_of(TOPICS.filter_key(text)) == text or b"___" in text


_DECODERS = (
    _publish,
    _subscribe,
    lambda fields: requests.decode_connect(fields, requests.decode_version(fields)[0]),
    lambda fields: requests.decode_unsubscribe(fields, 5),
    lambda fields: requests.decode_disconnect(fields, 5),
)


def fuzz_mqtt_packets(data):
    """The first byte says how the stream is cut, which must make no difference."""

    def read(step):
        reader, found = PacketReader(4096), []
        with contextlib.suppress(AmqpError):
            for at in range(1, len(data), step):
                reader.feed(data[at : at + step])
                while reader.advance():
                    found.append((reader.head, reader.fields.rest()))
        return found

    if data:
        packets = read(len(data))
        assert read(data[0] + 1) == packets
        for _, fields in packets:
            for decode in _DECODERS:
                with contextlib.suppress(AmqpError):
                    decode(Fields(fields, 0, len(fields)))


def _conversation(version, clean):
    client = Packets(version)
    will = {"topic": "a/w", "qos": 2, "retain": True, "delay": 1, "expiry": 5}
    limits = {"receive_maximum": 2, "alias_maximum": 1, "packet_size": 200}
    more = {"pairs": [("k", "v")], "correlation": b"\xff", "response_topic": "r/1", "alias": 1}
    return b"".join(
        [
            client.connect_packet("c", clean, will=will, session_expiry=9 * (not clean), **limits),
            client.publish_packet("a/b.c", b"kept", 2, True, id=1, expiry=1, **more),
            client.subscribe_packet(("a/+", 2), "#", ("$share/g/a/#", 1), ids=[7]),
            client.publish_packet("a/*", b"x", 1),
            client.publish_packet("$a/b", b"", 0, True),
            *(packet(kind, b"\0\1") for kind in ("PUBREL", "PUBREC", "PUBCOMP")),
            packet("PUBACK", b"\0\2"),
            client.unsubscribe_packet("#", "$share/g/a/#"),
            packet("PINGREQ"),
            packet("DISCONNECT", b"\4" * (version == 5)),
        ]
    )


CONVERSATIONS = [_conversation(version, clean) for version in (3, 4, 5) for clean in (True, False)]
