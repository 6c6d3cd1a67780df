"""What no condition touches keeps moving, and afterwards all drains and comes to rest unaided."""

import time

from tests.system.checks import balance
from tests.system.patience import lasting
from tests.system.station import backlog

MOST_TERMS = 10
IDLE_SHARE = 0.05  # Of a core. A broker that spins gets more even on a crowded machine.


def keep_moving(flows, when, meanwhile=lambda: None):
    before = {flow: flow.delivered() for flow in flows}

    def still():
        meanwhile()
        for flow in flows:
            if flow.delivered() == before[flow]:
                yield f"Progress: flow {flow.number} does not move {when}; {list(_waiting(flow))}"

    faults = lasting(still)
    # Waiting for them once more in each later step would only make a failing run slow.
    for flow in flows:
        flow.has_stalled |= flow.delivered() == before[flow]
    return faults


def _waiting(flow):
    if not flow.publisher.is_done and flow.publisher.last_number is not None:
        yield "its publisher waits"
    for site in flow.sites:
        for queue in site.call("GET", "queues", site.vhost):
            if queue["type"] == "stream":
                queue = site.call("GET", "queues", site.vhost, queue["name"])
                if not queue["consumers"]:
                    yield f"nobody reads {queue['name'][:30]!r}"
            if count := backlog(queue) + queue.get("dead_letters_on_their_way", 0):
                yield f"{count} in {queue['name'][:30]!r}"
        if flow.traffic.longest_delay_ms:
            for exchange in site.call("GET", "exchanges", site.vhost):
                if exchange.get("messages_delayed"):
                    yield f"{exchange['messages_delayed']} in {exchange['name'][:30]!r}"
    for link in flow.links:
        status = link.status()
        if status["state"] != "running" or status.get("pending"):
            facts = [status.get(key) for key in ("state", "reason", "pending")]
            yield "{} is {} ({}) with {} pending".format(link, *facts)


def drain(flows, meanwhile):
    """The flows that do not, each with what waits in it."""
    stuck = {}
    calm_looks = dict.fromkeys(flows, 0)

    def unfinished():
        meanwhile()
        # One look is many requests, and a message may move to a queue that it has just passed.
        for flow in [flow for flow in flows if calm_looks[flow] < 2]:
            stuck[flow] = list(_waiting(flow))
            calm_looks[flow] = 0 if stuck[flow] or balance.missing(flow) else calm_looks[flow] + 1
        return [flow for flow in flows if calm_looks[flow] < 2]

    lasting(unfinished, lambda: [(flow.delivered(), len(flow.traffic.messages)) for flow in flows])
    return {flow: waiting for flow, waiting in stuck.items() if waiting}


def confirm_again(nodes):
    start = time.monotonic() - 1

    def silent():
        for node in nodes:
            if node.probe.confirmed_at < start:
                yield f"Progress: {node.name} confirms nothing"

    return lasting(silent)


def come_to_rest(nodes):
    def restless():
        for node in nodes:
            if not node.is_healthy():
                yield f"Progress: an alarm on {node.name} does not clear"
            if node.is_cluster and not node.is_healthy("standby"):
                yield f"Progress: {node.name} has no standby that could take over"
            if node.is_cluster and (terms := node.terms()) > MOST_TERMS:
                yield f"Progress: {node.name} has changed its leader {terms} times"
        before, start = [node.cpu_seconds() for node in nodes], time.monotonic()
        time.sleep(1)
        for node, seconds in zip(nodes, before, strict=True):
            if (share := (node.cpu_seconds() - seconds) / (time.monotonic() - start)) > IDLE_SHARE:
                yield f"Progress: {node.name} has nothing to do, and uses {share:.0%} of a core"

    return lasting(restless)
