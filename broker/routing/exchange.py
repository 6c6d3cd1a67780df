"""An exchange and its bindings."""

from collections.abc import Mapping
from typing import Final, NamedTuple, final

from mypy_extensions import i64

from leveret.broker.core.counters import Losses
from leveret.broker.core.flows import Inlet
from leveret.broker.lanes.deduplication import SeenIds
from leveret.broker.routing.consistent_hash import ConsistentHashMatcher
from leveret.broker.routing.headers import HeadersMatcher
from leveret.broker.routing.hops import FEDERATION_UPSTREAM, HopsMatcher
from leveret.broker.routing.matchers import DirectMatcher, FanoutMatcher, Matcher
from leveret.broker.routing.picking import LocalRandomMatcher, ModulusHashMatcher, RandomMatcher
from leveret.broker.routing.recent_history import RecentHistory
from leveret.broker.routing.resources import Binding, Resource, Sink
from leveret.broker.routing.topic import TopicMatcher
from leveret.protocol.errors import precondition_failed
from leveret.protocol.strings import address_key
from leveret.protocol.tables import Table, as_text

DELAYED: Final = "x-delayed-message"
DEDUPLICATING: Final = "x-message-deduplication"
RECENT_HISTORY: Final = "x-recent-history"
EXCHANGE_TYPES: Final = (
    "direct",
    "fanout",
    "topic",
    "headers",
    "x-consistent-hash",
    "x-modulus-hash",
    "x-random",
    "x-local-random",
    RECENT_HISTORY,
    DELAYED,
    DEDUPLICATING,
    FEDERATION_UPSTREAM,
)


def check_type(kind: str) -> None:
    if kind not in EXCHANGE_TYPES:
        raise precondition_failed(f"{'unknown' if kind else 'invalid'} exchange type '{kind}'")


def is_passing_name(queue: str) -> bool:
    """Whether the broker made the name up, as for replies, so that nobody can declare it again."""
    return queue.startswith("amq.")


def _routing_type(kind: str, arguments: Table) -> str:
    if kind != DELAYED:
        return kind
    borrowed = as_text(arguments.get("x-delayed-type"))
    if borrowed is None:
        raise precondition_failed(
            "Invalid argument, 'x-delayed-type' must be an existing exchange type"
        )
    if borrowed == DELAYED:
        raise precondition_failed(
            f"Invalid argument, '{DELAYED}' can't be used for 'x-delayed-type'"
        )
    check_type(borrowed)
    return borrowed


def _matcher(routes_as: str, arguments: Table) -> Matcher:
    if routes_as == "direct":
        return DirectMatcher()
    if routes_as == "topic":
        return TopicMatcher()
    if routes_as == "headers":
        return HeadersMatcher()
    if routes_as == "x-consistent-hash":
        return ConsistentHashMatcher(arguments)
    if routes_as == "x-modulus-hash":
        return ModulusHashMatcher()
    if routes_as == "x-random":
        return RandomMatcher()
    if routes_as == "x-local-random":
        return LocalRandomMatcher()
    if routes_as == FEDERATION_UPSTREAM:
        return HopsMatcher(arguments)
    return FanoutMatcher(reads_message=routes_as == RECENT_HISTORY)


class ExchangeStatistics(NamedTuple):
    publish_in: i64
    publish_out: i64
    delayed: int | None  # None unless it is of the type that delays.
    dropped: Mapping[str, int]  # By reason. This is the live counter.


@final
class Exchange(Resource):
    def __init__(
        self,
        name: str,
        kind: str,
        durable: bool,
        auto_delete: bool,
        internal: bool,
        arguments: Table,
        owner: int,
        totals: Losses | None,
    ) -> None:
        super().__init__(name, durable, totals)
        self.kind = kind
        self.routes_as = _routing_type(kind, arguments)
        self.auto_delete = auto_delete
        self.internal = internal
        self.arguments = arguments
        self.owner = owner  # Of its lanes in the log.
        self.matcher = _matcher(self.routes_as, arguments)
        self.bindings: dict[tuple[Resource, str, bytes], Binding] = {}
        self.alternate: str | None = None
        self.delays: Sink | None = None
        self.seen: SeenIds | None = None
        self.history: RecentHistory | None = None
        self.inlet = Inlet(name, None, None)
        self.declared_by = "unknown"  # The log does not keep it.
        self.publish_in = 0
        self.publish_out = 0

    def rules_out(self, address: bytes) -> bool:
        """Of a message with no route: whether that is its own fault, and not a missing queue's."""
        return bool(self.bindings) if self.name else is_passing_name(address_key(address))

    def statistics(self) -> ExchangeStatistics:
        delayed = None if self.delays is None else self.delays.total()
        return ExchangeStatistics(self.publish_in, self.publish_out, delayed, self.losses.dropped)

    def bind(self, binding: Binding) -> bool:
        """Returns whether the binding is new."""
        if binding.identity() in self.bindings:
            return False
        self.matcher.check(binding)
        self.matcher.add(binding)
        self.bindings[binding.identity()] = binding
        binding.destination.inbound[binding] = None
        return True

    def unbind(self, binding: Binding) -> None:
        self.matcher.remove(binding)
        del self.bindings[binding.identity()]
        del binding.destination.inbound[binding]
