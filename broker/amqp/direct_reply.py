"""Direct reply-to: replies that go straight to one consumer, through no queue."""

from typing import Final, final

from leveret.broker.amqp.deliveries import Deliveries
from leveret.broker.core.message import Message
from leveret.broker.operations.operations import generated_name
from leveret.broker.routing.destinations import KEEP, REFUSE, Sink
from leveret.protocol.strings import short_string

REPLY_TO_QUEUE: Final = "amq.rabbitmq.reply-to"

# There is no queue to wait in, so a consumer this far behind loses replies.
_MAX_UNREAD_BYTES: Final = 64 << 20


@final
class ReplyConsumer(Sink):
    def __init__(self, deliveries: Deliveries, tag: str) -> None:
        super().__init__(generated_name(REPLY_TO_QUEUE + "."), False)
        self.tag = tag
        self._wire_tag = short_string(tag)
        self._deliveries = deliveries

    def admit(self, message: Message) -> int:
        return REFUSE if self._deliveries.output.overrun > _MAX_UNREAD_BYTES else KEEP

    def put(self, message: Message, position: int) -> None:
        self._deliveries.send_reply(self._wire_tag, message)
