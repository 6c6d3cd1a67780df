"""Whose turn it is among a queue's consumers."""

from typing import final

from leveret.broker.lanes.entry import Consumer


@final
class Rota:
    """Those that may have room stand in a line, by priority. A full one leaves it until woken."""

    def __init__(self, single_active: bool) -> None:
        self.all: dict[Consumer, None] = {}
        self.single_active = single_active
        self.active: Consumer | None = None
        self._has_priorities = False
        self._first: Consumer | None = None
        self._last: Consumer | None = None

    def add(self, consumer: Consumer) -> None:
        self.all[consumer] = None
        self._has_priorities = self._has_priorities or consumer.priority != 0
        if not self.single_active:
            self._line_up(consumer)
        elif self.active is None:
            self.active = consumer
            self._line_up(consumer)

    def remove(self, consumer: Consumer) -> None:
        del self.all[consumer]
        if not consumer.parked:
            self._leave_line(consumer)
        consumer.parked = False
        if consumer is self.active:
            self.active = None
            for standby in self.all:
                if self.active is None or standby.priority > self.active.priority:
                    self.active = standby
                if not self._has_priorities:
                    break
            if self.active is not None:
                self._line_up(self.active)

    def wake(self, consumer: Consumer) -> None:
        consumer.parked = False
        self._line_up(consumer)

    def next(self) -> Consumer | None:
        """Who would get a message now."""
        consumer = self._first
        while consumer is not None and not consumer.has_room():
            self._leave_line(consumer)
            consumer.parked = True
            consumer = self._first
        return consumer

    def served(self, consumer: Consumer) -> None:
        """Send the one that `next` gave to the back of its priority."""
        following = consumer.following
        if following is not None and following.priority == consumer.priority:
            self._leave_line(consumer)
            self._line_up(consumer)

    def _line_up(self, consumer: Consumer) -> None:
        before = self._last
        if before is not None and before.priority < consumer.priority:
            before = None
            after = self._first
            while after is not None and after.priority >= consumer.priority:
                before, after = after, after.following
        if before is None:
            consumer.following = self._first
            self._first = consumer
        else:
            consumer.following = before.following
            before.following = consumer
        if consumer.following is None:
            self._last = consumer

    def _leave_line(self, consumer: Consumer) -> None:
        before: Consumer | None = None
        current = self._first
        while current is not None and current is not consumer:
            before, current = current, current.following
        if current is None:
            return
        if before is None:
            self._first = consumer.following
        else:
            before.following = consumer.following
        if self._last is consumer:
            self._last = before
        consumer.following = None
