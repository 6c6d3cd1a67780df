"""All that a seed draws. Drawing starts nothing, so a world can be printed without running it."""

import contextlib
from random import Random

from tests.system.conditions import CONDITIONS
from tests.system.drawing import MIB
from tests.system.flow import Flow
from tests.system.nodes import NODES


class World:
    def __init__(self, seed, folder):
        random = Random(seed)
        self.seed = seed
        self.cleanup = contextlib.ExitStack()
        # A lower limit than the default brings bodies at the limit within every seed's means.
        limit = 128 * MIB if random.random() < 0.05 else 16 * MIB
        names = "ABC"[: random.choice([1, 2, 2, 2, 3])]
        self.nodes = [NODES.draw(random)(name, folder, random, limit) for name in names]
        self.flows = [Flow(number, random, self.nodes) for number in range(random.randint(2, 5))]
        self.stations = [station for flow in self.flows for station in flow.stations]
        self.links = [link for flow in self.flows for link in flow.links]
        self.is_long = random.random() < 0.3  # Long enough for the broker to have to speak up.
        self.conditions = []
        for _ in range(random.randint(1, 4)):
            self._draw_condition(random)
        self.conditions.sort(key=lambda condition: condition.depth)

    def _draw_condition(self, random):
        drawn = {type(condition) for condition in self.conditions}
        kind = CONDITIONS.draw(random, lambda kind: kind not in drawn and kind.targets(self))
        target = random.choice(kind.targets(self))
        own_random = Random(random.getrandbits(32))
        if kind.is_possible():  # Asked last, so that the rest is the same on every machine.
            self.conditions.append(kind(self, target, own_random))

    def __str__(self):
        head = f"seed {self.seed}, whose conditions hold {'long' if self.is_long else 'briefly'}"
        return "\n  ".join(map(str, [head, *self.nodes, *self.flows, *self.conditions]))
