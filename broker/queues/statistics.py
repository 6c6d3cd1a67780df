"""What a queue reports of itself, so that monitoring need not know its parts."""

from collections.abc import Mapping
from typing import NamedTuple

from leveret.broker.core.counters import Traffic


class QueueStatistics(NamedTuple):
    """Sizes are of bodies, in bytes. `traffic` and the losses are live counters, not copies."""

    ready: int
    ready_size: int
    unacked: int
    unacked_size: int
    retrying: int  # Messages that wait for a retry.
    retrying_size: int
    held: int  # Dead letters that the queue still answers for.
    held_size: int
    on_their_way: int  # Dead letters that are being sent on.
    paged_out: int  # Ready or retrying messages that only the disk has.
    paged_out_size: int
    persistent: int  # Messages that a restart would keep.
    persistent_size: int
    memory: int
    consumers: int
    keeps_up: bool  # The queue has consumers, and no message waits because they are full.
    has_been_used: bool
    traffic: Traffic
    dropped: Mapping[str, int]  # By reason.
    dead_lettered: Mapping[str, int]
    being_read: int = 0  # What a stream's readers hold. Those messages are among the ready too.

    @property
    def unanswered(self) -> int:
        return self.unacked + self.being_read

    @property
    def total(self) -> int:
        return self.ready + self.unacked + self.retrying + self.held
