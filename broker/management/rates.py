"""Counters and their rates. A queue or exchange is sampled only while it is in use."""

import time
from collections import Counter
from functools import cache
from itertools import chain
from operator import attrgetter

from leveret.broker.amqp.channel import Channel
from leveret.broker.amqp.server import Server
from leveret.broker.amqp.session import Session
from leveret.broker.management.pacing import paced
from leveret.broker.queues.queue import Queue
from leveret.broker.routing.destinations import Destination
from leveret.broker.routing.exchange import Exchange
from leveret.broker.state.vhost import VirtualHost

# A rate looks back between one and two of these.
SAMPLE_SECONDS = 5

_DELIVERIES = ("deliver", "deliver_no_ack", "get", "get_no_ack")
_QUEUE_TRAFFIC = ("publish", *_DELIVERIES, "get_empty", "redeliver", "ack")
_CHANNEL_TRAFFIC = (*_QUEUE_TRAFFIC, "confirm", "return_unroutable", "drop_unroutable")
_VHOST_TRAFFIC = (*_CHANNEL_TRAFFIC, "publish_confirm", "routed")
_reader = cache(attrgetter)

QUEUE_STATS = (*_QUEUE_TRAFFIC, "deliver_get")
CHANNEL_STATS = (*_CHANNEL_TRAFFIC, "deliver_get")
DEPTHS = ("messages", "messages_ready", "messages_unacknowledged")

Counts = dict[str, int]
Counted = Destination | Channel | Session | VirtualHost | Server


def _traffic(owner: Queue | Channel | VirtualHost, names: tuple[str, ...]) -> Counts:
    counts = dict(zip(names, _reader(*names)(owner.traffic), strict=True))
    counts["deliver_get"] = (
        counts["deliver"] + counts["deliver_no_ack"] + counts["get"] + counts["get_no_ack"]
    )
    return counts


def _losses(name: str, counts: Counts) -> Counts:
    return {f"{name}_{reason}": count for reason, count in counts.items()}


def _vhost_counts(vhost: VirtualHost) -> Counts:
    return _traffic(vhost, _VHOST_TRAFFIC) | {
        "queue_declared": vhost.queues_declared,
        "queue_created": vhost.queues_created,
        "queue_deleted": vhost.queues_deleted,
        **_losses("queue_dropped", vhost.router.queue_losses.dropped),
        **_losses("exchange_dropped", vhost.router.exchange_losses.dropped),
        **_losses("dead_lettered", vhost.router.queue_losses.dead_lettered),
        "body_bytes": vhost.sizes.total_bytes,
        **{f"size_bucket_{n}": count for n, count in enumerate(vhost.sizes.buckets)},
    }


class Rates:
    def __init__(self, server: Server) -> None:
        self.server = server
        self._node = server.node
        self._older: dict[Counted, Counts] = {}
        self._newer: dict[Counted, Counts] = {}
        self._newer_at = time.monotonic()
        self._older_at = self._newer_at - SAMPLE_SECONDS
        # Totals must not fall when a virtual host is deleted.
        self._counted_vhosts: set[VirtualHost] = set()
        self._of_deleted_vhosts: Counter[str] = Counter()
        self._node.context.on_active = self._watch
        for vhost in self._node.vhosts.values():
            for destination in chain(vhost.queues.values(), vhost.exchanges.values()):
                destination.active = False  # It may have been, with nobody watching.

    def counts(self, owner: Counted) -> Counts:
        if isinstance(owner, Queue):
            counts = _traffic(owner, _QUEUE_TRAFFIC)
            counts["messages_ready"] = owner.depth.count
            counts["messages_unacknowledged"] = owner.unacked
            counts["messages"] = owner.total()
            return counts
        if isinstance(owner, Exchange):
            return {"publish_in": owner.publish_in, "publish_out": owner.publish_out}
        if isinstance(owner, Channel):
            return _traffic(owner, _CHANNEL_TRAFFIC)
        if isinstance(owner, Session):
            connection = owner.connection
            return {"recv_oct": connection.received_bytes, "send_oct": connection.output.sent_bytes}
        if isinstance(owner, VirtualHost):
            return _vhost_counts(owner)
        return self._totals()

    def _totals(self) -> Counts:
        current = set(self._node.vhosts.values())
        for vhost in self._counted_vhosts - current:
            self._of_deleted_vhosts.update(_vhost_counts(vhost))
        self._counted_vhosts = current
        totals = self._of_deleted_vhosts.copy()
        for vhost in current:
            totals.update(_vhost_counts(vhost))
        totals["connection_created"] = self.server.connections_opened
        totals["connection_closed"] = self.server.connections_closed
        totals["channel_created"] = self.server.channels_opened
        totals["channel_closed"] = self.server.channels_closed
        return totals

    def rates(self, owner: Counted, names: tuple[str, ...]) -> dict[str, float]:
        """Each count's change per second."""
        if isinstance(owner, Destination) and owner not in self._older:
            return dict.fromkeys(names, 0.0)
        # Anything else that has no sample was made since, with all its counts at zero.
        before, now = self._older.get(owner, {}), self.counts(owner)
        seconds = time.monotonic() - self._older_at
        return {name: (now[name] - before.get(name, 0)) / seconds for name in names}

    def stats(self, owner: Counted, names: tuple[str, ...]) -> dict[str, object]:
        """Each count as `NAME`, and its rate as `NAME_details.rate`."""
        counts = self.counts(owner)
        stats: dict[str, object] = {}
        for name, rate in self.rates(owner, names).items():
            stats[name] = counts[name]
            stats[f"{name}_details"] = {"rate": round(rate, 1) if rate else 0.0}
        return stats

    def _watch(self, destination: Destination) -> None:
        self._older[destination] = self._newer[destination] = self.counts(destination)

    async def sample(self) -> None:
        owners: list[Counted] = [self.server, *self._node.vhosts.values()]
        for session in self.server.sessions:
            owners += [session, *session.connection.channels.values()]
        owners += [owner for owner in self._newer if isinstance(owner, Destination)]
        self._older, self._older_at = self._newer, self._newer_at
        self._newer, self._newer_at = {}, time.monotonic()
        async for owner in paced(owners):
            counts = self.counts(owner)
            if isinstance(owner, Destination) and (owner.deleted or counts == self._older[owner]):
                owner.active = False
                del self._older[owner]
            else:
                self._newer[owner] = counts
