"""Writes a node's definitions in a form that RabbitMQ 3.10 and 4.x both import."""

from collections.abc import Callable, Iterator
from typing import Any

from leveret import __version__
from leveret.broker.access.passwords import ALGORITHM_PREFIX
from leveret.broker.core.settings import RABBITMQ_VERSION
from leveret.broker.operations.administration import Administration
from leveret.broker.queues.arguments import CLASSIC
from leveret.broker.queues.queue import Queue
from leveret.broker.routing.exchange import Exchange, is_passing_name
from leveret.broker.routing.resources import Binding, Resource
from leveret.broker.state.node import CLUSTER_ID, Node
from leveret.broker.state.records import SHARED
from leveret.broker.state.shovels import PURPOSE, SHOVEL
from leveret.broker.state.vhost import VirtualHost, is_built_in, kind_of
from leveret.protocol.tables import as_text, table_to_python

Object = dict[str, Any]


def export_definitions(node: Node, vhost: str | None = None) -> Object:
    """One virtual host's export has no users, and its objects do not name the host."""
    parts = export_lazily(node, vhost).items()
    return {name: list(part) if isinstance(part, Iterator) else part for name, part in parts}


def export_lazily(node: Node, vhost: str | None = None) -> Object:
    """The long sections are iterators over what exists now, to be read while the node changes."""
    document: Object = {
        "rabbit_version": RABBITMQ_VERSION,
        "rabbitmq_version": RABBITMQ_VERSION,
        "product_name": "Leveret",
        "product_version": __version__,
    }
    if vhost is not None:
        host = Administration(node).vhost(vhost)
        metadata = _vhost(host)["metadata"]
        document |= {
            "rabbitmq_definition_format": "single_virtual_host",
            "original_vhost_name": vhost,
            "explanation": f"Definitions of virtual host '{vhost}'",
            "description": host.description,
            "metadata": metadata,
            "limits": dict(host.limits),
        }
        return document | {section: list_(host) for section, list_ in _IN_VHOST.items()}
    document |= {
        "rabbitmq_definition_format": "cluster",
        "original_cluster_name": node.cluster_name,
        "explanation": f"Definitions of cluster '{node.cluster_name}'",
        **_access(node),
    }
    for section, list_ in _IN_VHOST.items():
        listed = [(host.name, list_(host)) for host in node.vhosts.values()]
        document[section] = ({"vhost": name, **item} for name, items in listed for item in items)
    return document


def _access(node: Node) -> Object:
    users = node.users.values()
    return {
        "users": [
            {
                "name": user.name,
                "password_hash": user.password_hash,
                "hashing_algorithm": ALGORITHM_PREFIX + user.algorithm,
                "tags": list(user.tags),
                "limits": dict(user.limits),
                **({"old_password": dict(user.old_password)} if user.old_password else {}),
            }
            for user in users
        ],
        "vhosts": [_vhost(host) for host in node.vhosts.values()],
        "permissions": [
            {"user": user.name, "vhost": vhost, **permission._asdict()}
            for user in users
            for vhost, permission in user.permissions.items()
        ],
        "topic_permissions": [
            {"user": user.name, "vhost": vhost, "exchange": exchange, **permission._asdict()}
            for user in users
            for (vhost, exchange), permission in user.topic_permissions.items()
        ],
        "global_parameters": [
            {"name": name, "value": value}
            for name, value in node.registry.global_parameters.items()
            if name != CLUSTER_ID  # No import takes it.
        ],
    }


def _vhost(host: VirtualHost) -> Object:
    metadata: Object = {"description": host.description, "tags": list(host.tags)}
    if host.default_queue_type:
        metadata["default_queue_type"] = host.default_queue_type
    if host.protected:
        metadata["protected_from_deletion"] = True
    return {"name": host.name, **metadata, "metadata": metadata}


def _parameters(host: VirtualHost) -> Iterator[Object]:
    for name, policy in host.policies.by_name(operator=True).items():
        yield {"component": "operator_policy", "name": name, "value": policy.exported()}
    if host.limits:
        yield {"component": "vhost-limits", "name": "limits", "value": dict(host.limits)}
    for link in host.parameters.values():
        # Without its user, an administrator's import would widen the link's rights.
        maker = {} if link.user is None else {"user": link.user}
        yield {"component": link.component, "name": link.name, "value": link.value, **maker}


def _is_private(destination: Resource) -> bool:
    """Whether it is a queue that ends with its clients or its shovel, or cannot be declared."""
    return isinstance(destination, Queue) and (
        destination.exclusive_to is not None
        or SHARED in destination.arguments
        or is_passing_name(destination.name)
        or as_text(destination.arguments.get(PURPOSE)) == SHOVEL
    )


def _policies(host: VirtualHost) -> Iterator[Object]:
    for name, policy in host.policies.by_name(operator=False).items():
        yield {"name": name, **policy.exported()}


def _queues(host: VirtualHost, queues: list[Queue]) -> Iterator[Object]:
    default = host.default_queue_type or host.context.settings.default_queue_type
    for queue in queues:
        if _is_private(queue):
            continue
        arguments = table_to_python(queue.arguments)
        if {queue.kind, default} != {CLASSIC}:
            # The importing broker may have another default.
            arguments["x-queue-type"] = queue.kind
        yield {
            "name": queue.name,
            "durable": queue.durable,
            "auto_delete": queue.auto_delete,
            "arguments": arguments,
        }


def _exchanges(exchanges: list[Exchange]) -> Iterator[Object]:
    for exchange in exchanges:
        if not is_built_in(exchange.name):
            yield {
                "name": exchange.name,
                "type": exchange.kind,
                "durable": exchange.durable,
                "auto_delete": exchange.auto_delete,
                "internal": exchange.internal,
                "arguments": table_to_python(exchange.arguments),
            }


def _bindings(bindings: list[Binding]) -> Iterator[Object]:
    for binding in bindings:
        if not _is_private(binding.destination):
            yield {
                "source": binding.source.name,
                "destination": binding.destination.name,
                "destination_type": kind_of(binding.destination),
                "routing_key": binding.key,
                "arguments": table_to_python(binding.arguments),
            }


_IN_VHOST: dict[str, Callable[[VirtualHost], Iterator[Object]]] = {
    "parameters": lambda host: iter(list(_parameters(host))),
    "policies": lambda host: iter(list(_policies(host))),
    "queues": lambda host: _queues(host, list(host.queues.values())),
    "exchanges": lambda host: _exchanges(list(host.exchanges.values())),
    "bindings": lambda host: _bindings(
        [binding for each in host.exchanges.values() for binding in each.bindings.values()]
    ),
}
