"""Merges a document into a node, whole or not at all.

The import is rehearsed on a scratch node that has what the document refers to. Both runs and
nothing else happen in one turn of the loop, so the second cannot fail and lies in one batch.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

from leveret.broker.access.passwords import algorithm_in_export, is_hash
from leveret.broker.access.users import Permission, TopicPermission, User
from leveret.broker.definitions.document import SECTIONS, Item, items_of
from leveret.broker.operations.administration import Administration
from leveret.broker.operations.operations import Operations
from leveret.broker.routing.exchange import DELAYED, EXCHANGE_TYPES
from leveret.broker.state.node import Node
from leveret.broker.state.policies import UNSUPPORTED, WITHOUT_EFFECT, Policy
from leveret.broker.state.records import ExchangeRecord, QueueRecord
from leveret.broker.state.vhost import BUILT_IN_EXCHANGES, VirtualHost
from leveret.protocol.errors import AmqpError, Code, access_refused, precondition_failed
from leveret.protocol.tables import as_text, text_field

_OUTSIDE_VHOSTS = ("users", "vhosts", "permissions", "topic_permissions", "global_parameters")
# RabbitMQ's own exchanges for its log and its events.
_ABSENT_EXCHANGES = ("amq.rabbitmq.log", "amq.rabbitmq.event")

Sections = dict[str, list[Item]]


def import_definitions(
    node: Node,
    document: Any,
    vhost: str | None = None,
    user: User | None = None,
    *,
    rehearse: bool = True,
) -> list[str]:
    """Returns notes on what was left out or has no effect. With `vhost`, all goes into that one.

    `user` must be an administrator, and gets every right on the virtual hosts that are new.
    Only a caller who discards the node at an error may do without the rehearsal.
    """
    if user is not None and "administrator" not in user.tags:
        raise access_refused("only an administrator may import definitions")
    if not isinstance(document, dict):
        raise precondition_failed("definitions must be a JSON object")
    if vhost is not None:
        Administration(node).vhost(vhost)
    sections = {section: items_of(document, section) for section in SECTIONS}
    implied = algorithm_in_export(document.get("rabbitmq_version", document.get("rabbit_version")))
    sections["users"] = [
        Item({"hashing_algorithm": implied} | item.fields, item.label) for item in sections["users"]
    ]
    notes = [
        f"left out the unknown section '{name}'"
        for name, value in document.items()
        if name not in SECTIONS and isinstance(value, list) and value
    ]
    if vhost is not None:
        for section in _OUTSIDE_VHOSTS:
            if sections.pop(section):
                notes.append(f"left out '{section}', which an import into one vhost does not take")
    old_vhosts = set(node.vhosts)
    with _no_collections():
        if rehearse:
            _rehearse(node, sections, vhost)
        notes += _Import(node, vhost).run(sections)
    for name in node.vhosts.keys() - old_vhosts:
        if user is not None and name not in user.permissions:
            Administration(node).set_permission(name, user.name, Permission(".*", ".*", ".*"))
    return notes


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """The garbage collector would walk all the new objects again and again, and free none."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def _rehearse(node: Node, sections: Sections, vhost: str | None) -> None:
    scratch = node.scratch()
    try:
        for name in node.users:
            Administration(scratch).put_user(name)
        named = {
            text
            for section in ("queues", "exchanges", "bindings")
            for item in sections[section]
            for field in ("name", "source", "destination")
            if isinstance(text := item.fields.get(field), str)
        }
        for host in node.vhosts.values():
            _copy(host, scratch, named)
        _Import(scratch, vhost).run(sections)
        for host in node.vhosts.values():
            _check_queue_limit(host, scratch.vhosts[host.name])
    finally:
        scratch.release()


def _copy(host: VirtualHost, scratch: Node, named: set[str]) -> None:
    copy = Administration(scratch).put_vhost(
        host.name, default_queue_type=host.default_queue_type, limits=host.limits
    )
    owner = scratch.context.new_owner
    for name in host.queues.keys() & named:
        queue = host.queues[name]
        copy.put_queue(
            QueueRecord(host.name, name, owner(), queue.kind, False, {}, False, queue.exclusive_to)
        )
    for name in (host.exchanges.keys() & named) - BUILT_IN_EXCHANGES.keys():
        real = host.exchanges[name]
        copy.add_exchange(
            ExchangeRecord(host.name, name, owner(), real.kind, False, False, real.arguments, False)
        )


def _check_queue_limit(host: VirtualHost, rehearsed: VirtualHost) -> None:
    """The rehearsal did not count the queues that the document does not name."""
    added = sum(name not in host.queues for name in rehearsed.queues)
    if added and 0 <= (limit := rehearsed.limits.get("max-queues", -1)) < len(host.queues) + added:
        raise precondition_failed(
            f"{added} more queues would pass the queue limit ({limit}) of vhost '{host.name}'"
        )


class _Import:
    def __init__(self, node: Node, vhost: str | None) -> None:
        self._node = node
        self._admin = Administration(node)
        self._only_vhost = vhost
        self._notes: dict[str, None] = {}
        self._left_out: set[tuple[str, str, str]] = set()  # Virtual host, kind and name.
        self._policies: dict[str, list[tuple[Policy, bool]]] = {}

    def run(self, sections: Sections) -> list[str]:
        steps: dict[str, Callable[[Item], None]] = {
            "users": self._user,
            "vhosts": self._vhost,
            "permissions": self._permission,
            "topic_permissions": self._topic_permission,
            "global_parameters": self._global_parameter,
            "parameters": self._parameter,
            "policies": self._policy,
            "queues": self._queue,
            "exchanges": self._exchange,
            "bindings": self._binding,
        }
        for section, items in sections.items():
            known = SECTIONS[section].split()
            for item in items:
                with item.blamed():
                    steps[section](item)
                for field in item.fields:
                    if field not in known:
                        self._note(f"left out the unknown field '{field}' in '{section}'")
        # Last, so that the dead letters of a new limit find their exchange and its bindings.
        for vhost, policies in self._policies.items():
            for policy, operator in policies:
                self._admin.set_policy(vhost, policy, operator)
        return list(self._notes)

    def _note(self, text: str) -> None:
        self._notes[text] = None

    def _operations(self, item: Item) -> Operations:
        if self._only_vhost is None and "vhost" not in item.fields:
            raise precondition_failed(
                "'vhost' is missing; the export of one vhost must be imported into one vhost"
            )
        return Operations(self._node, self._only_vhost or item.text("vhost"), None)

    def _leave_out(self, operations: Operations, kind: str, name: str, why: str) -> None:
        self._left_out.add((operations.vhost.name, kind, name))
        self._note(f"left out {operations.subject(kind, name)}: {why}")

    def _user(self, item: Item) -> None:
        algorithm = item.optional_text("hashing_algorithm")
        password_hash = item.optional_text("password_hash")
        user = self._admin.put_user(
            item.text("name"),
            password=None if password_hash else item.optional_text("password"),
            password_hash=password_hash,
            algorithm=algorithm and algorithm.removeprefix("rabbit_password_hashing_").lower(),
            tags=item.tags(),
            limits=item.mapping("limits") or None,
        )
        if password_hash and not is_hash(password_hash, user.algorithm):
            self._note(f"user '{user.name}' cannot log in: the hash is not a {user.algorithm} one")

    def _vhost(self, item: Item) -> None:
        name = item.text("name")
        given = Item(item.fields | item.mapping("metadata"), item.label)
        queue_type = given.optional_text("default_queue_type")
        if queue_type == "stream":
            self._note(f"left out the default queue type of vhost '{name}': it is stream")
        for feature in ("tracing", "protected_from_deletion"):
            if given.fields.get(feature) is True:
                self._note(f"left out '{feature}' of vhost '{name}': Leveret does not support it")
        self._admin.put_vhost(
            name,
            description=given.optional_text("description"),
            tags=given.tags(),
            default_queue_type=None if queue_type in ("stream", "undefined", "") else queue_type,
            limits=item.mapping("limits") or None,
        )

    def _permission(self, item: Item) -> None:
        permission = Permission(*map(item.text, Permission._fields))
        self._admin.set_permission(item.text("vhost"), item.text("user"), permission)

    def _topic_permission(self, item: Item) -> None:
        permission = TopicPermission(*map(item.text, TopicPermission._fields))
        self._admin.set_topic_permission(
            item.text("vhost"), item.text("user"), item.text("exchange"), permission
        )

    def _global_parameter(self, item: Item) -> None:
        if "value" not in item.fields:
            raise precondition_failed("'value' is missing")
        # That one identifies the broker that made the export.
        if item.text("name") != "internal_cluster_id":
            self._admin.set_global_parameter(item.text("name"), item.fields["value"])

    def _parameter(self, item: Item) -> None:
        operations, component = self._operations(item), item.text("component")
        if component == "vhost-limits":
            self._admin.put_vhost(operations.vhost.name, limits=item.mapping("value"))
        elif component == "operator_policy":
            value = Item(item.mapping("value"), item.label)
            self._add_policy(operations, item.text("name"), value, operator=True)
        else:
            why = "Leveret does not support it"
            self._leave_out(operations, f"{component} parameter", item.text("name"), why)

    def _policy(self, item: Item) -> None:
        self._add_policy(self._operations(item), item.text("name"), item, operator=False)

    def _add_policy(self, operations: Operations, name: str, item: Item, operator: bool) -> None:
        kind = "operator policy" if operator else "policy"
        policy = Policy(
            name,
            item.text("pattern"),
            item.text("apply-to", "all"),
            item.integer("priority", 0),
            item.mapping("definition"),
        )
        if missing := [key for key in policy.definition if key in UNSUPPORTED]:
            why = f"Leveret does not support {', '.join(missing)}"
            self._leave_out(operations, kind, name, why)
            return
        policy.check(operator)
        if idle := [key for key in policy.definition if key in WITHOUT_EFFECT]:
            self._note(f"no effect in {operations.subject(kind, name)}: {', '.join(idle)}")
        changes = self._policies.setdefault(operations.vhost.name, [])
        changes.append((policy, operator))

    def _queue(self, item: Item) -> None:
        operations, name, arguments = self._operations(item), item.text("name"), item.arguments()
        listed = item.text("type", "").removeprefix("rabbit_").removesuffix("_queue")
        kind = as_text(arguments.get("x-queue-type")) or listed
        if not name:
            raise precondition_failed("'name' must not be empty")
        if kind in ("stream", "rabbit_mqtt_qos0_queue", "mqtt_qos0"):
            self._leave_out(operations, "queue", name, f"Leveret does not support {kind} queues")
        elif name.startswith("amq."):
            self._leave_out(operations, "queue", name, "names that begin with 'amq.' are reserved")
        else:
            if listed:
                arguments.setdefault("x-queue-type", text_field(listed))
            durable, auto_delete = item.flag("durable", True), item.flag("auto_delete", False)
            self._declare(
                name in operations.vhost.queues,
                lambda: operations.declare_queue(name, durable, False, auto_delete, arguments),
            )

    def _exchange(self, item: Item) -> None:
        operations, name, arguments = self._operations(item), item.text("name"), item.arguments()
        if name in BUILT_IN_EXCHANGES:
            return
        kind = item.text("type")
        routes_as = (kind == DELAYED and as_text(arguments.get("x-delayed-type"))) or kind
        if routes_as.startswith("x-") and routes_as not in EXCHANGE_TYPES:
            why = f"Leveret does not support the type {routes_as}"
            self._leave_out(operations, "exchange", name, why)
        elif name.startswith("amq."):
            why = "names that begin with 'amq.' are reserved"
            self._leave_out(operations, "exchange", name, why)
        else:
            durable = item.flag("durable", True)
            auto_delete, internal = item.flag("auto_delete", False), item.flag("internal", False)
            self._declare(
                name in operations.vhost.exchanges,
                lambda: operations.declare_exchange(
                    name, kind, durable, auto_delete, internal, arguments
                ),
            )

    def _declare(self, exists: bool, declare: Callable[[], object]) -> None:
        """What exists stays as it is, as in RabbitMQ."""
        try:
            declare()
        except AmqpError as error:
            if not exists or error.code not in (Code.PRECONDITION_FAILED, Code.RESOURCE_LOCKED):
                raise
            self._note(f"kept what exists: {error.reason}")

    def _binding(self, item: Item) -> None:
        operations = self._operations(item)
        source, destination = item.text("source"), item.text("destination")
        kind, key = item.text("destination_type"), item.text("routing_key", "")
        if kind not in ("queue", "exchange"):
            raise precondition_failed("'destination_type' must be queue or exchange")
        vhost = operations.vhost
        ends = {(vhost.name, "exchange", source), (vhost.name, kind, destination)}
        absent = destination not in (vhost.queues if kind == "queue" else vhost.exchanges)
        lost_end = source in _ABSENT_EXCHANGES or not ends.isdisjoint(self._left_out)
        if lost_end and (absent or source not in vhost.exchanges):
            self._note(
                f"left out the binding of {operations.subject(kind, destination)} "
                f"to exchange '{source}' with key '{key}': one of its ends is left out"
            )
        elif source:  # Every queue is bound to the default exchange already.
            for name in (source, destination) if kind == "exchange" else (source,):
                if name not in vhost.exchanges:
                    raise precondition_failed(
                        f"no {operations.subject('exchange', name)}; if it is internal, export "
                        "through RabbitMQ's HTTP API, as rabbitmqctl leaves those out"
                    )
            operations.bind(source, kind, destination, key, item.arguments())
