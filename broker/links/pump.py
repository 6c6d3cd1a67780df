"""What every link does with messages: takes them from a source, sends them to a destination, and
settles each at its source once the destination has it.

A message that is refused is never rejected at its source. It is held, or given back uncounted, and
the link waits and tries it again. Either end can be lost and replaced while the other stays.
"""

from collections.abc import Callable
from typing import Final, final

from leveret.broker.core.context import Context
from leveret.broker.core.message import Message
from leveret.broker.core.turns import Chore
from leveret.broker.lanes.entry import Entry
from leveret.broker.links.backoff import Backoff
from leveret.broker.links.bookmark import Bookmark
from leveret.broker.links.rewriting import Rewriter
from leveret.broker.sessions.unacked import Unacked
from leveret.storage.records import NEVER

# A destination's answers to `send`.
DONE: Final = 0
PENDING: Final = 1  # It will tell the pump of the outcome, by the entry's tag.
REFUSED: Final = 2  # It has told the pump why.
ALONE: Final = 3  # Not now, but once nothing else is in flight.

# All of these may have to be given back in one turn.
_MOST_IN_FLIGHT: Final = 8192
_MESSAGE_UNITS: Final = 24


class Source:
    def __init__(self, is_local: bool) -> None:
        self.is_local = is_local
        self.closed = False  # What is settled from now on will come again all the same.

    def take(self) -> Entry | None:
        """The next message that it has at hand."""
        raise NotImplementedError

    def follow_pump(self) -> None:
        """The pump has done what it can for now. Fetch more, or stop fetching."""
        raise NotImplementedError

    def is_empty(self) -> bool:
        raise NotImplementedError

    def held(self) -> int:
        """How many it has taken and not yet settled or given back."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def settle(self, entry: Entry) -> None:
        raise NotImplementedError

    def give_back(self, entry: Entry) -> None:
        raise NotImplementedError


class Destination:
    def __init__(self, keeps_order: bool) -> None:
        self.keeps_order = keeps_order  # It refuses a message before it is given the next.

    def obstacle(self) -> str:
        """Why it takes nothing, if that may last."""
        raise NotImplementedError

    def has_room(self) -> bool:
        """If not, it wakes the pump when it has."""
        raise NotImplementedError

    def send(self, entry: Entry, address: bytes, header: bytes, is_local: bool) -> int:
        raise NotImplementedError


def _source_of(entry: Entry) -> Source:
    source = entry.consumer
    assert isinstance(source, Source)
    return source


@final
class Pump:
    """`on_change` is called after a step in which messages moved, or `refusal` changed."""

    def __init__(
        self,
        context: Context,
        rewriter: Rewriter,
        prefetch: int,
        longest_delay: float,
        on_change: Chore,
    ) -> None:
        self.context = context
        self.rewriter = rewriter
        self.source: Source | None = None
        self.destination: Destination | None = None
        self.prefetch = prefetch  # 0 while nothing is to be fetched.
        self.remaining = NEVER
        self.bookmark = Bookmark(None)
        self.forwarded = 0
        self.refusals = 0
        self.refusal = ""  # The latest, until a message has gone through.
        self.flight = Unacked(context)
        self.last_tag = 0
        self.stopped = False
        self._on_change = on_change
        self._backoff = Backoff(context, longest_delay, self.retry)
        self._waiting = False
        # After a refusal, later messages could overtake the refused one. So few are in flight at
        # first, and `_singly` must go through one by one before more are.
        self._window = 1
        self._singly = 0
        self._changed = False
        self._scheduled = False
        self._postponed = False
        self._run_now: Callable[[], None] = self._run

    def room(self) -> int:
        """How many messages it would send now."""
        destination = self.destination
        if destination is None or self._waiting or self.stopped or not destination.has_room():
            return 0
        if self.context.turns.is_spent():
            self.wake_soon()
            return 0
        window = _MOST_IN_FLIGHT if destination.keeps_order else self._window
        return max(min(window, self.remaining) - self.flight.count, 0)

    def is_passable(self) -> bool:
        """Whether a source that cannot take messages back uncounted should begin to deliver."""
        return self.destination is not None and not self.destination.obstacle()

    def wake(self) -> None:
        """It runs after this step, so never inside a queue's own work."""
        if not self._scheduled:
            self._scheduled = True
            self.context.turns.defer(self._run_now)

    def note_change(self) -> None:
        self._changed = True
        self.wake()

    def wake_soon(self) -> None:
        if not self._postponed:
            self._postponed = True
            self.context.turns.soon(self._resume)

    def _resume(self) -> None:
        self._postponed = False
        self.wake()

    def _run(self) -> None:
        self._scheduled = False
        source = self.source
        while source is not None and self.room():
            entry = source.take()
            if entry is None or not self._carry(source, entry):
                break
        if self.refusal and not self._waiting and not self.flight.count:  # noqa: SIM102
            if source is not None and source.is_empty():
                self.refusal = ""  # Someone else has taken the message.
                self._changed = True
        if self._changed:
            self._changed = False
            self._on_change()
        if source is not None:
            source.follow_pump()

    def _carry(self, source: Source, entry: Entry) -> bool:
        destination = self.destination
        assert destination is not None
        message: Message = entry.loaded()
        self.context.turns.spend(_MESSAGE_UNITS, entry.size)
        header = self.rewriter.header(message, entry.redelivered)
        if not header:
            source.settle(entry)
            return True
        entry.tag = self.last_tag + 1
        outcome = destination.send(entry, self.rewriter.address(message), header, source.is_local)
        if outcome == DONE:
            self._arrived(source, entry)
        elif outcome == PENDING:
            self.last_tag += 1
            entry.consumer = source
            self.flight.add(entry)
        else:
            source.give_back(entry)
            return False
        return True

    def _arrived(self, source: Source, entry: Entry) -> None:
        source.settle(entry)
        self.forwarded += 1
        self._changed = True
        if self.remaining != NEVER and not source.closed:
            self.remaining -= 1
        if self._waiting:
            return
        if self.refusal:
            self.refusal = ""
            self._backoff.reset()
        if self._singly:
            self._singly -= 1
        elif self._window < _MOST_IN_FLIGHT:
            self._window += 1

    # What the destination says

    def confirmed(self, tag: int) -> None:
        entry = self.flight.take(tag)
        if entry is not None:
            self.context.turns.spent += 2
            self._arrived(_source_of(entry), entry)
            self.wake()

    def refuse(self, reason: str, singly: int) -> None:
        """Send nothing until the backoff has passed."""
        self.refusal = reason
        self.refusals += 1
        self._waiting = self._changed = True
        self._window = 1
        self._singly = max(self._singly, singly)
        self._backoff.start()
        self.wake()

    def give_back(self, tag: int) -> None:
        entry = self.flight.take(tag)
        if entry is not None:
            self.context.turns.spent += 8
            _source_of(entry).give_back(entry)

    def retry(self) -> None:
        self._backoff.cancel()
        self._waiting = False
        self.wake()

    # The ends

    def set_destination(self, destination: Destination | None, why: str) -> None:
        """What the last one has not confirmed is sent again."""
        if self.flight.count:
            # One of them may be why it was lost. Sent singly, that one takes no others with it.
            self.refuse(why, self.flight.count)
        while self.flight.count:
            for entry in self.flight.take_through(self.last_tag):
                entry.redelivered = True
                _source_of(entry).give_back(entry)
        self.destination = destination
        self._window = 1
        self.note_change()

    def stop(self) -> None:
        self.stopped = True
        self._backoff.cancel()
