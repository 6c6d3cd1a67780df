"""How messages leave a queue for good, along with their deduplication ids and delivery counts."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import final

from leveret.broker.core.context import Context
from leveret.broker.core.counters import EXPIRED, PURGED
from leveret.broker.core.jobs import Steps
from leveret.broker.core.turns import Chore, Waiters
from leveret.broker.lanes.deadlines import Expiry
from leveret.broker.lanes.deduplication import WaitingIds
from leveret.broker.lanes.delivery_counts import DeliveryCounts
from leveret.broker.lanes.entry import Entry
from leveret.broker.lanes.numbers import KEPT, KEPT_FOR
from leveret.broker.lanes.recovered import Recovered
from leveret.broker.lanes.stretch import Stretch
from leveret.broker.queues.forwarding import Forwarding, setting_aside
from leveret.broker.queues.outbox import Outbox
from leveret.broker.routing.resources import Resource
from leveret.broker.routing.router import Router
from leveret.broker.routing.tap import DEAD_LETTERED, DROPPED
from leveret.protocol.tables import Table, as_bool


class Departures:
    """Is told of each message that leaves, while the message still has its place."""

    @abstractmethod
    def left(self, entry: Entry) -> None: ...

    @abstractmethod
    def left_together(self, stretch: Stretch) -> None: ...


@final
class Removals(Expiry):
    """A message is acknowledged, moved, dropped for a reason that is counted, or dead-lettered."""

    def __init__(self, context: Context, router: Router, queue: Resource, owner: int) -> None:
        self.ids: WaitingIds | None = None
        self.counts: DeliveryCounts | None = None
        self.departures: Departures | None = None
        self.outbox: Outbox | None = None  # Made for the first dead letter.
        self._context = context
        self._router = router
        self._tap = router.tap
        self._queue = queue
        self._owner = owner
        self._forwarding: Forwarding | None = None
        self._keeping: Forwarding | None = None

    def recover(self, recovered: Recovered) -> None:
        if self.counts is not None:
            self.counts.recover(recovered)
        if self.ids is not None:
            self.ids.recover(recovered)
        if KEPT in recovered.uses(self._owner) or KEPT_FOR in recovered.uses(self._owner):
            self.open_outbox().recover_kept(recovered)

    def set_deduplication(self, arguments: Table) -> None:
        """A policy can turn deduplication on or off. Messages that already wait get no ids."""
        if not as_bool(arguments.get("x-message-deduplication")):
            self.end_deduplication()
        elif self.ids is None:
            self.ids = WaitingIds(self._context, self._owner, self._queue.durable, arguments)

    def end_deduplication(self) -> None:
        if self.ids is not None:
            self.ids.clear()
            self.ids = None

    def set_forwarding(self, forwarding: Forwarding | None, keeping: Forwarding | None) -> None:
        """The first is for dead letters, and the second for what is dropped and set aside."""
        self._forwarding, self._keeping = forwarding, keeping
        if self.outbox is not None:
            self.outbox.forwarding, self.outbox.keeping = forwarding, keeping

    def open_outbox(self) -> Outbox:
        if self.outbox is None:
            self.outbox = Outbox(self._context, self._router, self._queue, self._owner)
            self.set_forwarding(self._forwarding, self._keeping)
        return self.outbox

    def has_exchange(self) -> bool:
        return self._forwarding is not None and self._forwarding.exchange in self._router.exchanges

    def on_their_way(self) -> int:
        """How many dead letters have left the queue, and are still to be routed."""
        return 0 if self.outbox is None else self.outbox.on_its_way.count

    def label_for(self, reason: str) -> bytes:
        """For the log's record of a dead letter. Empty if the message would go for good."""
        forwarding = None if self._queue.deleted else self._forwarding or self._keeping
        return b"" if forwarding is None else self.open_outbox().label_for(reason, forwarding)

    # The ways out

    def settle(self, entry: Entry, consumed: bool) -> None:
        if self.departures is not None:
            self.departures.left(entry)
        if entry.position:
            entry.settle(self._context.store)
            self._forget(entry.position, consumed)

    def drop(self, entry: Entry, reason: str) -> None:
        self._queue.losses.drop(reason)
        if self._tap.on:
            self._tap.left(self._queue, entry, DROPPED, reason)
        self.settle(entry, False)

    def dead_letter(self, entry: Entry, reason: str) -> None:
        """Dead-letter the message, or drop it if the queue has no dead-letter exchange."""
        self._context.turns.spent += 4
        onward = self._forwarding or self._keeping
        if onward is None:
            self.drop(entry, reason)
        else:
            self._hand_over(entry, self._count(reason, 1), reason, onward)

    def purge_one(self, entry: Entry) -> None:
        if self._keeping is None:
            self.drop(entry, PURGED)
        else:
            self._queue.losses.drop(PURGED)
            self._hand_over(entry, DROPPED, PURGED, self._keeping)

    def _hand_over(self, entry: Entry, fate: str, reason: str, onward: Forwarding) -> None:
        if self._tap.on:
            self._tap.left(self._queue, entry, fate, reason)
        if self.departures is not None:
            self.departures.left(entry)
        self._forget(entry.position, False)
        self.open_outbox().add(entry, reason, onward)

    def dead_letter_stretch(self, stretch: Stretch, reason: str) -> None:
        fate = self._count(reason, stretch.count)
        if self._tap.on:
            self._tap.left_together(self._queue, [stretch], fate, reason)
        self._pass_on([stretch], reason, self._forwarding or self._keeping)

    def _count(self, reason: str, count: int) -> str:
        """Count messages that have died, and return their fate."""
        if self._forwarding is None:
            self._queue.losses.drop(reason, count)
            return DROPPED
        self._queue.losses.dead_letter(reason, count)
        return DEAD_LETTERED

    def _pass_on(self, stretches: list[Stretch], reason: str, onward: Forwarding | None) -> None:
        self._forget_later(stretches)
        for stretch in stretches:
            if self.departures is not None:
                self.departures.left_together(stretch)
            if onward is None:
                stretch.settle(self._context.store)
            else:
                self.open_outbox().add_stretch(stretch, reason, onward)

    def take_due(self, entry: Entry) -> None:
        self.dead_letter(entry, EXPIRED)

    def take_all_due(self, stretch: Stretch) -> None:
        self.dead_letter_stretch(stretch, EXPIRED)

    def purge(self, stretches: list[Stretch], reason: str, keep: int | None) -> int:
        """Drop what has been taken out of the lanes, and the kept dead letters too.

        Returns the number of the latter. `keep` is as for `Queue.purge`.
        """
        keeping = self._keeping if keep is None else setting_aside(keep)
        self._pass_on(stretches, reason, keeping)
        if self.ids is not None:
            self.ids.forget_spares()
        if self.outbox is None:
            return 0
        count = self.outbox.drop_kept(reason, keeping)
        self.outbox.record()  # The answer to a purge waits only for what the log has by now.
        return count

    def _forget(self, position: int, consumed: bool) -> None:
        if self.counts is not None:
            self.counts.forget(position)
        if self.ids is not None:
            self.ids.forget(position, consumed)

    def _forget_later(self, stretches: list[Stretch]) -> None:
        """In steps, since there may be an id or a count for each message of a deep queue."""
        has_counts = self.counts is not None and not self.counts.is_empty()
        if stretches and (self.ids is not None or has_counts):
            turns, copies = self._context.turns, [stretch.copy() for stretch in stretches]
            turns.defer(Steps(turns, self._forget_all(copies)).run)

    def _forget_all(self, stretches: list[Stretch]) -> Iterator[None]:
        while stretches:
            for position in stretches.pop().positions():
                self._context.turns.spent += 3
                self._forget(position, False)
            yield None

    # Dead letters that the queue still answers for. They count towards its limit.

    def kept_count(self) -> int:
        return 0 if self.outbox is None else self.outbox.kept.count

    def held_count(self) -> int:
        return self.kept_count() + (self.on_their_way() if self._answers() else 0)

    def held_size(self) -> int:
        if self.outbox is None:
            return 0
        return self.outbox.kept.size + (self.outbox.on_its_way.size if self._answers() else 0)

    def _answers(self) -> bool:
        return self._forwarding is not None and self._forwarding.at_least_once

    def report_room(self, waiters: Waiters) -> None:
        if self.outbox is not None:
            self.outbox.kept.on_fall = self.outbox.on_its_way.on_fall = waiters

    # Holding back

    def must_wait(self, callback: Chore) -> bool:
        return self.outbox is not None and self.outbox.must_wait(callback)

    def slows_publisher(self) -> bool:
        return self.outbox is not None and self.outbox.slows_publisher()

    def crowding(self) -> Waiters | None:
        """What the queue's publishers must wait for, if its ids or dead letters hold them back."""
        # Ids cannot be evicted. Their publishers wait, or the memory alarm would stop everyone.
        if self.ids is not None and self._context.memory.is_overpinned():
            return self._context.memory.wait_for_unpinning()
        return None if self.outbox is None else self.outbox.crowding()
