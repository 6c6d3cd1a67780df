"""The queues, exchange and bindings of a shape, and the messages that travel them."""

import contextlib
import secrets
from collections.abc import Iterator
from typing import Any

from leveret.broker.bench.messages import publish_methods, template
from leveret.broker.bench.traffic import Order, Template
from leveret.broker.bench.workloads import Shape
from leveret.broker.client.blocking import Dialer
from leveret.broker.client.errors import BrokerError
from leveret.protocol.tables import table_from_python

# A prime, so that stepping by it visits every key, and never two neighbours in a row.
_STRIDE = 7919
_EXCHANGE_TYPES = {
    "fanout": "fanout",
    "topic-keys": "topic",
    "topic-bindings": "topic",
    "headers": "headers",
}
_DETOUR_MS = 10
_PATTERNS = ("orders.{}.*", "orders.{}.#", "*.{}.*")


def unique_name() -> str:
    return f"bench-{secrets.token_hex(4)}"


@contextlib.contextmanager
def removing(dialer: Dialer, queues: list[str], exchanges: list[str]) -> Iterator[None]:
    """Delete what the lists hold at the end, on a new connection, as the others may be broken."""

    def remove() -> None:
        with dialer.open() as connection:
            connection.call_each("exchange.delete", ({"exchange": name} for name in exchanges))
            connection.call_each("queue.delete", ({"queue": name} for name in queues))

    try:
        yield
    except BaseException as failure:
        try:
            remove()
        except (BrokerError, OSError):
            failure.add_note("queues and exchanges named bench-* may be left on the broker")
        raise
    remove()


def _dead_letters_to(queue: str) -> dict[str, object]:
    return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}


class Topology:
    """With many bindings, message n matches exactly one, which leads to queue `n % queues`."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        name = unique_name()
        self.queues = [f"{name}-{index}" for index in range(shape.queues)]
        self.exchange = "" if shape.routing == "queue" else name
        self.waiting_room = f"{name}-wait"

    def _arguments(self) -> dict[str, dict[str, object]]:
        """By queue."""
        shape, room = self.shape, self.waiting_room
        own: dict[str, object] = {}
        if shape.priorities:
            own["x-max-priority"] = shape.priorities - 1
        if shape.quorum:
            own["x-queue-type"] = "quorum"
        queues = dict.fromkeys(self.queues, own)
        if shape.detour:
            queues[room] = _dead_letters_to(self.queues[0])
        if shape.detour == "retry":
            own |= _dead_letters_to(room)
            queues[room]["x-message-ttl"] = _DETOUR_MS
        return queues

    @contextlib.contextmanager
    def declared(self, dialer: Dialer) -> Iterator[None]:
        shape = self.shape
        queues = self._arguments()
        with removing(dialer, list(queues), [self.exchange] if self.exchange else []):
            with dialer.open() as connection:
                connection.call_each(
                    "queue.declare",
                    (
                        {"queue": queue, "durable": True, "arguments": table_from_python(arguments)}
                        for queue, arguments in queues.items()
                    ),
                )
                if self.exchange:
                    kind = _EXCHANGE_TYPES[shape.routing]
                    connection.call("exchange.declare", exchange=self.exchange, exchange_type=kind)
                    connection.call_each(
                        "queue.bind", map(self._binding, range(shape.bindings or shape.queues))
                    )
            yield

    def _binding(self, index: int) -> dict[str, Any]:
        queue = self.queues[index % len(self.queues)]
        binding: dict[str, Any] = {"queue": queue, "exchange": self.exchange}
        if self.shape.routing == "topic-keys":
            binding["routing_key"] = f"{queue}.*.#"
        elif self.shape.routing == "topic-bindings":
            binding["routing_key"] = _PATTERNS[index % len(_PATTERNS)].format(self._tenant(index))
        elif self.shape.routing == "headers":
            binding["arguments"] = table_from_python({"x-match": "all", **self._headers(index)})
        return binding

    def _tenant(self, index: int) -> str:
        return f"t{index * _STRIDE % self.shape.bindings}"

    def _headers(self, index: int) -> dict[str, object]:
        return {"kind": "order", "tenant": self._tenant(index)}

    def routes(self) -> list[tuple[list[bytes], list[str]]]:
        """For each publisher, its `basic.publish` frames and the queues that they reach."""
        shape = self.shape
        if shape.detour == "expiry":
            return [(publish_methods("", [self.waiting_room]), self.queues)]
        if shape.routing == "queue":
            return [(publish_methods("", [queue]), [queue]) for queue in self.queues]
        if shape.routing == "topic-keys":
            keys = [f"{self.queues[0]}.eu.{n * _STRIDE % shape.keys}" for n in range(shape.keys)]
        elif shape.routing == "topic-bindings":
            keys = [f"orders.{self._tenant(n)}.e{n // shape.bindings}" for n in range(shape.keys)]
        else:
            keys = [""]
        return [(publish_methods(self.exchange, keys), self.queues)]

    def templates(self, frame_max: int) -> list[Template]:
        shape = self.shape
        variants: list[dict[str, Any]] = [{}]
        if shape.priorities:
            variants = [{"priority": priority} for priority in range(shape.priorities)]
        elif shape.routing == "headers":
            variants = [{"headers": self._headers(index)} for index in range(shape.bindings)]
        elif shape.labelled:
            variants = [{"headers": {"kind": "order"}}]
        if shape.detour == "expiry":
            variants[0]["expiration"] = str(_DETOUR_MS)
        mode = 2 if shape.persistent else 1
        return [
            template(shape.size, frame_max, traced=shape.traced, delivery_mode=mode, **variant)
            for variant in variants
        ]

    def copies(self) -> int:
        return self.shape.queues if self.shape.routing == "fanout" else 1

    def order(self, queue: str) -> Order:
        shape = self.shape
        shared = shape.consumers_per_queue > 1
        if shape.bindings:
            return Order(queue, shape.queues, [self.queues.index(queue)], shared)
        lanes = shape.priorities or 1
        return Order(queue, lanes, list(range(lanes)), shared)
