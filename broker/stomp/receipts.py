"""Receipts, which keep the order of their frames. A SEND's waits for its confirm."""

from collections import deque
from typing import Final, final

from leveret.broker.core.turns import Waiters
from leveret.broker.sessions.pauses import BACKLOGGED
from leveret.broker.sessions.wire import Wire
from leveret.protocol.stomp.frames import Writer

_RECEIPT_BYTES: Final = 128  # Beside its name.
_MOST_BYTES: Final = 1 << 20


@final
class _Receipt:
    """It is due once the publish of this number is confirmed."""

    def __init__(self, name: bytes, number: int, is_of_send: bool) -> None:
        self.name = name
        self.number = number
        self.is_of_send = is_of_send


@final
class Receipts:
    def __init__(self, wire: Wire, writer: Writer) -> None:
        self._wire = wire
        self._writer = writer
        self._waiting: deque[_Receipt] = deque()
        self._bytes = 0

    def are_awaited(self) -> bool:
        return len(self._waiting) > 0

    def give(self, name: bytes) -> None:
        """For a frame that has been served."""
        if self._waiting:
            self._add(_Receipt(name, self._waiting[-1].number, False))
        else:
            self._writer.receipt(name)
            self._wire.output.wrote()

    def promise(self, name: bytes, number: int) -> None:
        self._add(_Receipt(name, number, True))

    def withdraw(self) -> None:
        """The last promise, since its message was not published after all."""
        self._bytes -= _RECEIPT_BYTES + len(self._waiting.pop().name)

    def _add(self, receipt: _Receipt) -> None:
        wire = self._wire
        self._waiting.append(receipt)
        self._bytes += _RECEIPT_BYTES + len(receipt.name)
        if self._bytes > _MOST_BYTES and not wire.pauses & BACKLOGGED:
            synced = Waiters(wire.turns)
            wire.pause_until(BACKLOGGED, synced)
            wire.context.store.when_durable(synced.wake)

    def write_through(self, number: int, accepted: bool) -> bytes | None:
        """Those that this confirm makes due. It stops at a refused SEND's, and returns that."""
        waiting = self._waiting
        while waiting and waiting[0].number <= number:
            receipt = waiting.popleft()
            self._bytes -= _RECEIPT_BYTES + len(receipt.name)
            if receipt.is_of_send and not accepted:
                return receipt.name
            self._writer.receipt(receipt.name)
        return None
