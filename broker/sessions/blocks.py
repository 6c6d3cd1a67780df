"""Unacknowledged deliveries in blocks, which can be packed into about a dozen bytes for each."""

from typing import Final, final

from librt.strings import BytesWriter

from leveret.broker.lanes.entry import Entry
from leveret.storage.records import NEVER

BLOCK_ENTRIES: Final = 128

_COLUMNS: Final = 9
_BLOCK_OVERHEAD_BYTES: Final = 300


def pack_rows(numbers: list[int], columns: int) -> bytes:
    """Each number as its difference from the one above it, seven bits to a byte."""
    out = BytesWriter()
    for at in range(len(numbers)):
        difference = numbers[at] - (numbers[at - columns] if at >= columns else 0)
        rest = 2 * difference if difference >= 0 else -2 * difference - 1
        while rest >= 0x80:
            out.append(rest & 0x7F | 0x80)
            rest >>= 7
        out.append(rest)
    return out.getvalue()


def unpack_rows(data: bytes, columns: int) -> list[int]:
    numbers: list[int] = []
    value = shift = 0
    for at in range(len(data)):
        byte = data[at]
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            difference = -((value + 1) >> 1) if value & 1 else value >> 1
            numbers.append(difference + (numbers[-columns] if len(numbers) >= columns else 0))
            value = shift = 0
    return numbers


@final
class Block:
    """In the order of their tags. It has either `entries` or their `packed` form."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.packed = b""
        self.last_tag = 0  # The highest tag that it ever had.
        self.ack_by = NEVER  # No answer is due earlier.
        self._consumers: list[object] = []
        self._count = 0

    def add(self, entry: Entry) -> None:
        self.entries.append(entry)
        self.last_tag = entry.tag
        self.ack_by = min(self.ack_by, entry.ack_by)

    def count(self) -> int:
        return self._count if self.packed else len(self.entries)

    def cost(self) -> int:
        """The memory that it takes while it is packed."""
        return len(self.packed) + 8 * len(self._consumers) + _BLOCK_OVERHEAD_BYTES

    def pack(self) -> None:
        """Their messages must have been evicted."""
        consumers: dict[object, int] = {}
        numbers: list[int] = []
        for entry in self.entries:
            flags = entry.level << 2 | (2 if entry.durable else 0) | (1 if entry.redelivered else 0)
            numbers += [entry.position, entry.order, entry.size, entry.stored_at, entry.deadline]
            consumer = consumers.setdefault(entry.consumer, len(consumers))
            numbers += [entry.tag, entry.ack_by, flags, consumer]
        self.packed = pack_rows(numbers, _COLUMNS)
        self._consumers = list(consumers)
        self._count = len(self.entries)
        self.entries = []

    def unpack(self) -> None:
        numbers = unpack_rows(self.packed, _COLUMNS)
        for at in range(0, len(numbers), _COLUMNS):
            entry = Entry(
                numbers[at], numbers[at + 1], numbers[at + 2], numbers[at + 3], numbers[at + 4]
            )
            entry.tag, entry.ack_by, flags = numbers[at + 5], numbers[at + 6], numbers[at + 7]
            entry.level, entry.durable, entry.redelivered = (
                flags >> 2,
                flags & 2 != 0,
                flags & 1 != 0,
            )
            entry.consumer = self._consumers[numbers[at + 8]]
            self.entries.append(entry)
        self.packed = b""
        self._consumers = []
