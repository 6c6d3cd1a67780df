"""All that a seed draws. Drawing starts nothing, so a world can be printed without running it."""

import contextlib
from random import Random

from tests.system.conditions import CONDITIONS
from tests.system.conditions.crowds import Crowd
from tests.system.conditions.database import Outage, Setting
from tests.system.conditions.machine import Freeze, Kill
from tests.system.drawing import MIB
from tests.system.features.mqtt import Devices
from tests.system.flow import Flow
from tests.system.nodes import ClusterNode, SingleNode


class World:
    def __init__(self, seed, folder):
        random = Random(seed)
        self.seed = seed
        self.cleanup = contextlib.ExitStack()
        # A lower limit than the default brings bodies at the limit within every seed's means.
        limit = 128 * MIB if random.random() < 0.05 else 16 * MIB
        names = "ABC"[: random.choice([1, 2, 2, 2, 3])]
        has_cluster = seed % 3 == 2
        kinds = [ClusterNode, SingleNode] if has_cluster else [SingleNode] * 3
        self.nodes = [
            kind(name, folder, random, limit) for name, kind in zip(names, kinds, strict=False)
        ]
        self.flows = [Flow(number, random, self.nodes) for number in range(random.randint(2, 5))]
        self.stations = [station for flow in self.flows for station in flow.stations]
        self.links = [link for flow in self.flows for link in flow.links]
        self.clients = [client for flow in self.flows for client in flow.clients]
        self.clients += [node.probe for node in self.nodes]
        self.is_long = random.random() < 0.3  # Long enough for the broker to have to speak up.
        self.conditions = []
        self.rounds = []
        self._draw_rounds(random, has_cluster)
        self.devices = [Devices(node, random) for node in self.nodes]

    def _draw_rounds(self, random, has_cluster):
        # Most faults need two conditions to meet, which they would seldom do by chance.
        focus = max(self.flows, key=lambda flow: len(flow.carriers))

        def in_focus(kind, target):
            return getattr(target, "flow", None) is focus

        def restart(kind, target):
            return issubclass(kind, Kill) and target in focus.nodes

        def any_at_all(kind, target):
            return True

        def one_of(*kinds):
            return lambda kind, target: issubclass(kind, kinds) and target.is_cluster

        wishes = [(in_focus, 0.9), (in_focus, 0.6), (any_at_all, 0.7), (any_at_all, 0.7)]
        if has_cluster:
            wishes[1:3] = [
                (one_of(Outage), 0.85),
                (one_of(Setting), 0.6),
                (one_of(Kill, Freeze), 0.35),
            ]
            wishes.append((one_of(Crowd), 0.2))
        self._draw_round(random, wishes)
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

    def expect_takeovers(self):
        for node in filter(lambda node: node.is_cluster and node.daemons, self.nodes):
            for before in node.unforeseen_takeovers():
                for flow in self.flows:
                    if node in flow.nodes:
                        flow.expect_restart(before, was_clean=False)
                for link in self.links:
                    if link.way == "pull" and link.home.broker is node:
                        # The old leader may keep what it took until its connection ends.
                        link.flow.promise.is_ordered = False

    def __str__(self):
        head = f"seed {self.seed}, whose conditions hold {'long' if self.is_long else 'briefly'}"
        rounds = [f"round {n}: {it}" for n, each in enumerate(self.rounds, 1) for it in each]
        return "\n  ".join(map(str, [head, *self.nodes, *self.flows, *self.devices, *rounds]))
