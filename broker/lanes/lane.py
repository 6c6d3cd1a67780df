"""Waiting messages in order, in memory as far as the budget goes and in the log beyond that."""

import logging
from bisect import insort
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Final, final

from leveret.broker.core.commons import Commons
from leveret.broker.core.message import Message, from_record
from leveret.broker.lanes.entry import Entry
from leveret.storage.errors import StorageError
from leveret.storage.records import NEVER, Record
from leveret.storage.runs import RUN_SLOTS, SLOT_MASK, Run

_RETRY_DAMAGED_SECONDS: Final = 10
_FEW_STRAYS: Final = 64

log: Final = logging.getLogger("leveret.queues")


@final
class Depth:
    """The waiting messages of all of a queue's lanes."""

    def __init__(self) -> None:
        self.count = 0
        self.size = 0


@final
class Stretch:
    """Up to a run's worth of a lane: either entries in memory, or a range of the log.

    A cold stretch holds what is live from `start` up to `end`, so whatever is taken from its
    middle must be settled in the same turn.
    """

    def __init__(self, start: int, order: int) -> None:
        self.entries: deque[Entry] | None = None if start else deque()
        self.start = start
        self.end = start
        self.order = order  # That of its run's slot 0.
        self.count = 0
        self.size = 0
        self.earliest = NEVER  # No deadline in it is earlier.

    def add(self, size: int, deadline: int) -> None:
        self.count += 1
        self.size += size
        if deadline < self.earliest:
            self.earliest = deadline


@final
class Lane:
    """`on_loaded` is called when a read that `peek` started has ended, well or not."""

    def __init__(
        self, commons: Commons, number: int, level: int, depth: Depth, on_loaded: Callable[[], None]
    ) -> None:
        self.number = number
        self.level = level
        self.count = 0
        self.resident = 0
        self.damage: StorageError | None = None
        # Records up to this position may have been delivered before the last restart.
        self.delivered_through = 0
        self._commons = commons
        self._depth = depth
        self._on_loaded = on_loaded
        self._returned: Stretch | None = None  # Requeued entries, which come first.
        self._strays: list[Entry] = []  # They belong in its middle, and are counted in it.
        self._stretches: list[Stretch] = []
        self._loading = False

    def stretches(self) -> list[Stretch]:
        if self._strays:
            self._place_strays()
        return (
            list(self._stretches) if self._returned is None else [self._returned, *self._stretches]
        )

    def has_returned(self) -> bool:
        return self._returned is not None

    def recover(self, runs: list[Run], delivered_through: int) -> None:
        self.delivered_through = min(delivered_through, runs[-1].base + runs[-1].count - 1)
        for run in runs:
            stretch = Stretch(run.base, self._commons.take_orders(RUN_SLOTS))
            stretch.end = run.base + run.count
            stretch.count = run.live
            stretch.size = run.live_bytes
            stretch.earliest = run.earliest
            self._stretches.append(stretch)
            self._account(run.live, run.live_bytes, 0)

    def _account(self, count: int, size: int, cost: int) -> None:
        self.count += count
        self._depth.count += count
        self._depth.size += size
        self.resident += cost
        self._commons.ready_bytes += cost

    def is_paging(self, has_consumers: bool) -> bool:
        """Whether the next message should wait in the log alone."""
        budget = self._commons.memory_budget
        used = self._commons.ready_bytes
        if used < budget:
            allowance = budget >> 2
        elif has_consumers:
            # Idle backlogs must not push the queues that flow through the disk.
            allowance = budget >> (4 if used < 2 * budget else 12)
        else:
            allowance = 0
        if self._stretches and self._stretches[-1].entries is None:
            allowance >>= 1  # Or memory and log would take turns, one message each.
        return self.resident >= allowance

    def push(self, message: Message, position: int, paging: bool) -> None:
        if not paging:
            self.push_entry(Entry(message, position, self._commons.take_orders(1), self.level))
            return
        stretch = self._stretches[-1] if self._stretches else None
        if stretch is None or stretch.end != position or not position & SLOT_MASK:
            stretch = Stretch(position, self._commons.take_orders(RUN_SLOTS))
            self._stretches.append(stretch)
        stretch.end += 1
        stretch.add(len(message.body), message.deadline)
        self._account(1, len(message.body), 0)

    def push_entry(self, entry: Entry) -> None:
        stretch = self._stretches[-1] if self._stretches else None
        if stretch is None or stretch.entries is None or stretch.count >= RUN_SLOTS:
            stretch = Stretch(0, 0)
            self._stretches.append(stretch)
        assert stretch.entries is not None
        stretch.entries.append(entry)
        stretch.add(entry.size, entry.deadline)
        self._account(1, entry.size, entry.cost)

    def put_back(self, entry: Entry, in_order: bool) -> None:
        """Ahead of all that were never delivered: at its old place, or after those put back."""
        if self._returned is None:
            self._returned = Stretch(0, 0)
        entries = self._returned.entries
        assert entries is not None
        if not in_order or not entries or entries[-1].order < entry.order:
            entries.append(entry)
        elif entries[0].order > entry.order:
            entries.appendleft(entry)
        else:
            self._strays.append(entry)
        self._returned.add(entry.size, entry.deadline)
        self._account(1, entry.size, entry.cost)

    def _place_strays(self) -> None:
        """Inserting many one by one would take quadratic time."""
        assert self._returned is not None and self._returned.entries is not None
        entries = self._returned.entries
        if len(self._strays) > _FEW_STRAYS:
            self._returned.entries = deque(sorted([*entries, *self._strays], key=_by_order))
        else:
            for entry in self._strays:
                insort(entries, entry, key=_by_order)
        self._strays = []

    def _front(self) -> Stretch:
        if self._strays:
            self._place_strays()
        return self._stretches[0] if self._returned is None else self._returned

    def peek(self) -> Entry | None:
        """The first entry of a lane that is not empty, or None while it is being read."""
        stretch = self._front()
        if stretch.entries is not None:
            entry = stretch.entries[0]
            if entry.message is not None:
                return entry
        if not self._loading and self.damage is None:
            self._load(stretch)
        return None

    def pop(self) -> None:
        """Remove what `peek` gave."""
        stretch = self._front()
        assert stretch.entries is not None
        self._forget(stretch, stretch.entries.popleft())
        if not stretch.count:
            if stretch is self._returned:
                self._returned = None
            else:
                del self._stretches[0]

    def _forget(self, stretch: Stretch, entry: Entry) -> None:
        stretch.count -= 1
        stretch.size -= entry.size
        self._account(-1, -entry.size, 0 if stretch.entries is None else -entry.cost)

    def _load(self, stretch: Stretch) -> None:
        commons = self._commons
        if stretch.entries is None:
            positions = commons.store.live_positions(stretch.start, stretch.end)
        else:
            positions = [entry.position for entry in _first_hollow(stretch.entries)]
        pressed = commons.ready_bytes >= commons.memory_budget
        self._loading = True
        max_bytes = commons.memory_budget >> (10 if pressed else 6)
        commons.store.read(positions, max_bytes, partial(self._loaded, stretch))

    def _loaded(self, stretch: Stretch, result: list[Record] | StorageError) -> None:
        self._loading = False
        if isinstance(result, StorageError):
            if stretch.count:
                self.report(result)
        elif stretch.entries is not None:
            by_position = {record.position: record for record in result}
            for entry in _first_hollow(stretch.entries):
                if entry.position in by_position:
                    entry.take_back(by_position[entry.position])
                    self._account(0, 0, entry.cost)
        elif stretch.count:
            self._warm(stretch, result)
        self._commons.clock.refresh()
        self._on_loaded()

    def report(self, damage: StorageError) -> None:
        """Stop at a record that cannot be read. It is never skipped."""
        log.error("%s", damage)
        self.damage = damage
        self._commons.clock.loop.call_later(_RETRY_DAMAGED_SECONDS, self._retry)

    def _retry(self) -> None:
        self.damage = None
        self._commons.clock.soon(self._on_loaded)

    def _warm(self, cold: Stretch, records: list[Record]) -> None:
        """Turn the start of the first stretch into entries."""
        warm = Stretch(0, 0)
        assert warm.entries is not None
        cost = 0
        for record in records:
            if self._commons.store.is_live(record.position):
                entry = self.entry_of(cold.order, record)
                warm.entries.append(entry)
                warm.add(entry.size, entry.deadline)
                cost += entry.cost
        cold.start = records[-1].position + 1
        cold.count -= warm.count
        cold.size -= warm.size
        self._account(0, 0, cost)
        self._stretches[:1] = [stretch for stretch in (warm, cold) if stretch.count]

    def entry_of(self, run_order: int, record: Record) -> Entry:
        order = run_order + (record.position & SLOT_MASK)
        entry = Entry(from_record(record), record.position, order, self.level)
        entry.redelivered = record.position <= self.delivered_through
        return entry

    def still_waiting(self, entries: list[Entry]) -> list[Entry]:
        """Those of `entries` that `extract` would find."""
        wanted = {entry.identity() for entry in entries}
        by_run = _by_run(entries)
        found: set[int] = set()
        for stretch in self.stretches():
            if len(found) == len(wanted):
                break
            if stretch.entries is None:
                found.update([entry.position for entry in self._in_cold(stretch, by_run)])
            else:
                found.update([e.identity() for e in stretch.entries if e.identity() in wanted])
        return [entry for entry in entries if entry.identity() in found]

    def _in_cold(self, stretch: Stretch, by_run: dict[int, list[Entry]]) -> list[Entry]:
        return [
            entry
            for entry in by_run.get(stretch.start & ~SLOT_MASK) or []
            if stretch.start <= entry.position < stretch.end
            and self._commons.store.is_live(entry.position)
        ]

    def extract(self, wanted: list[Entry], among: list[Stretch]) -> list[Entry]:
        """Remove those of `wanted`, or their twins, that still wait in these stretches.

        The caller must settle them in this turn. They come back in the order given.
        """
        identities = {entry.identity() for entry in wanted}
        by_run = _by_run(wanted)
        found: set[int] = set()
        for stretch in among:
            if len(found) == len(identities):
                break
            if stretch.entries is not None:
                staying: deque[Entry] = deque()
                for entry in stretch.entries:
                    if entry.identity() in identities:
                        found.add(entry.identity())
                        self._forget(stretch, entry)
                    else:
                        staying.append(entry)
                stretch.entries = staying
                continue
            for entry in self._in_cold(stretch, by_run):
                found.add(entry.position)
                self._forget(stretch, entry)
        self._stretches = [stretch for stretch in self._stretches if stretch.count]
        if self._returned is not None and not self._returned.count:
            self._returned = None
        return [entry for entry in wanted if entry.identity() in found]

    def purge(self) -> None:
        store = self._commons.store
        for stretch in self.stretches():
            if stretch.entries is None:
                store.settle(stretch.start, stretch.end - stretch.start, stretch.size)
            else:
                for entry in stretch.entries:
                    entry.settle(store)
                stretch.entries.clear()
            self._account(-stretch.count, -stretch.size, 0)
            stretch.count = 0
        self._account(0, 0, -self.resident)
        self._returned = None
        self._stretches = []
        self.damage = None


def _by_order(entry: Entry) -> int:
    return entry.order


def _by_run(entries: list[Entry]) -> dict[int, list[Entry]]:
    by_run: dict[int, list[Entry]] = {}
    for entry in entries:
        by_run.setdefault(entry.position & ~SLOT_MASK, []).append(entry)
    return by_run


def _first_hollow(entries: deque[Entry]) -> list[Entry]:
    return [entry for entry in islice(entries, RUN_SLOTS) if entry.message is None]
