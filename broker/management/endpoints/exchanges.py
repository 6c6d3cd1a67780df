"""Exchanges: listing, declaring and deleting, and where their messages go."""

from operator import attrgetter

from starlette.responses import Response

from leveret.broker.core.clock import MILLISECOND
from leveret.broker.management import breakdowns
from leveret.broker.management.answers import Row, answer, bad_request, done, properties_row
from leveret.broker.management.calls import Call, Endpoints
from leveret.broker.management.listing import asks_for, listing, one
from leveret.broker.management.pacing import paced, paced_sort
from leveret.broker.management.views import binding_row, exchange_row
from leveret.broker.operations.explaining import explain
from leveret.broker.routing.exchange import Exchange
from leveret.broker.routing.router import Unroutable
from leveret.broker.state.vhost import VirtualHost
from leveret.protocol.errors import AmqpError
from leveret.protocol.strings import address_exchange, address_key, make_address
from leveret.protocol.typed_json import properties_from_json

ENDPOINTS = Endpoints()
_EXCHANGE = "/exchanges/{vhost}/{exchange}"


@ENDPOINTS.on("GET", "/exchanges", "/exchanges/{vhost}")
async def list_exchanges(call: Call) -> Response:
    homes: dict[Exchange, VirtualHost] = {}
    for vhost in call.vhosts():
        by_name = await paced_sort(list(vhost.exchanges.values()), attrgetter("name"))
        homes |= dict.fromkeys(by_name, vhost)
    return await listing(
        call, list(homes), lambda each: exchange_row(call, homes[each], each), attrgetter("name")
    )


@ENDPOINTS.on("GET", _EXCHANGE)
async def show_exchange(call: Call) -> Response:
    vhost, exchange = call.vhost(), call.exchange()
    wanted = asks_for(call, "incoming", "outgoing")
    flows = await breakdowns.of_exchange(call, vhost, exchange) if wanted else {}
    return one(call, exchange_row(call, vhost, exchange) | flows)


@ENDPOINTS.on("PUT", _EXCHANGE)
async def declare_exchange(call: Call) -> Response:
    operations = call.operations()
    count = len(operations.vhost.exchanges)
    operations.declare_exchange(
        call.exchange_name(),
        call.field("type", str, "direct"),
        call.field("durable", bool, False),
        call.field("auto_delete", bool, False),
        call.field("internal", bool, False),
        call.table("arguments"),
    )
    return done(len(operations.vhost.exchanges) > count)


@ENDPOINTS.on("DELETE", _EXCHANGE)
async def delete_exchange(call: Call) -> Response:
    call.operations().delete_exchange(call.exchange().name, call.query("if-unused", bool, False))
    return done()


@ENDPOINTS.on("POST", f"{_EXCHANGE}/explain")
async def explain_route(call: Call) -> Response:
    operations, name = call.operations(), call.exchange().name
    key = call.field("routing_key", str, "")
    properties = call.field("properties", dict, {})
    if headers := call.field("headers", dict, {}):
        properties["headers"] = headers
    try:
        make_address(name, key)
        header = properties_from_json(0, properties, call.field("property_types", dict, {}))
    except ValueError as error:
        raise bad_request(str(error)) from None
    route = explain(operations, name, key, header)
    steps = [
        {
            "exchange": step.exchange.name,
            "bindings": [binding_row(operations.vhost, each) async for each in paced(step.matched)],
            "alternate": step.alternate and step.alternate.name,
            "reason": step.reason,
        }
        for step in route.steps
    ]
    queues = [queue.name for queue in route.queues]
    return answer(
        {"queues": queues, "reason": route.reason, "delay_ms": route.delay_ms, "steps": steps}
    )


def _may_read(call: Call, vhost: VirtualHost, publish: Unroutable) -> bool:
    """Properties are content, so this takes what binding a queue to catch the message would."""
    if call.user is None:
        return True
    exchange = address_exchange(publish.address)
    try:
        call.user.check("read", vhost.name, "exchange", exchange)
        call.user.check_topic("read", vhost.name, exchange, address_key(publish.address))
    except AmqpError:
        return False
    return True


def _unroutable_row(item: tuple[VirtualHost, Unroutable]) -> Row:
    vhost, publish = item
    return {
        "vhost": vhost.name,
        "exchange": address_exchange(publish.address),
        "routing_key": address_key(publish.address),
        **properties_row(publish.header),
        "payload_bytes": publish.size,
        "cause": publish.cause,
        "returned": publish.returned,
        "user": publish.user,
        "at": publish.at // MILLISECOND,
    }


@ENDPOINTS.on("GET", "/unroutable", "/unroutable/{vhost}")
async def list_unroutable(call: Call) -> Response:
    recent = [
        (vhost, each) for vhost in call.vhosts() for each in reversed(vhost.router.unroutable)
    ]
    readable = [item async for item in paced(recent) if _may_read(call, *item)]
    newest_first = await paced_sort(readable, lambda item: -item[1].at)
    return await listing(
        call, newest_first, _unroutable_row, lambda item: address_key(item[1].address)
    )
