"""A published message. It is shared by all the queues that get it, and never changed there."""

from typing import Final, final

from librt.strings import BytesWriter, read_u32_be, write_u32_be
from mypy_extensions import i64, mypyc_attr

from leveret.protocol.properties import MESSAGE_ID, get_headers, get_property
from leveret.protocol.strings import SHORT_STRING_MAX, make_address, to_bytes, to_text
from leveret.protocol.tables import as_array, as_table, as_text
from leveret.storage.records import NEVER, Record

# About what the objects around one waiting message take.
_OVERHEAD_BYTES: Final = 384
_KEY_OVERHEAD_BYTES: Final = 64

_PERSISTENT: Final = 1
_HAS_PRIORITY: Final = 2
_HAS_COPIES: Final = 4
_REDELIVERED: Final = 8
_HAS_DEATH: Final = 16
_PARTLY_ROUTED: Final = 32
_SINCE_FORMAT_3: Final = 64
_FROM_MQTT: Final = 128


@final
@mypyc_attr(acyclic=True)
class Death:
    """Where a dead letter last died. `x-death` is no proof, since a publisher can write one."""

    def __init__(self, queue: str, address: bytes, trail: list[str]) -> None:
        self.queue = queue
        self.address = address  # The exchange and the key that it had then.
        # The queues that it has died in since a person or a consumer last had a say. Going back to
        # one of them would be a cycle.
        self.trail = trail
        self._encoded = b""

    def encoded(self) -> bytes:
        """Its part of an envelope. Messages that die alike share one `Death`."""
        if not self._encoded:
            out = BytesWriter()
            _write_texts(out, [self.queue, *self.trail])
            out.write(self.address)
            self._encoded = out.getvalue()
        return self._encoded


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class Message:
    def __init__(self, address: bytes, header: bytes, body: bytes, stored_at: int) -> None:
        self.address = address  # The exchange and the key, as on the wire.
        self.header = header
        self.body = body
        self.stored_at = stored_at
        self.deadline = NEVER  # When it expires or, while it is delayed, when it is due.
        self.persistent = False
        self.priority: i64 = -1
        self.copies: list[str] | None = None  # More routing keys, from `CC` and `BCC`.
        self.death: Death | None = None
        # Whether a queue that the message was moved from may have delivered it.
        self.redelivered = False
        # Whether the message is kept for a full queue, after its other queues have had it.
        self.partly_routed = False
        # If it came over MQTT: its flags and properties, of which a header holds only a part.
        self.mqtt: bytes | None = None

    def cost(self) -> i64:
        cost: i64 = len(self.body) + len(self.header) + len(self.address) + _OVERHEAD_BYTES
        if self.copies is not None:
            cost += sum([len(key) + _KEY_OVERHEAD_BYTES for key in self.copies])
        return cost if self.mqtt is None else cost + len(self.mqtt)

    def resent(self, address: bytes, header: bytes, now: int) -> "Message":
        """A copy to send on under this address and header, without the deadline."""
        message = Message(address, header, self.body, now)
        message.persistent = self.persistent
        message.priority = self.priority
        message.copies = self.copies
        message.death = self.death
        message.mqtt = self.mqtt
        return message

    def envelope(self) -> bytes:
        """What the log keeps beside the body:

        flags u8 | priority u8 | [copies] | [queue and trail | old address] | [size u32 | mqtt]
        | address | header

        A list of texts is a count u32, and then each one's size u32 and bytes.
        """
        out = BytesWriter()
        copies, death = self.copies, self.death
        out.append(
            _SINCE_FORMAT_3
            | (_PERSISTENT if self.persistent else 0)
            | (_HAS_PRIORITY if self.priority >= 0 else 0)
            | (_HAS_COPIES if copies is not None else 0)
            | (_REDELIVERED if self.redelivered else 0)
            | (_HAS_DEATH if death is not None else 0)
            | (_PARTLY_ROUTED if self.partly_routed else 0)
            | (_FROM_MQTT if self.mqtt is not None else 0)
        )
        out.append(max(self.priority, 0))
        if copies is not None:
            _write_texts(out, copies)
        if death is not None:
            out.write(death.encoded())
        if self.mqtt is not None:
            write_u32_be(out, len(self.mqtt))
            out.write(self.mqtt)
        out.write(self.address)
        out.write(self.header)
        return out.getvalue()


def has_id(message: Message, identity: bytes) -> bool:
    """`identity` is a short string, as on the wire."""
    return identity in message.header and get_property(message.header, MESSAGE_ID) == identity


def _write_texts(out: BytesWriter, texts: list[str]) -> None:
    write_u32_be(out, len(texts))
    for text in texts:
        data = to_bytes(text)
        write_u32_be(out, len(data))
        out.write(data)


def _read_texts(data: bytes, at: int) -> tuple[list[str], int]:
    """The texts, and where they end."""
    texts: list[str] = []
    count = int(read_u32_be(data, at))
    at += 4
    for _ in range(count):
        end = at + 4 + int(read_u32_be(data, at))
        texts.append(to_text(data[at + 4 : end]))
        at = end
    return texts, at


def _address_end(data: bytes, at: int) -> int:
    key = at + 1 + data[at]
    return key + 1 + data[key]


def from_record(record: Record) -> Message:
    return from_envelope(record.envelope, record.body, record.stored_at, record.deadline)


def from_envelope(data: bytes, body: bytes, stored_at: int, deadline: int) -> Message:
    flags = data[0]
    at = 2
    copies: list[str] | None = None
    death: Death | None = None
    if flags & _HAS_COPIES:
        copies, at = _read_texts(data, at)
    if flags & _HAS_DEATH:
        queues, start = _read_texts(data, at)
        at = _address_end(data, start)
        death = Death(queues[0], data[start:at], queues[1:])
    mqtt: bytes | None = None
    if flags & _FROM_MQTT:
        start = at + 4
        at = start + int(read_u32_be(data, at))
        mqtt = data[start:at]
    header = _address_end(data, at)
    message = Message(data[at:header], data[header:], body, stored_at)
    message.deadline = deadline
    message.persistent = flags & _PERSISTENT != 0
    message.priority = data[1] if flags & _HAS_PRIORITY else -1
    message.copies = copies
    message.mqtt = mqtt
    message.death = death if flags & _SINCE_FORMAT_3 else _death_in_header(message.header)
    message.redelivered = flags & _REDELIVERED != 0
    message.partly_routed = flags & _PARTLY_ROUTED != 0
    return message


def _death_in_header(header: bytes) -> Death | None:
    """Format 2 has only the header to go by, and its dead letters must stay fit to replay."""
    listed = as_array(get_headers(header).get("x-death")) if b"x-death" in header else None
    latest = (as_table(listed[0]) if listed else None) or {}
    keys = as_array(latest.get("routing-keys"))
    queue, exchange = as_text(latest.get("queue")), as_text(latest.get("exchange")) or ""
    key = (as_text(keys[0]) if keys else None) or ""
    if queue is None or max(len(to_bytes(exchange)), len(to_bytes(key))) > SHORT_STRING_MAX:
        return None
    trail = [] if as_text(latest.get("reason")) == "rejected" else [queue]
    return Death(queue, make_address(exchange, key), trail)
