"""The types of queue, by the names that `x-queue-type` gives them."""

from leveret.broker.queues.arguments import CLASSIC, QUORUM, STREAM
from leveret.broker.queues.classic import ClassicQueue
from leveret.broker.queues.queue import Queue
from leveret.broker.queues.quorum import QuorumQueue
from leveret.broker.queues.stream import Stream
from leveret.protocol.errors import precondition_failed

_TYPES: dict[str, type[Queue]] = {CLASSIC: ClassicQueue, QUORUM: QuorumQueue, STREAM: Stream}


def queue_class(kind: str) -> type[Queue]:
    if kind not in _TYPES:
        raise precondition_failed(f"Leveret does not support {kind} queues")
    return _TYPES[kind]
