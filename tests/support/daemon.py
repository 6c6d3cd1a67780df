"""`leveret serve` as a child process that a test can stop, kill and start again."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.forked import Forked
from tests.support.sockets import free_port
from tests.support.waiting import wait_until

LEVERET = [sys.executable, "-m", "leveret"]
READY = "Server startup complete"
_OURS = ("RABBITMQ_", "LEVERET_")
_PYTHON_WARNING = re.compile(rb"^\S+:\d+: \w*Warning: .*", re.MULTILINE)
_launched = set()  # The brokers whose logs may hold something that has not been checked.


def environment():
    """For a child. The variables of whoever runs the tests must not configure their broker."""
    return {k: v for k, v in os.environ.items() if not k.startswith(_OURS)}


def check_for_warnings():
    """Fails if Python has warned in any broker since the last look, even in a shared one."""
    for daemon in list(_launched):
        daemon.check_for_warnings()


class Daemon:
    """A broker with its data and log under `folder`. It keeps its ports across restarts.

    `config` is the text of a configuration file, and `env` adds environment variables.
    """

    may_fork = False  # tests/conftest.py says where it may.

    def __init__(self, folder, *flags, config="", env=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.data_dir = self.folder / "data"
        self.flags = flags
        self.config = config
        self.env = env or {}
        self.port = self.management_port = 0
        self.process = None
        self._checked_bytes = 0  # Of the log.

    @property
    def url(self):
        return f"amqp://guest:guest@127.0.0.1:{self.port}/%2F"

    @property
    def http_url(self):
        return f"http://127.0.0.1:{self.management_port}"

    @property
    def log(self):
        """What the latest run has printed."""
        return (self.folder / "log").read_text(errors="replace")  # It may be in mid-write.

    def command(self):
        command = [*LEVERET, "serve", "--port", str(self.port)]
        command += ["--management-port", str(self.management_port)]
        if "--in-memory" not in self.flags:
            command += ["--data-dir", str(self.data_dir)]
        if self.config:
            (self.folder / "leveret.conf").write_text(self.config)
            command += ["--config", str(self.folder / "leveret.conf")]
        return [*command, *self.flags]

    def launch(self):
        if self in _launched:
            self.check_for_warnings()  # This run overwrites the log.
        _launched.add(self)
        self._checked_bytes = 0
        self.port = self.port or free_port()
        self.management_port = self.management_port or free_port()
        env = environment() | {"PYTHONWARNINGS": "default"} | self.env
        command = self.command()
        # Python itself reads some variables, and it does so before the fork.
        is_plain = command[:3] == LEVERET and all(name.startswith(_OURS) for name in self.env)
        with open(self.folder / "log", "wb") as log:
            if self.may_fork and is_plain:
                self.process = Forked(command[3:], log.name, self.folder, env)
            else:
                self.process = subprocess.Popen(
                    command, stdout=log, stderr=log, cwd=self.folder, env=env
                )

    def check_for_warnings(self):
        # A test may have removed the folder.
        with contextlib.suppress(FileNotFoundError), open(self.folder / "log", "rb") as log:
            log.seek(self._checked_bytes)
            news = log.read()
            self._checked_bytes += news.rfind(b"\n") + 1
            warnings = b"\n".join(_PYTHON_WARNING.findall(news))
            assert not warnings, f"The broker in {self.folder} has warned:\n{warnings.decode()}"
        if self.process is not None and self.process.poll() is not None:
            _launched.discard(self)

    def start(self):
        self.launch()
        wait_until(lambda: READY in self.log or self.process.poll() is not None, timeout=60)
        assert READY in self.log, self.log
        self.port, self.management_port = self.port_of("TCP"), self.port_of("management")
        return self

    def port_of(self, listener):
        """The port that the log gives for "TLS (SSL)", "metrics" and so on, or 0."""
        found = re.search(rf"started {re.escape(listener)} listener on \S+:(\d+)", self.log)
        return int(found[1]) if found else 0

    def stop(self, how=signal.SIGTERM):
        """Signal the broker and return its exit status."""
        self.process.send_signal(how)
        return self.process.wait(timeout=30)

    def kill(self):
        self.stop(signal.SIGKILL)

    def crash_and_restart(self):
        self.kill()
        assert "Traceback" not in self.log, self.log  # The next run overwrites it.
        self.start()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
        assert "Traceback" not in self.log, self.log
        self.check_for_warnings()
