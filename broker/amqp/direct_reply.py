"""Direct reply-to: replies that go straight to one consumer, through no queue."""

from typing import Final, final

from leveret.broker.amqp.deliveries import Deliveries
from leveret.broker.core.counters import REFUSED, Losses
from leveret.broker.core.message import Message
from leveret.broker.operations.operations import generated_name
from leveret.broker.routing.destinations import KEEP, REFUSE, Sink
from leveret.protocol.strings import short_string

REPLY_TO_QUEUE: Final = "amq.rabbitmq.reply-to"

# There is no queue to wait in, so a consumer this far behind loses replies.
_MAX_UNREAD_BYTES: Final = 64 << 20


@final
class ReplyConsumer(Sink):
    def __init__(self, deliveries: Deliveries, tag: str, totals: Losses) -> None:
        super().__init__(generated_name(REPLY_TO_QUEUE + "."), False, totals)
        self.tag = tag
        self._wire_tag = short_string(tag)
        self._deliveries = deliveries

    def refuses(self, message: Message) -> bool:
        return self._deliveries.output.overrun > _MAX_UNREAD_BYTES

    def admit(self, message: Message, promised: bool) -> int:
        if promised or not self.refuses(message):
            return KEEP
        self.losses.drop(REFUSED)
        return REFUSE

    def put(self, message: Message, position: int) -> None:
        self._deliveries.send_reply(self._wire_tag, message)
