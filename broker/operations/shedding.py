"""How many of a queue's messages other rules would remove at once. No body is read."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from leveret.broker.core.pacing import Pace
from leveret.broker.lanes.lane import Lane
from leveret.broker.lanes.stretch import Stretch
from leveret.broker.queues.queue import Queue
from leveret.broker.queues.rules import Rules
from leveret.storage.errors import StorageError
from leveret.storage.index import Index
from leveret.storage.records import NEVER


class _Facts(NamedTuple):
    """Of each message of a stretch, in order."""

    sizes: Sequence[int]
    arrivals: Sequence[int]


async def _index_of(lane: Lane, stretch: Stretch) -> Index | None:
    """None if its messages have left meanwhile."""
    store = lane.context.store
    run = store.ledger.run_at(stretch.base)
    if run is None or not _is_in(lane, stretch):
        return None
    if (index := store.reader.cached_index(run)) is not None:
        return index
    results: asyncio.Queue[Index | StorageError] = asyncio.Queue()
    store.reader.fetch_index(run, results.put_nowait)
    if isinstance(result := await results.get(), StorageError):
        raise result
    return result


def _is_in(lane: Lane, stretch: Stretch) -> bool:
    at = lane.find(stretch.first())
    return at < len(lane.stretches) and lane.stretches[at] is stretch


async def _facts_of(lane: Lane, stretch: Stretch) -> _Facts:
    if (entries := stretch.entries) is not None:
        return _Facts([entry.size for entry in entries], [entry.stored_at for entry in entries])
    index = await _index_of(lane, stretch)
    if index is None:
        return _Facts((), ())
    rows: Sequence[int] = range(index.count)
    if index.count != stretch.count:
        rows = [row for row in rows if stretch.slots >> index.slot(row) & 1]
    return _Facts(list(map(index.body_size, rows)), list(map(index.stored_at, rows)))


async def count_shed(queue: Queue, rules: Rules) -> int:
    """As the queue would: the front goes until the rest fits, and then what is too old."""
    count, size = queue.depth.count, queue.depth.size
    too_old = -1 if rules.ttl >= queue.rules.ttl else queue.context.clock.now - rules.ttl

    if not count or (too_old < 0 and not rules.sheds(count, size)):
        return 0
    if rules.max_bytes == NEVER and too_old < 0:
        return count - rules.max_length
    front, shed = queue.front(), 0
    lanes = [front, *(lane for lane in queue.levels.lanes if lane is not front)]
    in_order = [(lane, stretch) for lane in lanes for stretch in lane.stretches]
    async for lane, stretch in Pace(queue.context.turns).over(in_order):
        if rules.sheds(count - stretch.count, size - stretch.size):
            count, size, shed = count - stretch.count, size - stretch.size, shed + stretch.count
        elif rules.sheds(count, size) or stretch.oldest <= too_old:
            facts, over = await _facts_of(lane, stretch), 0
            while over < len(facts.sizes) and rules.sheds(count, size):
                count, size, over = count - 1, size - facts.sizes[over], over + 1
            shed += over + sum([arrival <= too_old for arrival in facts.arrivals[over:]])
    return shed
