"""The latest messages of an `x-recent-history` exchange, which each new binding is given.

They are in memory only, and count towards its budget. To be evicted is to be forgotten.
"""

import logging
from collections import deque
from typing import Final, final

from leveret.broker.core.memory import Holder, Memory
from leveret.broker.core.message import Message
from leveret.protocol.errors import precondition_failed
from leveret.protocol.properties import get_headers
from leveret.protocol.tables import Table, as_bool, as_int, to_python

_LENGTH: Final = "x-recent-history-length"
_DEFAULT_LENGTH: Final = 20

log: Final = logging.getLogger("leveret.alarms")


def _length(arguments: Table) -> int:
    if _LENGTH not in arguments:
        return _DEFAULT_LENGTH
    length = as_int(arguments[_LENGTH])
    if length is None or length <= 0:
        raise precondition_failed(
            f"Invalid argument {to_python(arguments[_LENGTH])!r}, "
            f"'{_LENGTH}' must be a positive integer"
        )
    return length


@final
class RecentHistory(Holder):
    """`subject` is how the log names the exchange."""

    def __init__(self, memory: Memory, subject: str, arguments: Table) -> None:
        super().__init__()
        self.messages: deque[Message] = deque()  # The oldest first.
        self._length = _length(arguments)
        self._memory = memory
        self._subject = subject
        self._has_warned = False

    def note(self, message: Message) -> None:
        if as_bool(get_headers(message.header).get("x-recent-history-no-store")):
            return
        # A quarter of the budget is what one lane may hold, too.
        room = (self._memory.budget >> 2) - message.cost()
        if room < 0:
            self._warn()
            return
        if len(self.messages) == self._length:
            self._forget_oldest()
        while self.resident > room:
            self.evict()
        self.messages.append(message)
        self._memory.charge(self, message.cost())

    def evict(self) -> bool:
        self._warn()
        self._forget_oldest()
        return True

    def clear(self) -> None:
        self.messages.clear()
        self._memory.release(self, self.resident)

    def _forget_oldest(self) -> None:
        self._memory.release(self, self.messages.popleft().cost())

    def _warn(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "the history of %s does not fit in message_memory, so it keeps fewer than its %d "
                "messages",
                self._subject,
                self._length,
            )
