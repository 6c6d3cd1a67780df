"""Looks at waiting messages, on disk too, without changing their order or their flags."""

import asyncio
from collections.abc import AsyncIterator

from leveret.broker.core.commons import Commons
from leveret.broker.core.message import from_record
from leveret.broker.lanes.entry import Entry
from leveret.broker.lanes.lane import Lane
from leveret.broker.operations.operations import Operations
from leveret.broker.queues.delays import Delays
from leveret.protocol.errors import precondition_failed
from leveret.storage.errors import StorageError
from leveret.storage.records import Record
from leveret.storage.runs import RUN_SLOTS

_PAGE_BYTES = 1 << 20

Page = tuple[Lane, list[Entry]]


def delays_of(operations: Operations, exchange: str) -> Delays:
    operations.check("read", "exchange", exchange)
    delays = operations.exchange(exchange).delays
    if not isinstance(delays, Delays):
        subject = operations.subject("exchange", exchange)
        raise precondition_failed(f"{subject} is not of type 'x-delayed-message'")
    return delays


def browse_queue(operations: Operations, name: str, offset: int = 0) -> AsyncIterator[Page]:
    """A queue's ready messages, by priority and then in order, a page at a time.

    `Entry.identity` names a message in later requests. What is published meanwhile is left out.
    """
    operations.check("read", "queue", name)
    queue = operations.any_queue(name)
    return pages(operations.vhost.commons, list(queue.levels.lanes), offset)


def browse_delayed(operations: Operations, exchange: str, offset: int = 0) -> AsyncIterator[Page]:
    """In the order of publishing. `Entry.deadline` is when each is due."""
    return pages(operations.vhost.commons, [delays_of(operations, exchange).lane], offset)


async def pages(commons: Commons, lanes: list[Lane], offset: int) -> AsyncIterator[Page]:
    """Raises StorageError at a record that cannot be read."""
    plan = []
    for lane in lanes:
        for stretch in lane.stretches():
            if offset < stretch.count:
                hot = None if stretch.entries is None else list(stretch.entries)
                plan.append((lane, stretch.start, stretch.end, stretch.order, hot, offset))
            offset = max(offset - stretch.count, 0)
    for lane, start, end, order, hot, skip in plan:
        if hot is None:
            positions = commons.store.live_positions(start, end)[skip:]
            async for records in _read(commons, positions):
                yield lane, [lane.entry_of(order, record) for record in records]
            continue
        for first in range(skip, len(hot), RUN_SLOTS):
            async for entries in _loaded(commons, lane, hot[first : first + RUN_SLOTS]):
                yield lane, entries


async def _loaded(commons: Commons, lane: Lane, entries: list[Entry]) -> AsyncIterator[list[Entry]]:
    """Copies, since an entry may let go of its message at any time."""
    while entries:
        await asyncio.sleep(0)
        hollow = entries[0].message is None
        count = next((n for n, e in enumerate(entries) if (e.message is None) != hollow), None)
        alike, entries = entries[:count], entries[count:] if count else []
        if not hollow:
            yield [entry.twin(entry.loaded()) for entry in alike]
            continue
        by_position = {entry.position: entry for entry in alike}
        async for records in _read(commons, list(by_position)):
            yield [by_position[r.position].twin(from_record(r)) for r in records]


async def _read(commons: Commons, positions: list[int]) -> AsyncIterator[list[Record]]:
    store = commons.store
    while positions := [position for position in positions if store.is_live(position)]:
        results: asyncio.Queue[list[Record] | StorageError] = asyncio.Queue()
        store.read(positions, _PAGE_BYTES, results.put_nowait)
        result = await results.get()
        if isinstance(result, StorageError):
            raise result
        positions = positions[len(result) :]
        yield result
