"""The latest messages of an `x-recent-history` exchange, which each new binding is given.

A binding gets them all in one turn, so they stay in memory. A durable exchange has its persistent
ones in the log too, for the next start.
"""

import logging
from collections import deque
from typing import Final, final

from leveret.broker.core.context import Context
from leveret.broker.core.message import Message, from_record
from leveret.broker.lanes.numbers import RECENT_MESSAGES, lane_number
from leveret.broker.lanes.recovered import Recovered
from leveret.protocol.errors import precondition_failed
from leveret.protocol.properties import get_headers
from leveret.protocol.tables import Table, as_bool, as_int, to_python
from leveret.storage.records import NEVER

_LENGTH: Final = "x-recent-history-length"
_DEFAULT_LENGTH: Final = 20
_MOST_BYTES: Final = 16 << 20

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
class RecentHistory:
    """`subject` is how the log names the exchange."""

    def __init__(
        self, context: Context, owner: int, durable: bool, subject: str, arguments: Table
    ) -> None:
        self.messages: deque[Message] = deque()  # The oldest first.
        self._positions: deque[int] = deque()  # Where the log has each of them, or 0.
        self._cost = 0
        self._length = _length(arguments)
        self._context = context
        self._lane = lane_number(owner, RECENT_MESSAGES)
        self._durable = durable
        self._subject = subject
        self._has_warned = False

    def recover(self, recovered: Recovered) -> None:
        for record in recovered.records(self._lane):
            self._add(from_record(record), record.position)

    def note(self, message: Message) -> bool:
        """Returns whether the message has gone to the log."""
        if as_bool(get_headers(message.header).get("x-recent-history-no-store")):
            return False
        if not self._make_room(message.cost()):
            return False
        position = 0
        if self._durable and message.persistent:
            position = self._context.store.append(
                self._lane, message.envelope(), message.body, message.stored_at, NEVER, True
            )
        self._add(message, position)
        return position != 0

    def _make_room(self, cost: int) -> bool:
        """Nothing is forgotten for a message that would not fit even alone."""
        if not self._has_room(cost - self._cost):
            self._warn()
            return False
        while not self._has_room(cost):
            if len(self.messages) < self._length:
                self._warn()
            self._forget_oldest()
        return True

    def _has_room(self, more: int) -> bool:
        return self._cost + more <= _MOST_BYTES and self._context.memory.has_room_to_pin(more)

    def _add(self, message: Message, position: int) -> None:
        self.messages.append(message)
        self._positions.append(position)
        self._count(message.cost())
        if len(self.messages) > self._length:
            self._forget_oldest()

    def clear(self) -> None:
        while self.messages:
            self._forget_oldest()

    def _forget_oldest(self) -> None:
        message, position = self.messages.popleft(), self._positions.popleft()
        self._count(-message.cost())
        if position:
            self._context.store.settle(position, 1, len(message.body))

    def _count(self, cost: int) -> None:
        self._cost += cost
        self._context.memory.pin(cost)

    def _warn(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "the history of %s keeps fewer than its %d messages: one history may take %d MiB, "
                "and all of them an eighth of vm_memory_high_watermark",
                self._subject,
                self._length,
                _MOST_BYTES >> 20,
            )
