"""A part of a lane: either entries in memory, or some slots of one run in the log."""

from typing import final

from mypy_extensions import i64, mypyc_attr

from leveret.broker.lanes.entry import Entry
from leveret.storage.index import Index
from leveret.storage.records import NEVER
from leveret.storage.runs import RUN_SLOTS, slots_in
from leveret.storage.store import Store


@final
@mypyc_attr(acyclic=True)
class Stretch:
    """One in the log is *paged*: memory has nothing for each of its messages but a bit."""

    def __init__(self, base: int, first_order: int) -> None:
        self.entries: list[Entry] | None = None if base else []
        self.base = base  # Of its run.
        self.first_order = first_order  # The order that the run's slot 0 has, or would have.
        self.level = 0  # Of the lane that it has been taken out of.
        self.slots = 0
        self.redelivered = 0  # The slots whose messages are marked as redelivered.
        self.count: i64 = 0
        self.size: i64 = 0
        self.durable_count: i64 = 0
        self.durable_size: i64 = 0
        self.cost: i64 = 0  # In memory.
        # None of its messages has an earlier deadline, was stored earlier, or is due earlier.
        self.earliest = NEVER
        self.oldest = NEVER
        self.due = NEVER
        self.newest = 0  # None was stored later.
        # `Deadlines` lists here the messages that are due next, and notes the next row's offset.
        self.timetable = b""
        self.timetable_at = 0
        self.unlisted_due = NEVER  # The earliest of those that were added after the list was made.

    def first(self) -> int:
        """The order of its first message."""
        if self.entries is not None:
            return self.entries[0].order
        return self.first_order + (self.slots & -self.slots).bit_length() - 1

    def last(self) -> int:
        if self.entries is not None:
            return self.entries[-1].order
        return self.first_order + self.slots.bit_length() - 1

    def ends_before(self, order: int) -> bool:
        if self.entries is None and not 0 < order - self.first_order < RUN_SLOTS:
            return order > self.first_order  # This spares a look at its long bitmap.
        return self.last() < order

    def count_in(self, entry: Entry, due: int) -> None:
        self.count += 1
        self.size += entry.size
        if entry.durable:
            self.durable_count += 1
            self.durable_size += entry.size
        if entry.stored_at < self.oldest:
            self.oldest = entry.stored_at
        if entry.stored_at > self.newest:
            self.newest = entry.stored_at
        if due != NEVER:
            self.earliest = min(self.earliest, entry.deadline)
            self.due = min(self.due, due)
            self.unlisted_due = min(self.unlisted_due, due)

    def count_out(self, entry: Entry) -> None:
        self.count -= 1
        self.size -= entry.size
        if entry.durable:
            self.durable_count -= 1
            self.durable_size -= entry.size

    def count_before(self, order: int) -> int:
        if self.entries is not None:
            return self.place_of(order)
        below = min(max(order - self.first_order, 0), RUN_SLOTS)
        return (self.slots & ((1 << below) - 1)).bit_count()

    def place_of(self, order: int) -> int:
        """Where among its entries the one of this order is, or would go."""
        entries = self.entries
        assert entries is not None
        low = 0
        high = len(entries)
        while low < high:
            middle = (low + high) >> 1
            if entries[middle].order < order:
                low = middle + 1
            else:
                high = middle
        return low

    def has(self, order: int) -> bool:
        if self.entries is None:
            return order >= self.first_order and self.slots >> (order - self.first_order) & 1 == 1
        at = self.place_of(order)
        return at < self.count and self.entries[at].order == order

    def unread(self, index: Index, row: int) -> Entry:
        """An entry without its message, made from a row of a paged stretch's index."""
        slot, size = index.slot(row), index.body_size(row)
        order = self.first_order + slot
        entry = Entry(self.base + slot, order, size, index.stored_at(row), index.deadline(row))
        entry.durable = index.persistent(row)
        return entry

    def copy(self) -> "Stretch":
        """A record of which messages it has now, without its counts and times."""
        copy = Stretch(self.base, self.first_order)
        copy.slots = self.slots
        copy.entries = None if self.entries is None else list(self.entries)
        return copy

    def positions(self) -> list[int]:
        """The positions of those of its messages that the log has."""
        if self.entries is None:
            return [self.base + slot for slot in slots_in(self.slots)]
        return [entry.position for entry in self.entries if entry.position]

    def settle(self, store: Store) -> None:
        if self.entries is None:
            store.settle_slots(self.base, self.slots, self.size)
        else:
            for entry in self.entries:
                entry.settle(store)
