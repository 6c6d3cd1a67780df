"""Holds back a message that the target would refuse, or would drop another for."""

from typing import final

from leveret.broker.cli.migrate.rewriting import MigrationRewriter, Signers
from leveret.broker.cli.migrate.room import Room
from leveret.broker.lanes.entry import Entry
from leveret.broker.links.pump import PENDING, REFUSED, Destination, Pump, Source


@final
class Gate(Destination):
    """While it names an obstacle, the source is asked for no message that could only go back."""

    def __init__(
        self,
        pump: Pump,
        remote: Destination,
        room: Room,
        signers: Signers,
        rewriter: MigrationRewriter,
    ) -> None:
        super().__init__(False)
        self._pump = pump
        self._remote = remote
        self._room = room
        self._signers = signers
        self._rewriter = rewriter
        self._signer: str | None = None  # The `user_id` that it has stopped at.

    def _is_at_signer(self) -> bool:
        return self._signer is not None and not self._signers.may_impersonate

    def obstacle(self) -> str:
        if self._is_at_signer():
            return (
                f"a message has the user_id '{self._signer}': give user '{self._signers.login}' "
                "the tag impersonator on the target, or add --drop-user-id"
            )
        return self._room.obstacle or self._remote.obstacle()

    def awaited(self) -> str:
        return self._remote.awaited()

    def has_room(self) -> bool:
        room = self._room
        if room.is_spent or self._is_at_signer() or (room.may_refuse and self._pump.in_flight()):
            return False
        return self._remote.has_room()

    def send(self, source: Source, entry: Entry, address: bytes, header: bytes) -> int:
        message = entry.loaded()
        self._signer = self._signers.refused(header)
        if self._signer is not None or not self._room.take(len(header), len(message.body)):
            self._pump.note_change()
            return REFUSED
        outcome = self._remote.send(source, entry, address, header)
        if outcome == PENDING:
            self._rewriter.count_sent(message, header)
        return outcome

    def begin_again(self) -> None:
        self._remote.begin_again()

    def is_overdue(self, age: int) -> None:
        if self._pump.in_flight():
            self._remote.is_overdue(age)
