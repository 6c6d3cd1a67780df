"""The brokers of a run: a single process, or a cluster that looks like one."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import time

import requests

from leveret.broker.bench.meter import cpu_seconds
from tests.cluster.conftest import through
from tests.support.api import Api
from tests.support.cluster import Node as Member
from tests.support.daemon import Daemon
from tests.support.disks import small_disk
from tests.support.memory import memory
from tests.support.pgbouncer import PgBouncer
from tests.support.postgres import AS_OWNER, Postgres
from tests.support.proxy import Proxy
from tests.support.sockets import free_port
from tests.support.waiting import wait_until
from tests.system.drawing import KIB, MIB
from tests.system.features.probe import Probe
from tests.system.site import Site

SEGMENT_BYTES = 4 * MIB  # Small, so that a short run fills and frees many segments.
DISK_MIB = 2048  # Of a tmpfs, where only what is written takes memory.


class Node:
    """Clients and links reach it through one of its `daemons`, the `door`."""

    is_cluster = False

    def __init__(self, name, folder, random, message_limit):
        self.name = name
        self.folder = folder
        self.message_limit = message_limit
        self.memory_limit = max(1024 * MIB, 16 * message_limit)
        self.message_memory = random.choice([64 * KIB, 4 * MIB, 64 * MIB])
        self.dropped_limit = random.choice([64 * KIB, 1024 * MIB, 1024 * MIB, 1024 * MIB])
        self.disk = None  # Where the data lies, if a condition wants a disk of its own for it.
        self.wants_disk = False
        self.is_frozen = self.is_drained = False
        self.api = Api(self)
        self.root = Site(self)
        self.probe = Probe(self)
        self.daemons = []
        self.setups = []  # Each starts something that the node needs, and returns its settings.
        self._earlier_logs = ""
        self._earlier_peak = 0

    def __str__(self):
        return (
            f"{self.name}: memory {self.memory_limit // MIB} MiB, of which "
            f"{self.message_memory // KIB} KiB for bodies of up to {self.message_limit // MIB} MiB"
            f", {self.dropped_limit // KIB} KiB for dropped ones"
        )

    port = property(lambda self: self.door.port)
    management_port = property(lambda self: self.door.management_port)
    http_url = property(lambda self: self.door.http_url)
    log = property(lambda self: self._earlier_logs + "".join(each.log for each in self.daemons))

    def _start_daemons(self, cleanup):
        more = [
            f"{key} = {value}\n" for each in self.setups for key, value in each(cleanup).items()
        ]
        for daemon in self.daemons:
            daemon.config = (
                f"vm_memory_high_watermark.absolute = {self.memory_limit}\n"
                f"message_memory = {self.message_memory}\n"
                f"max_message_size = {self.message_limit}\n"
                f"dropped_messages_limit = {self.dropped_limit}\n"
                f"segment_size = {SEGMENT_BYTES}\n"
                f"mqtt.listeners.tcp.1 = {free_port()}\n"
                f"stomp.listeners.tcp.1 = {free_port()}\n"
                f"web_stomp.tcp.port = {free_port()}\n"
                "web_amqp.enabled = true\n"
                f"stomp.max_frame_size = {self.message_limit + MIB}\n"
            )
            daemon.config += "".join(more)
            cleanup.callback(lambda it=daemon: it.process and it.kill())
            daemon.start()
        self.first_memory = self.memory()

    def _restart(self, daemon, how, is_emptied):
        self._earlier_peak = self.peak_memory()
        status = daemon.stop(how)
        self._earlier_logs += daemon.log
        (self.folder / f"{self.name}-earlier.log").write_text(self._earlier_logs)
        if is_emptied:
            for file in daemon.data_dir.iterdir():
                file.unlink()
        daemon.start()
        return status

    def resize_disk(self, free_mib=None):
        """So that this much is free, or back to its full size."""
        size = shutil.disk_usage(self.disk).used + free_mib * MIB if free_mib else DISK_MIB * MIB
        subprocess.run(["mount", "-o", f"remount,size={size}", self.disk], check=True)

    def is_alive(self):
        return all(daemon.process.poll() is None for daemon in self.daemons)

    def is_healthy(self, check="alarms"):
        with contextlib.suppress(requests.ConnectionError):
            return self.api.status("GET", f"health/checks/{check}", timeout=60) == 200
        return False

    def metric(self, name):
        """The highest of its series. None if there is none, which is not the same as 0."""
        with contextlib.suppress(requests.ConnectionError):
            text = self.api.request("GET", "/metrics", timeout=60).text
            values = re.findall(rf"^(?:{name})(?:{{.*}})? (\S+)$", text, re.MULTILINE)
            return max(map(float, values), default=None)
        return None

    def memory(self, field="VmRSS"):
        """Of its largest process."""
        return max(memory(daemon, field) for daemon in self.daemons)

    def peak_memory(self):
        return max(self._earlier_peak, self.memory("VmHWM"))

    def cpu_seconds(self):
        """For each of its processes."""
        return sum(cpu_seconds(each.process.pid) for each in self.daemons) / len(self.daemons)

    def disk_used(self):
        """By its largest copy, without the reserve, which is there from the start."""
        try:
            return max(
                sum(it.stat().st_blocks * 512 for it in folder.iterdir() if it.name != "reserve")
                for folder in (daemon.data_dir for daemon in self.daemons)
            )
        except FileNotFoundError:  # The broker has just removed one.
            return self.disk_used()


class SingleNode(Node):
    def start(self, cleanup):
        self.door = Daemon(self.folder / self.name)
        self.daemons = [self.door]
        if self.wants_disk:
            self.disk = cleanup.enter_context(small_disk(self.door.data_dir, DISK_MIB))
        self._start_daemons(cleanup)

    def restart(self, how, is_emptied=False):
        """Returns the exit status."""
        return self._restart(self.door, how, is_emptied)

    def survives_freezing(self):
        return False

    def freeze(self):
        self.is_frozen = True
        self.door.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.is_frozen = False
        self.door.process.send_signal(signal.SIGCONT)


class ClusterNode(Node):
    """Two members on a PostgreSQL of their own. What befalls the node befalls its leader."""

    is_cluster = True

    def __init__(self, name, folder, random, message_limit):
        super().__init__(name, folder, random, message_limit)
        self._door_index = random.choice([0, 1, 1])
        # Conditions set these before the start.
        self.wants_standby = self.wants_pooler = self.wants_proxy = False
        self.role_settings = {}
        self._known_terms, self._calm_at = 1, 0

    def __str__(self):
        door = ["leader", "standby"][self._door_index]
        return f"{super().__str__()}; a cluster, reached through its first {door}"

    def start(self, cleanup):
        url = self._start_database(cleanup)
        self.daemons = [Member(self.folder / f"{self.name}{number}", url) for number in (1, 2)]
        self.door = self.daemons[self._door_index]
        self._start_daemons(cleanup)

    def _start_database(self, cleanup):
        self.postgres = postgres = cleanup.enter_context(Postgres(standby=self.wants_standby))
        primary = postgres.primary
        if self.wants_disk:
            folder = primary.folder.with_name("small")
            self.disk = cleanup.enter_context(small_disk(folder, DISK_MIB))
            shutil.chown(self.disk, AS_OWNER.get("user", os.geteuid()))
            primary.query(f"create tablespace small location '{self.disk}'")
        url = postgres.new_database("tablespace small" * self.wants_disk)
        self.database = url.rpartition("/")[2]
        for key, value in self.role_settings.items():
            primary.query(f"alter role leveret set {key} = '{value}'")
        hosts = [primary, postgres.other][: 1 + self.wants_standby]
        if self.wants_pooler:
            hosts = [cleanup.enter_context(PgBouncer(server)) for server in hosts]
        if self.wants_proxy:
            self.proxy = cleanup.enter_context(Proxy(hosts[0].port))
            hosts = [self.proxy]
        return through(url, *(host.port for host in hosts))

    def query(self, text):
        return self.postgres.primary.query(text, self.database)

    def leader(self, but=None):
        def only_one():
            leaders = [each for each in self.daemons if each is not but and each.leads()]
            return len(leaders) == 1 and leaders[0]

        return wait_until(only_one, 60, pause=0.1)

    def terms(self):
        return self.log.count("this node leads")

    def unforeseen_takeovers(self):
        """For each since the last call, a time before it.

        Any fault of the database may bring one about, and so may a busy machine.
        """
        now, count = time.monotonic(), max(0, self.terms() - self._known_terms)
        # The old leader may have stopped long before the new one began.
        times = [self._calm_at] * count
        self._known_terms += count
        if self.probe.confirmed_at > now - 1:
            self._calm_at = now - 10
        return times

    def restart(self, how, is_emptied=False):
        self._known_terms += 1
        status = self._restart(self.leader(), how, is_emptied)
        self.leader()
        return status

    def survives_freezing(self):
        return self.leader() is not self.door

    def freeze(self):
        self._frozen = self.leader()
        self.is_frozen = self._frozen is self.door
        self._frozen.freeze()
        self.leader(but=self._frozen)

    def thaw(self):
        self.is_frozen = False
        self._frozen.thaw()
        self.leader()

    def disk_used(self):
        [(in_database,)] = self.query(
            "select sum(pg_total_relation_size(oid)) from pg_class"
            " where relkind = 'r' and relname ~ '^leveret_' and relname !~ 'reserve'"
        )
        return max(super().disk_used(), int(in_database))
