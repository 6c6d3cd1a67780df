"""A virtual host: its queues, exchanges and bindings, and what follows when one is added or ends.

Nothing here checks a request; `Operations` does. What ends is also taken out of the catalog.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice

from leveret.broker.core.context import Context
from leveret.broker.core.counters import DELETED, Losses, Sizes, Traffic
from leveret.broker.core.turns import Waiters
from leveret.broker.lanes.deduplication import SeenIds
from leveret.broker.queues.delays import Delays
from leveret.broker.queues.outbox import Outbox
from leveret.broker.queues.queue import Queue
from leveret.broker.queues.types import queue_class
from leveret.broker.routing.exchange import DEDUPLICATING, DELAYED, Exchange
from leveret.broker.routing.resources import Binding, Resource
from leveret.broker.routing.router import EVENT, Router
from leveret.broker.state.catalog import Catalog
from leveret.broker.state.events import EVENT_EXCHANGE, INTERNAL_USER, Arguments, Events, Facts
from leveret.broker.state.firehose import TRACE_EXCHANGE, Firehose
from leveret.broker.state.link_changes import LinkChanges
from leveret.broker.state.notices import Notices
from leveret.broker.state.policies import (
    Policy,
    best_match,
    effective_arguments,
    effective_definition,
)
from leveret.broker.state.records import (
    BindingRecord,
    ExchangeRecord,
    Key,
    ParameterRecord,
    QueueRecord,
    key_of,
)
from leveret.broker.state.shovels import PURPOSE, SHOVEL
from leveret.protocol.tables import Table, as_bool, as_text

BUILT_IN_EXCHANGES = {
    "": "direct",
    "amq.direct": "direct",
    "amq.fanout": "fanout",
    "amq.headers": "headers",
    "amq.match": "headers",
    TRACE_EXCHANGE: "topic",
    "amq.topic": "topic",
}
_POLICY_UNITS = 40
_DELETED_AT_ONCE = 200


def is_built_in(exchange: str) -> bool:
    return exchange in BUILT_IN_EXCHANGES or exchange == EVENT_EXCHANGE


def kind_of(destination: Resource) -> str:
    return "queue" if isinstance(destination, Queue) else "exchange"


def deduplicates(kind: str, arguments: Table) -> bool:
    return kind == DEDUPLICATING or as_bool(arguments.get("x-message-deduplication")) is True


def _is_federable(target: Queue | Exchange) -> bool:
    """What a link has made is not, nor is a stream, or a queue whose name no upstream takes."""
    if isinstance(target, Exchange):
        return not target.internal
    is_plain = not target.is_replayable() and PURPOSE not in target.arguments
    return is_plain and not target.name.startswith("amq.")


def queue_facts(vhost: str, name: str, kind: str) -> Facts:
    return {"name": name, "vhost": vhost, "type": f"rabbit_{kind}_queue"}


def binding_facts(record: BindingRecord) -> Facts:
    return {
        "vhost": record.vhost,
        "source_name": record.source,
        "source_kind": "exchange",
        "destination_name": record.destination,
        "destination_kind": record.destination_type,
        "routing_key": record.routing_key,
        "arguments": Arguments(record.arguments),
    }


def parameter_facts(vhost: str, component: str, name: str) -> Facts:
    """Without the value, which may hold a password."""
    return {"vhost": vhost, "component": component, "name": name}


def policy_facts(policy: Policy) -> Facts:
    return {
        "pattern": policy.pattern,
        "apply-to": policy.apply_to,
        "priority": policy.priority,
        "definition": policy.definition,
    }


class VirtualHost:
    def __init__(
        self,
        name: str,
        context: Context,
        catalog: Catalog,
        link_changes: LinkChanges,
        events: Events,
    ) -> None:
        self.name = name
        self.context = context
        self.events = events
        self.description = ""
        self.tags: list[str] = []
        self.default_queue_type: str | None = None
        self.limits: dict[str, int] = {}
        self.policies: dict[str, Policy] = {}
        self.operator_policies: dict[str, Policy] = {}
        self.parameters: dict[tuple[str, str], ParameterRecord] = {}  # By component and name.
        self.federated: dict[Resource, Policy] = {}  # Those whose policy names upstreams.
        # They are told of each binding that an exchange gains, with True, or loses.
        self.binding_watchers: dict[Exchange, list[Callable[[Binding, bool], None]]] = {}
        self.router = Router(context, name)
        self.exchanges = self.router.exchanges
        self.queues: dict[str, Queue] = {}
        self.exclusive_queues: dict[object, dict[Queue, None]] = {}  # By their connection.
        self.connections = 0
        self.blocked = False  # A test has blocked its publishers, as a memory alarm would.
        self.traffic = Traffic()
        self.sizes = Sizes()
        self.received_bytes = self.sent_bytes = 0  # By connections that have closed.
        # Of its queues, by their type and their dead-letter strategy.
        self.losses_by_terms: dict[tuple[str, str], Losses] = {}
        self.queues_declared = self.queues_created = self.queues_deleted = 0
        self._catalog = catalog
        self._link_changes = link_changes
        # By owner, those of deleted queues that may still have dead letters on their way.
        self._orphans: dict[int, Outbox] = {}
        self._policies_changed = False
        self._unapplied: list[Queue | Exchange] = []  # The policies have changed for these.
        self.on_policies_applied = Waiters(context.turns)
        self.policies_changed_by = ""
        self._announced_policies: dict[Queue, Policy] = {}  # Only while events are on.
        for exchange, kind in BUILT_IN_EXCHANGES.items():
            self._add_built_in(exchange, kind, exchange == TRACE_EXCHANGE)
        self.firehose = Firehose(context, self.router)
        settings = context.settings
        home = settings.event_exchange_vhost or settings.default_vhost
        if settings.event_exchange and name == home:
            added = self._add_built_in(EVENT_EXCHANGE, "topic", True)
            events.notices = Notices(context, self.router, added, EVENT)

    def _add_built_in(self, name: str, kind: str, internal: bool) -> Exchange:
        exchange = self.add_exchange(ExchangeRecord(self.name, name, 0, kind, False, internal, {}))
        exchange.declared_by = INTERNAL_USER
        return exchange

    def key(self, kind: str, name: str) -> Key:
        return kind, self.name, name

    def queue_record(self, queue: Queue) -> QueueRecord:
        flags = queue.auto_delete, queue.arguments, queue.declared_durable, queue.exclusive_to
        return QueueRecord(self.name, queue.name, queue.owner, queue.kind, *flags)

    def exchange_record(self, exchange: Exchange) -> ExchangeRecord:
        flags = exchange.auto_delete, exchange.internal, exchange.arguments, exchange.durable
        return ExchangeRecord(self.name, exchange.name, exchange.owner, exchange.kind, *flags)

    def binding_record(self, binding: Binding) -> BindingRecord:
        source, destination = binding.source, binding.destination
        kind = kind_of(destination)
        return BindingRecord(
            self.name, source.name, kind, destination.name, binding.key, binding.arguments
        )

    def put_queue(self, record: QueueRecord) -> Queue:
        """Add it, or change its arguments."""
        queue = self.queues.get(record.name)
        if queue is None:
            queue = self.queues[record.name] = queue_class(record.type)(
                self.context,
                self.router,
                self.delete_queue,
                record.name,
                record.owner,
                record.durable,
                record.auto_delete,
                record.exclusive_to,
                record.arguments,
            )
            self.router.set_name(record.name, queue)
            if record.exclusive_to is not None:
                self.exclusive_queues.setdefault(record.exclusive_to, {})[queue] = None
        queue.arguments = record.arguments
        self.apply_policies(queue)
        return queue

    def delete_queue(self, queue: Queue, who: str = "") -> int:
        """Returns how many messages were waiting. `who` is the user whom the events name."""
        del self.queues[queue.name]
        self.router.set_name(queue.name, None)
        self.exclusive_queues.get(queue.exclusive_to, {}).pop(queue, None)
        self._catalog.delete(self.key("queue", queue.name))
        self._federate(queue, None)
        self.queues_deleted += 1
        count = queue.destroy()
        queue.activate(self.context)
        self.unbind(list(queue.inbound), who)
        self._announced_policies.pop(queue, None)
        self.events.emit("queue.deleted", who, queue_facts(self.name, queue.name, queue.kind))
        if (outbox := queue.removals.outbox) and outbox.on_its_way.count:
            self._orphans[queue.owner] = outbox
            self._forget_orphan(queue.owner)
        return count

    def _forget_orphan(self, owner: int) -> None:
        """Drop a deleted queue's outbox as soon as it has sent all its dead letters."""
        outbox = self._orphans[owner]
        if outbox.on_its_way.count:
            outbox.on_progress.add(partial(self._forget_orphan, owner))
        else:
            del self._orphans[owner]

    def outbox_of(self, name: str, owner: int) -> Outbox:
        """The outbox for a handover that a start has found, whose queue may have been deleted."""
        if name in self.queues and self.queues[name].owner == owner:
            return self.queues[name].removals.open_outbox()
        if owner not in self._orphans:
            gone = Resource(name, True, self.router.queue_losses)
            gone.deleted = True
            self._orphans[owner] = Outbox(self.context, self.router, gone, owner)
        return self._orphans[owner]

    def drop_exclusive_queues(self, connection: object) -> None:
        for queue in self.exclusive_queues.pop(connection, {}):
            self.delete_queue(queue)

    def add_exchange(self, record: ExchangeRecord) -> Exchange:
        exchange = Exchange(
            record.name,
            record.type,
            record.durable,
            record.auto_delete,
            record.internal,
            record.arguments,
            record.owner,
            self.router.exchange_losses,
        )
        if exchange.kind == DELAYED:
            exchange.delays = Delays(self.context, self.router, exchange)
        if deduplicates(exchange.kind, exchange.arguments):
            exchange.seen = SeenIds(
                self.context, exchange.owner, exchange.durable, exchange.arguments
            )
        self.exchanges[exchange.name] = exchange
        self.apply_policies(exchange)
        return exchange

    def delete_exchange(self, exchange: Exchange, who: str = "") -> None:
        self.unbind(self._remove_exchange(exchange, who), who)

    def _remove_exchange(self, exchange: Exchange, who: str) -> list[Binding]:
        """Returns the bindings that must go with it."""
        exchange.deleted = True
        exchange.activate(self.context)
        exchange.inlet.close(self.context.flows)
        del self.exchanges[exchange.name]
        self._federate(exchange, None)
        self._catalog.delete(self.key("exchange", exchange.name))
        if isinstance(exchange.delays, Delays):
            exchange.delays.deleted = True
            exchange.delays.drop_all(DELETED)
        if exchange.seen is not None:
            exchange.seen.clear()
        self.events.emit("exchange.deleted", who, {"name": exchange.name, "vhost": self.name})
        return [*exchange.bindings.values(), *exchange.inbound]

    def bind(self, source: Exchange, destination: Resource, record: BindingRecord) -> bool:
        """Returns whether the binding is new and durable."""
        binding = Binding(source, destination, record.routing_key, record.arguments)
        if is_new := source.bind(binding):
            for watcher in self.binding_watchers.get(source, ()):
                watcher(binding, True)
        return is_new and source.durable and destination.durable

    def unbind(self, bindings: list[Binding], who: str = "") -> None:
        """An auto-delete exchange ends with its last binding, and so may a chain of them."""
        while bindings:
            binding = bindings.pop()
            source = binding.source
            assert isinstance(source, Exchange)
            if binding in binding.destination.inbound:
                source.unbind(binding)
                for watcher in self.binding_watchers.get(source, ()):
                    watcher(binding, False)
                record = self.binding_record(binding)
                self._catalog.delete(key_of(record))
                if self.events.are_on:
                    self.events.emit("binding.deleted", who, binding_facts(record))
                ends = source.auto_delete and not source.bindings and not source.deleted
                if ends and not self.context.stopping:
                    bindings += self._remove_exchange(source, "")

    def put_parameter(self, record: ParameterRecord) -> None:
        self.parameters[record.component, record.name] = record
        self._parameter_changed(record)

    def delete_parameter(self, component: str, name: str, who: str = "") -> None:
        record = self.parameters.pop((component, name))
        self._catalog.delete(key_of(record))
        self._parameter_changed(record)
        self.events.emit("parameter.cleared", who, parameter_facts(self.name, component, name))

    def _parameter_changed(self, record: ParameterRecord) -> None:
        self._link_changes.note(self.name, record.name if record.component == SHOVEL else None)

    def _federate(self, target: Queue | Exchange, policy: Policy | None) -> None:
        if policy is not None and policy.federates() and _is_federable(target):
            if self.federated.get(target) != policy:
                self.federated[target] = policy
                self._link_changes.note(self.name, target)
        elif self.federated.pop(target, None) is not None:
            self._link_changes.note(self.name, target)

    def put_policy(self, policy: Policy, operator: bool) -> None:
        (self.operator_policies if operator else self.policies)[policy.name] = policy
        self.policies_changed()

    def policies_changed(self) -> None:
        """They are applied after this step, all together, and over several turns if need be."""
        if not self.is_applying_policies():
            self.context.turns.defer(self._apply_some_policies)
        self._policies_changed = True

    def is_applying_policies(self) -> bool:
        return self._policies_changed or bool(self._unapplied)

    def _apply_some_policies(self) -> None:
        turns = self.context.turns
        if self._policies_changed:
            self._policies_changed = False
            self._unapplied = [*self.queues.values(), *self.exchanges.values()]
        units = _POLICY_UNITS + 4 * (len(self.policies) + len(self.operator_policies))
        while self._unapplied and not turns.is_spent():
            turns.spent += units
            if not (target := self._unapplied.pop()).deleted:
                self.apply_policies(target, True)
        self.context.changed()
        if self._unapplied:
            turns.soon(self._apply_some_policies)
        else:
            self.on_policies_applied.wake()

    def policies_of(self, target: Queue | Exchange) -> tuple[Policy | None, Policy | None]:
        """The policy and the operator policy that apply."""
        if not target.name:
            return None, None
        kind = target.kind if isinstance(target, Queue) else "exchange"
        return (
            best_match(self.policies.values(), target.name, kind),
            best_match(self.operator_policies.values(), target.name, kind),
        )

    def apply_policies(self, target: Queue | Exchange, is_change: bool = False) -> None:
        arguments = target.arguments
        policy = None
        if self.policies or self.operator_policies:
            policy, operators = self.policies_of(target)
            definition = effective_definition(policy, operators)
            kind = target.kind if isinstance(target, Queue) else "exchange"
            arguments = effective_arguments(arguments, definition, kind)
        self._federate(target, policy)
        if isinstance(target, Queue):
            target.apply(arguments)
            target.losses.totals = self._losses_of(target)
            if self.events.are_on:
                self._announce_policy(target, is_change)
        else:
            target.alternate = as_text(arguments.get("alternate-exchange"))

    def _announce_policy(self, queue: Queue, is_change: bool) -> None:
        """Without `is_change` the queue is new or restored, so its policy is only noted."""
        own, operators = self.policies_of(queue)
        policy, old = own or operators, self._announced_policies.pop(queue, None)
        if policy is not None:
            self._announced_policies[queue] = policy
        if policy != old and is_change:
            facts = queue_facts(self.name, queue.name, queue.kind)
            facts |= {} if policy is None else policy_facts(policy)
            key = "queue.policy.cleared" if policy is None else "queue.policy.updated"
            self.events.emit(key, self.policies_changed_by, facts)

    def _losses_of(self, queue: Queue) -> Losses:
        terms = queue.rules.dead_letters
        strategy = "at_least_once" if terms and terms.at_least_once else "at_most_once"
        key = queue.kind, strategy if terms else "disabled"
        if key not in self.losses_by_terms:
            self.losses_by_terms[key] = Losses(self.router.queue_losses)
        return self.losses_by_terms[key]

    def thin_out(self) -> Iterator[None]:
        """Delete in steps, until what is left is little enough for `clear` to take in one turn.

        The first of each kind are left, and the built-in exchanges are among those.
        """
        bindings = chain.from_iterable(
            [list(exchange.bindings.values()) for exchange in self.exchanges.values()]
        )
        for binding in islice(bindings, _DELETED_AT_ONCE, None):
            self.unbind([binding])
            yield None
        for queue in list(self.queues.values())[_DELETED_AT_ONCE:]:
            if not queue.deleted:
                self.delete_queue(queue)
            yield None
        for exchange in list(self.exchanges.values())[_DELETED_AT_ONCE:]:
            if not exchange.deleted:
                self.delete_exchange(exchange)
            yield None

    def clear(self) -> None:
        """Delete every parameter, queue, binding and exchange that is not built in."""
        self.firehose.switch(False)
        for component, name in list(self.parameters):
            self.delete_parameter(component, name)
        for queue in list(self.queues.values()):
            self.delete_queue(queue)
        for outbox in self._orphans.values():
            outbox.drop_all(DELETED)
        for exchange in list(self.exchanges.values()):
            if is_built_in(exchange.name):
                self.unbind(list(exchange.bindings.values()))
            elif not exchange.deleted:
                self.delete_exchange(exchange)
