"""A stream's offsets: where a reader starts, and how they outlast a restart.

An offset is the message's order in the lane, less `FIRST_ORDER`. The log has none of them, since
other queues may share a record. It has only the first, and the rest follow from their slots.
"""

from bisect import bisect_left
from operator import attrgetter
from typing import final

from leveret.broker.core.clock import MILLISECOND, SECOND
from leveret.broker.lanes.lane import FIRST_ORDER, Lane
from leveret.broker.lanes.recovered import Recovered
from leveret.broker.queues.arguments import age_ms
from leveret.protocol.errors import precondition_failed
from leveret.protocol.tables import Field, as_int, as_text, to_python, type_name
from leveret.storage.records import NEVER


@final
class Offsets:
    """`number` is of the lane in the log that notes the first offset."""

    def __init__(self, lane: Lane, number: int) -> None:
        self._lane = lane
        self._number = number
        self._noted_at = 0

    def first_order(self) -> int:
        """The order of the oldest message or, with none, of the next to come."""
        lane = self._lane
        return lane.stretches[0].first() if lane.count else lane.next_order

    def note_first(self) -> None:
        """Write the first offset to the log. Call it in each turn in which messages have left."""
        self.forget()
        envelope = (self.first_order() - FIRST_ORDER).to_bytes(8, "big")
        store = self._lane.context.store
        self._noted_at = store.append(self._number, envelope, b"", 0, NEVER, True)

    def forget(self) -> None:
        if self._noted_at:
            self._lane.context.store.settle(self._noted_at, 1, 0)
            self._noted_at = 0

    def recover(self, recovered: Recovered) -> None:
        """Fill the lane, and give its messages their old orders."""
        lane, order = self._lane, FIRST_ORDER
        for record in recovered.records(self._number):
            self.forget()  # A repair can bring older ones back.
            self._noted_at = record.position
            order = FIRST_ORDER + int.from_bytes(record.envelope, "big")
        recovered.fill(lane)
        if lane.count:
            order -= lane.stretches[0].first() - lane.stretches[0].first_order
        for stretch in lane.stretches:
            stretch.first_order = order
            order += lane.run_of(stretch).count
        lane.next_order = order

    def start(self, wanted: Field | None, subject: str) -> int:
        """The order that `x-stream-offset` names. Raises AmqpError or StorageError."""
        lane, text, number = self._lane, as_text(wanted), as_int(wanted)
        if wanted is None or text == "next":
            return lane.next_order
        if text == "first":
            return self.first_order()
        if text == "last":
            return max(lane.next_order - 1, self.first_order())
        if type_name(wanted) == "timestamp":
            return self._since(int.from_bytes(wanted[1:], "big") * SECOND)
        if number is not None:
            return max(FIRST_ORDER + number, self.first_order())
        if age := age_ms(text):
            return self._since(lane.context.clock.now - age * MILLISECOND)
        shown = f'<<"{text}">>' if text is not None else repr(to_python(wanted))
        raise precondition_failed(
            f"invalid arg 'x-stream-offset' for {subject}: "
            f"{{invalid_stream_offset_arg,{{{type_name(wanted)},{shown[:80]}}}}}"
        )

    def _since(self, time: int) -> int:
        """The first message that arrived then or later. It takes one run's index."""
        lane = self._lane
        later = bisect_left(lane.stretches, time, key=attrgetter("oldest"))
        if not later:
            return self.first_order()
        stretch = lane.stretches[later - 1]
        index = lane.context.store.reader.index_now(lane.run_of(stretch))
        for row in range(index.count):
            if index.stored_at(row) >= time:
                return max(stretch.first_order + index.slot(row), stretch.first())
        return stretch.last() + 1
