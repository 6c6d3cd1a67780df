"""Debian's HAProxy on loopback, with the manual's configuration."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

MANUAL = Path(__file__).parents[2] / "docs" / "load-balancers.md"


class HaProxy:
    """`changes` replaces words of the configuration. Clients connect to `port`."""

    def __init__(self, folder, nodes, changes=()):
        if not (program := shutil.which("haproxy")):
            assert "CI" not in os.environ, "haproxy is not installed"
            pytest.skip("haproxy is not installed")
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}/%2F"
        text = re.search(r"```\n(listen.*?)    server ", MANUAL.read_text(), re.DOTALL)[1]
        for old, new in ((":5672", f"fd@{self._listener.fileno()}"), ("1s", "100ms"), *changes):
            assert old in text
            text = text.replace(old, new)
        for number, node in enumerate(nodes):
            text += f"    server n{number} 127.0.0.1:{node.port} port {node.management_port}\n"
        timeouts = "".join(f" timeout {n} 30s\n" for n in ("client", "server", "connect", "check"))
        (folder / "haproxy.cfg").write_text(f"global\n maxconn 100\ndefaults\n{timeouts}{text}")
        self._command = [program, "-db", "-f", folder / "haproxy.cfg"]
        self._log = folder / "haproxy.log"

    @property
    def log(self):
        return self._log.read_text()

    def __enter__(self):
        with self._listener, open(self._log, "wb") as log:
            self._process = subprocess.Popen(
                self._command, stdout=log, stderr=log, pass_fds=[self._listener.fileno()]
            )
        return self

    def __exit__(self, *_):
        with contextlib.suppress(OSError):
            self._process.kill()
        self._process.wait()
        print(self.log)
