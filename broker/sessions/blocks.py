"""Unacknowledged deliveries in blocks, which can be packed into about a dozen bytes for each."""

from typing import Final, final

from librt.strings import BytesWriter, read_i64_be, write_i64_be

from leveret.broker.lanes.entry import Entry
from leveret.storage.records import NEVER

BLOCK_ENTRIES: Final = 128

_COLUMNS: Final = 9
_TAG_COLUMN: Final = 5
_HEAD_SIZE: Final = 9
_BLOCK_OVERHEAD_BYTES: Final = 300


def pack_rows(numbers: list[int], columns: int) -> bytes:
    """Each column's least number (8 bytes) and width (1), then the rows as differences from those.

    All rows have one size, so that any of them can be read alone.
    """
    out = BytesWriter()
    leasts: list[int] = []
    widths: list[int] = []
    for column in range(columns):
        least = most = numbers[column]
        for at in range(column, len(numbers), columns):
            least, most = min(least, numbers[at]), max(most, numbers[at])
        leasts.append(least)
        widths.append(((most - least).bit_length() + 7) >> 3)
        write_i64_be(out, least)
        out.append(widths[column])
    for at in range(len(numbers)):
        rest = numbers[at] - leasts[at % columns]
        for _ in range(widths[at % columns]):
            out.append(rest & 0xFF)
            rest >>= 8
    return out.getvalue()


def unpack_row(data: bytes, columns: int, row: int) -> list[int]:
    at = _HEAD_SIZE * columns
    for column in range(columns):
        at += row * data[_HEAD_SIZE * column + 8]
    numbers: list[int] = []
    for column in range(columns):
        width, value = data[_HEAD_SIZE * column + 8], 0
        for byte in range(at + width - 1, at - 1, -1):
            value = value << 8 | data[byte]
        numbers.append(int(read_i64_be(data, _HEAD_SIZE * column)) + value)
        at += width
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
        self._rows = 0
        self._taken = 0  # A bit for each packed row that has been answered.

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
        self._count = self._rows = len(self.entries)
        self._taken = 0
        self.entries = []

    def unpack(self) -> None:
        self.entries = self._packed_entries()
        self.packed = b""
        self._consumers = []

    def _packed_entries(self) -> list[Entry]:
        return [self.entry_at(row) for row in range(self._rows) if not self._taken >> row & 1]

    def entries_unless_all_of(self, consumers: dict[object, Entry]) -> list[Entry]:
        """A packed block gives copies, and none if it has no other consumers than these."""
        if not self.packed:
            return self.entries
        return [] if all(each in consumers for each in self._consumers) else self._packed_entries()

    # While it is packed. Answers in random order would otherwise each unpack a whole block.

    def find(self, tag: int) -> int:
        """The row of this tag, or -1."""
        low = 0
        high = self._rows
        row = max(high - 1 - (self.last_tag - tag), 0)  # Right if no tag is missing.
        while low <= row < high:
            found = unpack_row(self.packed, _COLUMNS, row)[_TAG_COLUMN]
            if found == tag:
                return -1 if self._taken >> row & 1 else row
            low, high = (row + 1, high) if found < tag else (low, row)
            row = (low + high) >> 1
        return -1

    def entry_at(self, row: int) -> Entry:
        numbers = unpack_row(self.packed, _COLUMNS, row)
        entry = Entry(numbers[0], numbers[1], numbers[2], numbers[3], numbers[4])
        entry.tag, entry.ack_by, flags = numbers[_TAG_COLUMN], numbers[6], numbers[7]
        entry.level, entry.durable, entry.redelivered = flags >> 2, flags & 2 != 0, flags & 1 != 0
        entry.consumer = self._consumers[numbers[8]]
        return entry

    def strike(self, row: int) -> None:
        self._taken |= 1 << row
        self._count -= 1

    def is_sparse(self) -> bool:
        return 8 * self._count < self._rows
