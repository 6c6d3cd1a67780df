"""What a queue's arguments and policies come to. These can change while the queue lives."""

from typing import Final, final

from leveret.broker.core.clock import MILLISECOND
from leveret.protocol.tables import Table, as_int, as_text
from leveret.storage.records import NEVER

_QUORUM_DELIVERY_LIMIT: Final = 20


def _limit(arguments: Table, name: str, unit: int) -> int:
    number = as_int(arguments.get(name))
    return NEVER if number is None or number < 0 else min(number * unit, NEVER)


@final
class Rules:
    """Times are in the clock's microseconds. A limit that is not set is `NEVER`."""

    def __init__(self, arguments: Table, quorum: bool, consumer_timeout_ms: int | None) -> None:
        self.ttl = _limit(arguments, "x-message-ttl", MILLISECOND)
        self.expires = _limit(arguments, "x-expires", MILLISECOND)
        self.max_length = _limit(arguments, "x-max-length", 1)
        self.max_bytes = _limit(arguments, "x-max-length-bytes", 1)
        overflow = as_text(arguments.get("x-overflow"))
        # RabbitMQ's quorum queues accept this mode, and drop from the head all the same.
        self.buries_refused = overflow == "reject-publish-dlx" and not quorum
        self.refuses = overflow == "reject-publish" or self.buries_refused
        self.dead_letter_exchange = as_text(arguments.get("x-dead-letter-exchange"))
        self.dead_letter_key = as_text(arguments.get("x-dead-letter-routing-key"))
        strategy = as_text(arguments.get("x-dead-letter-strategy"))
        self.at_least_once = quorum and self.refuses and strategy == "at-least-once"
        self.delivery_limit = _limit(arguments, "x-delivery-limit", 1)
        if quorum and as_int(arguments.get("x-delivery-limit")) is None:
            self.delivery_limit = _QUORUM_DELIVERY_LIMIT
        self.consumer_timeout = _limit(arguments, "x-consumer-timeout", MILLISECOND)
        self.has_own_consumer_timeout = self.consumer_timeout != NEVER
        if not self.has_own_consumer_timeout and consumer_timeout_ms is not None:
            self.consumer_timeout = min(consumer_timeout_ms * MILLISECOND, NEVER)

    def exceeded_by(self, count: int, size: int) -> bool:
        return count > self.max_length or size > self.max_bytes

    def buries_as(self, other: "Rules") -> bool:
        same_exchange = self.dead_letter_exchange == other.dead_letter_exchange
        return same_exchange and self.dead_letter_key == other.dead_letter_key
