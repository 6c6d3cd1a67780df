"""Samples the counters, for their rates and their history.

A queue or exchange is sampled only while it is `active`, which its first message makes it.
"""

import functools
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from operator import itemgetter, mul
from typing import Any

from leveret.broker.core.clock import SECOND
from leveret.broker.core.flows import Tally
from leveret.broker.core.pacing import Pace
from leveret.broker.core.settings import MIB
from leveret.broker.management.counts import (
    DEPTHS,
    QUEUE_STATS,
    RESOURCES,
    Counted,
    Counts,
    Simple,
    Totals,
    names_of,
    names_of_kind,
    values_of,
)
from leveret.broker.management.history import TICK_SECONDS, History, Span, Values
from leveret.broker.queues.queue import Queue
from leveret.broker.routing.exchange import Exchange
from leveret.broker.routing.resources import Resource
from leveret.broker.sessions.sessions import Sessions
from leveret.broker.state.vhost import VirtualHost

Stats = dict[str, Any]

_AT_REST = {"rate": 0.0}  # Many rows share it, so nothing may change it.
_LEVELS = {*DEPTHS, *RESOURCES}
_read_progress = itemgetter(*map(QUEUE_STATS.index, ("publish", "deliver_get", "redeliver", "ack")))


def _width_of(owner: Counted) -> int:
    return len(names_of(owner))


@functools.cache
def _layout(kind: type, names: tuple[str, ...]) -> tuple[list[tuple[int, str]], Stats]:
    """Where each count is among an owner's values, and the stats if all are and were zero."""
    blank: Stats = {}
    for name in names:
        blank[name], blank[f"{name}_details"] = 0, _AT_REST
    return [(names_of_kind(kind).index(name), name) for name in names], blank


@functools.lru_cache(maxsize=1024)
def _time_of(tick: int) -> str:
    return datetime.fromtimestamp(tick * TICK_SECONDS, UTC).isoformat("T", "milliseconds")


@functools.cache
def _are_levels(kind: type) -> list[bool]:
    return [name in _LEVELS for name in names_of_kind(kind)]


def _history_row(ticks: range, series: list[int]) -> Stats:
    samples = [
        {"sample": value, "timestamp": tick * TICK_SECONDS * 1000}
        for tick, value in zip(ticks, series, strict=True)
    ]
    seconds = (ticks[0] - ticks[-1]) * TICK_SECONDS
    rate = (series[0] - series[-1]) / seconds if seconds else 0.0
    return {"samples": samples, "avg": sum(series) / len(series), "avg_rate": rate}


def add_stats(total: Stats, more: Stats) -> None:
    """Both are from `Rates.stats`, for the same names and span."""
    for name, value in more.items():
        if name not in total:
            total[name] = value
        elif isinstance(value, dict):
            total[name] = dict(total[name])
            add_stats(total[name], value)
        elif isinstance(value, list):
            for sample, other in zip(total[name], value, strict=False):
                sample["sample"] += other["sample"]
        else:
            total[name] = round(total[name] + value, 3)


class Rates:
    """A rate looks back between one and two ticks."""

    def __init__(self, connections: Sessions) -> None:
        self.connections = connections
        self.totals = Totals(connections)
        self._node = node = connections.node
        self._pace = Pace(node.turns)
        self._older: dict[Counted, Values] = {}
        self._newer: dict[Counted, Values] = {}
        self._older_at = self._newer_at = time.monotonic()
        self._first_tick = self._tick = 0
        self._blank_histories()
        node.context.shared.on_active = self._watch
        for vhost in node.vhosts.values():
            for destination in (*vhost.queues.values(), *vhost.exchanges.values()):
                destination.active = False  # So that its next message calls `_watch`.

    def _blank_histories(self) -> None:
        """Apart, so that a crowd of one kind does not cost the others their detail."""
        self.of_totals: History[Counted] = History(8 * MIB, _width_of)
        self.of_destinations: History[Counted] = History(32 * MIB, _width_of)
        self.of_clients: History[Counted] = History(8 * MIB, _width_of)

    def _history_of(self, owner: Counted) -> History[Counted]:
        if isinstance(owner, Resource):
            return self.of_destinations
        return self.of_totals if isinstance(owner, (VirtualHost, Sessions)) else self.of_clients

    # Answering

    def _rate(self, change: int) -> float:
        """To one decimal, which `round` with two arguments takes much longer for."""
        seconds = time.monotonic() - self._older_at
        return round(10 * change / (seconds if seconds > TICK_SECONDS else TICK_SECONDS)) / 10

    def stats(self, owner: Simple, names: tuple[str, ...], span: Span | None) -> Stats:
        """Each count as `NAME`, and its rate and any samples as `NAME_details`."""
        return self._stats(owner, values_of(owner), names, span)

    def total_stats(
        self,
        owner: VirtualHost | Sessions,
        counts: Counts,
        names: tuple[str, ...],
        span: Span | None,
    ) -> Stats:
        """`counts` are from `totals`."""
        return self._stats(owner, [*map(counts.__getitem__, names_of(owner))], names, span)

    def _stats(
        self, owner: Counted, now: Values, names: tuple[str, ...], span: Span | None
    ) -> Stats:
        kind: type = type(owner)
        before = self._older.get(owner)
        if before is None and isinstance(owner, Resource):
            before = now  # The queue or exchange is idle.
        elif before is None:
            # The owner is new. Its counters began at zero, but its levels need not have.
            before = [*map(mul, now, _are_levels(kind))]
        places, blank = _layout(kind, names)
        stats = blank.copy()
        for at, name in places:
            if count := now[at]:
                stats[name] = count
            if count != before[at]:
                stats[f"{name}_details"] = {"rate": self._rate(count - before[at])}
        if span:
            ticks, past = self._past(owner, now, span)
            for at, name in places if ticks else ():
                history = _history_row(ticks, [values[at] for values in past])
                stats[f"{name}_details"] = stats[f"{name}_details"] | history
        return stats

    def _past(self, owner: Counted, now: Values, span: Span) -> tuple[range, list[Values]]:
        if not self._tick:
            tick = self._present_tick()
            return range(tick, tick + 1), [now]
        history = self._history_of(owner)
        ticks = history.ticks_for(span, self._first_tick, self._tick)
        if owner in history.rows:
            return ticks, history.values_at(owner, ticks)
        past = self._older.get(owner, now) if isinstance(owner, Resource) else [0] * len(now)
        return ticks, [past] * len(ticks)

    def lately(self, queue: Queue) -> tuple[int, int, int, int]:
        """Its publishes, deliveries, redeliveries and acks, as far back as a rate looks."""
        if (before := self._older.get(queue)) is None:
            return 0, 0, 0, 0
        traffic = queue.traffic
        published, delivered, redelivered, acked = _read_progress(before)
        return (
            traffic.publish - published,
            traffic.delivered() - delivered,
            traffic.redeliver - redelivered,
            traffic.ack - acked,
        )

    def idle_since(self, owner: Simple) -> str | None:
        """When its counts last moved, if that was some ticks ago. None for one never used."""
        if isinstance(owner, Resource) and owner.active:
            return None
        tick = self._history_of(owner).unchanged_since(owner, values_of(owner))
        return _time_of(tick) if 0 < tick < self._tick else None

    def flow_stats(self, tallies: Iterable[Tally]) -> Stats:
        period = self._node.context.flows.period
        count = lately = 0
        for tally in tallies:
            count += tally.count
            lately += tally.lately(period)
        details = {"rate": self._rate(lately)} if lately else _AT_REST
        return {"publish": count, "publish_details": details}

    # Sampling

    def _present_tick(self) -> int:
        return self._node.clock.real // (TICK_SECONDS * SECOND)

    def seconds_to_next_tick(self) -> float:
        """A little more, since a timer may be early."""
        return TICK_SECONDS - self._node.clock.real / SECOND % TICK_SECONDS + 0.005

    def _watch(self, destination: Queue | Exchange) -> None:
        if destination.deleted:  # At once, since thousands can come and go between two samples.
            self._older.pop(destination, None)
            self._newer.pop(destination, None)
            self.of_destinations.forget(destination)
            return
        # One message can wake thousands of queues, so their histories begin at the next sample.
        self._older[destination] = self._newer[destination] = values_of(destination)

    async def sample(self) -> None:
        self._node.clock.refresh()  # A turn would end the rest of an idle broker's pulse.
        tick = self._present_tick()
        if tick < self._tick:  # The clock was set back, and the history lies in the future.
            self._blank_histories()
            self._first_tick = 0
        await self._wake_changed_queues()
        destinations = [owner for owner in self._newer if isinstance(owner, Queue | Exchange)]
        self._older, self._older_at = self._newer, self._newer_at
        self._newer, self._newer_at = {}, time.monotonic()
        self._node.context.flows.period += 1
        await self._sample_totals(tick)
        await self._sample_clients(tick)
        await self._sample_destinations(tick, destinations)
        self._first_tick, self._tick = self._first_tick or tick, tick
        for history in (self.of_totals, self.of_clients, self.of_destinations):
            await history.thin(tick, self._pace)

    async def _wake_changed_queues(self) -> None:
        """Messages can leave by expiry or a purge, which does not make their queue active."""
        history = self.of_destinations
        for vhost in list(self._node.vhosts.values()):
            async for queues in self._pace.chunks(list(vhost.queues.values())):
                for queue in queues:
                    if queue.active:  # A deleted queue counts as active too.
                        continue
                    if (rows := history.rows.get(queue)) is None:
                        if queue.total():  # From before the start.
                            history.begin(queue, values_of(queue))
                    elif (rows[-len(DEPTHS)], rows[-2]) != (queue.total(), queue.depth.count):
                        queue.active = True
                        self._older[queue] = self._newer[queue] = history.last(queue)

    def _record(self, owner: Counted, tick: int, values: tuple[int, ...]) -> None:
        """For an owner whose values were all zero before its first sample."""
        history = self._history_of(owner)
        history.begin(owner, [0] * len(values))
        history.record(owner, tick, values)
        self._newer[owner] = values

    def _forget_unsampled(self, history: History[Counted]) -> None:
        for owner in [owner for owner in history.rows if owner not in self._newer]:
            history.forget(owner)

    async def _sample_totals(self, tick: int) -> None:
        totals, by_vhost = await self.totals.of_all()
        owners: list[tuple[Counted, Counts]] = [(self.connections, totals), *by_vhost.items()]
        async for owner, counts in self._pace.over(owners):
            self._record(owner, tick, tuple(counts[name] for name in names_of(owner)))
        self._forget_unsampled(self.of_totals)

    async def _sample_clients(self, tick: int) -> None:
        async for session in self._pace.over(list(self.connections.all)):
            self._record(session, tick, values_of(session))
            for channel in session.channels.values():
                self._record(channel, tick, values_of(channel))
        self._forget_unsampled(self.of_clients)

    async def _sample_destinations(self, tick: int, active: list[Queue | Exchange]) -> None:
        history = self.of_destinations
        async for chunk in self._pace.chunks(active):
            for destination in [each for each in chunk if not each.deleted]:
                values = values_of(destination)
                history.begin(destination, self._older[destination])
                history.record(destination, tick, values)
                if values == self._older[destination]:
                    destination.active = False
                    del self._older[destination]
                else:
                    self._newer[destination] = values
