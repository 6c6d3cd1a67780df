"""Which records are still live.

A run is up to 1,024 consecutive records of one lane in one segment. Memory holds a few numbers
and a bitmap for each run, and nothing for each record. A position names a record in a lane:

    segment number (30 bits) | run within the segment (22 bits) | slot (10 bits)

so positions grow along a lane, are never reused, and survive compaction. A set of a run's slots is
an integer with a bit for each.
"""

from typing import Final, final

from librt.strings import BytesWriter, write_i64_be, write_u16_be, write_u32_be
from mypy_extensions import i64, mypyc_attr

from leveret.storage.records import NEVER, placement_share

SLOT_BITS: Final = 10
RUN_SLOTS: Final = 1 << SLOT_BITS
SLOT_MASK: Final = RUN_SLOTS - 1
SEGMENT_SHIFT: Final = 32
ROW_SIZE: Final = 35  # What the index takes for each record of a run,
LINE_SIZE: Final = 63  # and for each run.

# Stands for a record's size beyond its body when garbage is estimated.
_TYPICAL_OVERHEAD: Final = 100
# Most runs of a backlog have this bitmap, so they share it. It is replaced, and never changed.
_NONE_SETTLED: Final = bytearray()


def is_set(bitmap: bytes, slot: int) -> bool:
    return slot >> 3 < len(bitmap) and bitmap[slot >> 3] >> (slot & 7) & 1 == 1


def slots_in(slots: int) -> list[int]:
    if slots.bit_count() == 1:
        return [slots.bit_length() - 1]
    found: list[int] = []
    bitmap = slots.to_bytes((slots.bit_length() + 7) >> 3, "little")
    for at in range(len(bitmap)):
        byte = bitmap[at]
        slot = at << 3
        while byte:
            if byte & 1:
                found.append(slot)
            byte >>= 1
            slot += 1
    return found


def ranges_in(slots: int) -> list[tuple[int, int]]:
    """The first slot and the length of each unbroken range."""
    edges = slots_in(slots ^ slots << 1)
    return [(edges[at], edges[at + 1] - edges[at]) for at in range(0, len(edges), 2)]


@final
@mypyc_attr(acyclic=True)
class Rows:
    """An index as it grows. The runs of a fanout share one for as long as they are alike."""

    def __init__(self, start: bytes) -> None:
        self.count: i64 = len(start) // ROW_SIZE
        writer = BytesWriter()
        writer.write(start)
        self._writer: BytesWriter | None = writer
        self._closed = b""
        self._last_slot = -1
        self._last_offset: i64 = 0

    def add(
        self,
        slot: int,
        persistent: bool,
        offset: i64,
        record_size: int,
        body_size: int,
        deadline: i64,
        stored_at: i64,
    ) -> None:
        """`index.py` reads the row back."""
        out = self._writer
        assert out is not None
        write_u16_be(out, slot)
        out.append(1 if persistent else 0)
        write_i64_be(out, offset)
        write_u32_be(out, record_size)
        write_u32_be(out, body_size)
        write_i64_be(out, deadline)
        write_i64_be(out, stored_at)
        self.count += 1
        self._last_slot = slot
        self._last_offset = offset
        if self.count == RUN_SLOTS:
            self.close()

    def close(self) -> bytes:
        """All its rows, once it takes no more. They then need less memory, and no copy to read."""
        self._closed = self.first(self.count)
        self._writer = None
        return self._closed

    def ends_with(self, count: int, slot: int, offset: i64) -> bool:
        return self.count == count and self._last_offset == offset and self._last_slot == slot

    def first(self, count: int) -> bytes:
        writer = self._writer  # The log's thread may close it meanwhile.
        data = self._closed if writer is None else writer.getvalue()
        return data if count == self.count else data[: count * ROW_SIZE]


@final
@mypyc_attr(acyclic=True)
class Run:
    def __init__(self, base: int, lane: int) -> None:
        self.base = base  # The position of slot 0.
        self.lane = lane
        self.count = 0
        self.live = 0
        self.live_bytes = 0  # Of bodies.
        self.earliest = NEVER  # No deadline in it is earlier.
        self.oldest = NEVER  # No record in it was stored earlier.
        self.settled = _NONE_SETTLED
        self.has_persistent = False
        self.has_transient = False
        # As the segment file was last written: this run's records, bodies and share of its size.
        self.filed = 0
        self.filed_bytes = 0
        self.file_share = 0
        # The run's index, until the segment is sealed. After that, where the file has it.
        self.rows: Rows | None = None
        self.index_at = 0
        self.index_checksum = 0
        self.last_batch = 0  # The one that holds its newest record.

    def add(
        self,
        slot: int,
        offset: i64,
        record_size: i64,
        placements: i64,
        body_size: int,
        stored_at: i64,
        deadline: i64,
        persistent: bool,
        sibling: "Run | None",
    ) -> bool:
        """Note a record that lies at `offset` in the file. Returns whether that took a new row.

        `sibling` is the run that was added to last, which may have got the same record.
        """
        rows = self.rows
        assert rows is not None
        if not self.filed:
            self.file_share = LINE_SIZE
            alike = None if sibling is None else sibling.rows
            if alike is not None and alike.ends_with(1, slot, offset):
                rows = self.rows = alike
        is_new = not rows.ends_with(self.filed + 1, slot, offset)
        if is_new:
            if rows.count != self.filed:
                rows = self.rows = Rows(rows.first(self.filed))
            rows.add(slot, persistent, offset, record_size, body_size, deadline, stored_at)
        self.count = slot + 1
        self.live += 1
        self.live_bytes += body_size
        self.filed += 1
        self.filed_bytes += body_size
        self.file_share += placement_share(record_size, placements) + (ROW_SIZE if is_new else 0)
        if deadline < self.earliest:
            self.earliest = deadline
        if stored_at < self.oldest:
            self.oldest = stored_at
        if persistent:
            self.has_persistent = True
        else:
            self.has_transient = True
        return is_new

    def refile(self, listed: "Run") -> None:
        """Take over what a file's directory says of this run."""
        self.lane = listed.lane
        self.filed = listed.filed
        self.filed_bytes = listed.filed_bytes
        self.file_share = listed.file_share
        self.index_at = listed.index_at
        self.index_checksum = listed.index_checksum

    def live_slots(self) -> int:
        return (1 << self.count) - 1 & ~int.from_bytes(self.settled, "little")

    def is_live(self, slot: i64) -> bool:
        if slot >> 3 >= len(self.settled):
            return slot < self.count
        return slot < self.count and not self.settled[slot >> 3] >> (slot & 7) & 1

    def settle(self, slot: i64) -> None:
        if slot >= self.count:
            return
        if slot >> 3 >= len(self.settled):
            more = min(2 * (slot >> 3) + 1, RUN_SLOTS >> 3) - len(self.settled)
            self.settled = self.settled + bytes(more)
        byte, bit = self.settled[slot >> 3], 1 << (slot & 7)
        if not byte & bit:
            self.settled[slot >> 3] = byte | bit
            self.live -= 1

    def settle_range(self, slot: int, count: int) -> None:
        if slot == 0 and count >= self.count:
            self.settled = bytearray(b"\xff" * (self.count >> 3))
            if self.count & 7:
                self.settled.append((1 << (self.count & 7)) - 1)
            self.live = 0
            return
        for each in range(slot, slot + count):
            self.settle(each)

    def live_share(self) -> int:
        """About how many bytes of the segment file this run still needs."""
        return (
            self.file_share
            * (self.live_bytes + _TYPICAL_OVERHEAD * self.live)
            // (self.filed_bytes + _TYPICAL_OVERHEAD * self.filed)
        )


def open_run(base: int, lane: int) -> Run:
    """One that records can be added to."""
    run = Run(base, lane)
    run.rows = Rows(b"")
    return run
