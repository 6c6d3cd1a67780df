"""What a queue's arguments and policies come to. These can change while the queue lives."""

from typing import final

from leveret.broker.core.clock import MILLISECOND
from leveret.broker.lanes.dropped import DEFAULT_KEEP
from leveret.broker.queues.forwarding import Forwarding, setting_aside
from leveret.broker.queues.scheduling.rules import schedule_rules
from leveret.broker.routing.router import DEAD_LETTER
from leveret.protocol.tables import Table, as_int, as_text
from leveret.storage.records import NEVER


def _limit(arguments: Table, name: str, unit: int) -> int:
    number = as_int(arguments.get(name))
    return NEVER if number is None or number < 0 else min(number * unit, NEVER)


@final
class Rules:
    """Times are in the clock's microseconds. A limit that is not set is `NEVER`."""

    def __init__(self, arguments: Table, consumer_timeout_ms: int | None) -> None:
        self.ttl = _limit(arguments, "x-message-ttl", MILLISECOND)
        self.expires = _limit(arguments, "x-expires", MILLISECOND)
        self.max_length = _limit(arguments, "x-max-length", 1)
        self.max_bytes = _limit(arguments, "x-max-length-bytes", 1)
        overflow = as_text(arguments.get("x-overflow"))
        self.dead_letters_refused = overflow == "reject-publish-dlx"
        self.refuses = overflow == "reject-publish" or self.dead_letters_refused
        self.may_shed = not self.refuses and min(self.max_length, self.max_bytes) != NEVER
        exchange = as_text(arguments.get("x-dead-letter-exchange"))
        key = as_text(arguments.get("x-dead-letter-routing-key"))
        strategy = as_text(arguments.get("x-dead-letter-strategy"))
        at_least_once = strategy == "at-least-once"
        keep = _limit(arguments, "x-keep-dropped", MILLISECOND)
        self.keeping = None if keep == NEVER else setting_aside(keep)  # For what its rules drop.
        self.keep = DEFAULT_KEEP if keep == NEVER else keep  # For what the broker gives up on.
        self.dead_letters: Forwarding | None = None
        if exchange is not None:
            self.dead_letters = Forwarding(DEAD_LETTER, exchange, key, at_least_once, self.keep)
        self.delivery_limit = _limit(arguments, "x-delivery-limit", 1)
        self.has_own_delivery_limit = as_int(arguments.get("x-delivery-limit")) is not None
        self.schedule = schedule_rules(arguments)
        self.consumer_timeout = _limit(arguments, "x-consumer-timeout", MILLISECOND)
        self.has_own_consumer_timeout = self.consumer_timeout != NEVER
        if not self.has_own_consumer_timeout and consumer_timeout_ms is not None:
            self.consumer_timeout = min(consumer_timeout_ms * MILLISECOND, NEVER)

    def sheds(self, count: int, size: int) -> bool:
        """Whether a queue of this depth drops from its head."""
        return not self.refuses and self.exceeded_by(count, size)

    def exceeded_by(self, count: int, size: int) -> bool:
        return count > self.max_length or size > self.max_bytes
