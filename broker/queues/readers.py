"""One consumer's place in a stream, and which messages it wants."""

from bisect import insort
from collections.abc import Callable
from functools import partial
from typing import final

from leveret.broker.lanes.entry import Entry
from leveret.broker.lanes.lane import Lane
from leveret.broker.lanes.paging import PageRead
from leveret.broker.lanes.window import Window
from leveret.broker.queues.consumers import Consumer
from leveret.protocol.errors import precondition_failed
from leveret.protocol.properties import get_headers
from leveret.protocol.tables import VOID, Table, as_array, as_bool, as_text
from leveret.storage.errors import StorageError


def filter_values(arguments: Table, subject: str) -> set[str] | None:
    """None if the consumer wants everything."""
    given = arguments.get("x-stream-filter", VOID)
    if given == VOID:
        return None
    values = [as_text(each) for each in as_array(given) or [given]]
    if None in values:
        raise precondition_failed(
            f"invalid arg 'x-stream-filter' for {subject}: "
            "expected a string, or an array of one or more strings"
        )
    return {value for value in values if value is not None}


@final
class Reader:
    def __init__(self, lane: Lane, consumer: Consumer, order: int, values: set[str] | None) -> None:
        self.consumer = consumer
        self.page = Window(lane.context.memory)
        self.busy = False  # Reading a page, or in line for a turn.
        self.damage: StorageError | None = None
        self._lane = lane
        self._order = order
        self._returned: list[int] = []  # The orders that a link has given back, which come first.
        self._values = values
        self._unfiltered = as_bool(consumer.arguments.get("x-stream-match-unfiltered")) is True

    def order(self) -> int:
        """The order of the message that it gets next."""
        return self._returned[0] if self._returned else self._order

    def skip_to(self, order: int) -> None:
        while self._returned and self._returned[0] < order:
            self._returned.pop(0)
        self._order = max(self._order, order)

    def give_back(self, order: int) -> None:
        insort(self._returned, order)

    def wants(self, entry: Entry) -> bool:
        if self._values is None:
            return True
        value = as_text(get_headers(entry.loaded().header).get("x-stream-filter-value"))
        return self._unfiltered if value is None else value in self._values

    def fetch(self, done: Callable[["Reader"], None]) -> None:
        """Read on from its place, or only move on if the stream has no such message any more."""
        lane, order = self._lane, self.order()
        self.page.evict()
        at = lane.find(order)
        if at == len(lane.stretches):
            self.skip_to(lane.next_order)
        else:
            self.busy = True
            finish = partial(self._fetched, order, done)
            PageRead(lane.context, 0, lane.ahead_of, order, finish).start()

    def _fetched(self, order: int, done: Callable[["Reader"], None], read: PageRead) -> None:
        self.busy, self.damage = False, read.damage
        for _, _, entries in read.parts:
            for entry in entries:
                self.page.add(entry)
        if self.page.entries and self.order() == order:
            self.skip_to(self.page.entries[0].order)
        done(self)
