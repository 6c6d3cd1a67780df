"""Waiting messages in order, in memory as far as the budget goes and in the log beyond that.

Each message has an *order*, and a lane is a list of stretches, sorted by it. A message can leave
from anywhere in a lane, and come back to its old place, without being read.
"""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.core.context import Context
from leveret.broker.core.memory import GRACE, Holder
from leveret.broker.core.message import Message
from leveret.broker.core.turns import Waiters
from leveret.broker.lanes.entry import Entry, can_evict, due_time, entry_for
from leveret.broker.lanes.numbers import EVICTED_LANE
from leveret.broker.lanes.paging import PageRead
from leveret.broker.lanes.stretch import Stretch
from leveret.storage.errors import StorageError
from leveret.storage.records import NEVER
from leveret.storage.runs import RUN_SLOTS, SLOT_MASK, Run, slots_in

# The orders below this are for messages that come back ahead of all that were never delivered.
FIRST_ORDER: Final = 1 << 40
ORDER_BITS: Final = 44
FEWEST_GATHERED: Final = 8  # Stretches.

_STRETCH_ENTRIES: Final = 256
_FEW_PARTS: Final = 32
_RETRY_DAMAGED_SECONDS: Final = 10

log: Final = logging.getLogger("leveret.queues")


@final
class Depth:
    """The waiting messages of several lanes together."""

    def __init__(self) -> None:
        self.count: i64 = 0
        self.size: i64 = 0
        self.on_fall: Waiters | None = None


@final
class Lane(Holder):
    """`on_loaded` is called when a read that `peek` started has ended, well or not."""

    def __init__(
        self, context: Context, number: int, level: int, depth: Depth, on_loaded: Callable[[], None]
    ) -> None:
        super().__init__()
        self.context = context
        self.number = number
        self.level = level
        self.count: i64 = 0
        self.stretches: list[Stretch] = []
        self.ttl = NEVER
        self.next_order = FIRST_ORDER
        self.returns = 0  # Rises whenever a message comes back.
        self.loading = False
        self.damage: StorageError | None = None
        self.delivered_through = 0  # Durable records up to this position may have been delivered.
        # For `Gathering`, which gives new positions to messages from the order `fixed_before` on.
        self.on_scattered: Callable[[Lane], None] | None = None
        self.is_gathering = False
        self.fixed_before = 0
        self._memory = context.memory
        self._depth = depth
        self._on_loaded = on_loaded
        self._loaded_at = 0
        self._returned_order = 0
        self._last_position = 0  # Of the last entry that got a new order.
        self._serial = 0

    def due(self, entry: Entry) -> int:
        return due_time(entry.stored_at, entry.deadline, self.ttl)

    def first_due(self) -> int:
        """None of its messages is due before then."""
        due = NEVER
        for stretch in self.stretches:
            due = min(due, stretch.due)
        return due

    def set_ttl(self, ttl: int) -> None:
        self.ttl = ttl
        for stretch in self.stretches:
            stretch.due = due_time(stretch.oldest, stretch.earliest, ttl)
            self.set_timetable(stretch, b"")

    def set_timetable(self, stretch: Stretch, timetable: bytes) -> None:
        self._memory.release(self, len(stretch.timetable))
        self._memory.charge(self, len(timetable))
        stretch.timetable, stretch.timetable_at = timetable, 0

    def identity(self, entry: Entry) -> int:
        """The same for as long as the message waits, and across a restart if it survives one."""
        if entry.durable:
            return entry.position
        return -(self.serial() << ORDER_BITS | entry.order)

    def fix_positions(self) -> None:
        """The messages that wait now keep their positions, and so their identities."""
        self.fixed_before = self.next_order

    def serial(self) -> int:
        """A number unique to this lane and to this start, since a restart gives new orders."""
        self._serial = self._serial or self.context.new_owner()
        return self._serial

    def find(self, order: int) -> int:
        """The number of the first stretch that does not end before this order."""
        low = 0
        high = len(self.stretches)
        while low < high:
            middle = (low + high) >> 1
            if self.stretches[middle].ends_before(order):
                low = middle + 1
            else:
                high = middle
        return low

    def count_before(self, order: int) -> int:
        at = self.find(order)
        count = sum([stretch.count for stretch in self.stretches[:at]])
        return count + (self.stretches[at].count_before(order) if at < len(self.stretches) else 0)

    def _account(self, count: i64, size: i64) -> None:
        depth = self._depth
        self.count += count
        depth.count += count
        depth.size += size
        if count < 0 and depth.on_fall is not None:
            depth.on_fall.wake()

    # Adding

    def is_paging(self, has_consumers: bool) -> bool:
        """Whether the next message should wait in the log alone."""
        memory = self._memory
        if self.stretches and self.stretches[-1].entries is None:
            # Going back to memory takes plenty of room, or memory and log would alternate.
            return not (has_consumers and memory.is_ample() and self.resident < memory.budget >> 3)
        return memory.used >= memory.budget or self.resident >= memory.budget >> 2

    def new_entry(self, message: Message, position: int, durable: bool) -> Entry:
        entry = entry_for(message, position, self.next_order, durable)
        entry.level = self.level
        self.next_order += 1
        return entry

    def aside(self, message: Message, durable: bool) -> Entry:
        """An entry that is not added. If it is durable, a restart adds it, unless it is settled."""
        position = 0
        if durable:
            envelope, stored_at = message.envelope(), message.stored_at
            store = self.context.store
            position = store.append(
                self.number, envelope, message.body, stored_at, message.deadline, True
            )
        return self.new_entry(message, position, durable)

    def push(self, entry: Entry, paging: bool) -> None:
        """Add what `new_entry` gave to the end."""
        if paging and entry.position:
            entry.message = None
        self._insert(len(self.stretches), entry)

    def append(self, entry: Entry) -> None:
        """Add one that has been in a lane before to the end."""
        entry.order = self._order_after(self.next_order - 1, entry)
        self.next_order = entry.order + 1
        self._insert(len(self.stretches), entry)

    def put_ahead(self, entry: Entry) -> None:
        """Ahead of all that were never delivered, and behind those put there before."""
        entry.order = self._returned_order = self._order_after(self._returned_order, entry)
        self.put_back(entry)

    def _order_after(self, order: int, entry: Entry) -> int:
        """Orders that keep step with the positions let paged messages share a stretch."""
        gap = entry.position - self._last_position
        self._last_position = entry.position
        return order + (gap if 0 < gap < RUN_SLOTS else 1)

    def put_back(self, entry: Entry) -> None:
        """Add an entry at the place that its order gives it."""
        self.returns += 1
        at = self.find(entry.order)
        following = self.stretches[at] if at < len(self.stretches) else None
        if following is not None and following.first() < entry.order:
            if following.entries is None:
                slot = entry.order - following.first_order
                if entry.position != following.base + slot:
                    # Messages that were given new orders can be in step with their slots by chance.
                    self.place(self.split_off(following, (1 << slot) - 1))
                    self._insert(at + 1, entry)
                    return
                entry.evict(self.context.store)
            elif entry.message is None:
                self._evict(at)
                self.put_back(entry)
                return
            self._add(following, entry)
        elif following is not None and self._fits(following, entry):
            self._add(following, entry)
        else:
            self._insert(at, entry)

    def _insert(self, at: int, entry: Entry) -> int:
        """Add the entry just ahead of stretch `at`. Returns that stretch's new number."""
        if at and self._fits(self.stretches[at - 1], entry):
            self._add(self.stretches[at - 1], entry)
            return at
        slot = entry.position & SLOT_MASK
        stretch = Stretch(entry.position - slot if entry.message is None else 0, entry.order - slot)
        self.stretches.insert(at, stretch)
        self._add(stretch, entry)
        if self._memory.has_many_runs and self.on_scattered is not None and not self.is_gathering:
            is_last = entry.message is None and entry.order == self.next_order - 1
            if is_last and at + 1 >= FEWEST_GATHERED:
                self.on_scattered(self)
        return at + 1

    def _add(self, stretch: Stretch, entry: Entry) -> None:
        entries = stretch.entries
        if entries is None:
            bit = 1 << (entry.position & SLOT_MASK)
            stretch.slots |= bit
            if entry.redelivered:
                stretch.redelivered |= bit
        else:
            if entries and entries[-1].order > entry.order:
                entries.insert(stretch.place_of(entry.order), entry)
            else:
                entries.append(entry)
            stretch.cost += entry.cost
            self._memory.charge(self, entry.cost)
        stretch.count_in(entry, self.due(entry))
        self._account(1, entry.size)

    def _fits(self, stretch: Stretch, entry: Entry) -> bool:
        if entry.message is not None:
            return stretch.entries is not None and stretch.count < _STRETCH_ENTRIES
        slot = entry.position & SLOT_MASK
        if stretch.base != entry.position - slot or stretch.first_order != entry.order - slot:
            return False
        # A gap is safe only where the message that belongs in it is sure to have that slot.
        return stretch.slots.bit_length() == slot or self.run_of(stretch).lane != EVICTED_LANE

    def adopt(self, stretch: Stretch) -> None:
        """Add a whole stretch to the end."""
        stretch.first_order = self.next_order
        self.next_order += max(RUN_SLOTS, stretch.count)
        for at, entry in enumerate(stretch.entries or []):
            entry.order = stretch.first_order + at
        stretch.due = due_time(stretch.oldest, stretch.earliest, self.ttl)
        self.stretches.append(stretch)
        self._memory.charge(self, stretch.cost)
        self._account(stretch.count, stretch.size)

    def place(self, stretch: Stretch) -> None:
        """Add a paged stretch under the orders that it has. None of its own may lie among them."""
        self.stretches.insert(self.find(stretch.first()), stretch)
        self._account(stretch.count, stretch.size)

    # Taking

    def split_off(self, stretch: Stretch, slots: int) -> Stretch:
        """Take some slots out of a paged stretch. Raises StorageError if its index is damaged."""
        if not stretch.slots & ~slots:
            return self.take_stretch(self.find(stretch.first()))
        index = self.context.store.reader.index_now(self.run_of(stretch))
        part = Stretch(stretch.base, stretch.first_order)
        part.slots, part.redelivered = stretch.slots & slots, stretch.redelivered
        for slot in slots_in(part.slots):
            entry = stretch.unread(index, index.find(slot))
            stretch.count_out(entry)
            part.count_in(entry, self.due(entry))
        stretch.slots ^= part.slots
        self._account(-part.count, -part.size)
        return part

    def run_of(self, stretch: Stretch) -> Run:
        run = self.context.store.ledger.run_at(stretch.base)
        assert run is not None
        return run

    def peek(self) -> Entry | None:
        """The first entry of a lane that is not empty, or None while it is being read."""
        entries = self.stretches[0].entries
        if entries is not None:
            return entries[0]
        if not self.loading and self.damage is None:
            self.loading = True
            PageRead(self.context, self.level, self.ahead_of, 0, self._loaded).start()
        return None

    def peek_unread(self) -> Entry | None:
        """The first entry, from the index if it is paged. None if that cannot be read."""
        stretch = self.stretches[0]
        if stretch.entries is not None:
            return stretch.entries[0]
        return self._unread(stretch, stretch.first())

    def entry_at(self, order: int) -> Entry | None:
        """As `peek_unread`, for any order. None too if the lane does not have it."""
        stretch = self.stretch_with(order)
        if stretch is None or stretch.entries is None:
            return None if stretch is None else self._unread(stretch, order)
        return stretch.entries[stretch.place_of(order)]

    def _unread(self, stretch: Stretch, order: int) -> Entry | None:
        if self.damage is not None:
            return None
        try:
            index = self.context.store.reader.index_now(self.run_of(stretch))
        except StorageError as damage:
            self.report(damage)
            return None
        entry = stretch.unread(index, index.find(order - stretch.first_order))
        entry.level = self.level
        return entry

    def pop(self, entry: Entry) -> None:
        """Remove what `peek` or `peek_unread` gave. The caller must settle it, or pass it on."""
        self._remove(self.stretches[0], 0, entry)

    def stretch_with(self, order: int) -> Stretch | None:
        at = self.find(order)
        is_there = at < len(self.stretches) and self.stretches[at].has(order)
        return self.stretches[at] if is_there else None

    def has(self, entry: Entry) -> bool:
        return self.stretch_with(entry.order) is not None

    def is_redelivered(self, copy: Entry) -> bool:
        """The flag of a waiting message, which may have been requeued since `copy` was made."""
        stretch = self.stretches[self.find(copy.order)]
        if stretch.entries is None:
            return stretch.redelivered >> (copy.order - stretch.first_order) & 1 == 1
        return stretch.entries[stretch.place_of(copy.order)].redelivered

    def remove(self, copy: Entry) -> Entry:
        """Take out the message that a copy or an unread entry stands for, which the lane has."""
        return self.remove_from(self.stretches[self.find(copy.order)], copy)

    def remove_from(self, stretch: Stretch, copy: Entry) -> Entry:
        if stretch.entries is None:
            copy.position = stretch.base + copy.order - stretch.first_order
            self._remove(stretch, 0, copy)
            return copy
        place = stretch.place_of(copy.order)
        entry = stretch.entries[place]
        self._remove(stretch, place, entry)
        return entry

    def _remove(self, stretch: Stretch, place: int, entry: Entry) -> None:
        if stretch.count == 1:
            self.take_stretch(0 if stretch is self.stretches[0] else self.find(entry.order))
            return
        if stretch.entries is None:
            stretch.slots ^= 1 << (entry.position & SLOT_MASK)
        else:
            stretch.entries.pop(place)
            stretch.cost -= entry.cost
            self._memory.release(self, entry.cost)
        stretch.count_out(entry)
        self._account(-1, -entry.size)

    def take_stretch(self, at: int) -> Stretch:
        stretch = self.stretches.pop(at)
        stretch.level = self.level
        self._memory.release(self, stretch.cost + len(stretch.timetable))
        stretch.timetable, stretch.timetable_at = b"", 0
        self._account(-stretch.count, -stretch.size)
        return stretch

    def take_all(self) -> list[Stretch]:
        """The caller must settle them, or pass them on."""
        taken = [self.take_stretch(-1) for _ in range(len(self.stretches))]
        taken.reverse()
        self.damage = None
        return taken

    def purge(self) -> None:
        for stretch in self.take_all():
            stretch.settle(self.context.store)

    # Between memory and the log

    def ahead_of(self, order: int) -> Iterator[Stretch]:
        """The stretches from this order on. The lane must not change meanwhile."""
        for at in range(self.find(order), len(self.stretches)):
            yield self.stretches[at]

    def _loaded(self, read: PageRead) -> None:
        self.loading = False
        self._loaded_at = self.context.clock.steady
        if read.damage is not None and self.count:
            self.report(read.damage)
        # What was read is mostly at the front. The rest is set aside, or each change would move it.
        end = self.find(read.parts[-1][0].last()) + 1 if len(read.parts) > _FEW_PARTS else NEVER
        rest = self.stretches[end:]
        del self.stretches[end:]
        at = 0
        for paged, slots, entries in read.parts:
            if at >= len(self.stretches) or self.stretches[at] is not paged:
                at = self.find(paged.first())
            if at < len(self.stretches) and self.stretches[at] is paged:
                at = self._install(at, slots, entries)
        self.stretches += rest
        self._on_loaded()

    def _install(self, at: int, slots: int, entries: list[Entry]) -> int:
        """Put what was read of a stretch in front of it, as far as that is still its start.

        Returns the number of the stretch that follows what it has put there.
        """
        paged = self.stretches[at]
        if paged.slots != slots:
            unread = paged.slots & ~slots
            slots = paged.slots & ((unread & -unread) - 1)
            entries = [entry for entry in entries if slots >> (entry.position & SLOT_MASK) & 1]
        paged.slots ^= slots
        for entry in entries:
            paged.count_out(entry)
            self._depth.size -= entry.size
        self.count -= len(entries)
        self._depth.count -= len(entries)
        if not paged.count:
            self.set_timetable(paged, b"")
            del self.stretches[at]
        for entry in entries:
            at = self._insert(at, entry)
        return at

    def report(self, damage: StorageError) -> None:
        """Stop at a record that cannot be read. It is never skipped."""
        log.error("%s", damage)
        self.damage = damage
        turns = self.context.turns
        turns.call_later(_RETRY_DAMAGED_SECONDS, partial(turns.soon, self._retry))

    def _retry(self) -> None:
        self.damage = None
        self._on_loaded()

    def evict(self) -> bool:
        """Evict the last stretch that holds any memory, since it is the last to be needed."""
        spared = 1 if self.context.clock.steady - self._loaded_at < GRACE else 0
        for at in range(len(self.stretches) - 1, spared - 1, -1):
            stretch = self.stretches[at]
            if stretch.entries is not None and can_evict(stretch.entries, self.context.store):
                self._evict(at)
                return True
            if stretch.timetable:
                self.set_timetable(stretch, b"")
                return True
        return False

    def _evict(self, at: int) -> None:
        for entry in self._take_quietly(at).entries or []:
            self.context.turns.spend(3, 0 if entry.position else entry.size)
            entry.evict(self.context.store)
            at = self._insert(at, entry)

    def _take_quietly(self, at: int) -> Stretch:
        """For a stretch whose messages come back at once, so that nobody is told of room."""
        depth = self._depth
        waiters, depth.on_fall = depth.on_fall, None
        stretch = self.take_stretch(at)
        depth.on_fall = waiters
        return stretch

    def replace_end(self, count: int, entries: list[Entry]) -> None:
        """Settle its last stretches. `entries` has their messages at new positions."""
        for _ in range(count):
            self._take_quietly(-1).settle(self.context.store)
        for entry in entries:
            self._insert(len(self.stretches), entry)
