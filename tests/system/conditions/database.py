"""A cluster's PostgreSQL, as it is set up and as it fails."""

import time

from tests.system.conditions.condition import CONDITIONS, AtNode
from tests.system.conditions.machine import can_mount, fill_disk
from tests.system.features.probe import PROBE_BODY
from tests.system.patience import lasting


class AtDatabase(AtNode):
    @staticmethod
    def targets(world):
        return [node for node in world.nodes if node.is_cluster]


class Setting(AtDatabase):
    """It holds for the whole run, and excuses nothing."""


@CONDITIONS.add()
class BehindPooler(Setting):
    def __init__(self, world, target, random):
        super().__init__(world, target, random)
        target.wants_pooler = True


@CONDITIONS.add()
class RoleTimeouts(Setting):
    def __init__(self, world, target, random):
        super().__init__(world, target, random)
        # Behind a pooler it stays in force, and must allow for 4 MiB on a busy machine.
        is_pooled = target.wants_pooler
        target.role_settings = {
            "statement_timeout": "3s" if is_pooled else random.choice(["300ms", "3s"]),
            "lock_timeout": "100ms",
            "idle_in_transaction_session_timeout": "1s",
            "idle_session_timeout": random.choice(["0", "2s"]),
            "client_min_messages": "error",
        }
        self.detail = str(target.role_settings)


class Outage(AtDatabase):
    depth = 5  # A leader that was killed or frozen has been replaced by then.

    @staticmethod
    def fits(world):
        return not any(isinstance(each, Outage) for each in world.conditions)

    def stopped_flows(self):
        return self.flows()

    def recover(self):
        """A takeover may still be due, and would cut off the clients of the next round."""
        ended_at, probe = time.monotonic(), self.target.probe
        lasting(lambda: ["unconfirmed"] * (probe.confirmed_at < ended_at + 1))


class AtProxy(Outage):
    def __init__(self, world, target, random):
        super().__init__(world, target, random)
        target.wants_proxy = True


@CONDITIONS.add()
class SlowDatabase(AtProxy):
    def __init__(self, world, target, random):
        super().__init__(world, target, random)
        self.seconds = random.choice([0.02, 0.3, 4])
        self.detail = f"({self.seconds} s each way)"

    def begin(self):
        self.target.proxy.delay_seconds = self.seconds

    def end(self):
        self.target.proxy.delay_seconds = 0


@CONDITIONS.add(2)
class SilentDatabase(AtProxy):
    """On connections that stay open for good. New ones work, so all must go on."""

    def __init__(self, world, target, random):
        super().__init__(world, target, random)
        self.is_total = random.random() < 0.4
        self.detail = "on all old connections" if self.is_total else "on one, in mid-commit"

    def stopped_flows(self):
        return []

    def begin(self):
        proxy, once = self.target.proxy, iter([True])
        if self.is_total:
            proxy.stall_old()
        else:
            proxy.stalls_at = lambda data: PROBE_BODY in data and next(once, False)


@CONDITIONS.add()
class FullDatabase(Outage):
    is_possible = staticmethod(can_mount)

    def __init__(self, world, target, random):
        super().__init__(world, target, random)
        target.wants_disk = True

    def begin(self):
        self.undo = fill_disk(self.target)

    def end(self):
        self.undo.close()


@CONDITIONS.add()
class OutOfConnections(Outage):
    """No login succeeds, and some or all of the sessions end."""

    def begin(self):
        node, share = self.target, self.random.choice([0.5, 1])
        self.detail = f"({share:.0%} ended)"
        node.query("alter role leveret connection limit 0")
        for (pid,) in node.query("select pid from pg_stat_activity where usename = 'leveret'"):
            if self.random.random() < share:
                node.query(f"select pg_terminate_backend({pid})")

    def end(self):
        self.target.query("alter role leveret connection limit -1")


@CONDITIONS.add()
class TableLocked(Outage):
    def begin(self):
        node = self.target
        self.detail = table = self.random.choice(
            ["leveret_clusters", "leveret_shelves", "leveret_nodes"]
        )
        self.session = node.postgres.primary.connect(node.database)
        self.world.cleanup.callback(self.session.close)
        self.session.execute(f"begin; set deadlock_timeout = '1min'; lock table {table}")

    def end(self):
        self.session.close()


@CONDITIONS.add()
class FailedOver(Outage):
    def __init__(self, world, target, random):
        super().__init__(world, target, random)
        target.wants_standby = True

    def stopped_flows(self):
        return []

    def begin(self):
        self.target.postgres.promote()
