"""Says where a message would go, and why, without sending it."""

from dataclasses import dataclass

from leveret.broker.core.intake import make_message
from leveret.broker.operations.operations import Operations
from leveret.broker.queues.queue import Queue
from leveret.broker.routing.destinations import Binding
from leveret.broker.routing.exchange import Exchange
from leveret.broker.routing.router import PUBLISH, delay_ms
from leveret.protocol.properties import Summary
from leveret.protocol.strings import make_address


@dataclass
class Step:
    exchange: Exchange
    matched: list[Binding]
    alternate: Exchange | None  # Where it went because nothing matched.
    reason: str  # Why nothing matched, if so.


@dataclass
class Explanation:
    steps: list[Step]
    queues: list[Queue]
    delay_ms: int
    reason: str  # Why no queue would get it, if so.


def explain(operations: Operations, name: str, key: str, header: bytes) -> Explanation:
    """It shows bindings only, so it takes no more right than listing them does."""
    vhost = operations.vhost
    exchange = operations.exchange(name)
    summary = Summary()
    summary.read(header)
    message = make_message(make_address(name, key), header, summary, b"", vhost.context.clock.now)
    traced: list[tuple[Exchange, list[Binding]]] = []
    route = vhost.router.trace(exchange, message, PUBLISH, False, traced)
    steps = []
    for asked, found in traced:
        alternate = None if found or not asked.alternate else vhost.exchanges.get(asked.alternate)
        reason = "" if found else _why_nothing(asked, key, alternate)
        steps.append(Step(asked, list(dict.fromkeys(found)), alternate, reason))
    queues = [sink for sink in route.sinks if isinstance(sink, Queue)]
    if queues:
        reason = ""
    elif route.duplicate:
        reason = "an exchange has seen its x-deduplication-header before"
    elif not name:
        reason = f"the default exchange routes by queue name, and there is no queue '{key}'"
    else:
        reason = "; ".join(s.reason for s in steps if s.reason) or "its bindings lead in a circle"
    delayed = any(step.exchange.delays is not None for step in steps)
    return Explanation(steps, queues, delay_ms(message) if delayed else 0, reason)


def _why_nothing(exchange: Exchange, key: str, alternate: Exchange | None) -> str:
    if not exchange.bindings:
        reason = f"exchange '{exchange.name}' has no bindings"
    elif exchange.routes_as == "headers":
        reason = f"no binding of exchange '{exchange.name}' matches these headers"
    else:
        reason = f"no binding of exchange '{exchange.name}' matches the key '{key}'"
    if exchange.alternate and alternate is None:
        reason += f", and its alternate exchange '{exchange.alternate}' does not exist"
    return reason
