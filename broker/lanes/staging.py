"""Makes a change all or nothing, though it is too large for one turn and so for one batch.

Its parts are first *staged*: written to lanes of an owner of their own. One commit record then
makes them count, and they are carried out in steps. A restart finishes what has a commit record,
and drops what has none.

A commit record's envelope is the owner (u64), and then the name of the vhost.
"""

from collections.abc import Callable
from typing import final

from leveret.broker.core.context import Context
from leveret.broker.core.jobs import Job
from leveret.broker.core.message import Message
from leveret.broker.core.turns import Chore, Waiters
from leveret.broker.lanes.lane import Depth, Lane
from leveret.broker.lanes.numbers import COMMIT_LANE, lane_number
from leveret.protocol.strings import to_bytes, to_text
from leveret.storage.records import NEVER, Record

# Gets a message and the number of its route. The next one waits for what it returns.
Send = Callable[[Message, int], Waiters | None]


@final
class Staging:
    def __init__(self, context: Context, owner: int, vhost: str) -> None:
        self.owner = owner
        self.vhost = vhost
        self._job = Job(context.turns, self._send_some, True)
        self.messages = Lane(context, lane_number(owner, 0), 0, Depth(), self._job.wake)
        self.committed_at = 0  # The position of its commit record.
        self._context = context
        self._records: dict[int, int] = {}  # The size of each one's body, by position.
        self._sending: tuple[Send, Chore] | None = None

    def add_message(self, message: Message, route: int) -> None:
        """A staged message has not arrived yet, so its `stored_at` is free to number its route."""
        lane = self.messages
        message.stored_at = route
        lane.push(lane.aside(message, True), lane.is_paging(False))

    def add_record(self, use: int, envelope: bytes, body: bytes) -> int:
        """Returns its position."""
        lane = lane_number(self.owner, use)
        position = self._context.store.append(lane, envelope, body, 0, NEVER, True)
        self._records[position] = len(body)
        return position

    def commit(self) -> None:
        envelope = self.owner.to_bytes(8, "big") + to_bytes(self.vhost)
        self.committed_at = self._context.store.append(COMMIT_LANE, envelope, b"", 0, NEVER, True)

    def adopt(self, record: Record) -> None:
        """A staged record that a start has found."""
        self._records[record.position] = len(record.body)

    def settle(self, position: int) -> None:
        """Settle a staged record, which the caller carries out in this turn."""
        self._context.store.settle(position, 1, self._records.pop(position))

    def send_messages(self, send: Send, done: Chore) -> None:
        self._sending = send, done
        self._send_some()

    def _send_some(self) -> None:
        context, lane = self._context, self.messages
        assert self._sending is not None
        send, done = self._sending
        while lane.count:
            if self._job.yields():
                return
            entry = lane.peek()
            if entry is None:
                return
            lane.pop(entry)
            entry.settle(context.store)
            context.turns.spend(0, entry.size)
            if (crowded := send(entry.loaded(), entry.stored_at)) is not None:
                crowded.add(self._job.wake)
                return
        done()

    def end(self) -> None:
        """Drop all that is still staged: after it has been carried out, or to abandon it."""
        self.messages.purge()
        for position in list(self._records):
            self.settle(position)
        self._context.store.settle(self.committed_at, 1, 0)


def committed(context: Context, record: Record) -> Staging:
    owner, vhost = int.from_bytes(record.envelope[:8], "big"), to_text(record.envelope[8:])
    staging = Staging(context, owner, vhost)
    staging.committed_at = record.position
    return staging
