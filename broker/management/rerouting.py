"""Where dead letters would go once an import or a plan has changed the routes.

A dead-letter exchange that changes is built on a scratch node, as it will be. Only whether a letter
leaves it matters, so one queue stands for all of its destinations.
"""

from collections import defaultdict

from leveret.broker.core.pacing import Pace
from leveret.broker.operations.dead_ends import DeadEnd, dead_end_of
from leveret.broker.queues.arguments import CLASSIC
from leveret.broker.queues.forwarding import Forwarding
from leveret.broker.queues.queue import Queue
from leveret.broker.state.node import Node
from leveret.broker.state.records import (
    BindingRecord,
    Definition,
    ExchangeRecord,
    Key,
    QueueRecord,
    key_of,
)
from leveret.broker.state.vhost import VirtualHost

_ANYWHERE = "amq.anywhere"


class Rerouting:
    """Use it in a `with` block, and `note` every change before asking."""

    def __init__(self, node: Node, pace: Pace) -> None:
        self._node = node
        self._pace = pace
        # By the key of a queue or an exchange: its own record and its bindings'. None is removed.
        self._changes: dict[Key, dict[Key, Definition | None]] = defaultdict(dict)
        self._built: set[Key] = set()
        self._scratch: Node | None = None

    def __enter__(self) -> "Rerouting":
        return self

    def __exit__(self, *_: object) -> None:
        if self._scratch is not None:
            self._scratch.release()

    def note(self, record: Definition, is_removed: bool = False) -> None:
        if isinstance(record, QueueRecord | ExchangeRecord | BindingRecord):
            key = key_of(record)
            owner = ("exchange", *record[:2]) if isinstance(record, BindingRecord) else key
            self._changes[owner][key] = None if is_removed else record

    async def dead_end(
        self, vhost: VirtualHost, queue: Queue, forwarding: Forwarding
    ) -> DeadEnd | None:
        name = forwarding.exchange
        key = vhost.key("exchange", name) if name else vhost.key("queue", forwarding.key or "")
        if key not in self._changes:
            return dead_end_of(vhost, queue, forwarding)
        scratch = self._scratch = self._scratch or self._node.scratch()
        if vhost.name not in scratch.vhosts:
            scratch.registry.apply(vhost.record())
            _add_queue(scratch.vhosts[vhost.name], _ANYWHERE)
        if key not in self._built:
            self._built.add(key)
            if name:
                await self._build_exchange(scratch, vhost, key)
            elif self._changes[key][key] is not None:
                _add_queue(scratch.vhosts[vhost.name], key[2])
        return dead_end_of(scratch.vhosts[vhost.name], queue, forwarding)

    async def _build_exchange(self, scratch: Node, vhost: VirtualHost, key: Key) -> None:
        planned: dict[Key, Definition | None] = {}
        if (exchange := vhost.exchanges.get(key[2])) is not None:
            planned[key] = vhost.exchange_record(exchange)
            async for binding in self._pace.over(list(exchange.bindings.values())):
                bound = vhost.binding_record(binding)
                planned[key_of(bound)] = bound
        planned |= self._changes[key]
        own = planned.pop(key, None)
        if not isinstance(own, ExchangeRecord):
            return
        model = scratch.vhosts[vhost.name]
        if own.name not in model.exchanges:
            model.add_exchange(own._replace(owner=scratch.context.new_owner()))
        async for record in self._pace.over(planned.values()):
            if isinstance(record, BindingRecord):
                model.bind(model.exchanges[own.name], model.queues[_ANYWHERE], record)


def _add_queue(vhost: VirtualHost, name: str) -> None:
    vhost.put_queue(QueueRecord(vhost.name, name, vhost.context.new_owner(), CLASSIC, False, {}))
