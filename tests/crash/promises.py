"""What a client may conclude from what it sent and was told, and whether a restart bears it out.

All requests go over one connection and are numbered. The log is written in order, so a reply that
waits for the disk also covers the acknowledgements that were sent before its request.
"""

from collections import defaultdict
from dataclasses import dataclass, field

DEAD = "dead"
# What is moved into these has no order of publishing to keep.
_UNORDERED = {DEAD, "released"}


@dataclass(eq=False)
class Copy:
    """One message in one queue, or on its way from there to the dead-letter queue."""

    body: bytes
    queue: str
    persistent: bool
    priority: int
    sent_at: int
    owed: bool = False  # Confirmed, or seen to outlive a restart.
    removed_at: int | None = None  # By a request that may not have reached the disk.
    gone: bool = False  # It must never be seen again.
    delivered_from: set = field(default_factory=set)

    def __repr__(self):
        return repr(vars(self) | {"body": self.body[:8]})


class Promises:
    def __init__(self):
        self.copies = defaultdict(dict)  # By body, then by queue.
        self.definitions = defaultdict(lambda: {False})  # Whether each may exist.
        self.requests = 0
        self._wholes = []  # Copies added and copies removed, all or none.

    def next_request(self):
        self.requests += 1
        return self.requests

    def standing(self, queue=None):
        every = (copy for copies in self.copies.values() for copy in copies.values())
        return [copy for copy in every if not copy.gone and queue in (None, copy.queue)]

    def published(self, body, queues, persistent, priority=0):
        sent_at = self.next_request()
        self.copies[body] = {q: Copy(body, q, persistent, priority, sent_at) for q in queues}
        added = list(self.copies[body].values())
        self.whole(added)
        return added

    def whole(self, added, removed=()):
        self._wholes.append((added, removed))

    def remove(self, copies):
        request = self.next_request()
        for copy in copies:
            copy.removed_at = copy.removed_at or request

    def durable_through(self, request):
        for copy in self.standing():
            copy.gone = copy.removed_at is not None and copy.removed_at <= request

    def copy_of(self, delivery, queue):
        """Check one delivery."""
        copies = self.copies.get(delivery.body)
        assert copies, f"invented: {delivery.body[:20]}"
        origin = delivery.headers["x-first-death-queue"].value if queue == DEAD else queue
        assert origin in copies, f"invented in {queue}: {copies}"
        copy = copies[origin]
        assert not copy.gone, f"came back in {queue}: {copy}"
        assert delivery.redelivered or queue not in copy.delivered_from, f"not flagged: {copy}"
        return copy

    def check_restart(self, deliveries, definitions):
        """`deliveries` is all that each queue holds. Returns the copies among them."""
        for key in {*self.definitions, *definitions}:
            assert (key in definitions) in self.definitions[key], f"definition {key}"
        found = set()
        for queue, delivered in deliveries.items():
            copies = [self.copy_of(delivery, queue) for delivery in delivered]
            for copy in copies:
                assert copy not in found, f"there twice: {copy}"
                assert copy.persistent, f"transient, yet it came back: {copy}"
                found.add(copy)
            if queue not in _UNORDERED:
                ranks = [(-copy.priority, copy.sent_at) for copy in copies]
                assert ranks == sorted(ranks), f"out of order in {queue}"
        for copy in self.standing():
            if copy.owed and copy.persistent and not copy.removed_at:
                assert copy in found, f"lost: {copy}"
        for added, removed in self._wholes:
            happened = {copy in found for copy in added if copy.persistent and not copy.removed_at}
            happened |= {copy not in found for copy in removed if copy.persistent and copy.owed}
            assert len(happened) <= 1, f"neither whole nor absent: {added}, {removed}"
        return found

    def restarted(self, found, definitions):
        """What a broker has started with, it must keep."""
        self._wholes = []
        self.definitions.clear()
        self.definitions.update({key: {True} for key in definitions})
        for copy in self.standing():
            if copy in found:
                copy.owed, copy.removed_at = True, None
            else:
                copy.gone = True
