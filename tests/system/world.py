"""All that a seed draws. Drawing starts nothing, so a world can be printed without running it."""

import contextlib
from random import Random

from tests.system.conditions import CONDITIONS
from tests.system.conditions.machine import Kill
from tests.system.drawing import MIB
from tests.system.flow import Flow
from tests.system.nodes import SingleNode


class World:
    def __init__(self, seed, folder):
        random = Random(seed)
        self.seed = seed
        self.cleanup = contextlib.ExitStack()
        # A lower limit than the default brings bodies at the limit within every seed's means.
        limit = 128 * MIB if random.random() < 0.05 else 16 * MIB
        names = "ABC"[: random.choice([1, 2, 2, 2, 3])]
        self.nodes = [SingleNode(name, folder, random, limit) for name in names]
        self.flows = [Flow(number, random, self.nodes) for number in range(random.randint(2, 5))]
        self.stations = [station for flow in self.flows for station in flow.stations]
        self.links = [link for flow in self.flows for link in flow.links]
        self.is_long = random.random() < 0.3  # Long enough for the broker to have to speak up.
        self.conditions = []
        self.rounds = []
        # Most faults need two conditions to meet, which they would seldom do by chance.
        focus = max(self.flows, key=lambda flow: len(flow.carriers))

        def in_focus(kind, target):
            return getattr(target, "flow", None) is focus

        def restart(kind, target):
            return issubclass(kind, Kill) and target in focus.nodes

        def any_at_all(kind, target):
            return True

        self._draw_round(random, [(in_focus, 0.9), (in_focus, 0.6), *[(any_at_all, 0.7)] * 2])
        # A second round meets whatever the first has left behind.
        self._draw_round(random, [(restart, 0.4), (any_at_all, 0.3)])

    def _draw_round(self, random, wishes):
        """Each wish says which conditions would do, and how likely one is."""
        known = len(self.conditions)
        for would_do, share in wishes:
            if random.random() < share:
                self._draw_condition(random, would_do)
        if drawn := self.conditions[known:]:
            self.rounds.append(sorted(drawn, key=lambda condition: condition.depth))

    def _draw_condition(self, random, would_do):
        drawn = {type(condition) for condition in self.conditions}

        def targets(kind):
            is_open = kind not in drawn and kind.fits(self)
            return [each for each in kind.targets(self) if is_open and would_do(kind, each)]

        if kind := CONDITIONS.draw(random, targets):
            target, own_random = random.choice(targets(kind)), Random(random.getrandbits(32))
            if kind.is_possible():  # Asked last, so that the rest is the same on every machine.
                self.conditions.append(kind(self, target, own_random))

    def __str__(self):
        head = f"seed {self.seed}, whose conditions hold {'long' if self.is_long else 'briefly'}"
        rounds = [f"round {n}: {it}" for n, each in enumerate(self.rounds, 1) for it in each]
        return "\n  ".join(map(str, [head, *self.nodes, *self.flows, *rounds]))
