"""Routes that were found when a transaction published, and are taken when it commits."""

import json

from leveret.broker.core.message import Message
from leveret.broker.routing.router import PUBLISH, Route, Router


def renewed(router: Router, route: Route, message: Message, mandatory: bool) -> Route:
    """What is left of the route now. Its queues will refuse nothing."""
    if route.recorders is not None and not route.exchange.deleted:
        left = router.route(route.exchange, message, mandatory, route.cause)
    else:
        left = Route(route.exchange, route.cause)
        for sink in route.sinks:
            # A queue may have been deleted and declared again.
            heir = router.by_name.get(sink.name) if sink.is_queue else None
            if heir is not None or not sink.deleted:
                left.sinks.append(heir or sink)
        left.duplicate = route.duplicate
    left.sender = route.sender
    left.promised = True
    return left


def encode_route(route: Route) -> bytes:
    """For the log, as a JSON array: the exchange, the queues, the delayed exchanges, the exchange
    that took the message for a duplicate, and whether one on the way must still see it.
    """
    queues = [sink.name for sink in route.sinks if sink.is_queue]
    others = [sink.name for sink in route.sinks if not sink.is_queue]
    duplicate = None if route.duplicate is None else route.duplicate.name
    fields = [route.exchange.name, queues, others, duplicate, route.recorders is not None]
    return json.dumps(fields).encode()


def decode_route(router: Router, data: bytes) -> Route:
    """Without the queues and exchanges that are gone."""
    exchange, queues, others, duplicate, is_recorded = json.loads(data)
    route = Route(router.exchange_or_dead_end(exchange), PUBLISH)
    delays = [router.exchange_or_dead_end(name).delays for name in others]
    found = [router.by_name.get(name) for name in queues] + delays
    route.sinks = [sink for sink in found if sink is not None]
    route.duplicate = None if duplicate is None else router.exchange_or_dead_end(duplicate)
    route.recorders = [] if is_recorded and exchange in router.exchanges else None
    return route
