"""The exchanges that give each message to one binding, picked by chance or by a plain hash."""

from abc import abstractmethod
from random import Random
from typing import final

from leveret.broker.core.message import Message
from leveret.broker.routing.erlang_hash import hash_of_keys
from leveret.broker.routing.matchers import Matcher
from leveret.broker.routing.resources import Binding, Sink
from leveret.protocol.errors import precondition_failed
from leveret.protocol.strings import to_bytes


def _rank(binding: Binding) -> tuple[bool, bytes]:
    """RabbitMQ's order, which a restart cannot change: exchanges and then queues, by name."""
    return isinstance(binding.destination, Sink), to_bytes(binding.destination.name)


class PickingMatcher(Matcher):
    """Each binding has the same share, so a destination that is bound twice gets two."""

    def __init__(self) -> None:
        super().__init__(True)
        self._bindings: dict[Binding, None] = {}
        self._ranked: list[Binding] = []

    @abstractmethod
    def pick(self, key: str, message: Message, count: int) -> int:
        """Returns a number below `count`."""

    def add(self, binding: Binding) -> None:
        self._bindings[binding] = None
        self._ranked = []

    def remove(self, binding: Binding) -> None:
        del self._bindings[binding]
        self._ranked = []

    def match(self, key: str, message: Message, found: list[Binding]) -> None:
        if not self._ranked:
            self._ranked = sorted(self._bindings, key=_rank)
        if self._ranked:
            found.append(self._ranked[self.pick(key, message, len(self._ranked))])


@final
class ModulusHashMatcher(PickingMatcher):
    def pick(self, key: str, message: Message, count: int) -> int:
        return hash_of_keys([to_bytes(each) for each in [key, *(message.copies or [])]]) % count


class RandomMatcher(PickingMatcher):
    def __init__(self) -> None:
        super().__init__()
        self._chance = Random()

    def pick(self, key: str, message: Message, count: int) -> int:
        return self._chance.randrange(count)


@final
class LocalRandomMatcher(RandomMatcher):
    """Every queue is on the node that routes, so only the rules for binding are its own."""

    def check(self, binding: Binding) -> None:
        if binding.key:
            raise precondition_failed(f"Non empty binding '{binding.key}' key not permitted")
        if not isinstance(binding.destination, Sink):
            raise precondition_failed("Destination not found")
        kind = getattr(binding.destination, "kind", "")
        if kind != "classic":
            raise precondition_failed(
                f"Queue type rabbit_{kind}_queue not valid for this exchange type"
            )
