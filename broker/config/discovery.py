"""RabbitMQ's peer discovery, whose keys are harmless only if they leave this node on its own.

Leveret does not act on them. Were they meant to make a cluster, each node would serve alone, and
clients that share a queue would never meet.
"""

import re
import socket
from collections.abc import Iterable, Iterator

from leveret.broker.config.assignments import Assignment, ConfigError

_BACKEND = "cluster_formation.peer_discovery_backend"
_SIZE = "cluster_formation.target_cluster_size_hint"
_NAME_NODES = re.compile(
    r"cluster_nodes\..*|cluster_formation\.(classic_config\.nodes\..*|\w*k8s\.seed_node)"
)
_FIRST_ORDINAL = re.compile(r"cluster_formation\.\w*k8s\.ordinal_start")


def refusals_of_peers(given: Iterable[Assignment], node_name: str | None) -> Iterator[ConfigError]:
    """`node_name` is the one that RabbitMQ would have had, if that is set."""
    by_key = {each.key: each for each in given}
    if "cluster.url" in by_key:  # The nodes find each other in their database.
        return
    own = _short(node_name or socket.gethostname())
    for each in by_key.values():
        names_node = "@" in each.text and _NAME_NODES.fullmatch(each.key)
        if names_node and _short(each.text) not in (own, "rabbit@localhost"):
            yield _refusal(each, "names another node")
    if size := by_key.get(_SIZE):
        if size.text != "1":
            yield _refusal(size, "asks for more nodes than one")
    elif (backend := by_key.get(_BACKEND)) and not backend.text.endswith("classic_config"):
        first = next((e.text for e in by_key.values() if _FIRST_ORDINAL.fullmatch(e.key)), "0")
        # The first pod of a StatefulSet joins nobody. Any further pod refuses to start.
        if not (backend.text.endswith(("k8s", "kubernetes")) and own.endswith(f"-{first}")):
            yield _refusal(backend, f"looks for other nodes, unless {_SIZE} = 1")


def _short(node: str) -> str:
    name, _, host = node.rpartition("@")
    return f"{name or 'rabbit'}@{host.partition('.')[0]}"


def _refusal(assignment: Assignment, why: str) -> ConfigError:
    return assignment.error(
        f"{assignment.key} {why}, which is for RabbitMQ's clustering; see cluster.url"
    )
