"""A connected client's subscriptions. Each is a binding, with its options in the arguments."""

from functools import lru_cache
from typing import Final, final

from leveret.broker.core.message import Message
from leveret.broker.routing.resources import Binding
from leveret.broker.routing.topic import TopicMatcher
from leveret.protocol.mqtt.fields import is_text
from leveret.protocol.mqtt.requests import SEND_ALWAYS, Options
from leveret.protocol.mqtt.topics import is_shared
from leveret.protocol.strings import address_key, to_bytes
from leveret.protocol.tables import Field, Table, as_bool, as_int, as_table, table_field

FEW: Final = 16  # So many subscriptions are looked through faster than `Filters` are made.

_OPTIONS: Final = "x-mqtt-subscription-opts"
_PLAIN: Final = (Options(0), Options(1))
_LAST_IDENTIFIER: Final = (1 << 28) - 1


def _field_of(options: Options) -> Field:
    table = {"id": b"i" + options.identifier.to_bytes(4, "big")} if options.identifier else {}
    table["no-local"] = b"t" + bytes([options.no_local])
    table["qos"] = b"B" + bytes([options.qos])
    table["retain-as-published"] = b"t" + bytes([options.retain_as_published])
    table["retain-handling"] = b"B" + bytes([options.retain_handling])
    return table_field(table)


def _options_in(table: Table, qos: int) -> Options:
    """Anyone may have made the binding or the queue, so nothing in it is trusted."""
    identifier = as_int(table.get("id")) or 0
    return Options(
        qos,
        as_bool(table.get("no-local")) is True,
        as_bool(table.get("retain-as-published")) is True,
        (as_int(table.get("retain-handling")) or SEND_ALWAYS) & 3,
        identifier if 0 < identifier <= _LAST_IDENTIFIER else 0,
    )


@lru_cache(maxsize=64)
def arguments_of(options: Options) -> Table:
    """Bindings share the table. Plain options need none, since the queue says the QoS."""
    return {} if options in _PLAIN else {_OPTIONS: _field_of(options)}


def options_of(binding: Binding) -> Options:
    least = 1 if binding.destination.name.endswith("1") else 0
    table = as_table(binding.arguments.get(_OPTIONS))
    if table is None:
        return _PLAIN[least]
    return _options_in(table, 2 if least and as_int(table.get("qos")) == 2 else least)


def shares_field(shares: dict[str, Options]) -> Field:
    return table_field({text: _field_of(options) for text, options in shares.items()})


def shares_in(field: Field | None) -> dict[bytes, Options]:
    shares: dict[bytes, Options] = {}
    for text, each in (as_table(field) or {}).items():
        table, name = as_table(each), to_bytes(text)
        if table is not None and is_shared(name) and is_text(name):
            shares[name] = _options_in(table, 1 if as_int(table.get("qos")) else 0)
    return shares


def is_bound(binding: Binding) -> bool:
    return binding in binding.destination.inbound


def _marks(options: Options) -> bool:
    return options.identifier != 0 or options.retain_as_published


def needs_filters(options: Options) -> bool:
    """Whether each message of such a subscription must be matched again."""
    return _marks(options) or options.no_local


def hides_dollars(key: str) -> bool:
    """Whether a filter passes over topics that begin with `$`, which its binding does not."""
    return key[:1] in ("*", "#")


@final
class Filters:
    def __init__(self) -> None:
        self.by_key: dict[str, Binding] = {}
        # How many change what a delivery looks like, and how many turn the client's own away.
        self.marking = 0
        self.not_local = 0
        # Most clients never need these.
        self._matcher: TopicMatcher | None = None
        self._options: dict[Binding, Options] | None = None

    def put(self, binding: Binding) -> None:
        self.remove(binding.key)
        self.by_key[binding.key] = binding
        self._count(options_of(binding), 1)
        if self._matcher is not None and self._options is not None:
            self._matcher.add(binding)
            self._options[binding] = options_of(binding)

    def remove(self, key: str) -> None:
        if key in self.by_key:
            binding = self.by_key.pop(key)
            self._count(options_of(binding), -1)
            if self._matcher is not None and self._options is not None:
                self._matcher.remove(binding)
                del self._options[binding]

    def is_little(self) -> bool:
        return len(self.by_key) <= FEW and not self.marking and not self.not_local

    def _count(self, options: Options, change: int) -> None:
        self.marking += change if _marks(options) else 0
        self.not_local += change if options.no_local else 0

    def matching(self, message: Message) -> list[Options] | None:
        """None if only bindings matched it that their filters would not."""
        matcher, options = self._matcher, self._options
        if matcher is None or options is None:
            matcher = self._matcher = TopicMatcher()
            options = self._options = {each: options_of(each) for each in self.by_key.values()}
            for binding in options:
                matcher.add(binding)
        found: list[Binding] = []
        key = address_key(message.address)
        matcher.match(key, message, found)
        if found and key.startswith("$"):
            found = [binding for binding in found if not hides_dollars(binding.key)]
            if not found:
                return None
        return [options[binding] for binding in found]
