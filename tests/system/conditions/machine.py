"""A machine that is short of memory or disk, or that stops the broker."""

import contextlib
import os
import signal
import time

from tests.system.conditions.condition import CONDITIONS, AtNode
from tests.system.drawing import MIB


@CONDITIONS.add(3)
class Kill(AtNode):
    depth, how = 2, signal.SIGKILL

    def begin(self):
        stopped_at = time.monotonic()
        self.status = self.target.restart(self.how)
        for flow in self.flows():
            flow.expect_restart(stopped_at, was_clean=self.how == signal.SIGTERM)


@CONDITIONS.add(2)
class CleanRestart(Kill):
    how = signal.SIGTERM

    def faults(self):
        if self.status != 0:
            yield f"Progress: {self.target.name} met SIGTERM with exit status {self.status}"


@CONDITIONS.add(2)
class Freeze(AtNode):
    depth = 4

    def stopped_flows(self):
        return self.flows()

    def begin(self):
        for link in self.world.links:
            if link.far is self.target:
                link.interrupt()  # It may rightly give up on its connection.
        self.target.freeze(True)

    def end(self):
        self.target.freeze(False)


@CONDITIONS.add(2)
class LittleMemory(AtNode):
    """More passes through the node than it may hold, while nobody consumes."""

    @staticmethod
    def targets(world):
        used = [node for node in world.nodes if any(node in flow.nodes for flow in world.flows)]
        return [node for node in used if node.message_limit <= 16 * MIB]

    def __init__(self, world, target, random):
        super().__init__(world, target, random)
        target.memory_limit = 256 * MIB
        self.flow = random.choice(self.flows())
        self.detail = f"with a backlog in flow {self.flow.number}"
        traffic = self.flow.traffic
        traffic.smallest, traffic.largest, traffic.budget_bytes = MIB // 2, 8 * MIB, 300 * MIB
        traffic.pause_seconds = 0.03

    def stopped_flows(self):
        return self.flows()  # The memory alarm may block every publisher.

    def begin(self):
        self.flow.consumer.is_away = True
        self.flow.promise.is_ordered &= not self.flow.stations[-1].is_quorum
        # A limit on a queue or an alarm may stop the publisher before the backlog is complete.
        traffic, sent = self.flow.traffic, -1
        while sent < traffic.bytes < traffic.budget_bytes:
            sent = traffic.bytes
            time.sleep(1)

    def end(self):
        self.flow.consumer.is_away = False


class Alarm(AtNode):
    depth = 3

    def stopped_flows(self):
        return self.flows()

    def untold(self):
        node = self.target
        if node.is_frozen:
            return
        if node.is_healthy():
            yield f"{node.name} passes its health check in a {self.resource} alarm"
        if node.metric(self.metric) != 1:
            yield f"{self.metric} is not 1 on {node.name}"
        if f"{self.resource} alarm" not in node.log:
            yield f"the log of {node.name} has no {self.resource} alarm"


@CONDITIONS.add()
class MemoryAlarm(Alarm):
    resource, metric = "memory", "rabbitmq_alarms_memory_used_watermark"

    def set_limit(self, limit):
        self.target.api.put("settings/vm_memory_high_watermark.absolute", value=limit)

    def begin(self):
        # So low a limit also lowers the one for half-sent messages, which costs a connection.
        for flow in self.flows():
            flow.promise.interrupt(sum(link.prefetch for link in flow.links if link.far))
        self.set_limit(self.target.first_memory // 2)

    def end(self):
        self.set_limit(self.target.memory_limit)


@CONDITIONS.add(2)
class FullDisk(Alarm):
    resource, metric = "disk", "rabbitmq_alarms_free_disk_space_watermark"

    @staticmethod
    def is_possible():
        return os.geteuid() == 0 or "CI" in os.environ  # Mounting a tmpfs takes root.

    @staticmethod
    def targets(world):
        return [node for node in world.nodes if node.message_limit <= 16 * MIB]

    def __init__(self, world, target, random):
        super().__init__(world, target, random)
        target.disk_bytes = 2048 * MIB  # Of which only what is written takes memory.

    def begin(self):
        # Shrinking the disk first saves the memory and the time that filling it all would take.
        self.target.resize_disk(self.target.disk_used() + 160 * MIB)
        self.filler = self.target.data_dir / "filler"
        with open(self.filler, "wb", buffering=0) as file, contextlib.suppress(OSError):
            while True:
                file.write(bytes(MIB))

    def end(self):
        self.target.resize_disk(self.target.disk_bytes)
        self.filler.unlink()
