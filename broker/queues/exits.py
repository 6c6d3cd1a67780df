"""How messages leave a queue for good: settled or dead, and with them what was noted of them."""

from typing import final

from leveret.broker.core.commons import (
    DELIVERY_COUNTS,
    UNDELIVERED,
    Commons,
    Recovered,
    lane_number,
)
from leveret.broker.core.message import Message
from leveret.broker.lanes.deduplication import WaitingIds
from leveret.broker.lanes.entry import Entry
from leveret.broker.lanes.notes import Notes
from leveret.broker.queues.dead_letters import DeadLetters, Death, Origin
from leveret.broker.queues.deaths import DELIVERY_LIMIT, MAXLEN, REJECTED
from leveret.broker.queues.debts import Debts
from leveret.broker.queues.rules import Rules
from leveret.broker.queues.undelivered import Undelivered


@final
class Exits(Origin):
    def __init__(
        self,
        commons: Commons,
        dead_letters: DeadLetters,
        name: str,
        owner: int,
        quorum: bool,
        ids: WaitingIds | None,
    ) -> None:
        super().__init__(name)
        self.rules = Rules({}, quorum, None)
        self.ids = ids
        self.debts: Debts | None = None
        self.undelivered: Undelivered | None = None
        self._commons = commons
        self._dead_letters = dead_letters
        self._owner = owner
        self._counts = Notes(commons, lane_number(owner, DELIVERY_COUNTS)) if quorum else None
        self._destroyed = False

    def recover(self, recovered: Recovered) -> None:
        if self._counts is not None:
            self._counts.recover(recovered.pop(DELIVERY_COUNTS, []))
        if self.ids is not None:
            self.ids.recover(recovered)
        if UNDELIVERED in recovered:
            self._undelivered().recover(recovered)

    def delivery_count(self, entry: Entry) -> int:
        """How often it was requeued. Only quorum queues count."""
        if self._counts is None:
            return 0
        return int.from_bytes(self._counts.values.get(entry.position, b""), "big")

    def survives_requeue(self, entry: Entry) -> bool:
        """Count a requeue, and bury the message if that was one too many."""
        if self._counts is not None:
            count = self.delivery_count(entry) + 1
            if count > self.rules.delivery_limit and not self._commons.stopping:
                self.bury(entry, DELIVERY_LIMIT)
                return False
            self._counts.put(entry.position, count.to_bytes(8, "big"), True)
        return True

    def settle(self, entry: Entry, consumed: bool) -> None:
        if entry.position:
            entry.settle(self._commons.store)
            if self._counts is not None:
                self._counts.drop(entry.position)
            if self.ids is not None:
                self.ids.release(entry.position, consumed)

    def bury(self, entry: Entry, reason: str) -> None:
        if self.rules.dead_letter_exchange is None or self._destroyed:
            self.settle(entry, False)
        elif reason in (REJECTED, DELIVERY_LIMIT):
            self._dead_letters.add_unhurried(Death(entry, reason, self, self.rules))
        else:
            self._dead_letters.add(Death(entry, reason, self, self.rules))

    def drop(self, entry: Entry) -> None:
        """Bury the first message of a queue that is over its limit."""
        if self.debts is not None and self.debts.are_open():
            self._dead_letters.add(Death(entry, MAXLEN, self, self.debts.pay(entry.size)))
        else:
            self.bury(entry, MAXLEN)

    def owe(self, count: int, size: int) -> None:
        """The rules are about to change, while the queue is this deep and over its limit."""
        self.debts = self.debts or Debts(self._commons)
        self.debts.add(self.rules, count, size)

    def forgive(self) -> None:
        if self.debts is not None:
            self.debts.clear()

    def buries_dropped(self) -> bool:
        in_debt = self.debts is not None and self.debts.are_open()
        return in_debt or self.rules.dead_letter_exchange is not None

    def keep(self, message: Message) -> None:
        if not self._destroyed:
            self._undelivered().keep(message)

    def _undelivered(self) -> Undelivered:
        if self.undelivered is None:
            self.undelivered = Undelivered(self._commons, self._owner, self._resend)
        return self.undelivered

    def _resend(self, message: Message) -> bool:
        return self._dead_letters.resend(message, self.rules)

    def purged(self) -> None:
        self.forgive()
        if self._counts is not None:
            self._counts.drop_purged(None)
        if self.ids is not None:
            self.ids.release_purged()

    def destroy(self) -> None:
        self._destroyed = True
        if self.ids is not None:
            self.ids.clear_recent()
        if self.undelivered is not None:
            self.undelivered.destroy()
