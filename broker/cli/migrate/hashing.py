"""Which messages have reached their queue through a consistent-hash exchange.

Each broker spreads keys in its own way. So such a message goes through the target's exchange, and
lands in the queue that the later messages of its key will go to.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from leveret.broker.cli.migrate.queues import Object

_HASHING = "x-consistent-hash"


class Rehash(NamedTuple):
    """For the messages of one queue."""

    # By the exchange that a message names: the hash exchange for it, or None for its own queue.
    by_origin: dict[str, str | None]
    otherwise: str | None
    internal: frozenset[str]  # Those hash exchanges that nobody can publish to.
    queues: frozenset[str]  # All that it shares a hash exchange with, at any remove, and itself.


def _reached(starts: Iterable[str], edges: dict[str, set[str]]) -> set[str]:
    reached, todo = set(), list(starts)
    while todo:
        if (name := todo.pop()) not in reached:
            reached.add(name)
            todo += edges.get(name, ())
    return reached


class Hashing:
    """One vhost's definitions, of which `exchanges` and `queues` are those that carry over."""

    def __init__(self, exchanges: list[Object], queues: set[str], bindings: list[Object]) -> None:
        self.notes: list[str] = []
        self._internal = {each["name"] for each in exchanges if each.get("internal")}
        self._feeders: dict[str, set[str]] = defaultdict(set)  # Of each exchange.
        self._sources: dict[str, set[str]] = defaultdict(set)  # Of each queue.
        self._siblings: dict[str, set[str]] = defaultdict(set)
        self._usable: set[str] = set()
        bound: dict[str, list[Object]] = defaultdict(list)
        for each in bindings:
            edges = self._sources if each["destination_type"] == "queue" else self._feeders
            edges[each["destination"]].add(each["source"])
            bound[each["source"]].append(each)
        for each in exchanges:
            name, arguments = each["name"], each.get("arguments") or {}
            if isinstance(alternate := arguments.get("alternate-exchange"), str):
                self._feeders[alternate].add(name)
            if _HASHING in (each["type"], arguments.get("x-delayed-type")) and bound[name]:
                ends = {b["destination"] for b in bound[name] if b["destination_type"] == "queue"}
                leads_on = any(b["destination_type"] != "queue" for b in bound[name])
                if each["type"] != _HASHING or leads_on or not ends <= queues:
                    self._warn(name, "it delays, or leads to more than classic and quorum queues")
                    continue
                self._usable.add(name)
                for queue in ends:
                    self._siblings[queue] |= ends
        self._rehashes = {queue: self._rehash(queue) for queue in list(self._siblings)}

    def _warn(self, exchange: str, why: str) -> None:
        self.notes.append(
            f"behind exchange '{exchange}' a key's old and new messages may be in different "
            f"queues, since {why}"
        )

    def _rehash(self, queue: str) -> Rehash:
        sources = self._sources[queue]
        ways: dict[str, set[str]] = defaultdict(set)
        for source in sources:
            for origin in _reached([source], self._feeders):
                ways[origin].add(source)
        by_origin: dict[str, str | None] = {"": None}
        for origin, through in ways.items():
            hashing = min(through & self._usable, default=None)
            by_origin[origin] = hashing if len(through) == 1 else None
            if hashing is not None and len(through) > 1:
                self._warn(hashing, f"exchange '{origin}' has another way to queue '{queue}' too")
        # A policy's alternate exchange, or a binding that is gone, leaves no trace here.
        otherwise = min(sources) if len(sources) == 1 else None
        internal = frozenset(sources & self._usable & self._internal)
        return Rehash(by_origin, otherwise, internal, frozenset(_reached([queue], self._siblings)))

    def rehash(self, queue: str) -> Rehash | None:
        return self._rehashes.get(queue)
