"""Says where a message would go, and why, without sending it."""

from dataclasses import dataclass

from leveret.broker.core.message import Message
from leveret.broker.queues.queue import Queue
from leveret.broker.routing.exchange import Exchange
from leveret.broker.routing.resources import Binding
from leveret.broker.routing.router import PUBLISH, delay_ms
from leveret.broker.state.vhost import VirtualHost
from leveret.protocol.strings import address_key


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
    delayed: set[Queue]  # Those that it reaches only after its delay.
    duplicate_at: Exchange | None  # One on the way that has seen it before.
    delay_ms: int
    reason: str  # Why no queue would get it, if so.


def explain(vhost: VirtualHost, exchange: Exchange, message: Message) -> Explanation:
    """An explanation shows only bindings, so it takes no more right than listing them does."""
    name, key = exchange.name, address_key(message.address)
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
    delay = delay_ms(message) if any(step.exchange.delays is not None for step in steps) else 0
    delayed = set(queues) if delay else set()
    if delay:
        delayed.difference_update(vhost.router.trace(exchange, message, PUBLISH, True, None).sinks)
    return Explanation(steps, queues, delayed, route.duplicate, delay, reason)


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
