"""Reads a lane's messages, on disk too, without removing them or changing their flags."""

from collections.abc import Callable
from functools import partial
from typing import final

from leveret.broker.lanes.entry import Entry
from leveret.broker.lanes.lane import Lane
from leveret.broker.lanes.paging import PageRead
from leveret.storage.errors import StorageError
from leveret.storage.records import NEVER
from leveret.storage.runs import slots_in

PageDone = Callable[[list[Entry] | StorageError], None]


@final
class Cursor:
    """The lane may change between pages. What is added to its end meanwhile is left out."""

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self._order = 0
        self._end = lane.next_order
        lane.fix_positions()

    def skip(self, count: int) -> int:
        """Pass over the first messages. Returns how many of `count` the lane did not have."""
        count = min(count, NEVER)  # Or, compiled, it could not be compared with an `i64`.
        for stretch in self.lane.stretches:
            if count < stretch.count:
                if stretch.entries is None:
                    self._order = stretch.first_order + slots_in(stretch.slots)[count]
                else:
                    self._order = stretch.entries[count].order
                return 0
            count -= stretch.count
        self._order = self._end
        return count

    def narrow(self, first: int, end: int) -> None:
        """Leave out the orders below `first`, and those from `end` on."""
        self._order = max(self._order, first)
        self._end = min(self._end, end)

    def has_more(self) -> bool:
        stretches = self.lane.stretches
        at = self.lane.find(self._order)
        return at < len(stretches) and max(stretches[at].first(), self._order) < self._end

    def read(self, done: PageDone) -> None:
        """Call only if it `has_more`. In a later turn, `done` gets copies of 0 or more entries."""
        lane = self.lane
        stretch = lane.stretches[lane.find(self._order)]
        if stretch.entries is None:
            finish = partial(self._read, done)
            PageRead(lane.context, lane.level, lane.ahead_of, self._order, finish).start()
        else:
            copies = [entry.copy() for entry in stretch.entries[stretch.place_of(self._order) :]]
            lane.context.turns.soon(partial(self._give, done, copies))

    def _read(self, done: PageDone, read: PageRead) -> None:
        if read.damage is not None:
            done(read.damage)
        else:
            self._give(done, [entry for _, _, entries in read.parts for entry in entries])

    def _give(self, done: PageDone, entries: list[Entry]) -> None:
        if entries:
            self._order = entries[-1].order + 1
        done([entry for entry in entries if entry.order < self._end])
