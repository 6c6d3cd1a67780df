"""Takes each message out of a lane when it is due, wherever in the lane it waits.

A stretch knows only when its first message is due. At that time its next ones are listed in a
timetable, from the index if it is paged, so no body is read and no index is read for each message.
"""

import heapq
from abc import abstractmethod
from functools import partial
from typing import Final, final

from librt.strings import BytesWriter, read_i64_be, read_u32_be, write_i64_be, write_u32_be

from leveret.broker.core.clock import SECOND
from leveret.broker.core.timers import Timer
from leveret.broker.core.turns import Chore
from leveret.broker.lanes.entry import Entry, due_time
from leveret.broker.lanes.lane import Lane
from leveret.broker.lanes.stretch import Stretch
from leveret.storage.errors import StorageError
from leveret.storage.index import Index
from leveret.storage.records import NEVER
from leveret.storage.runs import is_set

# A timetable's row: when it is due i64 | order i64 | body size u32 | durable u8
_ROW_SIZE: Final = 21
_FEWEST_ROWS: Final = 32
_PLACE_BITS: Final = 24
_PLACE_MASK: Final = (1 << _PLACE_BITS) - 1


def _key(time: int, place: int) -> int:
    """Plain integers sort several times faster than pairs."""
    return time << _PLACE_BITS | place


def _next_listed(stretch: Stretch) -> int:
    """When the next message in its timetable is due."""
    at = stretch.timetable_at
    return int(read_i64_be(stretch.timetable, at)) if at < len(stretch.timetable) else NEVER


class Expiry:
    """Gets what is due, read or not, in the order of its times, and must pass it on."""

    @abstractmethod
    def take_due(self, entry: Entry) -> None: ...

    @abstractmethod
    def take_all_due(self, stretch: Stretch) -> None: ...

    @abstractmethod
    def must_wait(self, callback: Chore) -> bool:
        """Asked before each message is taken. After True, it calls back when there is room."""


@final
class Deadlines:
    def __init__(self, lane: Lane, expiry: Expiry) -> None:
        self._context = lane.context
        self._lane = lane
        self._expiry = expiry
        self._timer = Timer(lane.context.timers, self._on_timer)
        self._busy = False  # A call of `_look` is on its way.

    def expect(self, due: int) -> None:
        self._timer.fire_by(due)

    def expect_all(self) -> None:
        self.expect(self._lane.first_due())

    def cancel(self) -> None:
        self._timer.cancel()

    def _on_timer(self) -> None:
        if not self._busy:
            self._look()

    def _look(self) -> None:
        context, lane = self._context, self._lane
        self._busy = False
        if context.stopping:
            return
        now = context.clock.now
        due = [stretch for stretch in lane.stretches if stretch.due <= now]
        heap = [_key(due[at].due - now, at) for at in range(len(due))]
        heapq.heapify(heap)
        context.turns.spent += len(heap) + (len(lane.stretches) >> 4)
        self._busy = True
        look: Chore = self._look
        while heap:
            at = heap[0] & _PLACE_MASK
            stretch = due[at]
            if self._expiry.must_wait(look):
                return
            if _next_listed(stretch) < stretch.unlisted_due:
                more = self._take_next(stretch)
            elif stretch.earliest == NEVER and due_time(stretch.newest, NEVER, lane.ttl) <= now:
                # None has a time of its own, so they are due in the order in which they wait.
                context.turns.spent += 8 + len(stretch.entries or [])
                self._expiry.take_all_due(lane.take_stretch(lane.find(stretch.first())))
                more = False
            elif self._list(stretch):
                more = True
            else:
                return
            if more and stretch.due <= now:
                heapq.heapreplace(heap, _key(stretch.due - now, at))
            else:
                heapq.heappop(heap)
            if heap and context.turns.is_spent():
                context.turns.soon(look)
                return
        self._busy = False
        self.expect_all()

    def _take_next(self, stretch: Stretch) -> bool:
        """Returns whether the stretch is still in the lane."""
        timetable, at = stretch.timetable, stretch.timetable_at
        due, order = int(read_i64_be(timetable, at)), int(read_i64_be(timetable, at + 8))
        self._context.turns.spent += 4
        stretch.timetable_at = at + _ROW_SIZE
        if stretch.timetable_at < len(timetable):
            stretch.due = min(_next_listed(stretch), stretch.unlisted_due)
        if not stretch.has(order):
            return True
        more = stretch.count > 1
        entry = Entry(0, order, int(read_u32_be(timetable, at + 16)), stretch.oldest, due)
        entry.durable = timetable[at + 20] == 1
        entry.level = self._lane.level
        self._expiry.take_due(self._lane.remove_from(stretch, entry))
        return more

    def _list(self, stretch: Stretch) -> bool:
        """Make a stretch's timetable. Returns False if that must wait for the disk."""
        lane, reader = self._lane, self._context.store.reader
        if stretch.entries is not None:
            soonest = self._soonest([lane.due(entry) for entry in stretch.entries])
            self._write_timetable(stretch, [stretch.entries[at] for at in soonest])
            return True
        index = reader.cached_index(lane.run_of(stretch))
        if index is not None:
            self._list_paged(stretch, index)
        elif lane.damage is not None:
            self._busy = False
            self.expect(self._context.clock.now + SECOND)
        else:
            reader.fetch_index(lane.run_of(stretch), partial(self._fetched, stretch))
        return index is not None

    def _fetched(self, stretch: Stretch, result: Index | StorageError) -> None:
        lane = self._lane
        at = lane.find(stretch.first())
        if at < len(lane.stretches) and lane.stretches[at] is stretch:
            if isinstance(result, StorageError):
                lane.report(result)
            else:
                self._list_paged(stretch, result)
        self._context.turns.soon(self._look)

    def _list_paged(self, stretch: Stretch, index: Index) -> None:
        members = stretch.slots.to_bytes((stretch.slots.bit_length() + 7) >> 3, "little")
        ttl = self._lane.ttl
        rows = [row for row in range(index.count) if is_set(members, index.slot(row))]
        times = [due_time(index.stored_at(row), index.deadline(row), ttl) for row in rows]
        stretch.newest = max([index.stored_at(row) for row in rows])
        soonest = [stretch.unread(index, rows[at]) for at in self._soonest(times)]
        self._write_timetable(stretch, soonest)

    def _soonest(self, times: list[int]) -> list[int]:
        """The places in `times` of as many as a timetable may have, in order."""
        self._context.turns.spent += 20 + len(times)
        memory = self._context.memory
        room = min(memory.share(), (memory.budget >> 3) // len(self._lane.stretches))
        first = min(times)
        keys = [_key(time - first, at) for at, time in enumerate(times) if time != NEVER]
        keys.sort()
        most = max(room // _ROW_SIZE, _FEWEST_ROWS)
        return [key & _PLACE_MASK for key in keys[:most]]

    def _write_timetable(self, stretch: Stretch, entries: list[Entry]) -> None:
        lane = self._lane
        out = BytesWriter()
        for entry in entries:
            write_i64_be(out, lane.due(entry))
            write_i64_be(out, entry.order)
            write_u32_be(out, int(entry.size))
            out.append(1 if entry.durable else 0)
        lane.set_timetable(stretch, out.getvalue())
        stretch.due = lane.due(entries[0]) if entries else NEVER
        stretch.unlisted_due = NEVER
