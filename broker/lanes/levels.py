"""A queue's lanes, one for each priority in use, and which of them is served next."""

from collections.abc import Callable
from typing import Final, final

from leveret.broker.core.commons import Commons, Recovered, lane_number
from leveret.broker.core.message import Message
from leveret.broker.lanes.entry import Entry
from leveret.broker.lanes.lane import Depth, Lane
from leveret.storage.records import NEVER

# A quorum queue has two levels, and serves two high messages for each normal one.
_QUORUM_NORMAL_PRIORITY: Final = 4
_QUORUM_HIGH_STREAK: Final = 2


@final
class Levels:
    def __init__(
        self,
        commons: Commons,
        owner: int,
        max_priority: int,
        quorum: bool,
        on_loaded: Callable[[], None],
    ) -> None:
        self.depth = Depth()
        self._commons = commons
        self._owner = owner
        self._top = 1 if quorum else max_priority
        self._quorum = quorum
        self._on_loaded = on_loaded
        self._lowest = Lane(commons, lane_number(owner, 0), 0, self.depth, on_loaded)
        self.lanes = [self._lowest]  # The highest first.
        self._streak = 0

    def recover(self, recovered: Recovered, delivered_through: dict[int, int] | None) -> list[Lane]:
        """After a crash there is no `delivered_through`, and any message may have gone out."""
        lanes = [self.lane(level) for level in sorted(recovered) if level <= self._top]
        for lane in lanes:
            through = NEVER if delivered_through is None else delivered_through.get(lane.number, 0)
            lane.recover(recovered.pop(lane.level), through)
        return lanes

    def lane(self, level: int) -> Lane:
        if not level:
            return self._lowest
        at = 0
        while self.lanes[at].level > level:
            at += 1
        if self.lanes[at].level != level:
            number = lane_number(self._owner, level)
            self.lanes.insert(at, Lane(self._commons, number, level, self.depth, self._on_loaded))
        return self.lanes[at]

    def lane_of(self, message: Message) -> Lane:
        if message.priority <= 0 or not self._top:
            return self._lowest
        if self._quorum:
            return self.lane(1 if message.priority > _QUORUM_NORMAL_PRIORITY else 0)
        return self.lane(min(message.priority, self._top))

    def front(self) -> Lane:
        if self._quorum and self._lowest.count:
            high = self.lanes[0]
            if not high.has_returned() and (
                self._lowest.has_returned() or self._streak >= _QUORUM_HIGH_STREAK
            ):
                return self._lowest
        for lane in self.lanes:
            if lane.count:
                return lane
        return self._lowest

    def pop(self, entry: Entry) -> None:
        """Remove the front lane's first entry, for delivery."""
        self.lane(entry.level).pop()
        self._streak = self._streak + 1 if entry.level and self._lowest.count else 0
