"""An offset means the same message for ever, through retention, compaction and crashes."""

import contextlib
import itertools
import re
from collections import deque
from random import Random

import pytest

from leveret.broker.core.settings import Settings
from leveret.broker.state.policies import Policy
from leveret.storage.errors import StorageError
from tests.crash import faults
from tests.crash.disk import PLENTY, SimulatedDisk
from tests.crash.loop import Crash
from tests.crash.machine import Machine
from tests.support.mutants import run_mutant

STREAMS = ("trimmed", "whole")


class Simulation:
    """Both streams and a queue share each record. Only `trimmed` has limits."""

    def __init__(self, seed):
        self.random = random = Random(seed)
        self.disk = SimulatedDisk(Random(seed))
        self.settings = Settings(
            segment_bytes=random.choice([1500, 20_000]),
            message_memory_bytes=random.choice([1000, 1 << 20]),
            memory_limit_bytes=PLENTY,
            disk_free_limit_bytes=0,
        )
        self.numbers, self.now = itertools.count(), 0
        self.bodies = {}  # By offset, as any reader has seen them.
        self.confirmed = set()

    def run(self):
        for _ in range(4):
            with contextlib.suppress(Crash, StorageError), self.life():
                self.disk.arm("crash", self.random.randrange(300))
                actions = [self.publish] * 8 + [self.wait] * 5 + [self.read, self.set_limit]
                for action in self.random.choices(actions, k=60):
                    action()
            faults.end_life(self.disk, self.random)
        with self.life():
            end = self.machine.node.vhosts["/"].queues["whole"].offset_range()[1]
            self.read("whole", "first")
            while len(self.bodies) < end and self.machine.loop.now < self.now + 600:
                self.machine.loop.run_for(1)
            assert sorted(self.bodies) == list(range(end)), "a gap, or an offset that is gone"
            assert self.confirmed <= set(self.bodies.values()), "lost"
            assert self.machine.node.vhosts["/"].queues["trimmed"].offset_range()[1] == end

    @contextlib.contextmanager
    def life(self):
        self.disk.disarm()
        self.unconfirmed, self.acked, self.places = deque(), 0, {}
        with Machine(self.settings, self.disk, lambda failure: None, self.now) as self.machine:
            self.client = client = self.machine.connect(self.on_event)
            client.call("confirm.select")
            for name in (*STREAMS, "queue"):
                arguments = {"x-queue-type": "stream"} if name in STREAMS else {"x-max-length": 3}
                client.call("queue.declare", queue=name, durable=True, arguments=arguments)
                client.call("queue.bind", queue=name, exchange="amq.fanout")
            try:
                yield
            finally:
                self.now = self.machine.loop.now
                if client.errors:
                    raise client.errors[0]

    def publish(self):
        for _ in range(self.random.choice([1, 1, 12])):
            body = b"%d:" % next(self.numbers) + bytes(self.random.choice([0, 300]))
            self.unconfirmed.append(body)
            self.client.publish("", body, "amq.fanout", delivery_mode=2)

    def wait(self):
        self.machine.loop.run_for(self.random.choice([0.0001, 0.002, 0.05, 1.2]))

    def read(self, name=None, start=None):
        name = name or self.random.choice(STREAMS)
        start = start or self.random.choice(["first", "last", "next", "2s", len(self.bodies) // 2])
        self.client.send("basic.qos", prefetch_count=self.random.choice([1, 7, 500]))
        tag, arguments = f"{name} {next(self.numbers)}", {"x-stream-offset": start}
        self.client.send("basic.consume", queue=name, consumer_tag=tag, arguments=arguments)

    def set_limit(self):
        limit = self.random.choice([{"max-age": "2s"}, {"max-length-bytes": 2000}])
        with self.machine.node.turns:
            self.machine.admin.set_policy("/", Policy("p", "trimmed", "streams", 0, limit))

    def on_event(self, method):
        if method.name == "basic.ack":
            self.confirmed.update(
                self.unconfirmed.popleft() for _ in range(method.delivery_tag - self.acked)
            )
            self.acked = method.delivery_tag
        elif method.name == "basic.deliver":
            offset, tag = method.properties["headers"]["x-stream-offset"].value, method.consumer_tag
            assert self.bodies.setdefault(offset, method.body) == method.body, "offset used twice"
            step = offset - self.places.get(tag, offset - 1)
            assert step == 1 or (step > 1 and tag.startswith("trimmed")), "out of order"
            self.places[tag] = offset
            self.client.send("basic.ack", delivery_tag=method.delivery_tag)


@pytest.mark.parametrize("seeds", faults.seed_groups(30, size=10), ids=str)
def test_offsets_hold(seeds):
    faults.run_seeds(Simulation, seeds)


@pytest.mark.timeout(300)
def test_it_fails_if_a_message_is_delivered_before_its_sync(tmp_path):
    change = "if order >= end:", "if order >= self._lane.next_order:"
    simulation = "tests/crash/test_streams.py::test_offsets_hold"
    result = run_mutant(tmp_path, "queues/stream.py", *change, simulation, LEVERET_SEEDS="200")
    assert re.search("AssertionError: (offset used twice|a gap)", result.stdout), result.stdout
