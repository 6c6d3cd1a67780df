"""What a start found in the log, until its owners have claimed it."""

from collections.abc import Iterator
from itertools import chain
from typing import final

from leveret.broker.lanes.lane import Lane
from leveret.broker.lanes.numbers import RUN_OFFSETS_LANE, split_lane_number
from leveret.broker.lanes.stretch import Stretch
from leveret.storage.records import NEVER, Record
from leveret.storage.runs import Run, slots_in
from leveret.storage.store import Store


@final
class Recovered:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._lanes: dict[int, list[Run]] = store.lanes()
        self._uses: dict[int, list[int]] = {}  # By owner.
        self._claimed: dict[int, tuple[int, int]] = {}  # By base: slots, and their bodies' size.
        for lane in self._lanes:
            owner, use = split_lane_number(lane)
            self._uses.setdefault(owner, []).append(use)
        # By the base of a stream's run: the offset of its slot 0, and where the log notes that.
        self._run_offsets: dict[int, tuple[int, int]] = {}
        for record in self.records(RUN_OFFSETS_LANE):
            base = int.from_bytes(record.envelope[:8], "big")
            if base in self._run_offsets:  # A repair can bring an older note back.
                store.settle(self._run_offsets[base][1], 1, 0)
            self._run_offsets[base] = (
                int.from_bytes(record.envelope[8:], "big", signed=True),
                record.position,
            )

    def last_owner(self) -> int:
        return max([0, *self._uses])

    def uses(self, owner: int) -> list[int]:
        return sorted(self._uses.get(owner, []))

    def records(self, lane: int) -> Iterator[Record]:
        """The loop waits for the disk, which only a start may do."""
        runs = self._lanes.pop(lane, [])
        return chain.from_iterable(map(self._store.reader.read_now, runs))

    def fill(self, lane: Lane) -> None:
        """Give a lane all its records, except those that `claim` has taken."""
        for run in self._lanes.pop(lane.number, []):
            stretch = self._rest_of(run)
            if stretch.count:
                delivered = min(max(lane.delivered_through - run.base + 1, 0), run.count)
                stretch.redelivered = (1 << delivered) - 1
                lane.adopt(stretch)
        last = lane.stretches[-1] if lane.stretches else None
        newest = 0 if last is None else last.base + last.slots.bit_length() - 1
        lane.delivered_through = min(lane.delivered_through, newest)

    def claim(self, base: int, slots: int) -> Stretch | None:
        """Take those of a run's slots that are live, so that `fill` leaves them out."""
        run = self._store.ledger.run_at(base)
        claimed, claimed_size = self._claimed.get(base, (0, 0))
        slots &= 0 if run is None else run.live_slots() & ~claimed
        if run is None or not slots:
            return None
        size = run.live_bytes
        if slots != run.live_slots():
            index = self._store.reader.index_now(run)
            size = sum([index.body_size(index.find(slot)) for slot in slots_in(slots)])
        self._claimed[base] = claimed | slots, claimed_size + size
        return _stretch(run, slots, size)

    def claim_run_offset(self, base: int) -> tuple[int, int] | None:
        """The offset that is noted for slot 0 of a stream's run, and the note's position."""
        return self._run_offsets.pop(base, None)

    def _rest_of(self, run: Run) -> Stretch:
        claimed, claimed_size = self._claimed.get(run.base, (0, 0))
        return _stretch(run, run.live_slots() & ~claimed, run.live_bytes - claimed_size)

    def settle_rest(self) -> None:
        """Drop what nobody has claimed.

        It belonged to transient queues, or to queues deleted with deliveries unacknowledged.
        """
        for runs in self._lanes.values():
            for run in runs:
                self._rest_of(run).settle(self._store)
        for _, position in self._run_offsets.values():
            self._store.settle(position, 1, 0)


def _stretch(run: Run, slots: int, size: int) -> Stretch:
    stretch = Stretch(run.base, 0)
    stretch.slots = slots
    stretch.count = stretch.durable_count = slots.bit_count()
    stretch.size = stretch.durable_size = size
    stretch.earliest = run.earliest
    stretch.oldest = run.oldest
    stretch.newest = NEVER
    return stretch
