"""Dead letters that had nowhere to go, kept for `x-dead-letter-strategy: at-least-once`."""

from collections.abc import Callable
from typing import Final, final

from leveret.broker.core.clock import SECOND, Timer
from leveret.broker.core.commons import UNDELIVERED, Commons, Recovered, lane_number
from leveret.broker.core.message import Message
from leveret.broker.lanes.lane import Depth, Lane
from leveret.storage.records import NEVER

_STEP_COUNT: Final = 1024


@final
class Undelivered:
    """Offers its first message to `resend` every second, until that returns True."""

    def __init__(self, commons: Commons, owner: int, resend: Callable[[Message], bool]) -> None:
        self.depth = Depth()
        self._commons = commons
        self._resend = resend
        self._lane = Lane(commons, lane_number(owner, UNDELIVERED), 0, self.depth, self._retry)
        self._timer = Timer(commons.clock, self._retry)

    def recover(self, recovered: Recovered) -> None:
        self._lane.recover(recovered.pop(UNDELIVERED), 0)
        self._timer.fire_by(self._commons.clock.now)

    def keep(self, message: Message) -> None:
        position = self._commons.store.append(
            self._lane.number, message.envelope(), message.body, message.stored_at, NEVER, True
        )
        self._lane.push(message, position, self._lane.is_paging(False))
        self._timer.fire_by(self._commons.clock.now + SECOND)

    def _retry(self) -> None:
        commons = self._commons
        for _ in range(_STEP_COUNT):
            entry = self._lane.peek() if self._lane.count and not commons.stopping else None
            if entry is None:
                return
            if commons.store.is_backlogged():
                commons.when_room(self._retry)
                return
            if not self._resend(entry.loaded()):
                self._timer.fire_by(commons.clock.now + commons.clock.retry_after)
                return
            self._lane.pop()
            entry.settle(commons.store)
        commons.clock.soon(self._retry)

    def destroy(self) -> None:
        self._lane.purge()
        self._timer.cancel()
