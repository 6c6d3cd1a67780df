"""Messages that wait for a retry.

They wait in lanes of their own, under the orders that they had, and go back to their old places
when they are due. So they are paged, expire and are browsed like any others, and the log's record
of a message stays as it is. A due time follows from when the wait began, so new delays apply at
once to what waits.
"""

import heapq
from collections.abc import Callable
from typing import Final, final

from leveret.broker.core.clock import SECOND
from leveret.broker.core.context import Context
from leveret.broker.core.jobs import Job
from leveret.broker.core.timers import Timer
from leveret.broker.lanes.deadlines import Expiry
from leveret.broker.lanes.entry import Entry
from leveret.broker.lanes.lane import Lane
from leveret.broker.lanes.levels import Levels
from leveret.broker.lanes.numbers import ATTEMPTS, lane_number
from leveret.broker.lanes.recovered import Recovered
from leveret.broker.lanes.stretch import Stretch
from leveret.broker.queues.scheduling.attempts import Attempts, Sheet, failures_in
from leveret.broker.queues.scheduling.ranks import level_in, order_in, rank_at, rank_of
from leveret.broker.queues.scheduling.rules import Backoff
from leveret.storage.errors import StorageError
from leveret.storage.records import NEVER
from leveret.storage.runs import RUN_SLOTS, SLOT_BITS

_RETURN_UNITS: Final = 4
_AFTER_DAMAGE: Final = 10 * SECOND


def _ignore_loading() -> None:
    """Only cursors read these lanes."""


def _stay_scattered(lane: Lane) -> None:
    """The attempts name these messages by their positions."""


@final
class Retries:
    """`on_ready` gets each message that is back in the `ready` lanes."""

    def __init__(
        self,
        context: Context,
        owner: int,
        backoff: Backoff,
        ready: Levels,
        expiry: Expiry,
        on_ready: Callable[[Entry], None],
    ) -> None:
        self.backoff = backoff
        self.attempts = Attempts(context, lane_number(owner, ATTEMPTS))
        self.waiting = Levels(context, owner, _ignore_loading, _stay_scattered, expiry)
        self.waiting.head_only = False  # No delivery would come upon an expired one here.
        self.waiting.set_ttl(ready.lowest.ttl)
        self._context = context
        self._ready = ready
        self._on_ready = on_ready
        # A due time and a sheet's number. It is out of date unless the sheet has that time.
        self._agenda: list[tuple[int, int]] = []
        self._job = Job(context.turns, self._release_due)
        self._timer = Timer(context.timers, self._job.wake)

    def set_backoff(self, backoff: Backoff) -> None:
        is_same, self.backoff = backoff.is_like(self.backoff), backoff
        if not is_same:
            for sheet in self.attempts.sheets.values():
                self._expect(sheet, 0)
            self.attempts.write_anew()  # Or after a restart, longer delays would revive old waits.
            self._job.wake()

    def due_at(self, entry: Entry) -> int:
        """Of a message that waits."""
        rank = rank_of(entry)
        return self.attempts.since(rank) + self.backoff.wait(
            failures_in(self.attempts.counts(rank))
        )

    def note(self, entry: Entry, counts: int, since: int) -> Sheet:
        position = entry.position if entry.durable else 0
        return self.attempts.note(rank_of(entry), counts, since, position)

    def postpone(self, entry: Entry, counts: int, wait: int) -> None:
        now = self._context.clock.now
        self._expect(self.note(entry, counts, now), now + wait)
        lane = self.waiting.lane(entry.level)
        lane.next_order = max(lane.next_order, entry.order + 1)
        lane.put_back(entry)
        self.waiting.expect(lane, lane.due(entry))

    def release(self, lane: Lane, copy: Entry) -> None:
        """End the wait of a message ahead of its time."""
        entry = lane.remove(copy)
        self.note(entry, self.attempts.counts(rank_of(entry)), 0)
        self._make_ready(entry)

    def _make_ready(self, entry: Entry) -> None:
        lane = self._ready.lane(entry.level)
        entry.redelivered = True
        lane.put_back(entry)
        self._ready.expect(lane, lane.due(entry))
        self._on_ready(entry)

    # When they are due

    def _expect(self, sheet: Sheet, due: int) -> None:
        if due < sheet.due:
            sheet.due = due
            if len(self._agenda) > 2 * len(self.attempts.sheets) + 64:
                sheets = self.attempts.sheets
                self._agenda = sorted([(sheets[number].due, number) for number in sheets])
            else:
                heapq.heappush(self._agenda, (due, sheet.first >> SLOT_BITS))
            self._timer.fire_by(due)

    def _first_sheet(self) -> Sheet | None:
        while self._agenda:
            due, number = self._agenda[0]
            sheet = self.attempts.sheets.get(number)
            if sheet is not None and sheet.due == due != NEVER:
                return sheet
            heapq.heappop(self._agenda)
        return None

    def _due_of(self, sheet: Sheet, row: int) -> int:
        since = sheet.since(row)
        return since + self.backoff.wait(failures_in(sheet.counts(row))) if since else NEVER

    def next_due(self) -> int:
        """When the first message is due, or `NEVER`."""
        while self.waiting.depth.count and (sheet := self._first_sheet()) is not None:
            due = min([self._due_of(sheet, row) for row in range(sheet.size())])
            if due == sheet.due or self._job.is_due:
                return due
            sheet.due = NEVER  # The message that had this time has left.
            self._expect(sheet, due)
        return NEVER

    def _release_due(self) -> None:
        context = self._context
        while not context.stopping and (sheet := self._first_sheet()) is not None:
            if sheet.due > context.clock.now:
                self._timer.fire_by(sheet.due)
                return
            if self._job.yields(sheet.size() >> 4):
                return
            sheet.due = NEVER
            self._expect(sheet, self._release_from(sheet))
        if not self.backoff.is_on and not self.waiting.depth.count:
            self.attempts.clear()

    def _release_from(self, sheet: Sheet) -> int:
        """Returns when the next of its messages is due."""
        now, following = self._context.clock.now, NEVER
        lane = self.waiting.lane(level_in(sheet.first))
        for row in range(sheet.size()):
            due = self._due_of(sheet, row)
            if due > now:
                following = min(following, due)
                continue
            entry = lane.entry_at(order_in(sheet.first) + sheet.slot(row))
            if entry is None and lane.damage is not None:
                following = min(following, now + _AFTER_DAMAGE)
                continue
            sheet.end_wait(row)
            if entry is not None:
                self._context.turns.spent += _RETURN_UNITS
                self._make_ready(lane.remove(entry))
        return following

    # A start and the end

    def recover(self, recovered: Recovered) -> None:
        self.attempts.recover(recovered, self._ready)
        for lane in self._ready.lanes if self.attempts.sheets else []:
            waiting = self.waiting.lane(lane.level)
            waiting.next_order = lane.next_order
            for stretch in list(lane.stretches):
                first = rank_at(lane.level, stretch.first_order)
                sheet = self.attempts.sheets.get(first >> SLOT_BITS)
                if sheet is not None:
                    self._recover_stretch(lane, stretch, sheet, waiting)
            self.waiting.expect(waiting, waiting.first_due())

    def _recover_stretch(self, lane: Lane, stretch: Stretch, sheet: Sheet, waiting: Lane) -> None:
        returned, postponed = bytearray(RUN_SLOTS >> 3), bytearray(RUN_SLOTS >> 3)
        first = NEVER
        for row in range(sheet.size()):
            slot, due = sheet.slot(row), self._due_of(sheet, row)
            returned[slot >> 3] |= 1 << (slot & 7)
            if self._context.clock.now < due < NEVER:
                postponed[slot >> 3] |= 1 << (slot & 7)
                first = min(first, due)
            else:
                sheet.end_wait(row)
        stretch.redelivered |= int.from_bytes(returned, "little")
        if first != NEVER:
            self._expect(sheet, first)
            try:
                waiting.place(lane.split_off(stretch, int.from_bytes(postponed, "little")))
            except StorageError as damage:
                lane.report(damage)  # They stay where they are, and cannot be delivered either.

    def end(self) -> None:
        """Nothing must be waiting."""
        self._timer.cancel()
        self._agenda = []
        self.attempts.clear()
        self.waiting.take_all()
