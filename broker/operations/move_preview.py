"""Counts where a move or a replay would take messages, as the real one reaches its last step."""

from collections import defaultdict
from dataclasses import dataclass

from leveret.broker.routing.resources import Sink
from leveret.broker.routing.transfer import Transfer
from leveret.storage.records import NEVER


@dataclass
class Arrivals:
    """What one queue would get."""

    count: int = 0
    size: int = 0
    transient: int = 0  # Messages that are not persistent.
    shortest_life: int = NEVER  # By their own expiration, in microseconds.


class MovePreview:
    def __init__(self) -> None:
        self.arrivals: dict[Sink, Arrivals] = defaultdict(Arrivals)

    def filled(self, transfer: Transfer) -> Sink | None:
        """A queue in which the earlier messages would have left no room for this one."""
        for sink in transfer.route.sinks:
            earlier = self.arrivals.get(sink, Arrivals())
            if sink.is_full_for(earlier.count + 1, earlier.size + len(transfer.message.body)):
                return sink
        return None

    def add(self, transfer: Transfer) -> None:
        message = transfer.message
        for arrivals in (self.arrivals[sink] for sink in transfer.route.sinks):
            arrivals.count += 1
            arrivals.size += len(message.body)
            arrivals.transient += not message.persistent
            if message.deadline != NEVER:
                life = message.deadline - message.stored_at
                arrivals.shortest_life = min(arrivals.shortest_life, life)
