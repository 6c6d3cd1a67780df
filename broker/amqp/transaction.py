"""What a transactional channel has done since its last commit."""

from typing import Final, final

from leveret.broker.amqp.deliveries import Answer, Deliveries, unknown_tag
from leveret.broker.core.context import Context
from leveret.broker.core.message import Message
from leveret.broker.routing.router import Route
from leveret.protocol.errors import precondition_failed

_BYTES_PER_SINK: Final = 8


@final
class Transaction:
    def __init__(self, context: Context) -> None:
        self.publishes: list[tuple[Message, Route, bool]] = []  # The flag is `mandatory`.
        # The deliveries stay unacknowledged until the commit, so a rollback has nothing to undo.
        self.answers: list[Answer] = []
        self.answered_through = 0
        self.answered: set[int] = set()
        self._context = context
        self._size = 0

    def end(self) -> None:
        self._context.memory.unfinished -= self._size

    def publish(self, message: Message, route: Route, mandatory: bool) -> None:
        size = message.cost() + _BYTES_PER_SINK * len(route.sinks)
        self._size += size
        self._context.memory.hold_unfinished(size, self._size)
        most = self._context.settings.max_transaction_size
        if self._size > most:
            raise precondition_failed(
                f"transaction is larger than max_transaction_size ({most} bytes): commit more often"
            )
        self.publishes.append((message, route, mandatory))

    def answer(self, deliveries: Deliveries, tag: int, multiple: bool, verdict: int) -> None:
        if tag and (tag <= self.answered_through or tag in self.answered):
            raise unknown_tag(tag)
        tag = deliveries.last_named(tag, multiple)
        if not multiple:
            self.answered.add(tag)
        elif tag > self.answered_through:
            self.answered_through = tag
        else:
            return
        self.answers.append((tag, multiple, verdict))

    def answered_count(self, deliveries: Deliveries) -> int:
        through = self.answered_through
        singles = [tag for tag in self.answered if tag > through]
        return deliveries.unacked.count_through(through) + len(singles)
