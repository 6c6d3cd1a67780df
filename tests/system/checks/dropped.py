"""What is set aside stays within its limit, and can all be put back."""

from tests.system.features.dropped import source_of
from tests.system.patience import lasting

RESCUE = "rescued"


def within_limits(nodes):
    def excess():
        for node in nodes:
            taken = node.metric("leveret_set_aside_bytes")
            if taken is None or taken > node.dropped_limit:
                yield f"Bounds: {node.name} has set aside {taken} B of {node.dropped_limit}"

    return lasting(excess)


def put_back(flow):
    """Into a queue of its own, which the flow's consumers do not read."""
    for site, row in flow.set_aside.piles():
        site.call("PUT", "queues", site.vhost, RESCUE, body={"durable": True})
        body = {"all": True, "reason": row["reason"], "destination": RESCUE}
        site.call("POST", *source_of(site, row), "put-back", body=body)
        queue = site.call("GET", "queues", site.vhost, RESCUE)
        came = queue["messages"] + sum(queue["dropped"].values())  # Some have a TTL of their own.
        if came != row["messages"] and flow.promise.counts_survived:
            yield f"Balance: flow {flow.number} put back {came} of {row}"
        site.call("DELETE", "queues", site.vhost, RESCUE)
    if left := flow.set_aside.piles():
        yield f"Balance: flow {flow.number} could not put back {left[0][1]}"
