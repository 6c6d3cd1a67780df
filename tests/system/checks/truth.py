"""A link, a queue or a broker that has kept messages waiting ten seconds says so, and why."""

import re
import time

from tests.system.patience import lasting

WAIT_SECONDS = 10
GRACE_SECONDS = 15  # For a broker that gets little of a busy machine.
QUEUE_LOOK_SECONDS = 2
STUCK = ("blocked", "terminated", "error")
MEANT_TO_WAIT = ("expiring", "retrying")


class LinkWatch:
    """It knows nothing of the conditions, so it also sees the stalls that nobody foresaw."""

    def __init__(self, links):
        self._links = links
        self._stalls = {}  # A waiting link's count of forwarded messages, and since when.
        self._last_told = {}
        self._faults = {}

    def faults(self):
        return list(self._faults.values())

    def look(self):
        """Returns whether some link has stalled, and still has time to say so."""
        return any([self._is_undecided(link) for link in self._links])  # noqa: C419

    def _is_undecided(self, link):
        if link in self._faults or link.is_removed or link.home.broker.is_frozen:
            self._stalls.pop(link, None)
            return False
        status, now = link.status(), time.monotonic()
        if not (status.get("pending") or link.has_backlog()):
            self._stalls.pop(link, None)
            return False
        forwarded = status.get("forwarded")
        if link not in self._stalls or self._stalls[link][0] != forwarded:
            self._stalls[link] = (forwarded, now)
        waited = now - self._stalls[link][1]
        if waited < WAIT_SECONDS:
            return waited > WAIT_SECONDS / 2
        untold = _untold(link, status)
        if not untold:
            self._last_told[link] = now
        # A link that tries again is `starting` for a moment, which is no silence.
        elif min(waited - WAIT_SECONDS, now - self._last_told.get(link, 0)) > GRACE_SECONDS:
            self._faults[link] = f"Truth: {link} has moved nothing for {waited:.0f} s, but {untold}"
        return bool(untold)


def _untold(link, status):
    node = link.home.broker
    if status["state"] not in STUCK:
        return f"is {status['state']} with {status.get('pending')} pending"
    if not status.get("reason"):
        return f"is {status['state']} with no reason"
    if not node.metric("leveret_links_stuck"):
        return "leveret_links_stuck does not count it"
    # The rest of an odd name may be escaped.
    if not re.search(rf"\[(warning|error)\].*{re.escape(link.name[:4])}", node.log):
        return "the log has no warning of it"
    return None


class QueueWatch:
    """A queue whose counts stand still while it has messages is stuck, whatever it says itself."""

    def __init__(self, stations):
        self._stations = [station for station in stations if station.queue]
        self._stalls = {}  # A waiting queue's counts, and since when.
        self._looked_at = 0
        self._is_waiting = False
        self._faults = {}

    def faults(self):
        return list(self._faults.values())

    def look(self):
        """Returns whether some queue has stalled, and still has time to say so."""
        if time.monotonic() > self._looked_at + QUEUE_LOOK_SECONDS:
            self._is_waiting = any([self._is_undecided(each) for each in self._stations])  # noqa: C419
            self._looked_at = time.monotonic()
        return self._is_waiting

    def _is_undecided(self, station):
        is_askable = station not in self._faults and not station.node.is_frozen
        queue, now = is_askable and station.describe_queue(), time.monotonic()
        if not (queue and _has_waiting(station, queue)):
            self._stalls.pop(station, None)
            return False
        counts = [queue.get("message_stats", {}).get(name) for name in ("deliver_get", "ack")]
        if station not in self._stalls or self._stalls[station][0] != counts:
            self._stalls[station] = (counts, now)
        waited = now - self._stalls[station][1]
        if waited < WAIT_SECONDS:
            return waited > WAIT_SECONDS / 2
        if not (untold := _unsaid(station.node, queue)):
            self._stalls[station] = (counts, now - WAIT_SECONDS)
        elif waited > WAIT_SECONDS + GRACE_SECONDS:
            name = station.queue
            self._faults[station] = f"Truth: {name!r} has stood still {waited:.0f} s, but {untold}"
        return bool(untold)


def _has_waiting(station, queue):
    if station.is_stream:
        return any(each["messages_unacknowledged"] for each in queue["consumer_details"])
    return queue["messages_unacknowledged"] or queue["messages_ready"]


def _unsaid(node, queue):
    # Where a limit keeps pushing out the oldest, no message waits long.
    is_old = queue["messages_unacknowledged"] or (queue["head_message_age"] or 0) >= WAIT_SECONDS
    if queue["status"] in MEANT_TO_WAIT or not is_old:
        return None
    if queue["status"] == "working":  # A long job, for all that the broker can tell so far.
        is_told = node.metric("leveret_queue_unacknowledged_age_seconds")
        return None if is_told else "no metric has the age of what is held"
    if not queue["stuck_because"]:
        return f"is {queue['status']}"
    if not node.metric("leveret_queue_stuck"):
        return "leveret_queue_stuck does not count it"
    if not re.search(
        rf"queue .{re.escape(queue['name'][:4])}.* is stuck|queues are stuck", node.log
    ):
        return "the log does not tell of it"
    return None


class ConfirmWatch:
    """It knows nothing of the conditions either."""

    def __init__(self, nodes):
        self._nodes = nodes
        self._excused_at = dict.fromkeys(nodes, 0)
        self._faults = {}

    def faults(self):
        return list(self._faults.values())

    def look(self):
        """Returns whether some broker has stopped confirming, and still has time to say so."""
        return any([self._is_undecided(node) for node in self._nodes if node not in self._faults])  # noqa: C419

    def _is_undecided(self, node):
        now = time.monotonic()
        waited = now - node.probe.confirmed_at
        if node.probe.stopping.is_set() or waited < 1.5:
            return False
        is_meant = node.is_frozen or node.is_drained
        if is_meant or (waited >= WAIT_SECONDS and not (untold := _unconfessed(node))):
            self._excused_at[node] = now
            return False
        if min(waited - WAIT_SECONDS, now - self._excused_at[node]) > GRACE_SECONDS:
            self._faults[node] = (
                f"Truth: {node.name} has confirmed nothing for {waited:.0f} s, but {untold}"
            )
        return True


def _unconfessed(node):
    if node.is_healthy():
        return "passes its health check"
    if not node.metric(r"leveret_publishers_blocked|rabbitmq_alarms_\w+"):
        return "no metric has the cause"
    if not re.search(r"\[(warning|error)\].* alarm", node.log):
        return "the log has no alarm"
    return None


def conditions_told(conditions):
    return lasting(lambda: [f"Truth: {text}" for each in conditions for text in each.untold()])


def all_clear(nodes):
    def false_alarms():
        for node in nodes:
            if count := node.metric("leveret_links_stuck"):
                yield f"Truth: all has drained, and leveret_links_stuck is {count} on {node.name}"

    return lasting(false_alarms)
