"""How many messages go from each channel, through each exchange, into each queue.

An *inlet* is where messages enter an exchange. The exchange has one of its own, and a branch of
it for each channel that publishes there. Its own counts what no open channel has published: dead
letters, delayed and moved messages, HTTP's, and those of channels that have closed.

A queue's *inflow* has a tally for each inlet. It remembers the last, so a run of messages from one
inlet takes no look-up. Nothing is sampled: a tally notes its count as it enters a new period.
"""

from typing import Final, final

from mypy_extensions import i64, mypyc_attr

# Channels times queues can be millions. Past this many, the exchange's own inlet does the counting.
MOST_OF_CHANNELS: Final = 100_000


@final
class Flows:
    """One broker's flows. Whoever measures rates moves `period` on."""

    def __init__(self) -> None:
        self.period: i64 = 0
        self.room = MOST_OF_CHANNELS


@final
@mypyc_attr(acyclic=True)
class Tally:
    def __init__(self) -> None:
        self.count: i64 = 0
        self._period: i64 = 0
        self._at_start = 0  # The count as `_period` began.
        self._at_start_before = 0

    def add(self, period: i64) -> None:
        if period != self._period:
            self._enter(period)
        self.count += 1

    def _enter(self, period: int) -> None:
        if period != self._period:
            self._at_start_before = self._at_start if period == self._period + 1 else self.count
            self._at_start = self.count
            self._period = period

    def lately(self, period: int) -> int:
        """How many came in this period and the one before."""
        self._enter(period)
        return self.count - self._at_start_before

    def absorb(self, other: "Tally", period: int) -> None:
        self._enter(period)
        other._enter(period)
        self.count += other.count
        self._at_start += other._at_start
        self._at_start_before += other._at_start_before


@final
class Inlet:
    """A branch has the `trunk` that it belongs to, and its `sender`."""

    def __init__(self, exchange: str, trunk: "Inlet | None", sender: "Sender | None") -> None:
        self.exchange = exchange
        self.trunk = trunk
        self.sender = sender
        self.closed = False
        self.published = Tally()
        self.inflows: dict[Inflow, None] = {}
        self.branches: dict[Inlet, None] = {}

    def close(self, flows: Flows) -> None:
        """A branch leaves its counts to its trunk."""
        self.closed = True
        for branch in list(self.branches):
            branch.close(flows)
        for inflow in self.inflows:
            inflow.forget(self, flows)
        self.inflows = {}
        if self.trunk is not None and self.sender is not None:
            del self.trunk.branches[self]
            del self.sender.inlets[self.trunk]
            self.sender = None
            flows.room += 1


@final
class Sender:
    """The publishing side of a channel."""

    def __init__(self, connection: object, number: int) -> None:
        self.connection = connection
        self.number = number
        self.inlets: dict[Inlet, Inlet] = {}  # By trunk.
        self._closed = False

    def inlet_to(self, trunk: Inlet, flows: Flows) -> Inlet:
        inlet = self.inlets.get(trunk)
        if inlet is not None:
            return inlet
        if self._closed or trunk.closed or flows.room <= 0:
            return trunk
        flows.room -= 1
        inlet = self.inlets[trunk] = Inlet(trunk.exchange, trunk, self)
        trunk.branches[inlet] = None
        return inlet

    def close(self, flows: Flows) -> None:
        self._closed = True
        for inlet in list(self.inlets.values()):
            inlet.close(flows)


@final
class Inflow:
    def __init__(self, queue: str) -> None:
        self.queue = queue
        self.tallies: dict[Inlet, Tally] = {}
        self._inlet: Inlet | None = None
        self._tally = Tally()

    def add(self, inlet: Inlet, flows: Flows) -> None:
        if inlet is not self._inlet:
            self._inlet = inlet
            self._tally = self._tally_of(inlet, flows)
        self._tally.add(flows.period)

    def _tally_of(self, inlet: Inlet, flows: Flows) -> Tally:
        tally = self.tallies.get(inlet)
        if tally is not None:
            return tally
        if inlet.trunk is not None:
            if inlet.closed or flows.room <= 0:
                return self._tally_of(inlet.trunk, flows)
            flows.room -= 1
        tally = Tally()
        # A transaction can be committed after its exchange has gone.
        if not inlet.closed:
            self.tallies[inlet] = tally
            inlet.inflows[self] = None
        return tally

    def forget(self, inlet: Inlet, flows: Flows) -> None:
        tally = self.tallies.pop(inlet)
        self._inlet = None
        if inlet.trunk is not None:
            flows.room += 1
            self._tally_of(inlet.trunk, flows).absorb(tally, flows.period)

    def close(self, flows: Flows) -> None:
        for inlet in self.tallies:
            del inlet.inflows[self]
            flows.room += inlet.trunk is not None
        self.tallies = {}
