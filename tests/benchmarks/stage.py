"""A real broker as the stage for a `Play`, and what the play costs it."""

import contextlib
import re
import select
import socket
import time
from pathlib import Path

from leveret.broker.bench.meter import cpu_seconds, resident_mib
from tests.benchmarks.loads import pings
from tests.support.api import GUEST, fetch
from tests.support.memory import memory, reset_peak


class Link:
    def __init__(self, stage):
        self.socket = socket.create_connection(("127.0.0.1", stage.daemon.port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.setblocking(False)
        self.stalled = False
        self._stage = stage

    def send(self, data):
        sent = 0
        with contextlib.suppress(BlockingIOError):
            sent = self.socket.send(data)
        self.stalled = sent < len(data)
        return sent

    def recv(self):
        with contextlib.suppress(BlockingIOError):
            data = self.socket.recv(1 << 20)
            assert data, "the broker hung up"
            return data
        return b""

    def close(self):
        self._stage.links.remove(self)
        self.socket.close()


class Stage:
    def __init__(self, daemon):
        self.daemon = daemon
        self.links = []
        self.now = time.monotonic
        self.dropped()  # The first request loads the HTTP server, which belongs to idle memory.

    def connect(self):
        self.links.append(Link(self))
        return self.links[-1]

    def wait(self):
        sockets = [link.socket for link in self.links]
        select.select(sockets, [link.socket for link in self.links if link.stalled], [], 0.01)

    def api(self, method, path, body=None):
        url = f"{self.daemon.http_url}/api/{path}"
        answer = fetch(url, method, json=body, auth=GUEST, timeout=300)
        answer.raise_for_status()
        return answer.json() if answer.content else None

    def dropped(self):
        return sum(self.api("GET", "vhosts/%2F")["dropped"].values())

    def _bytes_read(self):
        return int(re.search(r"rchar:\s+(\d+)", Path(f"/proc/{self.daemon.pid}/io").read_text())[1])

    @contextlib.contextmanager
    def measured(self):
        """Yields a dict that gets `memory_mib` above idle, `wait_ms`, `cpu` and `bytes_read`.

        The kernel counts sockets among the bytes read.
        """
        pid, cost = self.daemon.pid, {}
        with pings(self.daemon) as seen:
            reset_peak(self.daemon)
            idle, cpu, read = resident_mib(pid), cpu_seconds(pid), self._bytes_read()
            yield cost
            cost["cpu"] = cpu_seconds(pid) - cpu
        cost["memory_mib"] = memory(self.daemon, "VmHWM") / (1 << 20) - idle
        cost["bytes_read"] = self._bytes_read() - read
        cost["wait_ms"] = seen["busiest_ms"]
