"""How an exchange picks among its bindings, and the two simplest ways."""

from abc import abstractmethod
from typing import final

from leveret.broker.core.message import Message
from leveret.broker.routing.resources import Binding


class Matcher:
    def __init__(self, reads_message: bool) -> None:
        self.reads_message = reads_message  # Or else the key alone decides.

    def check(self, binding: Binding) -> None:
        """Refuse a binding that makes no sense for this type of exchange."""

    @abstractmethod
    def add(self, binding: Binding) -> None: ...

    @abstractmethod
    def remove(self, binding: Binding) -> None: ...

    @abstractmethod
    def match(self, key: str, message: Message, found: list[Binding]) -> None:
        """Append the bindings that match. One may come more than once."""


@final
class FanoutMatcher(Matcher):
    def __init__(self, reads_message: bool = False) -> None:
        super().__init__(reads_message)
        self._bindings: dict[Binding, None] = {}

    def add(self, binding: Binding) -> None:
        self._bindings[binding] = None

    def remove(self, binding: Binding) -> None:
        del self._bindings[binding]

    def match(self, key: str, message: Message, found: list[Binding]) -> None:
        found.extend(self._bindings)


@final
class DirectMatcher(Matcher):
    def __init__(self) -> None:
        super().__init__(False)
        self._by_key: dict[str, dict[Binding, None]] = {}

    def add(self, binding: Binding) -> None:
        self._by_key.setdefault(binding.key, {})[binding] = None

    def remove(self, binding: Binding) -> None:
        del self._by_key[binding.key][binding]
        if not self._by_key[binding.key]:
            del self._by_key[binding.key]

    def match(self, key: str, message: Message, found: list[Binding]) -> None:
        bindings = self._by_key.get(key)
        if bindings is not None:
            found.extend(bindings)
