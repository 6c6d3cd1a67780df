"""Reads the paged messages of a lane back, when the memory budget has room for them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Final, final

from leveret.broker.core.buffers import LARGE_BYTES
from leveret.broker.core.context import Context
from leveret.broker.core.message import from_record
from leveret.broker.lanes.entry import Entry, entry_for
from leveret.broker.lanes.stretch import Stretch
from leveret.storage.errors import StorageError
from leveret.storage.records import Record
from leveret.storage.runs import RUN_SLOTS, SLOT_MASK, slots_in

# About what the objects around one message take once it is read.
_OVERHEAD_BYTES: Final = 400
_READ_UNITS: Final = 20
_STRETCH_UNITS: Final = 20


def entry_from(record: Record, level: int, first_order: int) -> Entry:
    order = first_order + (record.position & SLOT_MASK)
    entry = entry_for(from_record(record), record.position, order, record.persistent)
    entry.level = level
    return entry


@final
class PageRead:
    """From an order on, up to the first stretch that is in memory. The lane stays as it is.

    Afterwards `parts` has, for each stretch, the slots that were read and their entries.
    """

    def __init__(
        self,
        context: Context,
        level: int,
        stretches_from: Callable[[int], Iterator[Stretch]],
        order: int,
        done: Callable[["PageRead"], None],
    ) -> None:
        self.parts: list[tuple[Stretch, int, list[Entry]]] = []
        self.damage: StorageError | None = None
        self._context = context
        self._level = level
        self._stretches_from = stretches_from
        self._order = order
        self._done = done
        self._size = 0
        self._reads = context.memory.small_reads
        # Each with its slots, their number, and its first order.
        self._plan: list[tuple[Stretch, int, int, int]] = []

    def start(self) -> None:
        self._context.turns.spent += _READ_UNITS
        first = next(self._stretches_from(self._order))
        each = first.size // first.count
        self._size = max(self._context.memory.share(), each, 1)
        if each >= LARGE_BYTES:
            self._reads = self._context.memory.large_reads
        self._context.memory.before_read(self._reads, self._size, self._admitted)

    def _admitted(self) -> None:
        self._context.turns.soon(self._begin)

    def _begin(self) -> None:
        """The lane may have changed since `start`."""
        positions: list[int] = []
        room = self._size
        for stretch in self._stretches_from(self._order):
            if stretch.entries is not None or room <= 0 or len(positions) >= RUN_SLOTS:
                break
            slots, skipped = stretch.slots, self._order - stretch.first_order
            if skipped > 0:
                slots = slots >> skipped << skipped
            each = stretch.size // stretch.count + _OVERHEAD_BYTES
            all_slots = slots_in(slots)
            for at in range(min(len(all_slots), room // each + 1)):
                positions.append(stretch.base + all_slots[at])
                room -= each
            self._plan.append((stretch, slots, len(all_slots), stretch.first_order))
        reader = self._context.store.reader
        records = reader.read_cached(positions, self._size)
        self._context.turns.spent += _READ_UNITS + _STRETCH_UNITS * len(self._plan)
        if records or not positions:
            self._finish(records)
        else:
            reader.read(positions, self._size, self._finish_soon)

    def _finish_soon(self, result: list[Record] | StorageError) -> None:
        """Many reads can end together, and must share the turns."""
        self._context.turns.soon(partial(self._finish, result))

    def _finish(self, result: list[Record] | StorageError) -> None:
        self._context.memory.after_read(self._reads, self._size)
        if isinstance(result, StorageError):
            self.damage = result
            result = []
        self._context.shared.disk_reads += len(result)
        at = 0
        for stretch, slots, count, first_order in self._plan:
            records = result[at : at + count]
            if not records:
                break
            at += len(records)
            entries = [self._entry(record, first_order, stretch.redelivered) for record in records]
            if len(records) < count:
                slots &= (2 << (records[-1].position & SLOT_MASK)) - 1
            self.parts.append((stretch, slots, entries))
        self._done(self)

    def _entry(self, record: Record, first_order: int, redelivered: int) -> Entry:
        slot = record.position & SLOT_MASK
        entry = entry_from(record, self._level, first_order)
        entry.redelivered = redelivered != 0 and redelivered >> slot & 1 == 1
        self._context.turns.spend(6, entry.size)
        return entry
