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
    first: int  # The order of the lane's first message. Consumers held any that come before it.
    end: int  # The order that the lane's next message was to get.
    waiting: int
    # If messages after the first may have been held too, the lane's `returns` and 1. Otherwise 0.
    returns: int


def _reach_of(lane: Lane, has_gaps: bool) -> _Reach:
    first = lane.stretches[0].first()
    has_gaps = has_gaps or lane.is_redelivered(Entry(0, first, 0, 0, 0))
    return _Reach(first, lane.next_order, lane.count, lane.returns + 1 if has_gaps else 0)


def mark_of(lanes: list[Lane], has_gaps: bool = False) -> str:
    """Stands for the messages that wait now. The broker keeps nothing for it.

    `has_gaps` says that some which are out have overtaken others, as groups allow.
    """
    parts = [(lane.serial(), *_reach_of(lane, has_gaps)) for lane in lanes if lane.count]
    return ",".join(".".join(f"{number:x}" for number in part) for part in parts) or "-"


class Mark:
    """What `mark_of` gave. After a restart it covers nothing."""

    def __init__(self, text: str) -> None:
        self._reaches: dict[int, _Reach] = {}
        for part in [] if text == "-" else text.split(","):
            if not re.fullmatch(rf"{_HEX}(\.{_HEX}){{4}}", part):
                raise precondition_failed(f"{text[:60]!r} is not the 'as_of' of a listing")
            serial, *numbers = (int(number, 16) for number in part.split("."))
            self._reaches[serial] = _Reach(*numbers)

    def _reach(self, lane: Lane) -> _Reach:
        return self._reaches.get(lane.serial(), _Reach(0, 0, 0, 0))

    def narrowed(self, cursors: list[Cursor]) -> list[Cursor]:
        for cursor in cursors:
            cursor.narrow(*self._reach(cursor.lane)[:2])
        return cursors

    def count_before(self, lane: Lane, order: int) -> int:
        first, end, *_ = self._reach(lane)
        return max(lane.count_before(min(order, end)) - lane.count_before(first), 0)

    def count(self, lanes: list[Lane]) -> int:
        return sum(self.count_before(lane, lane.next_order) for lane in lanes)

    def may_cover_unlisted(self, lanes: list[Lane]) -> bool:
        """Whether messages that consumers held at the mark may have come back among the listed."""
        reaches = [(lane, self._reach(lane)) for lane in lanes]
        return any(
            reach.returns not in (0, lane.returns + 1) or self.count([lane]) > reach.waiting
            for lane, reach in reaches
        )


def place_of(lane: Lane, order: int) -> str:
    """Unlike an offset, it stays right when messages ahead of this one leave."""
    return f"{lane.serial():x}.{order:x}"


def _find(lanes: list[Lane], place: str) -> tuple[int, int] | None:
    """The number of the lane and the order that `place_of` gave, unless that lane is gone."""
    if not place:
        return None
    if not re.fullmatch(rf"{_HEX}\.{_HEX}", place):
        raise precondition_failed(f"{place[:60]!r} is not the 'next' of a listing")
    serial, order = (int(number, 16) for number in place.split("."))
    return next(((at, order) for at, lane in enumerate(lanes) if lane.serial() == serial), None)


def count_ahead(lanes: list[Lane], place: str, mark: Mark | None) -> int | None:
    """The offset that a place has now."""
    if (found := _find(lanes, place)) is None:
        return None
    at, order = found
    if mark:
        return mark.count(lanes[:at]) + mark.count_before(lanes[at], order)
    return sum(lane.count for lane in lanes[:at]) + lanes[at].count_before(order)


def cursors_at(lanes: list[Lane], offset: int, place: str) -> list[Cursor]:
    """At the place or, if its lane is gone, at the offset."""
    cursors = [Cursor(lane) for lane in lanes]
    if found := _find(lanes, place):
        at, order = found
        cursors[at].narrow(order, lanes[at].next_order)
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
