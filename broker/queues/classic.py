"""Classic queues: up to 255 priorities, and a requeued message takes its old place."""

from typing import final

from leveret.broker.core.message import Message
from leveret.broker.lanes.entry import Entry
from leveret.broker.lanes.lane import Lane
from leveret.broker.queues.arguments import CLASSIC
from leveret.broker.queues.consumers import Consumer
from leveret.broker.queues.work_queue import WorkQueue
from leveret.protocol.errors import access_refused
from leveret.protocol.tables import as_int


@final
class ClassicQueue(WorkQueue):
    @property
    def kind(self) -> str:
        return CLASSIC

    def set_up(self) -> None:
        super().set_up()
        self._max_priority = as_int(self.arguments.get("x-max-priority")) or 0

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
