"""The numbers of MQTT: versions, kinds of packet and reasons."""

from typing import Final

V3_1: Final = 3
V3_1_1: Final = 4
V5: Final = 5

# A packet's kind is the high half of its first byte.
CONNECT: Final = 1
CONNACK: Final = 2
PUBLISH: Final = 3
PUBACK: Final = 4
PUBREC: Final = 5
PUBREL: Final = 6
PUBCOMP: Final = 7
SUBSCRIBE: Final = 8
SUBACK: Final = 9
UNSUBSCRIBE: Final = 10
UNSUBACK: Final = 11
PINGREQ: Final = 12
PINGRESP: Final = 13
DISCONNECT: Final = 14

# The flags of a PUBLISH, beside its QoS in bits 1 and 2.
RETAIN: Final = 1
DUP: Final = 8

LAST_PACKET_ID: Final = 0xFFFF
LONGEST_LENGTH: Final = (1 << 28) - 1
FOREVER: Final = 0xFFFFFFFF  # As a session's expiry.

# The reasons of version 5. From `FAILED` on they are refusals.
SUCCESS: Final = 0
NO_SUBSCRIBERS: Final = 0x10
NO_SUBSCRIPTION: Final = 0x11
FAILED: Final = 0x80
MALFORMED: Final = 0x81
PROTOCOL_ERROR: Final = 0x82
IMPLEMENTATION_SPECIFIC: Final = 0x83
UNSUPPORTED_VERSION: Final = 0x84
BAD_CLIENT_ID: Final = 0x85
BAD_LOGIN: Final = 0x86
NOT_AUTHORIZED: Final = 0x87
UNAVAILABLE: Final = 0x88
SHUTTING_DOWN: Final = 0x8B
BAD_AUTHENTICATION_METHOD: Final = 0x8C
KEEP_ALIVE_TIMEOUT: Final = 0x8D
TAKEN_OVER: Final = 0x8E
BAD_FILTER: Final = 0x8F
BAD_TOPIC: Final = 0x90
UNKNOWN_PACKET_ID: Final = 0x92
RECEIVE_MAXIMUM_EXCEEDED: Final = 0x93
BAD_ALIAS: Final = 0x94
TOO_LARGE: Final = 0x95
QUOTA_EXCEEDED: Final = 0x97
ADMINISTRATIVE_ACTION: Final = 0x98
MAXIMUM_CONNECT_TIME: Final = 0xA0

_OLD_UNAVAILABLE: Final = 3
_OLD_CONNACK_CODES: Final = {
    SUCCESS: 0,
    UNSUPPORTED_VERSION: 1,
    BAD_CLIENT_ID: 2,
    BAD_LOGIN: 4,
    NOT_AUTHORIZED: 5,
    QUOTA_EXCEEDED: 5,
}


def old_connack_code(reason: int) -> int:
    """What a CONNACK before version 5 says for this reason."""
    return _OLD_CONNACK_CODES.get(reason, _OLD_UNAVAILABLE)
