"""Messages as MQTT sees them.

A message that came over MQTT has the header that RabbitMQ would give it, for the other protocols.
Its `mqtt` field has what a subscriber must get unchanged:

    the flags of its PUBLISH u8 | any signature (16) | its properties, but not expiry or alias
"""

from hashlib import blake2b
from typing import Final, final

from leveret.broker.core.clock import SECOND
from leveret.broker.core.intake import MAX_TTL_MS, make_message
from leveret.broker.core.message import Message
from leveret.broker.core.settings import Settings
from leveret.protocol.frames import FRAME_OVERHEAD
from leveret.protocol.mqtt.codes import RETAIN, TOO_LARGE
from leveret.protocol.mqtt.crossing import (
    mqtt_properties,
    plain_header,
    with_expiry,
    with_mqtt_properties,
)
from leveret.protocol.mqtt.errors import MqttError, protocol_error
from leveret.protocol.mqtt.properties import (
    MESSAGE_EXPIRY,
    PAYLOAD_FORMAT,
    RESPONSE_TOPIC,
    SUBSCRIPTION_ID,
    Properties,
    encode_number,
)
from leveret.protocol.mqtt.requests import Options, Will
from leveret.protocol.mqtt.topics import Topics
from leveret.protocol.properties import Summary
from leveret.protocol.strings import short_string

# A further flag: the message is a retained one's copy, made for one subscription.
COPY: Final = 0x10
# Another: a digest of its publisher's client id follows, since some of that client's subscriptions
# want the message and others have No Local.
SIGNED: Final = 0x20
_SIGNATURE_SIZE: Final = 16
_QOS_1: Final = 2


def flags_of(message: Message) -> int:
    if message.mqtt is None:
        return _QOS_1 if message.persistent else 0
    # As a dead letter it goes to other subscriptions.
    return message.mqtt[0] if message.death is None else message.mqtt[0] & ~COPY


def mqtt_field(flags: int, given: Properties) -> bytes:
    kept = Properties()
    kept.strings, kept.pairs = given.strings, given.pairs
    if PAYLOAD_FORMAT in given.numbers:
        kept.numbers[PAYLOAD_FORMAT] = given.numbers[PAYLOAD_FORMAT]
    return flags.to_bytes(1, "big") + kept.encode()


def _signature(client_id: str) -> bytes:
    return blake2b(client_id.encode(), digest_size=_SIGNATURE_SIZE).digest()


def signed(field: bytes, client_id: str) -> bytes:
    return bytes([field[0] | SIGNED]) + _signature(client_id) + field[1:]


def is_signed_by(message: Message, client_id: str) -> bool:
    field = message.mqtt or b"\0"
    return field[0] & SIGNED != 0 and field.startswith(_signature(client_id), 1)


def _properties_in(field: bytes) -> bytes:
    return field[1 + _SIGNATURE_SIZE if field[0] & SIGNED else 1 :]


def seconds_left(message: Message, now: int) -> int:
    return max((message.deadline - now + SECOND - 1) // SECOND, 0)


def copy_for(retained: Message, options: Options, now: int) -> Message:
    copy = retained.resent(retained.address, retained.header, now)
    qos = min(flags_of(retained) >> 1 & 3, options.qos)
    properties = _properties_in(retained.mqtt or b"\0")
    if options.identifier:
        properties += encode_number(SUBSCRIPTION_ID, options.identifier)
    copy.mqtt = bytes([COPY | qos << 1 | RETAIN]) + properties
    copy.persistent, copy.deadline = qos > 0, retained.deadline
    return copy


@final
class Mapping:
    def __init__(self, settings: Settings) -> None:
        self.topics = Topics(settings.mqtt_sparkplug)
        self._exchange = short_string(settings.mqtt_exchange)
        # AMQP cannot split a header, so a larger one would break the connection of its consumer.
        self._largest_header: int = settings.frame_max - FRAME_OVERHEAD

    def address_of(self, topic: bytes) -> bytes:
        """Raises MqttError."""
        key = self.topics.topic_key(topic)
        return self._exchange + len(key).to_bytes(1, "big") + key

    def check_size(self, properties: bytes) -> None:
        if len(properties) > self._largest_header:
            text = f"the properties take {len(properties)} bytes, more than frame_max allows"
            raise MqttError(TOO_LARGE, text)

    def header_of(self, flags: int, size: int, given: Properties, second: int) -> bytes:
        """A message's header. Raises MqttError."""
        response_topic = given.strings.get(RESPONSE_TOPIC, b"")
        if b"+" in response_topic or b"#" in response_topic:
            raise protocol_error("the response topic has a wildcard")
        header = plain_header(size, flags >= _QOS_1)
        if (expiry := given.numbers.get(MESSAGE_EXPIRY)) is not None:
            header = with_expiry(header, min(1000 * expiry, MAX_TTL_MS), second)
        header = with_mqtt_properties(header, given, self.topics)
        self.check_size(header)
        return header

    def will_message(self, will: Will, now: int) -> Message:
        """Raises MqttError."""
        flags, summary = will.qos << 1 | (RETAIN if will.retain else 0), Summary()
        header = self.header_of(flags, len(will.payload), will.properties, 0)
        summary.read(header)
        message = make_message(self.address_of(will.topic), header, summary, will.payload, now)
        message.mqtt = mqtt_field(flags, will.properties)
        return message

    def properties_of(self, message: Message, header: bytes) -> bytes:
        """Apart from the expiry. `header` is the one that its queue delivers it with."""
        if message.mqtt is not None:
            return _properties_in(message.mqtt)
        return mqtt_properties(header, self.topics).encode()
