"""Says where a message would go, and why, without sending it."""

from dataclasses import dataclass

from leveret.broker.core.message import Message
from leveret.broker.queues.forwarding import leave_out_cycles
from leveret.broker.queues.queue import Queue
from leveret.broker.routing.exchange import Exchange
from leveret.broker.routing.resources import Binding
from leveret.broker.routing.router import DEAD_LETTER, PUBLISH, delay_ms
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


def explain(
    vhost: VirtualHost, exchange: Exchange, message: Message, died_in: list[str] | None = None
) -> Explanation:
    """An explanation shows only bindings, so it takes no more right than listing them does.

    With `died_in` the message is a dead letter, which may not return to those queues.
    """
    name, key, router = exchange.name, address_key(message.address), vhost.router
    cause = PUBLISH if died_in is None else DEAD_LETTER
    traced: list[tuple[Exchange, list[Binding]]] = []
    route = router.trace(exchange, message, cause, False, traced)
    steps = []
    for asked, found in traced:
        alternate = None if found or not asked.alternate else vhost.exchanges.get(asked.alternate)
        reason = "" if found else _why_nothing(vhost, asked, key, alternate)
        steps.append(Step(asked, list(dict.fromkeys(found)), alternate, reason))
    delay = delay_ms(message) if any(step.exchange.delays is not None for step in steps) else 0
    at_once = router.trace(exchange, message, cause, True, None) if delay else route
    reached = [sink for sink in route.sinks if isinstance(sink, Queue)]
    delayed = set(reached).difference(at_once.sinks)
    leave_out_cycles(at_once, died_in or [])
    arriving = delayed.union(at_once.sinks)
    queues = [queue for queue in reached if queue in arriving]
    if queues:
        reason = ""
    elif reached:
        reason = f"it has died in queue '{reached[0].name}', so going there would be a cycle"
    elif route.duplicate:
        reason = "an exchange has seen its x-deduplication-header before"
    elif not name:
        reason = f"the default exchange routes by queue name, and there is no queue '{key}'"
    else:
        reason = "; ".join(s.reason for s in steps if s.reason) or "its bindings lead in a circle"
    return Explanation(steps, queues, delayed, route.duplicate, delay, reason)


def _why_nothing(
    vhost: VirtualHost, exchange: Exchange, key: str, alternate: Exchange | None
) -> str:
    if exchange.name not in vhost.exchanges:
        reason = f"exchange '{exchange.name}' does not exist"
    elif not exchange.bindings:
        reason = f"exchange '{exchange.name}' has no bindings"
    elif exchange.routes_as == "headers":
        reason = f"no binding of exchange '{exchange.name}' matches these headers"
    else:
        reason = f"no binding of exchange '{exchange.name}' matches the key '{key}'"
    if exchange.alternate and alternate is None:
        reason += f", and its alternate exchange '{exchange.alternate}' does not exist"
    return reason
