"""Reads paged messages from anywhere in a lane, since groups do not take them from its front.

With a message it reads some of those behind it: many while they turn out to be wanted, and few
while they do not.
"""

from collections.abc import Iterator
from functools import partial
from typing import Final, final

from leveret.broker.core.buffers import LARGE_BYTES
from leveret.broker.core.context import Context
from leveret.broker.core.memory import GRACE, Holder
from leveret.broker.core.message import Message
from leveret.broker.core.turns import Chore
from leveret.broker.lanes.entry import Entry, entry_for
from leveret.broker.lanes.lane import Lane
from leveret.broker.lanes.levels import Levels
from leveret.broker.lanes.paging import PageRead, entry_from
from leveret.broker.lanes.stretch import Stretch
from leveret.broker.queues.scheduling.ranks import rank_at, rank_of
from leveret.storage.runs import slots_in

_MOST_AT_ONCE: Final = 64
_READ_UNITS: Final = 16
# Reading one message ahead costs this much credit. Its use earns twice that, and any read earns 1.
_PRICE: Final = 8


@final
class ReadAhead(Holder):
    def __init__(self, context: Context, levels: Levels, on_loaded: Chore) -> None:
        super().__init__()
        self._context = context
        self._levels = levels
        self._on_loaded = on_loaded
        self._recent: dict[int, Entry] = {}  # By rank.
        self._older: dict[int, Entry] = {}
        self._recent_cost = 0
        self._credit = _MOST_AT_ONCE * _PRICE
        self._is_reading = False
        self._loaded_at = 0

    def get(self, lane: Lane, stretch: Stretch, order: int) -> Entry | None:
        """A message of a paged stretch, or None while it is being read."""
        rank = rank_at(lane.level, order)
        entry = self._recent.get(rank) or self._older.get(rank)
        if entry is not None:
            self._credit = min(self._credit + 2 * _PRICE, _MOST_AT_ONCE * _PRICE)
        elif not self._is_reading and self._levels.highest().damage is None:
            entry = self._read(lane, stretch, order)
        if entry is not None:
            entry.redelivered = stretch.redelivered >> (order - stretch.first_order) & 1 == 1
        return entry

    def _read(self, lane: Lane, stretch: Stretch, order: int) -> Entry | None:
        context, slot = self._context, order - stretch.first_order
        context.turns.spent += _READ_UNITS
        span = 1 + self._credit // _PRICE
        slots = stretch.slots >> slot & (1 << span) - 1
        self._credit += 1 - (slots.bit_count() - 1) * _PRICE
        if stretch.size < stretch.count * LARGE_BYTES:  # Larger ones wait for room in the budget.
            positions = [stretch.base + slot + each for each in slots_in(slots)]
            records = context.store.reader.read_cached(positions, context.memory.share())
            context.shared.disk_reads += len(records)
            entries = [entry_from(record, lane.level, stretch.first_order) for record in records]
            for at in range(1, len(entries)):
                self._add(entries[at])
            if entries:
                return entries[0]
        self._is_reading = True
        wanted = partial(_part_of, lane, order + span)
        PageRead(context, lane.level, wanted, order, partial(self._loaded, lane)).start()
        return None

    def _loaded(self, lane: Lane, read: PageRead) -> None:
        self._is_reading = False
        self._loaded_at = self._context.clock.steady
        if read.damage is not None:
            self._levels.highest().report(read.damage)
        entries = [entry for _, _, some in read.parts for entry in some]
        for entry in reversed(entries):  # The first is awaited, and must not be pushed out.
            if lane.has(entry):
                self._add(entry)
        self._on_loaded()

    def _most(self) -> int:
        return self._context.memory.budget >> 3

    def keep(self, paged: Entry, message: Message) -> None:
        """Spare a message that has just been paged, and may soon be wanted, its reading."""
        if self._recent_cost + paged.cost < self._most() >> 2:
            entry = entry_for(message, paged.position, paged.order, paged.durable)
            entry.level = paged.level
            self._add(entry)

    def _add(self, entry: Entry) -> None:
        self.forget(rank_of(entry))
        if self._recent_cost > self._most():
            self._drop_older()
        self._recent[rank_of(entry)] = entry
        self._recent_cost += entry.cost
        self._context.memory.charge(self, entry.cost)

    def forget(self, rank: int) -> None:
        if self.resident:
            entry = self._recent.pop(rank, None)
            if entry is not None:
                self._recent_cost -= entry.cost
            else:
                entry = self._older.pop(rank, None)
            if entry is not None:
                self._context.memory.release(self, entry.cost)

    def _drop_older(self) -> None:
        self._context.memory.release(self, self.resident - self._recent_cost)
        self._older, self._recent, self._recent_cost = self._recent, {}, 0

    def clear(self) -> None:
        self._drop_older()
        self._drop_older()

    def evict(self) -> bool:
        if self._context.clock.steady - self._loaded_at < GRACE and not self._older:
            return False
        if not self._older:
            self._drop_older()
        self._context.memory.release(self, self.resident - self._recent_cost)
        self._older = {}
        return True


def _part_of(lane: Lane, end: int, first: int) -> Iterator[Stretch]:
    """What the stretch at `first` has between the two orders, if it is still paged."""
    at = lane.find(first)
    stretch = lane.stretches[at] if at < len(lane.stretches) else None
    if stretch is not None and stretch.entries is None and stretch.has(first):
        part = stretch.copy()
        part.slots &= (1 << end - stretch.first_order) - 1
        part.count, part.size = stretch.count, stretch.size
        yield part
