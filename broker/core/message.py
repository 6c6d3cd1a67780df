"""A published message. It is shared by all the queues that get it, and never changed there."""

from typing import Final, final

from librt.strings import BytesWriter, read_u32_be, write_u32_be
from mypy_extensions import mypyc_attr

from leveret.protocol.strings import to_bytes, to_text
from leveret.storage.records import NEVER, Record

# About what the objects around one waiting message take.
_OVERHEAD_BYTES: Final = 256
_KEY_OVERHEAD_BYTES: Final = 64

_PERSISTENT: Final = 1
_HAS_PRIORITY: Final = 2
_HAS_COPIES: Final = 4


@final
@mypyc_attr(acyclic=True)
class Message:
    def __init__(self, address: bytes, header: bytes, body: bytes, stored_at: int) -> None:
        self.address = address  # The exchange and the key, as on the wire.
        self.header = header
        self.body = body
        self.stored_at = stored_at
        self.deadline = NEVER  # When it expires or, while it is delayed, when it is due.
        self.persistent = False
        self.priority = -1
        self.copies: list[str] | None = None  # More routing keys, from `CC` and `BCC`.

    def cost(self) -> int:
        cost = len(self.body) + len(self.header) + len(self.address) + _OVERHEAD_BYTES
        if self.copies is not None:
            cost += sum([len(key) + _KEY_OVERHEAD_BYTES for key in self.copies])
        return cost

    def resent(self, address: bytes, header: bytes, now: int) -> "Message":
        """This message on a new journey, without its deadline."""
        message = Message(address, header, self.body, now)
        message.persistent = self.persistent
        message.priority = self.priority
        message.copies = self.copies
        return message

    def envelope(self) -> bytes:
        """What the log keeps beside the body:

        flags u8 | priority u8 | [count u32 | (size u32 | key)...] | address | content header
        """
        out = BytesWriter()
        copies = self.copies
        out.append(
            (_PERSISTENT if self.persistent else 0)
            | (_HAS_PRIORITY if self.priority >= 0 else 0)
            | (_HAS_COPIES if copies is not None else 0)
        )
        out.append(max(self.priority, 0))
        if copies is not None:
            write_u32_be(out, len(copies))
            for key in copies:
                write_u32_be(out, len(to_bytes(key)))
                out.write(to_bytes(key))
        out.write(self.address)
        out.write(self.header)
        return out.getvalue()


def from_record(record: Record) -> Message:
    data = record.envelope
    at = 2
    copies: list[str] | None = None
    if data[0] & _HAS_COPIES:
        copies = []
        at += 4
        for _ in range(int(read_u32_be(data, 2))):
            end = at + 4 + int(read_u32_be(data, at))
            copies.append(to_text(data[at + 4 : end]))
            at = end
    key = at + 1 + data[at]
    header = key + 1 + data[key]
    message = Message(data[at:header], data[header:], record.body, record.stored_at)
    message.deadline = record.deadline
    message.persistent = data[0] & _PERSISTENT != 0
    message.priority = data[1] if data[0] & _HAS_PRIORITY else -1
    message.copies = copies
    return message
