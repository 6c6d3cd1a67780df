"""The socket of a connection that this process has dialled, on the loop and in its turns."""

from typing import Final, final

from leveret.broker.client.connection import Connection
from leveret.broker.client.errors import BrokerError
from leveret.broker.core.context import Context
from leveret.broker.core.turns import SHARE, Waiters
from leveret.broker.sessions.output import Flusher
from leveret.broker.sessions.pauses import BACKLOGGED
from leveret.broker.sessions.wire import Wire

_FRAME_UNITS: Final = 4


@final
class Dialled(Wire):
    def __init__(self, context: Context, flusher: Flusher, connection: Connection) -> None:
        super().__init__(context, flusher, connection.writer)
        self.on_lost = Waiters(context.turns)
        self._connection = connection
        self._holders: set[object] = set()

    def opened(self) -> None:
        self.output.delivers = True  # So a node that has lost its lease says nothing more.
        self.output.wrote()

    def feed(self, data: bytes) -> None:
        self._connection.feed(data)

    def unread(self) -> int:
        return self._connection.framer.held()

    def take_input(self) -> None:
        turns, connection = self.turns, self._connection
        while not self.pauses and connection.take_frame():
            turns.spent += _FRAME_UNITS
            # A step is all that the turn has room for, so that a link moves messages in bunches.
            if turns.spent > SHARE:
                self.end_step()
        if connection.is_finished:
            self.output.flush()
            self.transport.close()
        elif connection.writer.size():
            self.output.wrote()

    def has_room(self) -> None:
        pass

    def lost(self, error: Exception | None) -> None:
        self._connection.lose(
            BrokerError(f"the connection was lost{f': {error}' if error else ''}")
        )
        self.on_lost.wake()

    def hold(self, holder: object, holding: bool) -> None:
        """Read nothing while anyone holds it."""
        if holding:
            self._holders.add(holder)
            self.pause(BACKLOGGED)
        elif holder in self._holders:
            self._holders.remove(holder)
            self.turns.soon(self._go_on)

    def is_held(self) -> bool:
        return bool(self._holders)

    def release(self) -> None:
        self._holders.clear()
        self.turns.soon(self._go_on)

    def _go_on(self) -> None:
        if not self._holders:
            self.resume(BACKLOGGED)
