"""The metrics of the login back ends that call a server."""

from collections.abc import Callable

from leveret.broker.access.server import Server
from leveret.broker.management.calls import Call
from leveret.broker.management.metrics.exposition import Collected

_FIGURES: dict[str, tuple[str, Callable[[Server], float]]] = {
    "up": ("0 if its last call failed, or none has ended for 5 s", lambda each: not each.problem),
    "calls_total": ("Calls of its server", lambda each: each.calls),
    "failures_total": ("Calls that brought no usable answer", lambda each: each.failures),
    "seconds_total": ("The time that its calls have taken", lambda each: each.seconds_spent),
    "calls_waiting": ("Calls that are under way, or wait to begin", lambda each: each.under_way),
}


def collect(call: Call) -> Collected:
    collected = Collected()
    if servers := call.node.logins.chain.servers.values():
        for name, (text, read) in _FIGURES.items():
            samples = [({"backend": server.name}, read(server)) for server in servers]
            collected.add(f"leveret_login_backend_{name}", text, samples)
    return collected
