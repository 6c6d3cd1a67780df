"""A work queue's length limit: what it refuses, and what it drops from its head.

The limit holds at every moment, paged or not.
"""

from leveret.broker.core.counters import (
    DUPLICATE,
    EXPIRED,
    MAXLEN,
    REFUSED,
)
from leveret.broker.core.message import Message
from leveret.broker.lanes.deduplication import id_of
from leveret.broker.lanes.lane import Depth, Lane
from leveret.broker.queues.queue import Queue
from leveret.broker.routing.resources import (
    DISPLACES,
    OVERFLOWS,
    QUEUED,
)


class LimitedQueue(Queue):
    def set_up(self) -> None:
        self._reserved = Depth()  # For transactions that commit over several turns.

    # Whether it has room

    def refuses(self, message: Message) -> bool:
        return self.rules.refuses and self.is_full_for(1, len(message.body))

    def is_full_for(self, count: int, size: int) -> bool:
        count += self.waiting_count() + self.removals.held_count() + self._reserved.count
        size += self.waiting_size() + self.removals.held_size() + self._reserved.size
        return self.rules.exceeded_by(count, size)

    def is_overbooked(self) -> bool:
        return self.rules.refuses and self.is_full_for(0, 0)

    def reserve(self, count: int, size: int) -> None:
        self._reserved.count += count
        self._reserved.size += size
        if count < 0 and self.depth.on_fall is not None:
            self.depth.on_fall.wake()

    def always_refuses(self, message: Message) -> bool:
        return self.rules.refuses and self.rules.exceeded_by(1, len(message.body))

    def takes_all(self, messages: list[Message]) -> bool:
        if not self.rules.refuses:
            return True
        ids, now = self.removals.ids, self.context.clock.now
        identities: set[bytes] = set()
        passing = 0 if self.depth.count or self.schedule is not None else self.consumers.room()
        count = size = 0
        for message in messages:
            identity = None if ids is None else id_of(message)
            if ids is not None and identity is not None:
                if identity in identities or ids.has(identity):
                    continue
                identities.add(identity)
            if self.is_full_for(count + 1, size + len(message.body)):
                return False
            passing -= 1
            if passing < 0 and self.rules.ttl and message.deadline > now:
                count += 1
                size += len(message.body)
        return True

    def dead_letters_refused(self) -> bool:
        return self.rules.dead_letters_refused and self.rules.dead_letters is not None

    def foresee(self, message: Message) -> str:
        ids = self.removals.ids
        if ids is not None and (identity := id_of(message)) is not None and ids.has(identity):
            return DUPLICATE
        if self.refuses(message):
            return REFUSED
        rules, schedule, size = self.rules, self.schedule, len(message.body)
        is_over = rules.sheds(self.waiting_count() + 1, self.waiting_size() + size)
        is_next = not self.depth.count if schedule is None else schedule.would_be_next(message)
        expires = not rules.ttl or message.deadline <= message.stored_at
        if not (is_over or expires) or (is_next and self.consumers.room() > 0):
            return QUEUED
        if expires:
            return EXPIRED
        # The limit drops from the front, where this message would stand if it outranks all.
        if rules.exceeded_by(1, size) or self.lane_of(message).level > self.front().level:
            return OVERFLOWS
        return DISPLACES

    # What leaves by itself

    def _trim(self) -> bool:
        """Drop what is over the limit, unread. Returns whether there was any."""
        rules, head_only = self.rules, self.levels.head_only
        trimmed = False
        while (rules.may_shed or head_only) and (count := self.waiting_count()):
            size = self.waiting_size()
            over = rules.sheds(count, size)
            if not over and not head_only:
                break
            trimmed = trimmed or over
            lane, is_alone = self.oldest()
            first, now = lane.stretches[0], self.context.clock.now
            is_excess = over and rules.exceeded_by(count - first.count, size - first.size)
            if is_excess and is_alone and first.due > now:
                self.removals.dead_letter_stretch(lane.take_stretch(0), MAXLEN)
                continue
            if not over and (first.due > now or self.context.turns.is_spent()):
                self._wake_by(first.due)
                break
            entry = lane.peek_unread()
            if entry is None:
                break
            if not over and lane.due(entry) > now:
                self._wake_by(lane.due(entry))
                break
            lane.pop(entry)
            self.removals.dead_letter(entry, EXPIRED if lane.due(entry) <= now else MAXLEN)
        return trimmed

    def oldest(self) -> tuple[Lane, bool]:
        """The lane that a limit drops from, and whether all of its first stretch comes first."""
        lane, retrying = self.front(), self.retrying()
        if retrying is None or not retrying.depth.count:
            return lane, True
        other = retrying.highest()
        if not lane.count or other.level != lane.level:
            return lane if lane.count and lane.level > other.level else other, True
        if other.stretches[0].first() < lane.stretches[0].first():
            lane, other = other, lane
        return lane, lane.stretches[0].last() < other.stretches[0].first()
