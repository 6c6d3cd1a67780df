"""Direct reply-to: replies that go straight to one consumer, through no queue."""

from typing import Final, final

from leveret.broker.core.counters import REFUSED
from leveret.broker.core.message import Message
from leveret.broker.core.turns import Waiters
from leveret.broker.lanes.entry import entry_for
from leveret.broker.lanes.numbers import EVICTED_LANE
from leveret.broker.operations.names import generated_name
from leveret.broker.routing.resources import KEEP, REFUSE, Sink
from leveret.broker.routing.router import Router
from leveret.broker.sessions.deliveries import Deliveries
from leveret.protocol.strings import short_string

REPLY_TO_QUEUE: Final = "amq.rabbitmq.reply-to"

# There is no queue to wait in, so a consumer this far behind loses replies.
_MAX_UNREAD_BYTES: Final = 64 << 20


@final
class ReplyConsumer(Sink):
    def __init__(self, deliveries: Deliveries, tag: str, router: Router) -> None:
        super().__init__(generated_name(REPLY_TO_QUEUE + "."), False, router.queue_losses)
        self.tag = tag
        self._wire_tag = short_string(tag)
        self._deliveries = deliveries
        self._router = router
        self._tap = router.tap

    def close(self) -> None:
        self.deleted = True
        self._router.set_name(self.name, None)
        self.on_room().wake()

    def on_room(self) -> Waiters:
        return self._deliveries.output.room_waiters()

    def lane_for(self, message: Message) -> int:
        return EVICTED_LANE  # No reply is stored.

    def refuses(self, message: Message) -> bool:
        return self._deliveries.output.is_overrun(_MAX_UNREAD_BYTES)

    def admit(self, message: Message, promised: bool) -> int:
        if promised or not self.refuses(message):
            return KEEP
        self.losses.drop(REFUSED)
        return REFUSE

    def put(self, message: Message, position: int) -> bool:
        if self._tap.on:
            entry, party = entry_for(message, 0, 0, False), self._deliveries.party
            self._tap.delivered(self, entry, message.header, party, self.tag, True)
        self._deliveries.send_reply(self._wire_tag, message)
        return False
