"""Where the messages of a queue, an exchange or a channel come from and go to."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection
from typing import TypeVar

from leveret.broker.core.flows import Inlet, Tally
from leveret.broker.management.answers import Row
from leveret.broker.management.calls import Call
from leveret.broker.management.guard import Role
from leveret.broker.management.rates import Stats
from leveret.broker.management.views import channel_details
from leveret.broker.queues.queue import Queue
from leveret.broker.routing.exchange import Exchange
from leveret.broker.sessions.channel import Channel
from leveret.broker.sessions.session import Session
from leveret.broker.state.vhost import VirtualHost

# An exchange can feed every queue, and one answer is encoded in one turn.
MOST_ROWS = 1000
_FEW = 16  # These take too little time to need a pace.

T = TypeVar("T")


def _idleness(row: Stats) -> tuple[float, int]:
    return -row["stats"]["publish_details"]["rate"], -row["stats"]["publish"]


async def _busiest(
    call: Call, row_of: Callable[[T], Row | None], items: Collection[T]
) -> list[Row]:
    if len(items) <= _FEW:
        rows = [*filter(None, map(row_of, items))]
        return sorted(rows, key=_idleness) if len(rows) > 1 else rows
    rows = [*filter(None, await call.pace.map(row_of, items))]
    return (await call.pace.sorted(rows, _idleness))[:MOST_ROWS]


def _sender_row(call: Call, vhost: VirtualHost, inlet: Inlet, tally: Tally) -> Row | None:
    sender = inlet.sender
    if sender is None or not isinstance(sender.connection, Session):
        return None
    is_own = call.principal.is_same_user(sender.connection.principal)
    if not is_own and not call.has(Role.MONITORING):
        return None  # As in the list of connections.
    return {
        "channel_details": channel_details(sender.connection, sender.number),
        "exchange": {"name": inlet.exchange, "vhost": vhost.name},
        "stats": call.rates.flow_stats([tally]),
    }


def _senders(call: Call, vhost: VirtualHost, tallies: dict[Inlet, Tally]) -> Awaitable[list[Row]]:
    return _busiest(call, lambda each: _sender_row(call, vhost, *each), tallies.items())


def _by_name(
    call: Call, vhost: VirtualHost, kind: str, tallies: dict[str, list[Tally]]
) -> Awaitable[list[Row]]:
    def row(name: str) -> Row:
        stats = call.rates.flow_stats(tallies[name])
        return {kind: {"name": name, "vhost": vhost.name}, "stats": stats}

    return _busiest(call, row, tallies)


def by_exchange(queue: Queue) -> dict[str, list[Tally]]:
    found = defaultdict(list)
    for inlet, tally in queue.inflow.tallies.items() if queue.inflow else ():
        found[inlet.exchange].append(tally)
    return found


async def of_queue(call: Call, vhost: VirtualHost, queue: Queue) -> Row:
    if queue.inflow is None:
        return {"incoming": [], "publisher_details": [], "deliveries": []}
    tallies = dict(queue.inflow.tallies)
    return {
        "incoming": await _by_name(call, vhost, "exchange", by_exchange(queue)),
        "publisher_details": await _senders(call, vhost, tallies),
        "deliveries": [],
    }


async def of_exchange(call: Call, vhost: VirtualHost, exchange: Exchange) -> Row:
    branches = list(exchange.inlet.branches)
    by_queue = defaultdict(list)
    for inlet in (exchange.inlet, *branches):
        for inflow in list(inlet.inflows):
            if tally := inflow.tallies.get(inlet):
                by_queue[inflow.queue].append(tally)
            if call.pace.is_due():
                await call.pace.pause()
    return {
        "incoming": await _senders(call, vhost, {inlet: inlet.published for inlet in branches}),
        "outgoing": await _by_name(call, vhost, "queue", by_queue),
    }


async def of_channel(call: Call, channel: Channel) -> Row:
    tallies = {inlet.exchange: [inlet.published] for inlet in channel.sender.inlets.values()}
    vhost = channel.operations.vhost
    return {"publishes": await _by_name(call, vhost, "exchange", tallies), "deliveries": []}
