"""The metrics of a cluster's nodes."""

from collections.abc import Callable

from leveret.broker.management.metrics.exposition import Collected
from leveret.broker.management.running import Standing

_GAUGES: dict[str, tuple[str, Callable[[Standing], float | None]]] = {
    "up": ("1 if the node is running", lambda each: each.running),
    "leader": ("1 if the node leads, and 0 if it stands by", lambda each: each.role == "leader"),
    "lag_seconds": ("How old the node's copy is", lambda each: each.lag_seconds),
    "lag_bytes": ("How much the node has still to fetch", lambda each: each.lag_bytes),
    "problem": (
        "1 if a standby cannot copy, relay to the leader, or lead if it must",
        lambda each: bool(each.problem),
    ),
}


def collect(standings: list[Standing]) -> Collected:
    found = Collected()
    for suffix, (text, measure) in _GAUGES.items():
        values = [({"node": each.name}, measure(each)) for each in standings]
        samples = [(labels, value) for labels, value in values if value is not None]
        found.add(f"leveret_cluster_node_{suffix}", text, samples)
    return found
