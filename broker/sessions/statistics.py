"""What sessions, channels and consumers report, so that monitoring need not know their parts."""

from typing import NamedTuple


class SessionStatistics(NamedTuple):
    state: str  # As RabbitMQ names it: running, flow, blocking or blocked.
    channels: int
    reads: int
    writes: int
    unsent_bytes: int


class ChannelStatistics(NamedTuple):
    confirms: bool
    is_transactional: bool
    consumers: int
    prefetch: int  # For each consumer that starts from now on.
    shared_prefetch: int
    unacked: int
    unconfirmed: int
    uncommitted_publishes: int
    uncommitted_answers: int


class ConsumerStatistics(NamedTuple):
    status: str  # As RabbitMQ names it: up, single_active or waiting.
    held_back_by: str | None  # Why it would get no message now.
    unacked: int
    shared_prefetch: int
    timeout: int | None  # In microseconds.
    offset: int | None  # In a stream, of the message that it gets next.
    offset_lag: int
