"""Which messages and queues one watcher asks for, and may see.

It is asked for every message, so it remembers its answers until the user's rights change.
"""

from functools import partial
from typing import Final, final

from leveret.broker.access.principal import Undecided, passes
from leveret.broker.core.message import Message, has_id
from leveret.broker.operations.operations import Operations
from leveret.broker.routing.resources import Binding, Resource
from leveret.broker.routing.topic import TopicMatcher
from leveret.protocol.strings import address_exchange, address_key

# What holds for an exchange and a key, as flags.
MATCHES: Final = 1
READABLE: Final = 2  # The user could bind a queue to catch such messages.
BARRED: Final = 4  # By a topic permission, wherever the message is.

_REMEMBERED_ADDRESSES: Final = 4096
_REMEMBERED_QUEUES: Final = 20_000


@final
class WatchFilter:
    """A filter that is None lets all through. `pattern` is for keys, as in a topic binding.

    `identity` is a `message_id`, as on the wire.
    """

    def __init__(
        self,
        operations: Operations,
        exchange: str | None,
        pattern: str | None,
        queue: str | None,
        identity: bytes | None,
    ) -> None:
        self.exchange = exchange
        self.pattern = pattern
        self.queue = queue
        self.takes_unread = exchange is None and pattern is None and identity is None
        self._identity = identity
        self._operations = operations
        self._matcher = TopicMatcher()
        nowhere = Resource("", False, None)
        self._matcher.add(Binding(nowhere, nowhere, "#" if pattern is None else pattern, {}))
        self._addresses: dict[bytes, int] = {}
        self._exchanges: dict[str, bool] = {}
        self._queues: dict[str, bool] = {}
        self.undecided = 0  # How often it has had to say no, while a login back end was asked.

    def check(self) -> None:
        """Raises AmqpError unless the user may read what the filters name."""
        if self.exchange is not None:
            self._operations.check("read", "exchange", self.exchange)
        if self.queue is not None:
            self._operations.check("read", "queue", self.queue)

    def forget(self) -> None:
        self._addresses, self._exchanges, self._queues = {}, {}, {}

    def may_read(self, queue: str) -> bool:
        try:
            return self._may("queue", queue, self._queues)
        except Undecided:
            self.undecided += 1
            return False

    def _may(self, kind: str, name: str, known: dict[str, bool]) -> bool:
        allowed = known.get(name)
        if allowed is None:
            allowed = passes(partial(self._operations.check, "read", kind, name))
            if len(known) >= _REMEMBERED_QUEUES:
                known.clear()
            known[name] = allowed
        return allowed

    def judge(self, message: Message) -> int:
        """A dead letter also matches by the address that it had, which its headers give away."""
        try:
            flags = self._of_address(message.address, message)
            if message.death is not None:
                flags |= self._of_address(message.death.address, message) & (MATCHES | BARRED)
        except Undecided:
            self.undecided += 1
            return BARRED
        if self._identity is not None and not has_id(message, self._identity):
            return flags & ~MATCHES
        return flags

    def _of_address(self, address: bytes, message: Message) -> int:
        flags = self._addresses.get(address)
        if flags is None:
            exchange, key = address_exchange(address), address_key(address)
            flags = MATCHES if self._matches(exchange, key, message) else 0
            # Nothing can be bound to the default exchange, so there the key's queue decides.
            kind, known = ("exchange", self._exchanges) if exchange else ("queue", self._queues)
            if self._may(kind, exchange or key, known):
                flags |= READABLE
            if self._is_barred(exchange, key):
                flags |= BARRED
            if len(self._addresses) >= _REMEMBERED_ADDRESSES:
                self._addresses = {}
            self._addresses[address] = flags
        return flags

    def _matches(self, exchange: str, key: str, message: Message) -> bool:
        if self.exchange is not None and exchange != self.exchange:
            return False
        if self.pattern is None:
            return True
        found: list[Binding] = []
        self._matcher.match(key, message, found)
        return bool(found)

    def _is_barred(self, exchange: str, key: str) -> bool:
        if not self._operations.principal.has_topic_rules(self._operations.vhost.name):
            return False
        return not self._operations.may_use_topics("read", exchange, [key])
