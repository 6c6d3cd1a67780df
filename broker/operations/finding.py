"""The places of a virtual host in which a user may look for a message."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from leveret.broker.access.principal import decided
from leveret.broker.core.message import Message
from leveret.broker.core.pacing import Pace
from leveret.broker.lanes.dropped import EXCHANGE, DropSource
from leveret.broker.lanes.lane import Lane
from leveret.broker.operations.dropped import may_read_key, may_see
from leveret.broker.operations.operations import Operations
from leveret.broker.queues.delays import Delays
from leveret.broker.queues.outbox import drop_source

# The states of a message, in the order in which they are searched. Messages mostly move down this
# list, so one that moves during a search is still met. Streams are the longest, and come last.
STATES = DELAYED, WAITING, RETRYING, KEPT, DROPPED, STORED = (
    *("delayed", "waiting", "retrying"),
    *("kept", "dropped", "stored"),
)


class Place(NamedTuple):
    state: str
    source: DropSource
    reason: str
    lanes: list[Lane]
    is_visible: Callable[[Message], bool]

    def key(self) -> list[Any]:
        """Places are searched in this order, so a later request can go on from one."""
        kind, name, user = self.source
        return [STATES.index(self.state), kind, name, user or "", self.reason]


async def _may_see(operations: Operations, source: DropSource) -> bool:
    return await decided(partial(may_see, operations, source))


async def places_of(operations: Operations, pace: Pace) -> list[Place]:
    """Those that have messages now, in order."""
    vhost, places = operations.vhost, list[Place]()

    async def add(state: str, source: DropSource, lanes: list[Lane], reason: str = "") -> None:
        if any(lane.count for lane in lanes) and await _may_see(operations, source):
            by_key = partial(may_read_key, operations, source.name)
            is_visible = by_key if source.kind == EXCHANGE else lambda message: True
            places.append(Place(state, source, reason, list(lanes), is_visible))

    async for exchange in pace.over(list(vhost.exchanges.values())):
        if isinstance(exchange.delays, Delays):
            await add(DELAYED, drop_source(exchange), exchange.delays.lanes())
    async for queue in pace.over(list(vhost.queues.values())):
        source = drop_source(queue)
        await add(STORED if queue.is_replayable() else WAITING, source, queue.levels.lanes)
        if (retrying := queue.retrying()) is not None:
            await add(RETRYING, source, retrying.lanes)
        if queue.removals.outbox is not None:
            await add(KEPT, source, queue.removals.outbox.kept_lanes())
    async for pile in pace.over(vhost.router.dropped.piles()):
        await add(DROPPED, pile.source, [pile.lane], pile.reason)
    return await pace.sorted(places, Place.key)


async def count_unacknowledged(operations: Operations, pace: Pace) -> int:
    """Consumers hold these, so they are in no place."""
    count = 0
    async for queue in pace.over(list(operations.vhost.queues.values())):
        if queue.unacked and not queue.is_replayable():
            count += queue.unacked if await _may_see(operations, drop_source(queue)) else 0
    return count
