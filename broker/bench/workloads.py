"""The shapes of traffic that can be measured."""

from dataclasses import dataclass, replace
from typing import Literal

Routing = Literal["queue", "fanout", "topic-keys", "topic-bindings", "headers"]
# On its way, a message waits in a second queue: after one reject, or until its own TTL ends.
Detour = Literal["", "retry", "expiry"]


@dataclass(frozen=True)
class Shape:
    """Every queue is durable, and every publisher and consumer has a connection of its own."""

    size: int
    traced: bool = False
    persistent: bool = False
    #: With a prefetch, each delivery is acknowledged singly. Without, none is.
    prefetch: int = 0
    #: The most messages that a publisher leaves unconfirmed. 0 asks for no confirms.
    window: int = 0
    #: The most messages that a publisher leaves undelivered.
    ahead: int = 5000
    routing: Routing = "queue"
    queues: int = 1
    consumers_per_queue: int = 1
    bindings: int = 0
    keys: int = 0
    priorities: int = 0
    #: Each message has a second header.
    labelled: bool = False
    quorum: bool = False
    detour: Detour = ""
    #: The consumer keeps `prefetch` requests of `basic.get` under way.
    pulled: bool = False
    #: The publisher commits each `window` of messages, and waits for the answer.
    transacted: bool = False


ACKED = Shape(1024, traced=True, prefetch=500)
DURABLE = replace(ACKED, persistent=True, window=1000)
_TAUGHT = replace(DURABLE, labelled=True)
_ROUTED = replace(ACKED, size=256)

SHAPES = {
    "transient": Shape(16),
    "acked": ACKED,
    "durable": DURABLE,
    "topic": replace(_ROUTED, routing="topic-keys", keys=100_000),
    "one-confirm": Shape(64, persistent=True, window=1, consumers_per_queue=0),
    "round-trip": Shape(64, ahead=1),
    "large": Shape(100_000, ahead=100),
    "many-queues": replace(DURABLE, queues=100, window=100, prefetch=100, ahead=200),
    "fanout": replace(_ROUTED, routing="fanout", queues=100, ahead=500),
    "topic-bindings": replace(
        _ROUTED, routing="topic-bindings", queues=10, bindings=10_000, keys=100_000
    ),
    "headers": replace(_ROUTED, routing="headers", queues=10, bindings=1000, ahead=1000),
    "workers": replace(ACKED, prefetch=1, consumers_per_queue=20),
    "priority": replace(ACKED, priorities=10),
    "retry": replace(_TAUGHT, detour="retry"),
    "expiry": replace(_TAUGHT, detour="expiry"),
    "get": replace(_TAUGHT, pulled=True),
    "transactions": replace(_TAUGHT, transacted=True, window=50),
    "quorum": replace(_TAUGHT, quorum=True),
}

WORKLOADS = {
    "transient": "16-byte messages, no acks",
    "acked": "1 KiB with properties, prefetch 500, an ack for each",
    "durable": "as acked, but persistent, with 1,000 confirms in flight",
    "topic": "256 bytes, acked, 100,000 keys through one topic binding",
    "one-confirm": "64 bytes, persistent, waiting for each confirm",
    "round-trip": "64 bytes, waiting for each delivery",
    "large": "100,000-byte messages, no acks",
    "many-queues": "as durable, over 100 publishers, queues and consumers",
    "fanout": "256 bytes, acked, to 100 queues; counts deliveries",
    "topic-bindings": "256 bytes, acked, 10,000 topic bindings to 10 queues",
    "headers": "256 bytes, acked, 1,000 header bindings to 10 queues",
    "workers": "as acked, with 20 consumers at prefetch 1",
    "priority": "as acked, over 10 priorities",
    "retry": "as durable; rejected, 10 ms in a TTL queue, and acked when back",
    "expiry": "as durable; expires by its own TTL of 10 ms into the consumed queue",
    "get": "as durable, taken by pipelined basic.get",
    "transactions": "as durable, in transactions of 50",
    "quorum": "as durable, through a quorum queue",
    "backlog": "as durable, filling a queue to --depth and then draining it",
    "latency": "as durable, at --rate, timing each message to its delivery",
    "connection-churn": "8 clients connect, open a channel and close",
    "queue-churn": "8 clients declare and delete durable queues",
}
