"""Routes that were found when a transaction published, and are taken when it commits."""

import json

from leveret.broker.core.message import Message
from leveret.broker.routing.resources import Sink
from leveret.broker.routing.router import PUBLISH, Route, Router


def present_sinks(router: Router, route: Route) -> list[Sink]:
    """Without those that are gone. A queue that was declared again stands for the old one."""
    heirs = [router.by_name[name] for name in _gone(route) if name in router.by_name]
    return [sink for sink in route.sinks if not sink.deleted] + heirs


def _gone(route: Route) -> dict[str, None]:
    """The names of its queues that have been deleted, as an ordered set."""
    deleted = [sink.name for sink in route.sinks if sink.deleted and sink.is_queue]
    return dict.fromkeys([*(route.replaced or []), *deleted])


def holds_for_all(route: Route) -> bool:
    """Whether `renewed` gives the same for any message that took this route."""
    return route.recorders is None and not any(sink.deleted for sink in route.sinks)


def renewed(router: Router, route: Route, message: Message, mandatory: bool) -> Route:
    """What is left of the route now. Its queues will refuse nothing."""
    if route.recorders is not None and not route.exchange.deleted:
        left = router.route(route.exchange, message, mandatory, route.cause)
    else:
        left = Route(route.exchange, route.cause)
        left.sinks, left.duplicate = route.sinks, route.duplicate
        if route.replaced or any(sink.deleted for sink in route.sinks):
            # A queue that was declared again may be someone else's, so it needs its own binding.
            exchange = router.exchange_or_dead_end(route.exchange.name)
            reached = {*route.sinks, *router.route(exchange, message, False, route.cause).sinks}
            left.sinks = [sink for sink in present_sinks(router, route) if sink in reached]
    left.sender = route.sender
    left.promised = True
    return left


def encode_route(route: Route) -> bytes:
    """For the log, as a JSON array: the exchange, the queues with their owners, the delayed
    exchanges, the exchange that took the message for a duplicate, and whether one on the way must
    still see it.
    """
    queues = {sink.name: sink.owner for sink in route.sinks if sink.is_queue}
    others = [sink.name for sink in route.sinks if not sink.is_queue]
    duplicate = None if route.duplicate is None else route.duplicate.name
    fields = [route.exchange.name, queues, others, duplicate, route.recorders is not None]
    return json.dumps(fields).encode()


def decode_route(router: Router, data: bytes) -> Route:
    """Without the queues and exchanges that are gone."""
    exchange, queues, others, duplicate, is_recorded = json.loads(data)
    route = Route(router.exchange_or_dead_end(exchange), PUBLISH)
    delays = [router.exchange_or_dead_end(name).delays for name in others]
    named = [router.by_name[name] for name in queues if name in router.by_name]
    same = [queue for queue in named if queue.owner == queues[queue.name]]
    route.sinks = same + [sink for sink in delays if sink is not None]
    route.replaced = [queue.name for queue in named if queue.owner != queues[queue.name]]
    route.duplicate = None if duplicate is None else router.exchange_or_dead_end(duplicate)
    route.recorders = [] if is_recorded and exchange in router.exchanges else None
    return route
