"""Reads the counters of each kind of object, under the names that RabbitMQ's API has for them."""

import contextlib
import functools
import os
import resource
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter

from leveret.broker.core.counters import Tally, Traffic
from leveret.broker.core.pacing import Pace
from leveret.broker.queues.queue import Queue, sum_depths
from leveret.broker.routing.exchange import Exchange
from leveret.broker.sessions.channel import Channel
from leveret.broker.sessions.session import Session
from leveret.broker.sessions.sessions import Sessions
from leveret.broker.state.vhost import VirtualHost

DELIVERIES = ("deliver", "deliver_no_ack", "get", "get_no_ack", "get_empty", "redeliver", "ack")
_QUEUE_TRAFFIC = (*DELIVERIES, "publish")
_CHANNEL_TRAFFIC = (*_QUEUE_TRAFFIC, "confirm", "return_unroutable", "drop_unroutable")
_VHOST_TRAFFIC = (*_CHANNEL_TRAFFIC, "publish_confirm", "routed")
_read_queue, _read_channel = attrgetter(*_QUEUE_TRAFFIC), attrgetter(*_CHANNEL_TRAFFIC)
_read_vhost = attrgetter(*_VHOST_TRAFFIC)

QUEUE_STATS = ("deliver_get", *_QUEUE_TRAFFIC)
CHANNEL_STATS = ("deliver_get", *_CHANNEL_TRAFFIC)
EXCHANGE_STATS = ("publish_in", "publish_out")
DEPTHS = ("messages", "messages_ready", "messages_unacknowledged")
OCTETS = ("recv_oct", "send_oct")
DISK_STATS = ("disk_reads", "disk_writes")
RESOURCES = ("mem_used", "disk_free", "fd_used", "sockets_used")
CHURN = (
    *("connection_created", "connection_closed", "channel_created", "channel_closed"),
    *("queue_declared", "queue_created", "queue_deleted"),
)

_SUMMED_AT_ONCE = 1024

Counts = Mapping[str, int]
# These can be read at once. A virtual host's counts, and the broker's, take a pass over the queues.
Simple = Queue | Exchange | Channel | Session
Counted = Simple | VirtualHost | Sessions

_NAMES: dict[type, tuple[str, ...]] = {
    Queue: (*QUEUE_STATS, *DEPTHS),
    Exchange: EXCHANGE_STATS,
    Channel: CHANNEL_STATS,
    Session: OCTETS,
    VirtualHost: (*CHANNEL_STATS, *OCTETS, *DEPTHS),
    Sessions: (*CHANNEL_STATS, *DISK_STATS, *CHURN, *RESOURCES, *DEPTHS),
}


def names_of(owner: Counted) -> tuple[str, ...]:
    """The names of the counts that have a rate and a history."""
    kind: type = type(owner)
    return names_of_kind(kind)


@functools.cache
def names_of_kind(kind: type) -> tuple[str, ...]:
    return next(_NAMES[base] for base in kind.__mro__ if base in _NAMES)


def values_of(owner: Simple) -> tuple[int, ...]:
    """In the order of `names_of`."""
    if isinstance(owner, Queue):
        return owner.traffic.delivered(), *_read_queue(owner.traffic), *owner.depths()
    if isinstance(owner, Exchange):
        return owner.publish_in, owner.publish_out
    if isinstance(owner, Channel):
        return owner.traffic.delivered(), *_read_channel(owner.traffic)
    return owner.octets()


def open_descriptors() -> int:
    with contextlib.suppress(OSError):
        # Linux 6.2 and later give their number as the folder's size.
        size = os.stat("/proc/self/fd").st_size if os.path.isdir("/proc/self/fd") else 0
        return size or len(os.listdir("/dev/fd")) - 1
    return max_descriptors()  # None was left for looking.


def max_descriptors() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _named(prefix: str, counts: Counts) -> dict[str, int]:
    return {f"{prefix}.{name}": count for name, count in counts.items()}


def _traffic(traffic: Traffic) -> dict[str, int]:
    counts = dict(zip(_VHOST_TRAFFIC, _read_vhost(traffic), strict=True))
    return counts | {"deliver_get": traffic.delivered()}


def _traffic_by_kind(tally: Tally) -> list[tuple[str, Traffic]]:
    """Direct replies count as coming from a volatile queue, so the publishes are there too."""
    return [("volatile", tally.traffic), *tally.deliveries.items()]


def _churn(vhost: VirtualHost) -> dict[str, int]:
    return {
        "queue_declared": vhost.queues_declared,
        "queue_created": vhost.queues_created,
        "queue_deleted": vhost.queues_deleted,
    }


def _counters(vhost: VirtualHost) -> dict[str, int]:
    """The counts that only rise."""
    tallies = vhost.router.tallies.values()
    every = [traffic for tally in tallies for _, traffic in _traffic_by_kind(tally)]
    sums = map(sum, zip((0,) * len(_VHOST_TRAFFIC), *map(_read_vhost, every), strict=True))
    counts = dict(zip(_VHOST_TRAFFIC, sums, strict=True))
    counts["deliver_get"] = sum(traffic.delivered() for traffic in every)
    return counts | _churn(vhost)


def _details(vhost: VirtualHost) -> dict[str, int]:
    """More such counts, by protocol, type of queue and reason. Only the metrics have them."""
    counts = _named("queue_dropped", vhost.router.queue_losses.dropped)
    counts |= _named("exchange_dropped", vhost.router.exchange_losses.dropped)
    counts |= _named("dead_lettered", vhost.router.queue_losses.dead_lettered)
    for protocol, tally in vhost.router.tallies.items():
        for kind, traffic in _traffic_by_kind(tally):
            counts |= _named(f"{protocol}.{kind}", _traffic(traffic))
        counts |= {f"{protocol}.size_bucket.{n}": c for n, c in enumerate(tally.sizes.buckets())}
        counts[f"{protocol}.body_bytes"] = tally.sizes.total_bytes
    for (kind, strategy), losses in vhost.policies.losses_by_strategy.items():
        deaths = losses.dropped if strategy == "disabled" else losses.dead_lettered
        counts |= _named(f"{kind}.{strategy}", deaths)
    return counts


async def _depths(pace: Pace, vhost: VirtualHost) -> dict[str, int]:
    queues = list(vhost.queues.values())
    sums = await pace.map(
        lambda first: sum_depths(queues[first : first + _SUMMED_AT_ONCE]),
        range(0, len(queues) + 1, _SUMMED_AT_ONCE),
    )
    return dict(zip(DEPTHS, map(sum, zip(*sums, strict=True)), strict=True))


class Totals:
    """Counts of whole virtual hosts, and of the broker, for which any other name gives 0.

    The broker's counters do not fall when a virtual host is deleted.
    """

    def __init__(self, connections: Sessions) -> None:
        self._connections = connections
        self._seen: set[VirtualHost] = set()
        self._of_deleted: Counter[str] = Counter()

    async def of_vhosts(self, vhosts: Iterable[VirtualHost]) -> dict[VirtualHost, Counts]:
        octets = {vhost: [vhost.received_bytes, vhost.sent_bytes] for vhost in vhosts}
        for session in self._connections.all:
            if session.operations and (sums := octets.get(session.operations.vhost)):
                received, sent = session.octets()
                sums[0] += received
                sums[1] += sent
        found: dict[VirtualHost, Counts] = {}
        pace = Pace(self._connections.node.turns)
        for vhost, sums in octets.items():
            octet_counts = dict(zip(OCTETS, sums, strict=True))
            found[vhost] = _counters(vhost) | octet_counts | await _depths(pace, vhost)
        return found

    async def of_all(self) -> tuple[Counts, dict[VirtualHost, Counts]]:
        """The broker's, and each virtual host's."""
        totals, vhosts = self._beyond_vhosts()
        by_vhost = await self.of_vhosts(vhosts)
        await Pace(self._connections.node.turns).map(totals.update, by_vhost.values())
        return totals, by_vhost

    async def of_node(self) -> Counts:
        """Only `RESOURCES` and `CHURN`, which take no pass over the queues."""
        return await self._with_each_vhost(_churn)

    async def in_detail(self) -> Counts:
        """The broker's resources and counters, for the metrics."""
        return await self._with_each_vhost(lambda vhost: _counters(vhost) | _details(vhost))

    async def _with_each_vhost(self, read: Callable[[VirtualHost], Counts]) -> Counts:
        totals, vhosts = self._beyond_vhosts()
        pace = Pace(self._connections.node.turns)
        await pace.map(lambda vhost: totals.update(read(vhost)), vhosts)
        return totals

    def _beyond_vhosts(self) -> tuple[Counter[str], set[VirtualHost]]:
        """The counts that no present virtual host has, and those virtual hosts."""
        connections, node = self._connections, self._connections.node
        current = set(node.vhosts.values())
        for vhost in self._seen - current:
            self._of_deleted.update(_counters(vhost) | _details(vhost))
        self._seen = current
        own = {
            "connection_created": connections.connections_opened,
            "connection_closed": connections.connections_closed,
            "channel_created": connections.channels_opened,
            "channel_closed": connections.channels_closed,
            "disk_reads": node.context.shared.disk_reads,
            "disk_writes": node.store.appended,
            "mem_used": node.alarms.memory_used(),
            "disk_free": node.store.free_bytes(),
            "fd_used": open_descriptors(),
            "sockets_used": len(connections.all),
        }
        return Counter({**self._of_deleted, **own}), current
