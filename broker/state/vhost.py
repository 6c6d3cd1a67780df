"""A virtual host: its queues, exchanges and bindings, and what follows when one is added or ends.

Nothing here checks a request; `Operations` does. Every change is also made in the catalog.
"""

from collections import deque
from typing import NamedTuple

from leveret.broker.core.commons import Commons
from leveret.broker.core.traffic import Sizes, Traffic
from leveret.broker.lanes.deduplication import SeenIds
from leveret.broker.queues.arguments import CLASSIC, QUORUM
from leveret.broker.queues.dead_letters import DeadLetters
from leveret.broker.queues.delays import Delays
from leveret.broker.queues.queue import Queue
from leveret.broker.queues.rules import Rules
from leveret.broker.routing.destinations import Binding, Destination
from leveret.broker.routing.exchange import DEDUPLICATING, DELAYED, Exchange
from leveret.broker.routing.router import Router
from leveret.broker.state.catalog import Catalog, Key
from leveret.broker.state.policies import (
    Policy,
    best_match,
    effective_arguments,
    effective_definition,
)
from leveret.protocol.tables import Table, as_bool, as_text, encode_table

BUILT_IN_EXCHANGES = {
    "": "direct",
    "amq.direct": "direct",
    "amq.fanout": "fanout",
    "amq.headers": "headers",
    "amq.match": "headers",
    "amq.rabbitmq.trace": "topic",
    "amq.topic": "topic",
}
RECENT_UNROUTABLE = 100


class Unroutable(NamedTuple):
    """A publish that reached no queue. Its body is not kept."""

    at: int
    address: bytes
    header: bytes
    size: int
    returned: bool
    user: str


def kind_of(destination: Destination) -> str:
    return "queue" if isinstance(destination, Queue) else "exchange"


def type_of(queue: Queue) -> str:
    return QUORUM if queue.quorum else CLASSIC


def deduplicates(kind: str, arguments: Table) -> bool:
    return kind == DEDUPLICATING or as_bool(arguments.get("x-message-deduplication")) is True


class VirtualHost:
    def __init__(self, name: str, commons: Commons, catalog: Catalog) -> None:
        self.name = name
        self.commons = commons
        self.description = ""
        self.tags: list[str] = []
        self.default_queue_type: str | None = None
        self.limits: dict[str, int] = {}
        self.policies: dict[str, Policy] = {}
        self.operator_policies: dict[str, Policy] = {}
        self.router = Router(commons)
        self.dead_letters = DeadLetters(commons, self.router)
        self.exchanges = self.router.exchanges
        self.queues: dict[str, Queue] = {}
        self.exclusive_queues: dict[object, dict[Queue, None]] = {}  # By their connection.
        self.connections = 0
        self.traffic = Traffic()
        self.sizes = Sizes()
        self.unroutable: deque[Unroutable] = deque(maxlen=RECENT_UNROUTABLE)
        self.queues_declared = self.queues_created = self.queues_deleted = 0
        self._catalog = catalog
        for exchange, kind in BUILT_IN_EXCHANGES.items():
            internal = exchange == "amq.rabbitmq.trace"
            self.exchanges[exchange] = Exchange(exchange, kind, True, False, internal, {}, 0)

    def key(self, kind: str, name: str) -> Key:
        return kind, self.name, name

    def binding_key(self, binding: Binding) -> Key:
        return (
            "binding",
            self.name,
            binding.source.name,
            kind_of(binding.destination),
            binding.destination.name,
            binding.key,
            binding.packed_arguments.hex(),
        )

    def add_queue(
        self,
        name: str,
        quorum: bool,
        durable: bool,
        auto_delete: bool,
        exclusive_to: object,
        arguments: Table,
        owner: int,
    ) -> Queue:
        queue = Queue(
            self.commons,
            self.dead_letters,
            self.delete_queue,
            name,
            owner,
            quorum,
            durable,
            auto_delete,
            exclusive_to,
            arguments,
        )
        self.queues[name] = self.router.by_name[name] = queue
        if exclusive_to is not None:
            self.exclusive_queues.setdefault(exclusive_to, {})[queue] = None
        self.apply_policies(queue)
        return queue

    def save_queue(self, queue: Queue) -> None:
        if queue.durable:
            value = {
                "owner": queue.owner,
                "type": type_of(queue),
                "auto_delete": queue.auto_delete,
                "arguments": encode_table(queue.arguments).hex(),
            }
            self._catalog.put(self.key("queue", queue.name), value)

    def delete_queue(self, queue: Queue) -> int:
        """Returns how many messages were waiting."""
        del self.queues[queue.name]
        self.router.by_name.pop(queue.name, None)
        self.exclusive_queues.get(queue.exclusive_to, {}).pop(queue, None)
        self._catalog.delete(self.key("queue", queue.name))
        self.queues_deleted += 1
        count = queue.destroy()
        self.unbind(list(queue.inbound))
        return count

    def drop_exclusive_queues(self, connection: object) -> None:
        for queue in self.exclusive_queues.pop(connection, {}):
            self.delete_queue(queue)

    def add_exchange(self, exchange: Exchange) -> None:
        if exchange.kind == DELAYED:
            exchange.delays = Delays(self.commons, self.router, self.dead_letters, exchange)
        if deduplicates(exchange.kind, exchange.arguments):
            exchange.seen = SeenIds(
                self.commons, exchange.owner, exchange.durable, exchange.arguments
            )
        self.exchanges[exchange.name] = exchange
        self.apply_policies(exchange)

    def save_exchange(self, exchange: Exchange) -> None:
        if exchange.durable:
            value = {
                "owner": exchange.owner,
                "type": exchange.kind,
                "auto_delete": exchange.auto_delete,
                "internal": exchange.internal,
                "arguments": encode_table(exchange.arguments).hex(),
            }
            self._catalog.put(self.key("exchange", exchange.name), value)

    def delete_exchange(self, exchange: Exchange) -> None:
        self.unbind(self._remove_exchange(exchange))

    def _remove_exchange(self, exchange: Exchange) -> list[Binding]:
        """Returns the bindings that must go with it."""
        exchange.deleted = True
        del self.exchanges[exchange.name]
        self._catalog.delete(self.key("exchange", exchange.name))
        if isinstance(exchange.delays, Delays):
            exchange.delays.destroy()
        if exchange.seen is not None:
            exchange.seen.clear()
        return [*exchange.bindings.values(), *exchange.inbound]

    def bind(self, source: Exchange, binding: Binding) -> None:
        key = self.binding_key(binding)
        durable = source.durable and binding.destination.durable
        if source.bind(binding) and durable and key not in self._catalog:
            self._catalog.put(key, {})
        self.commons.epoch += 1

    def unbind(self, bindings: list[Binding]) -> None:
        """An auto-delete exchange ends with its last binding, and so may a chain of them."""
        while bindings:
            binding = bindings.pop()
            source = binding.source
            assert isinstance(source, Exchange)
            if binding in binding.destination.inbound:
                source.unbind(binding)
                self._catalog.delete(self.binding_key(binding))
                ends = source.auto_delete and not source.bindings and not source.deleted
                if ends and not self.commons.stopping:
                    bindings += self._remove_exchange(source)
        self.commons.epoch += 1

    def policies_of(self, target: Queue | Exchange) -> tuple[Policy | None, Policy | None]:
        """The policy and the operator policy that apply."""
        if not target.name:
            return None, None
        kind = type_of(target) if isinstance(target, Queue) else "exchange"
        return (
            best_match(self.policies.values(), target.name, kind),
            best_match(self.operator_policies.values(), target.name, kind),
        )

    def apply_policies(self, target: Queue | Exchange) -> None:
        arguments = target.arguments
        if self.policies or self.operator_policies:
            definition = effective_definition(*self.policies_of(target))
            quorum = isinstance(target, Queue) and target.quorum
            arguments = effective_arguments(arguments, definition, quorum)
        if isinstance(target, Queue):
            target.apply(Rules(arguments, target.quorum, self.commons.settings.consumer_timeout_ms))
        else:
            target.alternate = as_text(arguments.get("alternate-exchange"))
        self.commons.epoch += 1

    def apply_all_policies(self) -> None:
        for queue in self.queues.values():
            self.apply_policies(queue)
        for exchange in self.exchanges.values():
            self.apply_policies(exchange)

    def clear(self) -> None:
        """Delete every queue, binding and exchange that is not built in."""
        for queue in list(self.queues.values()):
            queue.purge()  # Or it would first read its excess, for dead letters that go nowhere.
            self.delete_queue(queue)
        for exchange in list(self.exchanges.values()):
            if exchange.name in BUILT_IN_EXCHANGES:
                self.unbind(list(exchange.bindings.values()))
            elif not exchange.deleted:
                self.delete_exchange(exchange)
