"""Names waiting messages for a later request: by their ids, or as all that a listing covered."""

import re
from collections import defaultdict
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass
from typing import NamedTuple

from leveret.broker.core.pacing import Pace
from leveret.broker.lanes.cursor import Cursor
from leveret.broker.lanes.entry import Entry
from leveret.broker.lanes.lane import ORDER_BITS, Lane
from leveret.broker.lanes.stretch import Stretch
from leveret.broker.operations.browsing import next_page
from leveret.broker.operations.searching import Search
from leveret.protocol.errors import precondition_failed
from leveret.storage.runs import SLOT_MASK, slots_in

_HEX = "[0-9a-f]{1,16}"


class _Reach(NamedTuple):
    end: int  # The order that the lane's next message was to get.
    waiting: int


def mark_of(lanes: list[Lane]) -> str:
    """Stands for the messages that wait now. The broker keeps nothing for it."""
    return ",".join(f"{n.serial():x}.{n.next_order:x}.{n.count:x}" for n in lanes if n.count) or "-"


class Mark:
    """What `mark_of` gave. After a restart it covers nothing."""

    def __init__(self, text: str) -> None:
        self._reaches: dict[int, _Reach] = {}
        for part in [] if text == "-" else text.split(","):
            if not re.fullmatch(rf"{_HEX}\.{_HEX}\.{_HEX}", part):
                raise precondition_failed(f"{text[:60]!r} is not the 'as_of' of a listing")
            serial, end, count = (int(number, 16) for number in part.split("."))
            self._reaches[serial] = _Reach(end, count)

    def _reach(self, lane: Lane) -> _Reach:
        return self._reaches.get(lane.serial(), _Reach(0, 0))

    def narrowed(self, cursors: list[Cursor]) -> list[Cursor]:
        for cursor in cursors:
            cursor.narrow(0, self._reach(cursor.lane).end)
        return cursors

    def count(self, lanes: list[Lane]) -> int:
        return sum(lane.count_before(self._reach(lane).end) for lane in lanes)

    def count_returned(self, lanes: list[Lane]) -> int:
        """How many more it covers than waited at the mark, because consumers have requeued them."""
        return sum(max(self.count([lane]) - self._reach(lane).waiting, 0) for lane in lanes)


def place_of(lane: Lane, entry: Entry) -> str:
    """Unlike an offset, it stays right when messages ahead of this one leave."""
    return f"{lane.serial():x}.{entry.order:x}"


def cursors_at(lanes: list[Lane], offset: int, place: str) -> list[Cursor]:
    """At what `place_of` gave or, if that lane is gone, at the offset."""
    cursors = [Cursor(lane) for lane in lanes]
    if place and not re.fullmatch(rf"{_HEX}\.{_HEX}", place):
        raise precondition_failed(f"{place[:60]!r} is not the 'next' of a listing")
    serial, _, order = place.partition(".")
    for at, lane in enumerate(lanes):
        if place and lane.serial() == int(serial, 16):
            cursors[at].narrow(int(order, 16), lane.next_order)
            return cursors[at:]
    for cursor in cursors:
        offset = cursor.skip(offset)
    return cursors


@dataclass
class Listed:
    """The messages that wait now, or waited at `mark`, that match `search` and are not excepted."""

    mark: Mark | None
    search: Search | None
    excepted: Collection[int]

    def cursors(self, lanes: list[Lane]) -> list[Cursor]:
        cursors = [Cursor(lane) for lane in lanes]
        return cursors if self.mark is None else self.mark.narrowed(cursors)

    def is_all_of(self, lanes: list[Lane]) -> bool:
        waiting = sum(lane.count for lane in lanes)
        covered = waiting if self.mark is None else self.mark.count(lanes)
        return covered == waiting and self.search is None and not self.excepted

    async def has(self, lane: Lane, entry: Entry) -> bool:
        if self.excepted and lane.identity(entry) in self.excepted:
            return False
        return self.search is None or await self.search.finds(entry.loaded())


def _orders_in(stretch: Stretch, slots_by_run: dict[int, int], ids: set[int]) -> list[int]:
    if stretch.entries is not None:
        return [entry.order for entry in stretch.entries if entry.position in ids]
    slots = stretch.slots & slots_by_run.get(stretch.base, 0)
    return [stretch.first_order + slot for slot in slots_in(slots)] if slots else []


async def _orders_of(lane: Lane, ids: set[int], slots_by_run: dict[int, int]) -> list[int]:
    """Where in the lane the durable ones may be, whose ids are their positions in the log."""
    pace, orders, order = Pace(lane.context.turns), [], 0
    while (at := lane.find(order)) < len(lane.stretches):
        stretch = lane.stretches[at]
        orders += _orders_in(stretch, slots_by_run, ids)
        order = stretch.last() + 1
        if pace.is_due():
            await pace.pause()
    return orders


async def with_ids(lanes: list[Lane], ids: set[int]) -> AsyncIterator[tuple[Lane, Entry]]:
    """In order. Only the pages that have one of them are read."""
    slots_by_run: dict[int, int] = defaultdict(int)
    transient: dict[int, list[int]] = defaultdict(list)
    for each in ids:
        if each < 0:
            transient[-each >> ORDER_BITS].append(-each & (1 << ORDER_BITS) - 1)
        else:
            slots_by_run[each & ~SLOT_MASK] |= 1 << (each & SLOT_MASK)
    for lane in list(lanes):
        durable = await _orders_of(lane, ids, slots_by_run) if slots_by_run else []
        read_until = 0
        for order in sorted([*durable, *transient[lane.serial()]]):
            while order >= read_until and _has(lane, order):
                cursor = Cursor(lane)
                cursor.narrow(order, lane.next_order)
                for entry in await next_page(cursor):
                    read_until = entry.order + 1
                    if lane.identity(entry) in ids:
                        yield lane, entry


def _has(lane: Lane, order: int) -> bool:
    at = lane.find(order)
    return at < len(lane.stretches) and lane.stretches[at].has(order)
