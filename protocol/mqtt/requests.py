"""The packets of a client that do not come once per message."""

from typing import Final, NamedTuple

from leveret.protocol.mqtt.codes import UNSUPPORTED_VERSION, V3_1, V3_1_1, V5
from leveret.protocol.mqtt.errors import MqttError, malformed, protocol_error
from leveret.protocol.mqtt.fields import Fields
from leveret.protocol.mqtt.properties import (
    IN_CONNECT,
    IN_DISCONNECT,
    IN_SUBSCRIBE,
    IN_UNSUBSCRIBE,
    IN_WILL,
    SESSION_EXPIRY,
    SUBSCRIPTION_ID,
    Properties,
    decode_properties,
)

# When a subscription is sent the retained messages that match it.
SEND_ALWAYS: Final = 0
SEND_IF_NEW: Final = 1
SEND_NEVER: Final = 2

_NAMES: Final = {V3_1: b"MQIsdp", V3_1_1: b"MQTT", V5: b"MQTT"}
# Mosquitto's bridges set this in their version, to ask not to be sent their own messages.
_BRIDGE: Final = 0x80


class Will(NamedTuple):
    topic: bytes
    payload: bytes
    qos: int
    retain: bool
    properties: Properties


class Connect(NamedTuple):
    client_id: str
    clean_start: bool
    keep_alive: int  # In seconds.
    user: str | None
    password: bytes | None
    will: Will | None
    properties: Properties


class Options(NamedTuple):
    """Of one subscription."""

    qos: int
    no_local: bool = False
    retain_as_published: bool = False
    retain_handling: int = SEND_ALWAYS
    identifier: int = 0


PLAIN_OPTIONS: Final = [Options(qos) for qos in range(3)]


def _properties(fields: Fields, version: int, allowed: int) -> Properties:
    return decode_properties(fields.block() if version == V5 else b"", allowed)


def decode_version(fields: Fields) -> tuple[int, bool]:
    """The start of a CONNECT: its version, and whether the client is another broker's bridge."""
    name = fields.binary()
    if name not in _NAMES.values():
        raise malformed(f"it does not speak MQTT: it names the protocol {name[:20]!r}")
    level = fields.byte()
    version = level & ~_BRIDGE
    if _NAMES.get(version) != name:
        raise MqttError(UNSUPPORTED_VERSION, f"there is no version {level} of {name.decode()}")
    return version, level != version


def decode_connect(fields: Fields, version: int) -> Connect:
    """What follows the version."""
    flags, keep_alive = fields.byte(), fields.short()
    has_will, will_qos = flags & 4, flags >> 3 & 3
    if flags & 1 or will_qos == 3 or (not has_will and flags & 0x38):
        raise malformed(f"the flags of CONNECT, {flags:#04x}, make no sense")
    properties = _properties(fields, version, IN_CONNECT)
    client_id = fields.text().decode()
    will = None
    if has_will:
        will_properties = _properties(fields, version, IN_WILL)
        topic = fields.text()
        will = Will(topic, fields.binary(), will_qos, flags & 0x20 != 0, will_properties)
    user = fields.text().decode() if flags & 0x80 else None
    password = fields.binary() if flags & 0x40 else None
    fields.finish()
    return Connect(client_id, flags & 2 != 0, keep_alive, user, password, will, properties)


def decode_subscribe(fields: Fields, version: int) -> tuple[int, list[tuple[bytes, Options]]]:
    packet_id = fields.packet_id()
    identifier = _properties(fields, version, IN_SUBSCRIBE).numbers.get(SUBSCRIPTION_ID, 0)
    filters: list[tuple[bytes, Options]] = []
    while fields.has_more():
        text = fields.text()
        bits = fields.byte()
        if bits & 3 == 3 or bits >> 4 > SEND_NEVER or (version < V5 and bits > 3):
            raise malformed(f"the options of a subscription, {bits:#04x}, make no sense")
        if bits < 3 and not identifier:
            options = PLAIN_OPTIONS[bits]
        else:
            options = Options(bits & 3, bits & 4 != 0, bits & 8 != 0, bits >> 4, identifier)
        filters.append((text, options))
    if not filters:
        raise protocol_error("SUBSCRIBE names no filter")
    return packet_id, filters


def decode_unsubscribe(fields: Fields, version: int) -> tuple[int, list[bytes]]:
    packet_id = fields.packet_id()
    _properties(fields, version, IN_UNSUBSCRIBE)
    filters: list[bytes] = []
    while fields.has_more():
        filters.append(fields.text())
    if not filters:
        raise protocol_error("UNSUBSCRIBE names no filter")
    return packet_id, filters


def decode_ending(fields: Fields, version: int, allowed: int) -> tuple[int, Properties]:
    """The reason and the properties with which version 5 may end a packet."""
    reason = fields.byte() if version == V5 and fields.has_more() else 0
    properties = _properties(fields, version, allowed) if fields.has_more() else Properties()
    fields.finish()
    return reason, properties


def decode_disconnect(fields: Fields, version: int) -> tuple[int, int | None]:
    """The reason, and the session's new expiry."""
    reason, properties = decode_ending(fields, version, IN_DISCONNECT)
    return reason, properties.numbers.get(SESSION_EXPIRY)
