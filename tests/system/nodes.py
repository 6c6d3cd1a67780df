"""The brokers of a run. Conditions and checks know a broker only through a class of this file."""

import os
import re
import signal
import subprocess
from pathlib import Path

from tests.links.sites import Site
from tests.support.api import Api
from tests.support.daemon import Daemon
from tests.system.drawing import KIB, MIB

SEGMENT_BYTES = 4 * MIB  # Small, so that a short run fills and frees many segments.


class SingleNode:
    def __init__(self, name, folder, random, message_limit):
        self.name = name
        self.daemon = Daemon(folder / name)
        self.message_limit = message_limit
        self.memory_limit = max(1024 * MIB, 16 * message_limit)
        self.message_memory = random.choice([64 * KIB, 4 * MIB, 64 * MIB])
        self.disk_bytes = None  # If set, the data lies on a disk of its own, of this size.
        self.is_frozen = False
        self.api = Api(self)
        self.root = Site(self)
        self._earlier_logs = ""
        self._earlier_peak = 0

    def __str__(self):
        return (
            f"{self.name}: memory {self.memory_limit // MIB} MiB, of which "
            f"{self.message_memory // KIB} KiB for bodies of up to {self.message_limit // MIB} MiB"
        )

    port = property(lambda self: self.daemon.port)
    management_port = property(lambda self: self.daemon.management_port)
    http_url = property(lambda self: self.daemon.http_url)
    data_dir = property(lambda self: self.daemon.data_dir)
    log = property(lambda self: self._earlier_logs + self.daemon.log)

    def start(self, cleanup):
        if self.disk_bytes:
            self.data_dir.mkdir()
            mount = ["mount", "-t", "tmpfs", "-o", f"size={self.disk_bytes}", "tmpfs"]
            subprocess.run([*mount, self.data_dir], check=True)
            cleanup.callback(subprocess.run, ["umount", "--lazy", self.data_dir], check=True)
        self.daemon.config = (
            f"vm_memory_high_watermark.absolute = {self.memory_limit}\n"
            f"message_memory = {self.message_memory}\n"
            f"max_message_size = {self.message_limit}\n"
            f"segment_size = {SEGMENT_BYTES}\n"
        )
        cleanup.callback(lambda: self.daemon.process and self.daemon.kill())
        self.daemon.start()
        self.first_memory = self.memory()

    def restart(self, how, is_emptied=False):
        """Returns the exit status."""
        self._earlier_peak = self.peak_memory()
        status = self.daemon.stop(how)
        self._earlier_logs = self.log
        (self.daemon.folder / "earlier.log").write_text(self._earlier_logs)
        if is_emptied:
            for file in self.data_dir.iterdir():
                file.unlink()
        self.daemon.start()
        return status

    def resize_disk(self, size):
        subprocess.run(["mount", "-o", f"remount,size={size}", self.data_dir], check=True)

    def freeze(self, is_frozen):
        self.is_frozen = is_frozen
        self.daemon.process.send_signal(signal.SIGSTOP if is_frozen else signal.SIGCONT)

    def is_alive(self):
        return self.daemon.process.poll() is None

    def is_healthy(self):
        return self.api.status("GET", "health/checks/alarms", timeout=60) == 200

    def metric(self, name, path="/metrics"):
        """The highest of its series. None if there is none, which is not the same as 0."""
        text = self.api.request("GET", path, timeout=60).text
        values = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", text, re.MULTILINE)
        return max(map(float, values), default=None)

    def memory(self, field="VmRSS"):
        return int(re.search(rf"{field}:\s+(\d+)", self._proc("status"))[1]) * KIB

    def peak_memory(self):
        return max(self._earlier_peak, self.memory("VmHWM"))

    def cpu_seconds(self):
        user, system = self._proc("stat").rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def disk_used(self):
        """Without the reserve, which is there from the start."""
        try:
            files = [each for each in self.data_dir.iterdir() if each.name != "reserve"]
            return sum(each.stat().st_blocks * 512 for each in files)
        except FileNotFoundError:  # The broker has just removed one.
            return self.disk_used()

    def _proc(self, name):
        return Path(f"/proc/{self.daemon.process.pid}/{name}").read_text()


def open_vhost(site):
    """Unlike entering a `Site`, this keeps no connection, which a restart would break."""
    site.call("PUT", "vhosts", site.vhost, body={})
    site.permit("guest")
    return site
