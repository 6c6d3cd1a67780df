"""Takes each message out of a lane at its own deadline, wherever in the lane it waits.

A stretch knows only its earliest deadline, so memory holds nothing for each message.
"""

from collections.abc import Callable
from functools import partial
from typing import Final, final

from leveret.broker.core.clock import SECOND, Timer
from leveret.broker.core.commons import Commons
from leveret.broker.core.message import from_record
from leveret.broker.lanes.entry import Entry
from leveret.broker.lanes.lane import Lane, Stretch
from leveret.storage.errors import StorageError
from leveret.storage.reader import Span
from leveret.storage.records import NEVER, Record
from leveret.storage.runs import SLOT_MASK

# As much as one turn of the loop takes on.
_STEP_COUNT: Final = 2048
_STEP_BYTES: Final = 2 << 20


def _by_deadline(entry: Entry) -> tuple[int, int]:
    return entry.deadline, entry.order


@final
class Deadlines:
    """`on_due` gets loaded entries, in the order of their deadlines, and must settle them."""

    def __init__(self, commons: Commons, lane: Lane, on_due: Callable[[list[Entry]], None]) -> None:
        self._commons = commons
        self._lane = lane
        self._on_due = on_due
        self._timer = Timer(commons.clock, self._look)
        self._busy = False

    def expect(self, deadline: int) -> None:
        self._timer.fire_by(deadline)

    def cancel(self) -> None:
        self._timer.cancel()

    def _look(self) -> None:
        store = self._commons.store
        if self._busy or not self._lane.count:
            return
        if self._lane.damage is not None:
            self.expect(self._commons.clock.now + SECOND)
            return
        if store.is_backlogged():
            self._commons.when_room(self._look)
            return
        until = self._step_end()
        due = [stretch for stretch in self._lane.stretches() if stretch.earliest <= until]
        hollow = [e for stretch in due for e in _due_in(stretch, until) if e.message is None]
        cold = [stretch for stretch in due if stretch.entries is None]
        if hollow:
            self._busy = True
            store.read(
                [entry.position for entry in hollow], _STEP_BYTES, partial(self._filled, hollow)
            )
        elif cold:
            self._busy = True
            spans = [Span(stretch.start, stretch.end, stretch.earliest) for stretch in cold]
            for stretch in cold:
                stretch.earliest = NEVER  # From here on it speaks of what is added meanwhile.
            done = partial(self._read, cold, spans, until)
            store.read_due(spans, until, _STEP_COUNT, _STEP_BYTES, done)
        else:
            self._take([], until)

    def _step_end(self) -> int:
        """Now, or an earlier time if too much in memory is due by now."""
        now = self._commons.clock.now
        stretches = [s for s in self._lane.stretches() if s.entries is not None]
        deadlines = [entry.deadline for stretch in stretches for entry in _due_in(stretch, now)]
        return sorted(deadlines)[_STEP_COUNT] if len(deadlines) > _STEP_COUNT else now

    def _filled(self, hollow: list[Entry], result: list[Record] | StorageError) -> None:
        entries = []
        if isinstance(result, StorageError):
            self._lane.report(result)
        else:
            for entry, record in zip(hollow, result):  # noqa: B905
                entries.append(entry.twin(from_record(record)))
        self._hand_over(entries, self._lane.stretches())

    def _read(
        self,
        cold: list[Stretch],
        spans: list[Span],
        until: int,
        result: list[Record] | StorageError,
    ) -> None:
        by_run: dict[int, list[tuple[Stretch, Span]]] = {}
        for stretch, span in zip(cold, spans):  # noqa: B905
            left = until if isinstance(result, StorageError) else span.earliest
            stretch.earliest = min(stretch.earliest, left)
            by_run.setdefault(span.start & ~SLOT_MASK, []).append((stretch, span))
        entries = []
        if isinstance(result, StorageError):
            self._lane.report(result)
            result = []
        for record in result:
            for stretch, span in by_run[record.position & ~SLOT_MASK]:
                # One that was loaded meanwhile is found in memory instead.
                if span.start <= record.position < span.end and record.position >= stretch.start:
                    entries.append(self._lane.entry_of(stretch.order, record))
        self._take(entries, until)

    def _take(self, entries: list[Entry], until: int) -> None:
        stretches = self._lane.stretches()
        among = [stretch for stretch in stretches if stretch.entries is None]
        for stretch in among:
            # Nothing in memory may overtake what is still to be read.
            until = min(until, stretch.earliest)
        for stretch in stretches:
            if stretch.entries is not None and stretch.earliest <= until:
                among.append(stretch)
                stretch.earliest = NEVER
                for entry in stretch.entries:
                    if entry.deadline <= until and entry.message is not None:
                        entries.append(entry)
                    elif entry.deadline < stretch.earliest:
                        stretch.earliest = entry.deadline
        self._hand_over(entries, among)

    def _hand_over(self, entries: list[Entry], among: list[Stretch]) -> None:
        clock = self._commons.clock
        clock.refresh()
        self._busy = False
        if self._commons.stopping:
            return
        entries.sort(key=_by_deadline)
        if entries:
            self._on_due(self._lane.extract(entries, among))
        earliest = min([stretch.earliest for stretch in self._lane.stretches()] + [NEVER])
        if earliest <= clock.now:
            clock.soon(self._look)
        else:
            self.expect(earliest)


def _due_in(stretch: Stretch, until: int) -> list[Entry]:
    if stretch.entries is None or stretch.earliest > until:
        return []
    return [entry for entry in stretch.entries if entry.deadline <= until]
