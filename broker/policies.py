"""Policies: arguments that an operator gives to all queues or exchanges whose names match."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from leveret.broker.access.users import check_pattern
from leveret.broker.queues.arguments import MAX_TTL_MS, OVERFLOW_MODES
from leveret.protocol.errors import precondition_failed
from leveret.protocol.tables import Table, as_int, from_python

_TARGETS = {
    "all": ("exchange", "classic", "quorum"),
    "exchanges": ("exchange",),
    "queues": ("classic", "quorum"),
    "classic_queues": ("classic",),
    "quorum_queues": ("quorum",),
    "streams": (),
}
# Of two values for one of these, the lower applies. Only these can be in an operator policy.
_LIMITS = {
    "message-ttl": range(MAX_TTL_MS + 1),
    "expires": range(1, MAX_TTL_MS + 1),
    "max-length": range(1 << 63),
    "max-length-bytes": range(1 << 63),
    "delivery-limit": range(-1, 1 << 63),
    "consumer-timeout": range(1, 1 << 63),
}
_NAMES = ("dead-letter-exchange", "dead-letter-routing-key", "alternate-exchange")
_CHOICES = {"overflow": OVERFLOW_MODES, "dead-letter-strategy": ("at-most-once", "at-least-once")}
# They place replicas or tune RabbitMQ's storage, which changes nothing on one node.
WITHOUT_EFFECT = (
    "ha-mode",
    "ha-params",
    "ha-sync-mode",
    "ha-sync-batch-size",
    "ha-promote-on-shutdown",
    "ha-promote-on-failure",
    "queue-mode",
    "queue-version",
    "queue-master-locator",
    "queue-leader-locator",
    "max-in-memory-length",
    "max-in-memory-bytes",
    "target-group-size",
)
# They are valid in RabbitMQ, for streams and for plugins that Leveret has no match for.
UNSUPPORTED = (
    "federation-upstream",
    "federation-upstream-pattern",
    "federation-upstream-set",
    "initial-cluster-size",
    "max-age",
    "routing-key",
    "shards-per-node",
    "stream-filter-size-bytes",
    "stream-max-segment-size-bytes",
)


@dataclass(frozen=True)
class Policy:
    name: str
    pattern: str
    apply_to: str
    priority: int
    definition: dict[str, object]

    def check(self, operator: bool) -> None:
        check_pattern(self.pattern)
        if self.apply_to not in _TARGETS:
            raise precondition_failed(
                f"apply-to '{self.apply_to}' unrecognised; should be one of {', '.join(_TARGETS)}"
            )
        if not self.definition:
            raise precondition_failed("no policy provided")
        for key, value in self.definition.items():
            if key in WITHOUT_EFFECT:
                continue
            if key not in _LIMITS and (operator or key not in (*_NAMES, *_CHOICES)):
                which = "an operator policy" if operator else "a policy"
                raise precondition_failed(f"'{key}' is not {which} setting that Leveret implements")
            if not _is_valid(key, value):
                raise precondition_failed(f"{value!r} is not a valid value for '{key}'")


def _is_valid(key: str, value: object) -> bool:
    if key in _LIMITS:
        return type(value) is int and value in _LIMITS[key]
    if key in _CHOICES:
        return value in _CHOICES[key]
    return isinstance(value, str) and len(value.encode(errors="replace")) <= 255


def best_match(policies: Iterable[Policy], name: str, kind: str) -> Policy | None:
    """`kind` is `exchange`, or a queue's type."""
    matching = [p for p in policies if kind in _TARGETS[p.apply_to] and re.search(p.pattern, name)]
    return max(matching, key=lambda policy: (policy.priority, policy.name), default=None)


def _lower(first: int, second: int) -> int:
    """A negative limit stands for none."""
    return max(first, second) if min(first, second) < 0 else min(first, second)


def effective_definition(policy: Policy | None, operator: Policy | None) -> dict[str, object]:
    definition = dict(policy.definition) if policy else {}
    for key, value in (operator.definition if operator else {}).items():
        other = definition.get(key)
        both = key in _LIMITS and isinstance(value, int) and isinstance(other, int)
        definition[key] = _lower(value, other) if both else value  # type: ignore[arg-type]
    return definition


def effective_arguments(arguments: Table, definition: dict[str, object]) -> Table:
    """An argument wins over a policy, unless the policy's limit is the lower."""
    merged = dict(arguments)
    for key, value in definition.items():
        if key in WITHOUT_EFFECT:
            continue
        name = key if key == "alternate-exchange" else f"x-{key}"
        given = as_int(merged.get(name))
        if isinstance(value, int):
            merged[name] = from_python(value if given is None else _lower(given, value))
        else:
            merged.setdefault(name, from_python(value))
    return merged
