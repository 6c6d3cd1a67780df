"""Which records are still live.

A run is up to 1,024 consecutive records of one lane in one segment. Memory holds a few numbers
and a bitmap for each run, and nothing for each record. A position names a record in a lane:

    segment number (30 bits) | run within the segment (22 bits) | slot (10 bits)

so positions grow along a lane, are never reused, and survive compaction.
"""

from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import mypyc_attr

from leveret.storage.records import NEVER

SLOT_BITS: Final = 10
RUN_SLOTS: Final = 1 << SLOT_BITS
SLOT_MASK: Final = RUN_SLOTS - 1
SEGMENT_SHIFT: Final = 32

# Stands for a record's size beyond its body when garbage is estimated.
_TYPICAL_OVERHEAD: Final = 100


def is_set(bitmap: bytes, slot: int) -> bool:
    return slot >> 3 < len(bitmap) and bitmap[slot >> 3] >> (slot & 7) & 1 == 1


@final
@mypyc_attr(acyclic=True)
class Run:
    def __init__(self, base: int, lane: int) -> None:
        self.base = base  # The position of slot 0.
        self.lane = lane
        self.count = 0
        self.live = 0
        self.live_bytes = 0  # Of bodies.
        self.earliest = NEVER
        self.settled = bytearray()
        self.has_persistent = False
        self.has_transient = False
        # As the segment file was last written: this run's records, bodies and share of its size.
        self.filed = 0
        self.filed_bytes = 0
        self.file_share = 0
        # The index entries, until the segment is sealed and holds them itself.
        self.index: BytesWriter | None = None
        self.last_batch = 0  # The one that holds its newest record.

    def add(self, size: int, share: int, deadline: int, persistent: bool) -> None:
        self.count += 1
        self.live += 1
        self.live_bytes += size
        self.filed += 1
        self.filed_bytes += size
        self.file_share += share
        if deadline < self.earliest:
            self.earliest = deadline
        if persistent:
            self.has_persistent = True
        else:
            self.has_transient = True

    def is_live(self, slot: int) -> bool:
        if slot >> 3 >= len(self.settled):
            return slot < self.count
        return slot < self.count and not self.settled[slot >> 3] >> (slot & 7) & 1

    def settle(self, slot: int) -> None:
        if slot >= self.count:
            return
        if slot >> 3 >= len(self.settled):
            self.settled.extend(bytes(min(2 * (slot >> 3) + 1, RUN_SLOTS >> 3) - len(self.settled)))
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


@final
class Segment:
    def __init__(self, number: int, size: int) -> None:
        self.number = number
        self.size = size
        self.runs: dict[int, Run] = {}  # By base, in order.
        self.sealed = False
        self.reads = 0  # Under way, which keep the file from being replaced or removed.
        self.settles = 0
        # Its part of a checkpoint, kept until one of its records is settled.
        self.checkpointed: bytes | None = None

    def garbage(self) -> int:
        """About how many bytes compaction would free."""
        return self.size - sum([run.live_share() for run in self.runs.values() if run.live])
