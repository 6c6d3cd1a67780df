"""What every condition has. Those of a run begin in turn, hold together, and end in reverse."""

from tests.system.drawing import Registry, name_of
from tests.system.patience import lasting

CONDITIONS = Registry()


class Condition:
    # Deeper ones begin later and end sooner, since they keep a node from taking changes.
    depth = 0
    detail = ""
    builds_backlog = False  # Then the next one waits a moment, so that it meets one.

    def __init__(self, world, target, random):
        """Nothing has started yet, so it may still change what was drawn."""
        self.world = world
        self.target = target
        self.random = random

    def __str__(self):
        return f"{name_of(self)} at {self.place()} {self.detail}"

    @staticmethod
    def is_possible():
        """On this machine."""
        return True

    @staticmethod
    def fits(world):
        """With the conditions that have been drawn so far."""
        return True

    @staticmethod
    def targets(world):
        """All that it could befall. It is not drawn if there is nothing."""
        raise NotImplementedError

    def place(self):
        return repr(self.target.name[:8])

    def stopped_flows(self):
        """Those that need not move while it holds."""
        return []

    def prepare(self):
        """The nodes run, and nothing is declared yet."""

    def begin(self):
        pass

    def untold(self):
        """What the broker should be saying after ten seconds of this, and is not."""
        return []

    def end(self):
        pass

    def recover(self):
        """All conditions have ended, so it may wait for what it has asked for."""

    def faults(self):
        """What it has found wrong, once everything has drained."""
        return []


class AtStation(Condition):
    flow = property(lambda self: self.target.flow)

    def stopped_flows(self):
        return [self.flow]


class AtLink(Condition):
    flow = property(lambda self: self.target.flow)

    @staticmethod
    def targets(world):
        return world.links


class AtNode(Condition):
    @staticmethod
    def targets(world):
        return world.nodes

    def flows(self):
        return [flow for flow in self.world.flows if self.target in flow.nodes]


class Unbinding(AtLink):
    """If the link reads an exchange, it keeps what waited but misses what is published now."""

    def stopped_flows(self):
        return [self.flow]

    def begin(self):
        flow = self.flow
        is_first = self.target.source is flow.stations[0]
        self.passed = set(flow.publisher.confirmed if is_first else flow.consumer.numbers())
        self.target.interrupt()

    def recover(self):
        if self.target.reads_exchange:
            lasting(lambda: [link for link in self.flow.links if not link.is_ready()])
            self.flow.promise.unbound |= set(range(len(self.flow.traffic.messages))) - self.passed
