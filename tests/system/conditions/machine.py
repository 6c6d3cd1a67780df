"""A machine that is short of memory or disk, or that stops the broker."""

import contextlib
import os
import shutil
import signal
import time

from tests.support.disks import filled
from tests.system.conditions.condition import CONDITIONS, AtNode
from tests.system.drawing import MIB


@CONDITIONS.add(2)
class Kill(AtNode):
    depth, how = 2, signal.SIGKILL

    def begin(self):
        stopped_at = time.monotonic()
        # A member of a cluster needs nothing but the database.
        is_emptied = self.target.is_cluster and self.random.random() < 0.3
        self.detail = "with its folder emptied" * is_emptied
        self.status = self.target.restart(self.how, is_emptied)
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
        return [] if self.target.survives_freezing() else self.flows()

    def begin(self):
        for link in self.world.links:
            if link.far is self.target:
                link.interrupt()  # It may rightly give up on its connection.
        self.target.freeze()

    def end(self):
        self.target.thaw()


@CONDITIONS.add(4)
class EmptiedFolder(AtNode):
    """The node starts with nothing, and is set up again. The others must not be left with more."""

    depth = -2  # What other conditions had made there would be gone too.

    @staticmethod
    def fits(world):
        return not world.rounds

    @staticmethod
    def targets(world):
        # A new stream starts its offsets again, which a shovel notices but a consumer does not.
        with_streams = {each.node for each in world.stations if each.is_stream and not each.drain}
        ends = {each.node for link in world.links if link.far for each in link.stations}
        return [node for node in world.nodes if node in ends - with_streams and not node.is_cluster]

    def begin(self):
        for flow in self.flows():
            flow.promise.may_vanish = True
            flow.promise.losses.add("unroutable")
        [devices] = [each for each in self.world.devices if each.node is self.target]
        with devices.replaced(self.world.cleanup):
            self.target.restart(signal.SIGKILL, is_emptied=True)
        for condition in self.world.conditions:
            if condition.target is self.target:
                condition.prepare()
        for flow in self.flows():
            flow.expect_restart(0, was_clean=False)
            flow.declare()


class Backlog(AtNode):
    """More comes to the node than it may hold, while nobody consumes."""

    @staticmethod
    def targets(world):
        used = [node for node in world.nodes if any(node in flow.nodes for flow in world.flows)]
        return [node for node in used if node.message_limit <= 16 * MIB]

    @staticmethod
    def fits(world):
        return not any(isinstance(each, Backlog) for each in world.conditions)

    def __init__(self, world, target, random):
        super().__init__(world, target, random)
        ending_here = [flow for flow in self.flows() if flow.stations[-1].node is target]
        self.flow = random.choice(ending_here or self.flows())
        self.detail = f"with a backlog in flow {self.flow.number}"

    def stopped_flows(self):
        return self.flows()  # An alarm may block every publisher.

    def begin(self):
        self.flow.consumer.is_away = True
        self.flow.promise.is_ordered &= not self.flow.stations[-1].is_quorum
        traffic, sent = self.flow.traffic, -1
        traffic.smallest, traffic.largest, traffic.pause_seconds = MIB // 2, 8 * MIB, 0.03
        traffic.budget_bytes = traffic.bytes + self.backlog_bytes
        # A limit on a queue or an alarm may stop the publisher before the backlog is complete.
        while sent < traffic.bytes < traffic.budget_bytes:
            sent = traffic.bytes
            time.sleep(1)

    def end(self):
        self.flow.traffic.budget_bytes = 0
        self.flow.consumer.is_away = False


@CONDITIONS.add(2)
class LittleMemory(Backlog):
    backlog_bytes = 300 * MIB

    def __init__(self, world, target, random):
        super().__init__(world, target, random)
        target.memory_limit = 256 * MIB


def can_mount():
    return os.geteuid() == 0 or "CI" in os.environ


@CONDITIONS.add(4)
class SmallDisk(Backlog):
    """The alarm comes with 64 MiB left, and whatever brings messages in must stop there."""

    depth, backlog_bytes = 3, 160 * MIB
    is_possible = staticmethod(can_mount)

    @staticmethod
    def fits(world):
        return Backlog.fits(world) and FullDisk.fits(world)

    @staticmethod
    def targets(world):
        return [node for node in Backlog.targets(world) if not node.is_cluster]

    def __init__(self, world, target, random):
        super().__init__(world, target, random)
        target.wants_disk = True

    def begin(self):
        self.target.resize_disk(96)
        super().begin()

    def end(self):
        node = self.target
        # The broker gives up its reserve only once a write has found the disk full.
        self.was_filled = not (node.disk / "reserve").exists()
        node.resize_disk()
        super().end()

    def faults(self):
        if self.was_filled:
            yield f"Bounds: {self.target.name} went on past its alarm, and filled its disk"


class Alarm(AtNode):
    depth = 3

    @staticmethod
    def targets(world):
        # A cluster may answer with a new leader, which has no alarm.
        return [node for node in world.nodes if not node.is_cluster]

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

    is_possible = staticmethod(can_mount)

    @staticmethod
    def fits(world):
        return not any(node.wants_disk for node in world.nodes)

    @staticmethod
    def targets(world):
        return [node for node in Alarm.targets(world) if node.message_limit <= 16 * MIB]

    def __init__(self, world, target, random):
        super().__init__(world, target, random)
        target.wants_disk = True

    def begin(self):
        self.undo = fill_disk(self.target)

    def untold(self):
        faults = list(super().untold())
        # Deleting what was consumed just before can free enough to end the alarm.
        return faults if shutil.disk_usage(self.target.disk).free < 48 * MIB else []

    def end(self):
        self.undo.close()


def fill_disk(node):
    """Until what it returns is closed."""
    undo = contextlib.ExitStack()
    # Shrinking the disk first saves the memory and the time that filling it all would take.
    node.resize_disk(96)
    undo.enter_context(filled(node.disk))
    undo.callback(node.resize_disk)
    return undo
