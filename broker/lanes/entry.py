"""A message's place in one queue, and whoever it is delivered to."""

from typing import final

from mypy_extensions import mypyc_attr

from leveret.broker.core.message import Message, from_record
from leveret.protocol.errors import AmqpError
from leveret.storage.records import Record
from leveret.storage.store import Store


@final
@mypyc_attr(acyclic=True)
class Entry:
    def __init__(self, message: Message, position: int, order: int, level: int) -> None:
        # None once it has been let go to save memory; the log has it then.
        self.message: Message | None = message
        self.position = position  # In the log, or 0.
        self.order = order
        self.level = level  # Which of the queue's lanes it belongs to.
        self.size = len(message.body)
        self.cost = message.cost()  # In memory.
        self.deadline = message.deadline
        self.redelivered = False
        # While it is unacknowledged:
        self.consumer: Consumer | None = None
        self.tag = 0
        self.ack_by = 0

    def twin(self, message: Message) -> "Entry":
        twin = Entry(message, self.position, self.order, self.level)
        twin.redelivered = self.redelivered
        return twin

    def identity(self) -> int:
        """The same for as long as the message waits, whether in memory or on disk."""
        return self.position or -self.order

    def let_go(self) -> None:
        self.message = None
        self.cost = 0

    def take_back(self, record: Record) -> None:
        message = self.message = from_record(record)
        self.cost = message.cost()

    def settle(self, store: Store) -> None:
        if self.position:
            store.settle(self.position, 1, self.size)

    def loaded(self) -> Message:
        assert self.message is not None
        return self.message


class Consumer:
    """What a queue knows of a consumer."""

    def __init__(self, priority: int, exclusive: bool, no_ack: bool) -> None:
        self.priority = priority
        self.exclusive = exclusive
        self.no_ack = no_ack
        self.parked = False  # Found full. Whoever makes room must tell the queue.
        self.following: Consumer | None = None

    def has_room(self) -> bool:
        raise NotImplementedError

    def deliver(self, entry: Entry, header: bytes) -> None:
        raise NotImplementedError

    def dismiss(self, error: AmqpError | None) -> None:
        """The queue is deleted or, with an error, cannot be read."""
        raise NotImplementedError


@final
class Receiver(Consumer):
    """Takes messages for a caller who has no channel, and who must answer for each."""

    def __init__(self) -> None:
        super().__init__(0, False, False)
        self.header = b""  # Of the last message, as a client would get it.

    def deliver(self, entry: Entry, header: bytes) -> None:
        self.header = header
