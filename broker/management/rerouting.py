"""Where dead letters would go once an import or a plan has changed the routes.

What a dead letter could reach is built on a scratch node, as it will be, when one first comes.
"""

from collections import defaultdict

from leveret.broker.core.message import Message
from leveret.broker.core.pacing import Pace
from leveret.broker.operations.publisher import routing_keys
from leveret.broker.queues.forwarding import Forwarding
from leveret.broker.routing.resources import Resource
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


class Rerouting:
    """Use it in a `with` block, and `note` every change before asking."""

    def __init__(self, node: Node, pace: Pace) -> None:
        self._node = node
        self._pace = pace
        # By the key of a queue or an exchange: its own record and its bindings'. None is removed.
        self._changes: dict[Key, dict[Key, Definition | None]] = defaultdict(dict)
        self._changed_vhosts: set[str] = set()
        self._bound: set[Key] = set()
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
            self._changed_vhosts.add(record.vhost)

    async def routes(
        self, vhost: VirtualHost, forwarding: Forwarding, letter: Message
    ) -> VirtualHost:
        """A virtual host in which this dead letter finds the queues that it will find."""
        if vhost.name not in self._changed_vhosts:
            return vhost
        scratch = self._scratch = self._scratch or self._node.scratch()
        if vhost.name not in scratch.vhosts:
            scratch.registry.apply(vhost.record()._replace(tracing=None))
        model = scratch.vhosts[vhost.name]
        if not forwarding.exchange:
            for name in routing_keys(letter) if forwarding.key is None else [forwarding.key]:
                self._add(vhost, model, "queue", name)
        pending = [forwarding.exchange] if forwarding.exchange else []
        while pending:
            pending += await self._bind(vhost, model, pending.pop())
        return model

    def _add(self, vhost: VirtualHost, model: VirtualHost, kind: str, name: str) -> Resource | None:
        """The model's queue or exchange, or None if there will be none."""
        if found := (model.queues if kind == "queue" else model.exchanges).get(name):
            return found
        key = vhost.key(kind, name)
        record = self._changes.get(key, {}).get(key, _record_now(vhost, kind, name))
        if isinstance(record, QueueRecord):
            return model.put_queue(record._replace(owner=model.context.new_owner()))
        if isinstance(record, ExchangeRecord):
            return model.add_exchange(record._replace(owner=model.context.new_owner()))
        return None

    async def _bind(self, vhost: VirtualHost, model: VirtualHost, name: str) -> list[str]:
        """Give the model this exchange with its bindings. Returns the exchanges that it feeds."""
        key = vhost.key("exchange", name)
        if key in self._bound or self._add(vhost, model, "exchange", name) is None:
            return []
        self._bound.add(key)
        exchange, planned = model.exchanges[name], dict[Key, Definition | None]()
        if (real := vhost.exchanges.get(name)) is not None:
            if "alternate-exchange" not in real.arguments:  # A policy may have given it one.
                exchange.alternate = exchange.alternate or real.alternate
            async for binding in self._pace.over(list(real.bindings.values())):
                bound = vhost.binding_record(binding)
                planned[key_of(bound)] = bound
        onward = [exchange.alternate] if exchange.alternate else []
        async for record in self._pace.over((planned | self._changes.get(key, {})).values()):
            if isinstance(record, BindingRecord) and (
                end := self._add(vhost, model, record.destination_type, record.destination)
            ):
                model.bind(exchange, end, record)
                onward += [end.name] if record.destination_type == "exchange" else []
        return onward


def _record_now(vhost: VirtualHost, kind: str, name: str) -> Definition | None:
    if kind == "queue":
        return vhost.queue_record(vhost.queues[name]) if name in vhost.queues else None
    return vhost.exchange_record(vhost.exchanges[name]) if name in vhost.exchanges else None
