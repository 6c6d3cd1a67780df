"""The properties of version 5: each is an id, and a value whose type follows from the id."""

from typing import Final, final

from librt.strings import BytesWriter, write_u16_be, write_u32_be

from leveret.protocol.mqtt.errors import malformed, protocol_error
from leveret.protocol.mqtt.fields import Fields, write_sized, write_varint

PAYLOAD_FORMAT: Final = 1
MESSAGE_EXPIRY: Final = 2
CONTENT_TYPE: Final = 3
RESPONSE_TOPIC: Final = 8
CORRELATION_DATA: Final = 9
SUBSCRIPTION_ID: Final = 11
SESSION_EXPIRY: Final = 17
ASSIGNED_CLIENT_ID: Final = 18
AUTHENTICATION_METHOD: Final = 21
AUTHENTICATION_DATA: Final = 22
WANTS_PROBLEMS: Final = 23
WILL_DELAY: Final = 24
WANTS_RESPONSE_INFORMATION: Final = 25
SERVER_REFERENCE: Final = 28
REASON_STRING: Final = 31
RECEIVE_MAXIMUM: Final = 33
ALIAS_MAXIMUM: Final = 34
ALIAS: Final = 35
USER_PROPERTY: Final = 38
MAXIMUM_PACKET_SIZE: Final = 39


def _ids(*ids: int) -> int:
    return sum([1 << each for each in ids])


# By type. The others are text.
_FLAGS: Final[int] = _ids(PAYLOAD_FORMAT, WANTS_PROBLEMS, WANTS_RESPONSE_INFORMATION)
_SHORTS: Final[int] = _ids(RECEIVE_MAXIMUM, ALIAS_MAXIMUM, ALIAS)
_LONGS: Final[int] = _ids(MESSAGE_EXPIRY, SESSION_EXPIRY, WILL_DELAY, MAXIMUM_PACKET_SIZE)
_BINARY: Final[int] = _ids(CORRELATION_DATA, AUTHENTICATION_DATA)
_NEVER_ZERO: Final[int] = _ids(SUBSCRIPTION_ID, RECEIVE_MAXIMUM, MAXIMUM_PACKET_SIZE)

# What a client may send where.
IN_UNSUBSCRIBE: Final[int] = _ids(USER_PROPERTY)
IN_SUBSCRIBE: Final[int] = _ids(USER_PROPERTY, SUBSCRIPTION_ID)
IN_ANSWER: Final[int] = _ids(USER_PROPERTY, REASON_STRING)
IN_DISCONNECT: Final[int] = IN_ANSWER | _ids(SESSION_EXPIRY, SERVER_REFERENCE)
_IN_MESSAGE: Final[int] = _ids(
    USER_PROPERTY, PAYLOAD_FORMAT, MESSAGE_EXPIRY, CONTENT_TYPE, RESPONSE_TOPIC, CORRELATION_DATA
)
IN_PUBLISH: Final[int] = _IN_MESSAGE | _ids(ALIAS)
IN_WILL: Final[int] = _IN_MESSAGE | _ids(WILL_DELAY)
IN_CONNECT: Final[int] = _ids(
    USER_PROPERTY,
    SESSION_EXPIRY,
    AUTHENTICATION_METHOD,
    AUTHENTICATION_DATA,
    WANTS_PROBLEMS,
    WANTS_RESPONSE_INFORMATION,
    RECEIVE_MAXIMUM,
    ALIAS_MAXIMUM,
    MAXIMUM_PACKET_SIZE,
)


@final
class Properties:
    def __init__(self) -> None:
        self.numbers: dict[int, int] = {}
        self.strings: dict[int, bytes] = {}
        self.pairs: list[tuple[bytes, bytes]] = []  # The user's, in order. A name may repeat.

    def encode(self) -> bytes:
        """Without their length."""
        out = BytesWriter()
        for which, number in self.numbers.items():
            write_number(out, which, number)
        for which, string in self.strings.items():
            out.append(which)
            write_sized(out, string)
        for name, value in self.pairs:
            out.append(USER_PROPERTY)
            write_sized(out, name)
            write_sized(out, value)
        return out.getvalue()


def write_number(out: BytesWriter, which: int, number: int) -> None:
    out.append(which)
    if _LONGS >> which & 1:
        write_u32_be(out, number)
    elif _SHORTS >> which & 1:
        write_u16_be(out, number)
    else:
        write_varint(out, number)


def encode_number(which: int, number: int) -> bytes:
    out = BytesWriter()
    write_number(out, which, number)
    return out.getvalue()


def _read_number(fields: Fields, which: int) -> int:
    if _FLAGS >> which & 1:
        number = fields.byte()
        if number > 1:
            raise protocol_error(f"property {which} must be 0 or 1")
        return number
    if _LONGS >> which & 1:
        number = fields.long()
    else:
        number = fields.short() if _SHORTS >> which & 1 else fields.varint()
    if not number and _NEVER_ZERO >> which & 1:
        raise protocol_error(f"property {which} must not be 0")
    return number


def decode_properties(block: bytes, allowed: int) -> Properties:
    properties, fields = Properties(), Fields(block, 0, len(block))
    while fields.has_more():
        which = fields.byte()
        if which > MAXIMUM_PACKET_SIZE or not allowed >> which & 1:
            raise malformed(f"property {which} does not belong in this packet")
        if which == USER_PROPERTY:
            name = fields.text()
            properties.pairs.append((name, fields.text()))
        elif which in properties.numbers or which in properties.strings:
            raise protocol_error(f"property {which} is given twice")
        elif which == SUBSCRIPTION_ID or (_FLAGS | _SHORTS | _LONGS) >> which & 1:
            properties.numbers[which] = _read_number(fields, which)
        else:
            properties.strings[which] = fields.binary() if _BINARY >> which & 1 else fields.text()
    return properties
