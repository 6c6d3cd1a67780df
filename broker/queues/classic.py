"""Classic queues: up to 255 priorities, and a requeued message takes its old place."""

from typing import final

from leveret.broker.core.message import Message
from leveret.broker.lanes.entry import Entry
from leveret.broker.lanes.lane import Lane
from leveret.broker.queues.arguments import CLASSIC
from leveret.broker.queues.queue import Queue
from leveret.protocol.errors import access_refused, precondition_failed
from leveret.protocol.tables import as_int


@final
class ClassicQueue(Queue):
    @property
    def kind(self) -> str:
        return CLASSIC

    def set_up(self) -> None:
        self._max_priority = as_int(self.arguments.get("x-max-priority")) or 0

    def persists(self, message: Message) -> bool:
        return self.durable and message.persistent

    def lane_of(self, message: Message) -> Lane:
        if message.priority <= 0:
            return self.levels.lowest
        return self.levels.lane(min(message.priority, self._max_priority))

    def put_back(self, lane: Lane, entry: Entry, nacked: bool) -> None:
        lane.put_back(entry)

    def check_consumer(self, subject: str, exclusive: bool, shared_prefetch: bool) -> bool:
        first = next(iter(self.consumers.all), None)
        if (first and (exclusive or first.exclusive)) or (
            exclusive and self.consumers.single_active
        ):
            raise access_refused(f"{subject} in exclusive use")
        return exclusive

    def check_delete(self, subject: str, if_unused: bool, if_empty: bool) -> None:
        if if_empty and self.depth.count:
            raise precondition_failed(f"{subject} not empty")
        if if_unused and self.consumers.all:
            raise precondition_failed(f"{subject} in use")
