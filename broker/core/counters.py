"""Counts of what happened to messages, kept for each channel, queue and virtual host."""

from bisect import bisect_left
from typing import Final, final

from mypy_extensions import i64, mypyc_attr

# Why a message died in a queue, as `x-death` words it. With no dead-letter exchange, it is dropped.
REJECTED: Final = "rejected"
EXPIRED: Final = "expired"
MAXLEN: Final = "maxlen"
DELIVERY_LIMIT: Final = "delivery_limit"
DEATH_REASONS: Final = (REJECTED, EXPIRED, MAXLEN, DELIVERY_LIMIT)
# The other reasons for which a message is dropped.
PURGED: Final = "purged"
DELETED: Final = "deleted"  # With its queue or exchange.
DUPLICATE: Final = "duplicate"
UNROUTABLE: Final = "unroutable"
REFUSED: Final = "refused"  # By a full queue.
CYCLE: Final = "cycle"
EXCHANGE_DROP_REASONS: Final = (PURGED, DELETED, DUPLICATE, UNROUTABLE)
QUEUE_DROP_REASONS: Final = (*DEATH_REASONS, *EXCHANGE_DROP_REASONS, REFUSED, CYCLE)

# As RabbitMQ's metrics name the protocols. Links and the HTTP API count as AMQP.
AMQP: Final = "amqp091"
MQTT_VERSIONS: Final = {3: "mqtt310", 4: "mqtt311", 5: "mqtt50"}
STOMP_VERSIONS: Final = {b"1.0": "STOMP 1.0", b"1.1": "STOMP 1.1", b"1.2": "STOMP 1.2"}

SIZE_BOUNDS: Final = (100, 1000, 10_000, 100_000, 1_000_000, 10_000_000, 50_000_000, 100_000_000)


@final
@mypyc_attr(acyclic=True)
class Traffic:
    """The names are those of `message_stats` in RabbitMQ's HTTP API."""

    def __init__(self) -> None:
        self.publish: i64 = 0
        self.publish_confirm: i64 = 0  # Publishes on channels in confirm mode.
        self.confirm: i64 = 0
        self.routed: i64 = 0  # Copies that queues took.
        self.return_unroutable: i64 = 0
        self.drop_unroutable: i64 = 0
        self.deliver: i64 = 0
        self.deliver_no_ack: i64 = 0
        self.get: i64 = 0
        self.get_no_ack: i64 = 0
        self.get_empty: i64 = 0
        self.redeliver: i64 = 0
        self.ack: i64 = 0

    def delivered(self) -> int:
        """In any way."""
        return self.deliver + self.deliver_no_ack + self.get + self.get_no_ack

    def count_delivery(self, pulled: bool, no_ack: bool, redelivered: bool) -> None:
        if pulled and no_ack:
            self.get_no_ack += 1
        elif pulled:
            self.get += 1
        elif no_ack:
            self.deliver_no_ack += 1
        else:
            self.deliver += 1
        if redelivered:
            self.redeliver += 1


@final
@mypyc_attr(acyclic=True)
class Losses:
    """Messages that left a queue or exchange other than by delivery, by reason.

    `totals` are its virtual host's, which outlast it.
    """

    def __init__(self, totals: "Losses | None" = None) -> None:
        self.dropped: dict[str, int] = {}
        self.dead_lettered: dict[str, int] = {}
        self.totals = totals

    def drop(self, reason: str, count: int = 1) -> None:
        if count:
            self.dropped[reason] = self.dropped.get(reason, 0) + count
        if self.totals is not None:
            self.totals.drop(reason, count)

    def dead_letter(self, reason: str, count: int = 1) -> None:
        self.dead_lettered[reason] = self.dead_lettered.get(reason, 0) + count
        if self.totals is not None:
            self.totals.dead_letter(reason, count)


@final
class Sizes:
    """Published bodies by size: one bucket for each of `SIZE_BOUNDS`, and one for the rest."""

    def __init__(self) -> None:
        self.total_bytes: i64 = 0
        self._buckets = [0] * (len(SIZE_BOUNDS) + 1)
        # Consecutive bodies mostly fall in one bucket, so a streak of them needs no search.
        self._bucket = 0
        self._streak: i64 = 0
        self._above: i64 = -1
        self._up_to: i64 = SIZE_BOUNDS[0]

    def count(self, size: i64) -> None:
        self.total_bytes += size
        if not self._above < size <= self._up_to:
            self._buckets[self._bucket] += self._streak
            self._bucket = bucket = bisect_left(SIZE_BOUNDS, size)
            self._above = SIZE_BOUNDS[bucket - 1] if bucket else -1
            self._up_to = SIZE_BOUNDS[bucket] if bucket < len(SIZE_BOUNDS) else size
            self._streak = 0
        self._streak += 1

    def buckets(self) -> list[int]:
        counts = list(self._buckets)
        counts[self._bucket] += self._streak
        return counts


@final
class Tally:
    """What the clients of one protocol have done in one virtual host."""

    def __init__(self) -> None:
        self.traffic = Traffic()  # Publishes, and direct replies, which come from no queue.
        self.sizes = Sizes()
        self.deliveries: dict[str, Traffic] = {}  # By the type of their queue.

    def from_queues(self, kind: str) -> Traffic:
        if kind not in self.deliveries:
            self.deliveries[kind] = Traffic()
        return self.deliveries[kind]
