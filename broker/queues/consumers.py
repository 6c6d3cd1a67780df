"""A queue's consumers, and whose turn it is."""

from abc import abstractmethod
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.core.counters import Traffic
from leveret.broker.core.memory import Holder
from leveret.broker.core.party import NOBODY, Party
from leveret.broker.core.turns import Turns, Waiters
from leveret.broker.lanes.entry import Entry
from leveret.protocol.errors import AmqpError
from leveret.protocol.tables import Table, as_int

# The ways in which a delivery comes back to its queue. An ack and a final reject are 0 and 1.
NACKED: Final = 2
REFUSED_FOR_NOW: Final = 3  # By `basic.reject`.
RECOVERED: Final = 4  # By `basic.recover`, or by someone who only wanted a look at it.
CHANNEL_LOST: Final = 5


class Taker:
    """What an unacknowledged entry names as its `consumer`."""

    queue_owner: int = 0  # The `owner` of the queue that it takes from.


class Holdings(Holder):
    """The deliveries that a channel or a link has not answered, by their tags."""

    @abstractmethod
    def following(self, tag: int) -> list[Entry]:
        """Some of the first entries after this tag. An empty list means that there are none."""


class Consumer(Taker):
    """What a queue knows of a consumer."""

    def __init__(self, arguments: Table, exclusive: bool, no_ack: bool, prefetch: int) -> None:
        self.arguments = arguments
        self.priority = as_int(arguments.get("x-priority")) or 0
        self.prefetch: i64 = prefetch
        self.exclusive = exclusive
        self.no_ack = no_ack
        self.party = NOBODY
        self.totals: Traffic | None = None  # Its protocol's. With none, it counts as AMQP.
        self.tag = ""
        self.unacked: i64 = 0
        self.needs_message = False  # Whether it still reads an entry's message after `deliver`.
        self.parked = False  # Found full. Whoever makes room must tell the queue.
        # Its neighbours in the line.
        self.preceding: Consumer | None = None
        self.following: Consumer | None = None

    def listed_tag(self) -> str | None:
        """The consumer's tag in the list of consumers, where links do not appear."""
        return None

    @abstractmethod
    def room(self) -> int:
        """How many more messages it takes now."""

    @abstractmethod
    def deliver(self, entry: Entry, header: bytes) -> None: ...

    @abstractmethod
    def dismiss(self, error: AmqpError | None) -> None:
        """The queue is deleted or, with an error, cannot be read."""


@final
class Receiver(Consumer):
    """Collects what is handed out to a caller with no channel. It is never among the consumers."""

    def __init__(self, party: Party) -> None:
        super().__init__({}, False, False, 0)
        self.party = party
        self.taken: list[Entry] = []
        self.header = b""  # The last message's, as a client would get it.

    def room(self) -> int:
        return 0

    def deliver(self, entry: Entry, header: bytes) -> None:
        self.taken.append(entry)
        self.header = header

    def dismiss(self, error: AmqpError | None) -> None:
        pass


@final
class Consumers:
    """Those that may have room stand in a line, by priority. A full one leaves it until woken."""

    def __init__(self, single_active: bool) -> None:
        self.all: dict[Consumer, None] = {}
        self.single_active = single_active
        self.active: Consumer | None = None
        self._outranked = False  # The active one gives way once it has answered all that it holds.
        self._has_priorities = False
        self._first: Consumer | None = None
        self._last: Consumer | None = None
        self._on_change: Waiters | None = None

    def watch(self, turns: Turns) -> Waiters:
        """Waiters that are woken when a consumer comes, goes, or may have room again."""
        if self._on_change is None:
            self._on_change = Waiters(turns)
        return self._on_change

    def _changed(self) -> None:
        if self._on_change is not None:
            self._on_change.wake()

    def add(self, consumer: Consumer) -> None:
        self._changed()
        self.all[consumer] = None
        self._has_priorities = self._has_priorities or consumer.priority != 0
        if not self.single_active:
            self._line_up(consumer)
        elif self.active is None:
            self._activate(consumer)

    def remove(self, consumer: Consumer) -> None:
        self._changed()
        del self.all[consumer]
        self._leave_line(consumer)
        consumer.parked = False
        if consumer is self.active:
            self._activate(self._foremost())
        elif self._outranked:
            self.give_way()
            if self.active is not None and self.active.parked:
                self.wake(self.active)

    def _foremost(self) -> Consumer | None:
        foremost: Consumer | None = None
        for consumer in self.all:
            if foremost is None or consumer.priority > foremost.priority:
                foremost = consumer
            if not self._has_priorities:
                break
        return foremost

    def _activate(self, consumer: Consumer | None) -> None:
        self.active = consumer
        self._outranked = False
        if consumer is not None:
            self._line_up(consumer)

    def give_way(self) -> None:
        """Let a standby of higher priority take over from the single active consumer."""
        active, foremost = self.active, self._foremost()
        if active is None or foremost is None:
            return
        self._outranked = foremost.priority > active.priority
        if self._outranked:
            self._leave_line(active)
            active.parked = active.unacked > 0
            if not active.parked:
                self._activate(foremost)

    def exclusive_tag(self) -> str | None:
        for consumer in self.all:  # An exclusive one is alone.
            return consumer.listed_tag() if consumer.exclusive else None
        return None

    def active_tag(self) -> str | None:
        return None if self.active is None else self.active.listed_tag()

    def room(self) -> int:
        if self.single_active:
            return 0 if self.active is None or self._outranked else self.active.room()
        return sum([consumer.room() for consumer in self.all])

    def wake(self, consumer: Consumer) -> None:
        self._changed()
        if self._outranked:
            self.give_way()
        else:
            consumer.parked = False
            self._line_up(consumer)

    def next(self) -> Consumer | None:
        """Who would get a message now."""
        consumer = self._first
        while consumer is not None and consumer.room() <= 0:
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
        after: Consumer | None = None
        if before is not None and before.priority < consumer.priority:
            before, after = None, self._first
            while after is not None and after.priority >= consumer.priority:
                before, after = after, after.following
        self._join(before, consumer)
        self._join(consumer, after)

    def _leave_line(self, consumer: Consumer) -> None:
        if consumer is self._first or consumer.preceding is not None:
            self._join(consumer.preceding, consumer.following)
            consumer.preceding = consumer.following = None

    def _join(self, before: Consumer | None, after: Consumer | None) -> None:
        """None stands for an end of the line."""
        if before is None:
            self._first = after
        else:
            before.following = after
        if after is None:
            self._last = before
        else:
            after.preceding = before
