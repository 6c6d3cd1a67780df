"""A stream's offsets: where a reader starts, and how they outlast a restart.

An offset is the message's order in the lane, less `FIRST_ORDER`. A message's record does not
hold it, since other queues may share the record. The log notes the stream's first offset and the
offset at which each run begins, and the rest follow from their slots. The notes on runs keep later
offsets in place when a repair has lost messages. All streams share one lane for those, since each
run of a lane takes memory.
"""

from array import array
from bisect import bisect_left, bisect_right
from operator import attrgetter
from typing import final

from leveret.broker.core.clock import MILLISECOND, SECOND
from leveret.broker.lanes.lane import FIRST_ORDER, Lane
from leveret.broker.lanes.numbers import RUN_OFFSETS_LANE
from leveret.broker.lanes.recovered import Recovered
from leveret.broker.lanes.stretch import Stretch
from leveret.broker.queues.arguments import age_ms
from leveret.protocol.errors import precondition_failed
from leveret.protocol.strings import to_text
from leveret.protocol.tables import Field, as_int, as_text, to_python, type_name
from leveret.storage.records import NEVER
from leveret.storage.runs import RUN_SLOTS, SEGMENT_SHIFT


@final
class Offsets:
    """`number` is of the lane in the log that notes the first offset."""

    def __init__(self, lane: Lane, number: int) -> None:
        self._lane = lane
        self._number = number
        self._noted_at = 0
        # For each run that has a note, oldest first: the order of slot 0, and the note's position.
        self._run_orders = array("q")
        self._run_notes = array("q")
        self._last_noted_run = 0  # The run's base.

    def first_order(self) -> int:
        """The order of the oldest message or, with none, of the next to come."""
        lane = self._lane
        return lane.stretches[0].first() if lane.count else lane.next_order

    def note_first(self) -> None:
        """Write the first offset to the log. Call it in each turn in which messages have left."""
        self._forget_first()
        first = self.first_order()
        envelope = (first - FIRST_ORDER).to_bytes(8, "big")
        store = self._lane.context.store
        self._noted_at = store.append(self._number, envelope, b"", 0, NEVER, True)
        # The run that began last may still grow, so its note stays even if the stream is empty.
        self._forget_runs(max(bisect_right(self._run_orders, first) - 1, 0))

    def note_runs(self) -> None:
        """Note the runs that have begun since the last call. Once in a batch is enough."""
        stretches = self._lane.stretches
        at = len(stretches)
        while at and stretches[at - 1].base > self._last_noted_run:
            at -= 1
        for new in range(at, len(stretches)):
            self._note_run(stretches[new], 0)

    def note_again(self, order: int) -> None:
        """The runs from the one whose slot 0 had this order have been replaced."""
        while self._run_orders and self._run_orders[-1] >= order:
            self._run_orders.pop()
            self._lane.context.store.settle(self._run_notes.pop(), 1, 0)
        self.note_runs()

    def _note_run(self, stretch: Stretch, position: int) -> None:
        """`position` is that of its note, or 0 if the log has none yet."""
        if not position:
            offset = stretch.first_order - FIRST_ORDER
            envelope = stretch.base.to_bytes(8, "big") + offset.to_bytes(8, "big", signed=True)
            store = self._lane.context.store
            position = store.append(RUN_OFFSETS_LANE, envelope, b"", 0, NEVER, True)
        self._run_orders.append(stretch.first_order)
        self._run_notes.append(position)
        self._last_noted_run = stretch.base

    def forget(self) -> None:
        self._forget_first()
        self._forget_runs(len(self._run_notes))

    def _forget_first(self) -> None:
        if self._noted_at:
            self._lane.context.store.settle(self._noted_at, 1, 0)
            self._noted_at = 0

    def _forget_runs(self, count: int) -> None:
        for position in self._run_notes[:count]:
            self._lane.context.store.settle(position, 1, 0)
        del self._run_orders[:count]
        del self._run_notes[:count]

    def recover(self, recovered: Recovered) -> None:
        """Fill the lane, and give its messages their old orders."""
        lane, order = self._lane, FIRST_ORDER
        for record in recovered.records(self._number):
            self._forget_first()  # A repair can bring older ones back.
            self._noted_at = record.position
            order = FIRST_ORDER + int.from_bytes(record.envelope, "big")
        recovered.fill(lane)
        stretches = lane.stretches
        notes = [recovered.claim_run_offset(stretch.base) for stretch in stretches]
        last_noted = max([-1] + [at for at in range(len(notes)) if notes[at] is not None])
        # A run with no note is placed before the next that has one, since damage that took its
        # note has more likely hit what came before it. With none to come, it follows the last.
        for at in range(last_noted, -1, -1):
            note = notes[at]
            stretches[at].first_order = (
                stretches[at + 1].first_order - self._slots_used(at)
                if note is None
                else FIRST_ORDER + note[0]
            )
        if stretches and last_noted < 0:
            stretches[0].first_order = order - (stretches[0].first() - stretches[0].first_order)
        for at in range(max(last_noted, 0) + 1, len(stretches)):
            stretches[at].first_order = stretches[at - 1].first_order + self._slots_used(at - 1)
        if stretches:
            order = stretches[-1].first_order + self._slots_used(len(stretches) - 1)
        lane.next_order = order
        for stretch, note in zip(stretches, notes, strict=True):
            self._note_run(stretch, 0 if note is None else note[1])

    def _slots_used(self, at: int) -> int:
        """Within a segment, a lane begins a run only when the one before is full."""
        stretches = self._lane.stretches
        segment = stretches[at].base >> SEGMENT_SHIFT
        if at + 1 < len(stretches) and stretches[at + 1].base >> SEGMENT_SHIFT == segment:
            return RUN_SLOTS
        return self._lane.run_of(stretches[at]).count

    def start(self, wanted: Field | None, subject: str) -> int:
        """The order that `x-stream-offset` names. Raises AmqpError or StorageError."""
        lane, text, number = self._lane, as_text(wanted), as_int(wanted)
        if wanted is not None and wanted.startswith(b"x"):  # Some clients send text as bytes.
            text = to_text(wanted[5:])
        if wanted is None or text == "next":
            return lane.next_order
        if text == "first":
            return self.first_order()
        if text == "last":
            return max(lane.next_order - 1, self.first_order())
        if type_name(wanted) == "timestamp":
            return self.since(int.from_bytes(wanted[1:], "big") * SECOND)
        if number is not None:
            return max(FIRST_ORDER + number, self.first_order())
        if age := age_ms(text):
            return self.since(lane.context.clock.now - age * MILLISECOND)
        shown = f'<<"{text}">>' if text is not None else repr(to_python(wanted))
        raise precondition_failed(
            f"invalid arg 'x-stream-offset' for {subject}: "
            f"{{invalid_stream_offset_arg,{{{type_name(wanted)},{shown[:80]}}}}}"
        )

    def since(self, time: int) -> int:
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
