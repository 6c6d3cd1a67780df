"""What a transactional channel has done since its last commit."""

from collections.abc import Callable
from functools import partial
from typing import Final, final

from leveret.broker.amqp.deliveries import ACK, REJECT, subscription_of
from leveret.broker.core.commons import Commons
from leveret.broker.core.message import Message
from leveret.broker.lanes.entry import Entry
from leveret.broker.routing.router import Route
from leveret.protocol.errors import AmqpError, Code, precondition_failed
from leveret.storage.errors import StorageError
from leveret.storage.records import Record

_BYTES_PER_SINK: Final = 8
_READ_COUNT: Final = 1024
_READ_BYTES: Final = 2 << 20


@final
class Transaction:
    def __init__(self, commons: Commons) -> None:
        self.publishes: list[tuple[Message, Route, bool]] = []  # The flag is `mandatory`.
        self.answers: list[tuple[list[Entry], int]] = []  # Claimed, and the verdict.
        self._commons = commons
        self._size = 0
        # Those that the commit may dead-letter, but whose messages were let go. They must be read
        # back first, or the dead letters would miss its batch.
        self._hollow: list[Entry] = []
        self._damage: StorageError | None = None

    def _grow(self, size: int) -> None:
        self._size += size
        self._commons.hold_unfinished(size, self._size)
        most = self._commons.settings.max_transaction_size
        if self._size > most:
            raise precondition_failed(
                f"transaction is larger than max_transaction_size ({most} bytes): commit more often"
            )

    def end(self) -> None:
        self._commons.unfinished_bytes -= self._size

    def publish(self, message: Message, route: Route, mandatory: bool) -> None:
        self._grow(message.cost() + _BYTES_PER_SINK * len(route.sinks))
        self.publishes.append((message, route, mandatory))

    def answer(self, claimed: list[Entry], verdict: int) -> None:
        if claimed:
            self.answers.append((claimed, verdict))
        if verdict == ACK:
            return
        for entry in claimed:
            queue = subscription_of(entry).queue
            may_die = verdict == REJECT or queue.quorum
            if may_die and entry.message is None and queue.rules.dead_letter_exchange is not None:
                self._hollow.append(entry)
                self._grow(entry.size)

    def claimed(self) -> list[Entry]:
        return [each for claimed, _ in self.answers for each in claimed]

    def needs_reading(self) -> bool:
        if self._damage is not None:
            raise AmqpError(Code.INTERNAL_ERROR, str(self._damage))
        return bool(self._hollow)

    def read(self, done: Callable[[], None]) -> None:
        positions = [entry.position for entry in self._hollow[:_READ_COUNT]]
        self._commons.store.read(positions, _READ_BYTES, partial(self._read, done))

    def _read(self, done: Callable[[], None], result: list[Record] | StorageError) -> None:
        if isinstance(result, StorageError):
            self._damage = result
        else:
            for which in range(len(result)):
                entry = self._hollow[which]
                # The channel may have ended meanwhile, and given the entry back.
                if entry.consumer is not None and entry.message is None:
                    entry.take_back(result[which])
                    self._commons.unacked_bytes += entry.cost
            del self._hollow[: len(result)]
        self._commons.clock.soon(done)
