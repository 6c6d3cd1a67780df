"""Looks at waiting messages, on disk too, without changing their order or their flags."""

import asyncio
from collections.abc import AsyncIterator

from leveret.broker.core.message import Message
from leveret.broker.lanes.cursor import Cursor
from leveret.broker.lanes.entry import Entry
from leveret.broker.lanes.lane import Lane
from leveret.broker.operations.operations import Operations
from leveret.broker.queues.delays import Delays
from leveret.broker.routing.exchange import Exchange
from leveret.protocol.errors import precondition_failed
from leveret.protocol.strings import address_key
from leveret.storage.errors import StorageError

# `Lane.identity` names one of these entries in later requests.
Page = tuple[Lane, list[Entry]]


def delays_of(operations: Operations, exchange: str) -> Delays:
    operations.check("read", "exchange", exchange)
    delays = operations.exchange(exchange).delays
    if not isinstance(delays, Delays):
        subject = operations.subject("exchange", exchange)
        raise precondition_failed(f"{subject} is not of type 'x-delayed-message'")
    return delays


def may_see_delayed(operations: Operations, exchange: Exchange, message: Message) -> bool:
    """It takes what binding a queue to catch the message would."""
    return operations.may_use_topics("read", exchange, [address_key(message.address)])


def browse_queue(operations: Operations, name: str, offset: int = 0) -> AsyncIterator[Page]:
    """A queue's ready messages, by priority and then in order."""
    operations.check("read", "queue", name)
    return _pages(operations.any_queue(name).levels.lanes, offset)


def browse_kept(operations: Operations, name: str, offset: int = 0) -> AsyncIterator[Page]:
    """The dead letters that a queue keeps because they cannot go on."""
    operations.check("read", "queue", name)
    outbox = operations.any_queue(name).exits.outbox
    return _pages([] if outbox is None else outbox.kept_lanes(), offset)


def browse_delayed(operations: Operations, exchange: str, offset: int = 0) -> AsyncIterator[Page]:
    """Those that wait for a full queue, then the rest. `Entry.deadline` is when each is due.

    The caller must show only those that the user `may_see_delayed`.
    """
    return _pages(delays_of(operations, exchange).lanes(), offset)


async def _pages(lanes: list[Lane], offset: int) -> AsyncIterator[Page]:
    """What is added meanwhile is left out. Raises StorageError at a record that cannot be read."""
    cursors = [Cursor(lane) for lane in lanes]
    for cursor in cursors:
        offset = cursor.skip(offset)
    for cursor in cursors:
        while cursor.has_more():
            results: asyncio.Queue[list[Entry] | StorageError] = asyncio.Queue()
            cursor.read(results.put_nowait)
            if isinstance(result := await results.get(), StorageError):
                raise result
            yield cursor.lane, result
