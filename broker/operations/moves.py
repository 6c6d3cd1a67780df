"""Moves, replays, releases and cancels waiting messages.

A message leaves its old place and takes its new one in the same batch, so a crash leaves it in
exactly one of them. A selection goes in one batch as a whole; "all" goes page by page.
Success may be reported only once the log has synced.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass, field

from leveret.broker.access.users import Right
from leveret.broker.core.commons import Commons
from leveret.broker.core.intake import restart_expiry
from leveret.broker.core.message import Message
from leveret.broker.lanes.entry import Entry
from leveret.broker.lanes.lane import Lane
from leveret.broker.operations.browsing import Page, browse_delayed, browse_queue, delays_of
from leveret.broker.operations.operations import Operations
from leveret.broker.queues.deaths import history
from leveret.broker.queues.queue import Queue
from leveret.broker.routing.destinations import DUPLICATE
from leveret.broker.routing.router import MOVE, Route
from leveret.protocol.errors import AmqpError, Code, precondition_failed
from leveret.protocol.properties import get_headers
from leveret.protocol.strings import make_address
from leveret.protocol.tables import as_array, as_text

MAX_SELECTION = 10_000

# The identities of some messages, or None for all that wait now.
Selection = Collection[int] | None
# Asked before each batch. It gives the reason to stop, or nothing.
Halt = Callable[[], str]


@dataclass
class Outcome:
    done: int = 0
    # Messages that were left where they are, by the reason.
    skipped: dict[str, int] = field(default_factory=dict)

    def skip(self, reason: str, count: int = 1) -> None:
        self.skipped[reason] = self.skipped.get(reason, 0) + count


async def move(
    operations: Operations, source: str, target: str, selection: Selection, halt: Halt
) -> Outcome:
    """The messages keep their exchange, key and properties."""
    operations.queue(target)
    if source == target:
        raise precondition_failed("the source and the destination are the same queue")
    return await _transfer(operations, source, selection, halt, lambda m: (target, m.address))


async def replay(operations: Operations, source: str, selection: Selection, halt: Halt) -> Outcome:
    """Put dead letters back in the queue where they last died, under their old exchange and key."""
    return await _transfer(operations, source, selection, halt, _origin)


def _origin(message: Message) -> tuple[str, bytes]:
    deaths = history(get_headers(message.header))
    queue = as_text(deaths[0].get("queue")) if deaths else None
    if queue is None:
        raise precondition_failed("it is not a dead letter")
    keys = as_array(deaths[0].get("routing-keys"))
    key = as_text(keys[0]) if keys else None
    try:
        return queue, make_address(as_text(deaths[0].get("exchange")) or "", key or "")
    except ValueError:
        raise precondition_failed("its x-death header is malformed") from None


async def _transfer(
    operations: Operations,
    name: str,
    selection: Selection,
    halt: Halt,
    destination: Callable[[Message], tuple[str, bytes]],
) -> Outcome:
    # This is the right that publishing straight to a queue takes.
    operations.check("write", "exchange", "")
    source = operations.readable_queue(name)
    outcome = Outcome()
    commons = operations.vhost.commons
    async for step in _steps(commons, browse_queue(operations, name), selection, halt, outcome):
        # Rights can be lost while a long move is under way.
        operations.check("write", "exchange", "")
        operations.check("read", "queue", name)
        for lane, entries in step:
            moved = []
            for entry in entries:
                try:
                    target, address = destination(entry.loaded())
                    _put(operations, source, operations.queue(target), entry.loaded(), address)
                    moved.append(entry)
                except AmqpError as refusal:
                    outcome.skip(refusal.reason)
            for entry in lane.extract(moved, lane.stretches()):
                source.exits.settle(entry, False)
            outcome.done += len(moved)
        source.advance()
        operations.vhost.dead_letters.flush()
    return outcome


def _put(
    operations: Operations, source: Queue, target: Queue, old: Message, address: bytes
) -> None:
    vhost = operations.vhost
    subject = operations.subject("queue", target.name)
    if target is source:
        raise precondition_failed(f"it died in {subject} itself")
    message = old.resent(address, old.header, vhost.commons.clock.now)
    restart_expiry(message)
    # Making room by dropping others would lose messages, whatever the queue's overflow mode.
    if target.is_full_for(message):
        raise precondition_failed(f"{subject} is full")
    if target.admit(message) == DUPLICATE:
        raise precondition_failed(f"{subject} takes it for a duplicate")
    route = Route(vhost.exchanges[""], MOVE)
    route.sinks = [target]
    vhost.router.move(message, route)


async def release_delayed(
    operations: Operations, exchange: str, selection: Selection, halt: Halt
) -> Outcome:
    """Route held messages now."""
    operations.check("write", "exchange", exchange)
    delays = delays_of(operations, exchange)
    rights: list[Right] = ["read", "write"]
    return await _take_delayed(operations, exchange, rights, selection, halt, delays.release)


async def cancel_delayed(operations: Operations, exchange: str, selection: Selection) -> Outcome:
    delays = delays_of(operations, exchange)
    if selection is None:
        outcome = Outcome(delays.depth.count)
        delays.lane.purge()
        return outcome
    return await _take_delayed(operations, exchange, ["read"], selection, lambda: "", delays.cancel)


async def _take_delayed(
    operations: Operations,
    exchange: str,
    rights: list[Right],
    selection: Selection,
    halt: Halt,
    act: Callable[[list[Entry]], None],
) -> Outcome:
    outcome = Outcome()
    commons = operations.vhost.commons
    pages = browse_delayed(operations, exchange)
    async for step in _steps(commons, pages, selection, halt, outcome):
        for right in rights:
            operations.check(right, "exchange", exchange)
        for lane, entries in step:
            act(lane.extract(entries, lane.stretches()))
            outcome.done += len(entries)
    return outcome


async def _steps(
    commons: Commons, pages: AsyncIterator[Page], selection: Selection, halt: Halt, outcome: Outcome
) -> AsyncIterator[list[Page]]:
    """Entries that still wait at this very moment. Each step must be done without a pause."""
    if selection is None:
        async for lane, entries in pages:
            if commons.store.is_backlogged():
                written = asyncio.Event()
                commons.store.when_room(written.set)
                await written.wait()
            _go_on(commons, halt, outcome)
            yield [(lane, lane.still_waiting(entries))]
        return
    wanted = set(selection)
    found: dict[Lane, list[Entry]] = {}
    room = commons.settings.max_transaction_size
    async for lane, entries in pages:
        chosen = [entry for entry in entries if entry.identity() in wanted]
        found.setdefault(lane, []).extend(chosen)
        room -= sum(entry.cost for entry in chosen)
        if room < 0:
            raise precondition_failed(
                "the selection is larger than max_transaction_size "
                f"({commons.settings.max_transaction_size} bytes): select fewer messages"
            )
        if sum(map(len, found.values())) == len(wanted):
            break
    _go_on(commons, halt, outcome)
    step = [(lane, lane.still_waiting(entries)) for lane, entries in found.items()]
    if missing := len(wanted) - sum(len(entries) for _, entries in step):
        outcome.skip("it is no longer waiting", missing)
    yield step


def _go_on(commons: Commons, halt: Halt, outcome: Outcome) -> None:
    if reason := "the broker is stopping" if commons.stopping else halt():
        raise AmqpError(Code.RESOURCE_ERROR, f"stopped after {outcome.done} messages: {reason}")
    commons.clock.refresh()
