"""Classic queues: up to 255 priorities, and a requeued message takes its old place."""

from functools import lru_cache
from typing import Final, final

from leveret.broker.core.message import Message
from leveret.broker.lanes.entry import Entry
from leveret.broker.lanes.lane import Lane
from leveret.broker.queues.arguments import CLASSIC
from leveret.broker.queues.consumers import Consumer
from leveret.broker.queues.rules import Rules
from leveret.broker.queues.work_queue import WorkQueue
from leveret.protocol.errors import access_refused
from leveret.protocol.tables import Field, Table, as_int

# The rules of a queue with no other arguments are mere numbers, which many queues can share.
_PLAIN: Final = frozenset(("x-queue-type", "x-expires", "x-max-length", "x-message-ttl"))


@lru_cache(maxsize=64)
def _shared_rules(arguments: tuple[tuple[str, Field], ...], timeout_ms: int | None) -> Rules:
    return Rules(dict(arguments), timeout_ms)


@final
class ClassicQueue(WorkQueue):
    @property
    def kind(self) -> str:
        return CLASSIC

    def set_up(self) -> None:
        super().set_up()
        self._max_priority = as_int(self.arguments.get("x-max-priority")) or 0

    def rules_for(self, arguments: Table) -> Rules:
        if not _PLAIN.issuperset(arguments):
            return super().rules_for(arguments)
        return _shared_rules(tuple(arguments.items()), self.context.settings.consumer_timeout_ms)

    def persists(self, message: Message) -> bool:
        return self.durable and message.persistent

    def lane_of(self, message: Message) -> Lane:
        if message.priority <= 0:
            return self.levels.lowest
        return self.levels.lane_for(min(message.priority, self._max_priority))

    def put_back(self, lane: Lane, entry: Entry, nacked: bool) -> None:
        lane.put_back(entry)

    def check_consumer(self, subject: str, consumer: Consumer, shared_prefetch: bool) -> None:
        first, exclusive = next(iter(self.consumers.all), None), consumer.exclusive
        if (first and (exclusive or first.exclusive)) or (
            exclusive and self.consumers.single_active
        ):
            raise access_refused(f"{subject} in exclusive use")
