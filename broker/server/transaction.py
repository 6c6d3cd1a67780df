"""What a transactional channel has done since its last commit."""

from typing import Final, final

from leveret.broker.message import Message
from leveret.broker.queues.entry import Entry
from leveret.broker.routing.router import Route
from leveret.protocol.errors import precondition_failed

_BYTES_PER_SINK: Final = 8


@final
class Transaction:
    def __init__(self, max_size: int) -> None:
        self.publishes: list[tuple[Message, Route, bool]] = []  # The flag is `mandatory`.
        self.answers: list[tuple[list[tuple[int, Entry]], int]] = []  # Claimed, and the verdict.
        self._size = 0
        self._max_size = max_size

    def publish(self, message: Message, route: Route, mandatory: bool) -> None:
        self._size += message.cost() + _BYTES_PER_SINK * len(route.sinks)
        if self._size > self._max_size:
            raise precondition_failed(
                f"transaction is larger than max_transaction_size ({self._max_size} bytes): "
                "commit more often"
            )
        self.publishes.append((message, route, mandatory))

    def claimed(self) -> list[tuple[int, Entry]]:
        return [each for claimed, _ in self.answers for each in claimed]
