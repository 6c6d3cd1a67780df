"""A queue's lanes, one for each priority in use, and their deadlines."""

from collections.abc import Callable
from typing import Final, final

from leveret.broker.core.context import Context
from leveret.broker.lanes.deadlines import Deadlines, Expiry
from leveret.broker.lanes.lane import Depth, Lane
from leveret.broker.lanes.numbers import DELIVERY_COUNTS, lane_number
from leveret.broker.lanes.recovered import Recovered
from leveret.broker.lanes.stretch import Stretch
from leveret.storage.records import NEVER

_SET_UP_UNITS: Final = 10


@final
class Levels:
    """`on_loaded` and `on_scattered` are as for `Lane`."""

    def __init__(
        self,
        context: Context,
        owner: int,
        on_loaded: Callable[[], None],
        on_scattered: Callable[[Lane], None],
        expiry: Expiry,
    ) -> None:
        self.depth = Depth()
        self.lowest = Lane(context, lane_number(owner, 0), 0, self.depth, on_loaded)
        self.lowest.on_scattered = on_scattered
        self.lanes = [self.lowest]  # The highest first.
        # If set, only the first message can expire, as in RabbitMQ. The queue checks that one
        # itself, so no `Deadlines` are made.
        self.head_only: bool = context.settings.expire_at_head_only
        self.is_flat = False  # If set, new messages all go to the lowest lane.
        self._context = context
        self._owner = owner
        self._on_loaded = on_loaded
        self._expiry = expiry
        self._deadlines: dict[int, Deadlines] = {}

    def recover(self, recovered: Recovered, delivered_through: dict[int, int] | None) -> None:
        """After a crash there is no `delivered_through`, and any message may have gone out."""
        for level in recovered.uses(self._owner):
            if level < DELIVERY_COUNTS:
                lane = self.lane(level)
                lane.delivered_through = (
                    NEVER if delivered_through is None else delivered_through.get(lane.number, 0)
                )
                recovered.fill(lane)
                lane.fix_positions()  # An operator may have listed them before the restart.
                self.expect(lane, lane.first_due())

    def lane(self, level: int) -> Lane:
        if not level:
            return self.lowest
        at = 0
        while self.lanes[at].level > level:
            at += 1
        if self.lanes[at].level != level:
            number = lane_number(self._owner, level)
            self.lanes.insert(at, Lane(self._context, number, level, self.depth, self._on_loaded))
            self.lanes[at].ttl = self.lowest.ttl
            self.lanes[at].on_scattered = self.lowest.on_scattered
        return self.lanes[at]

    def lane_for(self, priority: int) -> Lane:
        return self.lowest if self.is_flat else self.lane(priority)

    def highest(self) -> Lane:
        """The highest lane that has a message, or else the lowest."""
        for lane in self.lanes:
            if lane.count:
                return lane
        return self.lowest

    def set_ttl(self, ttl: int) -> None:
        if ttl != self.lowest.ttl:
            for lane in self.lanes:
                lane.set_ttl(ttl)
                self.expect(lane, lane.first_due())

    def expect(self, lane: Lane, due: int) -> None:
        if due == NEVER or self.head_only:
            return
        deadlines = self._deadlines.get(lane.level)
        if deadlines is not None:
            deadlines.expect(due)
        elif self._context.turns.is_spent():
            # One message can be the first in thousands of queues, and each needs a timer set up.
            self._context.turns.soon(self._set_up_deadlines)
        else:
            self._set_up_deadlines()

    def _set_up_deadlines(self) -> None:
        for lane in self.lanes:
            if lane.level not in self._deadlines and lane.first_due() != NEVER:
                self._deadlines[lane.level] = deadlines = Deadlines(lane, self._expiry)
                deadlines.expect_all()
                self._context.turns.spent += _SET_UP_UNITS

    def take_all(self) -> list[Stretch]:
        for deadlines in self._deadlines.values():
            deadlines.cancel()
        return [stretch for lane in self.lanes for stretch in lane.take_all()]
