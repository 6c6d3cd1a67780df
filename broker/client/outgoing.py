"""What a dialled connection sends, gathered for one write in each turn."""

from asyncio import Transport
from collections.abc import Callable
from typing import Final, final

from leveret.broker.core.turns import Chore, Turns, Waiters
from leveret.protocol.frames import FRAME_MIN, METHOD
from leveret.protocol.writer import FrameWriter

CONGESTED_BYTES: Final = 512 * 1024

_WRITE_BYTES: Final = 128 * 1024
_LEASE_POLL_SECONDS: Final = 0.05


@final
class Outgoing:
    """Nothing is written unless `may_write` says so just then."""

    def __init__(self, turns: Turns, transport: Transport, may_write: Callable[[], bool]) -> None:
        self.writer = FrameWriter(FRAME_MIN)
        self.congested = False
        self.on_room = Waiters(turns)
        self._turns = turns
        self._transport = transport
        self._may_write = may_write
        self._due = False
        self._later: list[Chore] = []
        self._socket_full = False
        self._held = False

    def method(self, channel: int, payload: bytes) -> None:
        self.writer.frame(METHOD, channel, payload)
        self.wrote()

    def wrote(self) -> None:
        """Call after using `writer`."""
        if not self._due:
            self._due = True
            self._turns.at_end(self._end_turn)
        elif self.writer.size() >= _WRITE_BYTES:
            self.flush()

    def write_later(self, write: Chore) -> None:
        """At the end of this turn, when more of it may have added up."""
        self._later.append(write)
        self.wrote()

    def _end_turn(self) -> None:
        while self._later:
            self._later.pop()()
        self._due = False
        self.flush()

    def flush(self) -> None:
        if self._held or not self.writer.size():
            return
        if self._transport.is_closing():
            self.writer.take()
            self.congested = True
        elif self._may_write():
            self._transport.writelines(self.writer.take())
        else:
            self._held = self.congested = True
            self._turns.call_later(_LEASE_POLL_SECONDS, self._release)

    def _release(self) -> None:
        self._held = False
        self.flush()
        self.set_socket_full(self._socket_full)

    def set_socket_full(self, full: bool) -> None:
        self._socket_full = full
        self.congested = full or self._held or self._transport.is_closing()
        if not self.congested:
            self.on_room.wake()
