"""A message's place in one lane."""

from typing import Final, final

from mypy_extensions import i64, mypyc_attr

from leveret.broker.core.message import Message
from leveret.broker.lanes.numbers import EVICTED_LANE
from leveret.storage.records import NEVER
from leveret.storage.store import Store

LEVEL_BITS: Final = 8
_EVICTED_COST: Final = 160


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class Entry:
    """An entry has all that decisions need, even when the message itself is only in the log."""

    def __init__(self, position: int, order: int, size: int, stored_at: int, deadline: int) -> None:
        self.message: Message | None = None
        self.position = position  # In the log, or 0.
        self.durable = False  # Whether the log has it across a restart.
        self.order = order  # Within its lane.
        self.level = 0  # Which of its queue's lanes that is.
        self.size: i64 = size
        self.cost: i64 = _EVICTED_COST  # In memory.
        self.stored_at = stored_at
        self.deadline = deadline
        self.redelivered = False
        # While it is unacknowledged:
        self.consumer: object = None
        self.tag: i64 = 0
        self.ack_by = 0

    def copy(self) -> "Entry":
        copy = entry_for(self.loaded(), self.position, self.order, self.durable)
        copy.level = self.level
        copy.redelivered = self.redelivered
        return copy

    def loaded(self) -> Message:
        assert self.message is not None
        return self.message

    def evict(self, store: Store) -> None:
        """Leave the message to the log, which gets it now if it has not got it yet."""
        message = self.message
        if message is not None and not self.position:
            self.position = store.append(
                EVICTED_LANE, message.envelope(), message.body, self.stored_at, self.deadline, False
            )
        self.message = None
        self.cost = _EVICTED_COST

    def settle(self, store: Store) -> None:
        if self.position:
            store.settle(self.position, 1, self.size)


def entry_for(message: Message, position: int, order: int, durable: bool) -> Entry:
    entry = Entry(position, order, len(message.body), message.stored_at, message.deadline)
    entry.message = message
    entry.cost = message.cost()
    entry.durable = durable
    return entry


def place(level: int, order: int) -> int:
    """A number that tells a message from all others in its queue, in memory or not."""
    return order << LEVEL_BITS | level


def can_evict(entries: list[Entry], store: Store) -> bool:
    """Evicting to a backlogged log would only move the messages to another place in memory."""
    return not store.is_backlogged() or all(entry.position for entry in entries)


def due_time(stored_at: int, deadline: int, ttl: int) -> int:
    """When a message's own deadline or its queue's TTL comes, whichever is first."""
    return deadline if ttl == NEVER or stored_at == NEVER else min(deadline, stored_at + ttl)
