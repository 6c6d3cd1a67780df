"""Messages that could not go on, and are tried again when that may have changed.

They are kept apart by what they wait for, so none is held up by another's obstacle.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import Final, final

from leveret.broker.core.clock import SECOND
from leveret.broker.core.context import Context
from leveret.broker.core.jobs import Job
from leveret.broker.core.timers import Timer
from leveret.broker.core.turns import Chore, Waiters
from leveret.broker.lanes.cursor import Cursor
from leveret.broker.lanes.entry import Entry
from leveret.broker.lanes.lane import Depth, Lane
from leveret.protocol.strings import to_bytes, to_text
from leveret.storage.errors import StorageError
from leveret.storage.records import Record

# After trying all kept messages, wait this many microseconds for each before trying them again.
_REST_PER_MESSAGE: Final = 100


def kept_for_label(owner: int, queue: str, oversize: bool) -> bytes:
    """The record that says whose lane waits for which queue: owner u64 | oversize u8 | name."""
    return owner.to_bytes(8, "big") + bytes([oversize]) + to_bytes(queue)


def read_label(record: Record) -> tuple[int, str, bool]:
    label = record.envelope
    return int.from_bytes(label[:8], "big"), to_text(label[9:]), label[8] == 1


class Kept:
    """`retry` is given the lane and one entry, and returns whether that one has left."""

    def __init__(
        self, context: Context, number: int, depth: Depth, retry: Callable[["Kept", Entry], bool]
    ) -> None:
        self.job = Job(context.turns, self.go_on, True)
        self.lane = Lane(context, number, 0, depth, self.job.wake)
        self.context = context
        self.retry = retry
        self.rest_until = 0
        self._timer = Timer(context.timers, self.job.wake)
        self._on_changed: Chore = self._changed

    def watch_definitions(self) -> None:
        """Go on after the next change to a binding, a queue or a policy, but not at every one."""
        self.context.on_changed.add(self._on_changed)

    def _changed(self) -> None:
        self._timer.fire_by(max(self.context.clock.now, self.rest_until))

    @abstractmethod
    def go_on(self) -> None: ...

    def close(self) -> None:
        self.context.on_changed.discard(self._on_changed)
        self._timer.cancel()


@final
class KeptForRoom(Kept):
    """For one full queue, in order. `label` is the position of the record that names it."""

    def __init__(
        self,
        context: Context,
        number: int,
        depth: Depth,
        retry: Callable[[Kept, Entry], bool],
        queue: str,
        oversize: bool,
    ) -> None:
        super().__init__(context, number, depth, retry)
        self.queue = queue
        self.oversize = oversize  # The messages would not fit even if that queue were empty.
        self.label = 0
        self._on_room: Chore = self.job.wake
        self._room: Waiters | None = None

    def wait_for(self, room: Waiters) -> None:
        self._room = room
        room.add(self._on_room)
        self.watch_definitions()

    def go_on(self) -> None:
        context = self.context
        self.rest_until = context.clock.now + SECOND
        while self.lane.count and not context.stopping and not self.job.yields():
            entry = self.lane.peek()
            if entry is None or not self.retry(self, entry):
                return

    def close(self) -> None:
        super().close()
        if self._room is not None:
            self._room.discard(self._on_room)


@final
class KeptForRoute(Kept):
    """Each has a route of its own, so a change of the definitions takes a look at them all."""

    def __init__(
        self, context: Context, number: int, depth: Depth, retry: Callable[[Kept, Entry], bool]
    ) -> None:
        super().__init__(context, number, depth, retry)
        self._cursor: Cursor | None = None
        self._page: list[Entry] = []
        self._again = False
        self._looking = Job(context.turns, self._look, True)

    def go_on(self) -> None:
        self._again = self._cursor is not None
        if self._cursor is None:
            self._cursor = Cursor(self.lane)
            self.watch_definitions()
            self._look()

    def _look(self) -> None:
        context, cursor = self.context, self._cursor
        assert cursor is not None
        while self._page and not context.stopping:
            if self._looking.yields():
                return
            entry = self._page.pop()
            if self.lane.has(entry):
                self.retry(self, entry)
        if cursor.has_more() and not context.stopping:
            cursor.read(self._read)
        else:
            self._rest()

    def _read(self, result: list[Entry] | StorageError) -> None:
        if isinstance(result, StorageError):
            self._rest()
            self.lane.report(result)
        else:
            self._page = result[::-1]
            self._look()

    def _rest(self) -> None:
        self._cursor = None
        rest = max(self.lane.count * _REST_PER_MESSAGE, SECOND)
        self.rest_until = self.context.clock.now + rest
        if self._again:
            self._changed()
