"""The messages that an `x-delayed-message` exchange holds until they are due."""

from typing import final

from leveret.broker.core.clock import MILLISECOND
from leveret.broker.core.commons import Commons, Recovered, lane_number
from leveret.broker.core.intake import restart_expiry
from leveret.broker.core.message import Message
from leveret.broker.lanes.deadlines import Deadlines
from leveret.broker.lanes.entry import Entry
from leveret.broker.lanes.lane import Depth, Lane
from leveret.broker.queues.dead_letters import DeadLetters
from leveret.broker.routing.destinations import KEEP, SELF_PERSIST, Sink
from leveret.broker.routing.exchange import Exchange
from leveret.broker.routing.router import DELAY, Router, delay_ms
from leveret.protocol.properties import get_headers, with_headers
from leveret.protocol.tables import long_field


@final
class Delays(Sink):
    """A durable exchange keeps what it holds across a restart, whatever the delivery mode."""

    def __init__(
        self, commons: Commons, router: Router, dead_letters: DeadLetters, exchange: Exchange
    ) -> None:
        super().__init__(exchange.name, exchange.durable)
        self.depth = Depth()
        self.lane = Lane(commons, lane_number(exchange.owner, 0), 0, self.depth, _nothing)
        self._commons = commons
        self._router = router
        self._dead_letters = dead_letters
        self._exchange = exchange
        self._deadlines = Deadlines(commons, self.lane, self.release)

    def recover(self, recovered: Recovered) -> None:
        if 0 in recovered:
            self._deadlines.expect(min([run.earliest for run in recovered[0]]))
            self.lane.recover(recovered.pop(0), 0)

    def admit(self, message: Message) -> int:
        return SELF_PERSIST if self.durable else KEEP

    def put(self, message: Message, position: int) -> None:
        now = self._commons.clock.now
        held = message.resent(message.address, message.header, now)
        held.deadline = now + delay_ms(message) * MILLISECOND
        paging = self.lane.is_paging(False)
        if self.durable or paging:
            position = self._commons.store.append(
                self.lane.number, held.envelope(), held.body, now, held.deadline, self.durable
            )
        self.lane.push(held, position, paging)
        self._deadlines.expect(held.deadline)

    def release(self, entries: list[Entry]) -> None:
        """Route entries that were taken from the lane. Each move lies in one batch."""
        for entry in entries:
            held = entry.loaded()
            headers = get_headers(held.header)
            headers["x-delay"] = _negated(delay_ms(held))
            header = with_headers(held.header, headers)
            message = held.resent(held.address, header, self._commons.clock.now)
            restart_expiry(message)
            self._router.move(message, self._router.route(self._exchange, message, False, DELAY))
        self.cancel(entries)
        self._dead_letters.flush()

    def cancel(self, entries: list[Entry]) -> None:
        for entry in entries:
            entry.settle(self._commons.store)

    def destroy(self) -> None:
        self.deleted = True
        self.lane.purge()
        self._deadlines.cancel()


def _negated(delay: int) -> bytes:
    """As the plugin leaves it, so that publishing the message again does not delay it again."""
    return (
        b"I" + (-delay).to_bytes(4, "big", signed=True) if delay <= 1 << 31 else long_field(-delay)
    )


def _nothing() -> None:
    pass
