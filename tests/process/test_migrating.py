"""The steps of docs/migrating.md, as they are written, with another Leveret as the old broker."""

import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.daemon import Daemon
from tests.support.operator import Operator
from tests.support.waiting import wait_until

PAGE = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
STEPS = [textwrap.dedent(block) for block in re.findall(r"```sh\n(.*?) *```", PAGE, re.S)]
COPY, BESIDE, REPORT, FOLLOW, MOVE, REHEARSE, START, FINISH = STEPS
CAUGHT_UP, COUNT = map(textwrap.dedent, re.findall(r"```text\n(.*?) *```", PAGE, re.S))
LOGIN = {"RABBITMQ_DEFAULT_USER": "admin", "RABBITMQ_DEFAULT_PASS": "secret"}
OLD_FILE = """
    listeners.tcp.default = 0
    management.tcp.ip = 127.0.0.1
    management.tcp.port = 0
    prometheus.tcp.ip = 127.0.0.1
    prometheus.tcp.port = 0
    heartbeat = 7
"""


class Shell(Daemon):
    """One step. If it ends in a command that runs until Ctrl-C, that is the step's process."""

    def __init__(self, folder, step, old, new=None):
        super().__init__(folder, env={"LEVERET_DATA_DIR": str(folder / "data")})
        for broker, port in ((old, 5672), (new, 5673)) if new else ():
            step = step.replace(f"@localhost:1{port}", f"@127.0.0.1:{broker.management_port}")
            step = step.replace(f"@localhost:{port}", f"@127.0.0.1:{broker.port}")
        for written, here in {
            "/etc/": f"{folder}/etc/",
            "admin http://localhost:15672": f"admin:secret --noproxy '*' {old.http_url}",
            "--port 5673 --management-port 15673": "--port 0 --management-port 0",
            "leveret serve": f"exec {sys.executable} -m leveret serve",
            "leveret migrate --follow": "exec leveret migrate --follow",
            "leveret migrate": f"{sys.executable} -m leveret migrate </dev/null",
            "leveret config": f"{sys.executable} -m leveret config",
        }.items():
            step = step.replace(written, here)
        self.step = step

    def command(self):
        return ["sh", "-ec", self.step]

    def run(self):
        return subprocess.check_output(self.command(), cwd=self.folder, text=True)

    def hosts(self, listener):
        return set(re.findall(rf"started {listener} listener on (\S+):\d+", self.log))


@pytest.fixture(autouse=True)
def _old_files(tmp_path):
    (tmp_path / "etc/rabbitmq").mkdir(parents=True)
    (tmp_path / "managed.conf").write_text(OLD_FILE)
    (tmp_path / "etc/rabbitmq/rabbitmq.conf").symlink_to("../../managed.conf")


def test_the_steps_with_both_running_end_in_the_count_that_is_shown(tmp_path):
    with Daemon(tmp_path / "old", env=LOGIN) as old, Operator(old) as operator:
        channel = operator.channel("admin")
        channel.queue_declare("orders", durable=True)
        for _ in range(11):
            channel.basic_publish("", "orders", b"x")
        Shell(tmp_path, COPY, old).run()
        with Shell(tmp_path, BESIDE, old) as new, Operator(new) as moved:
            orders = "queues", "/", "orders"
            following = Shell(tmp_path / "follow", REPORT + FOLLOW, old, new)
            following.launch()
            try:
                wait_until(lambda: CAUGHT_UP in following.log, 30)
                assert moved.call("GET", *orders)["messages"] == 11
                channel.basic_publish("", "orders", b"later")
                wait_until(lambda: moved.call("GET", *orders)["messages"] == 12)
                assert following.stop(signal.SIGINT) == 0, following.log
            finally:
                following.kill()
            assert following.log.endswith(COUNT)
            again = Shell(tmp_path, REPORT + MOVE, old, new).run()
            assert again.endswith("Moved 0 messages. None remain on the source.\n")
            assert moved.channel("admin").basic_get("orders")[2] == b"x"


@pytest.mark.parametrize("folder_exists", [False, True])
def test_the_steps_keep_the_settings_and_open_nothing_new(tmp_path, folder_exists):
    if folder_exists:  # As after installing the systemd unit.
        (tmp_path / "etc/leveret").mkdir()
        (tmp_path / "etc/leveret/rabbitmq.conf").touch()

    with Daemon(tmp_path / "old", env=LOGIN) as old, Operator(old) as operator:
        operator.channel("admin").queue_declare("orders", durable=True)
        assert "heartbeat = 7" in Shell(tmp_path, COPY, old).run()
        with Shell(tmp_path, REHEARSE, old) as rehearsal:
            assert rehearsal.hosts(".*") <= {"127.0.0.1", "[::1]"}
    assert (tmp_path / "etc/leveret/export.json").stat().st_mode & 0o077 == 0
    assert not (tmp_path / "data").exists()

    with Shell(tmp_path, START, old) as new:
        assert "0.0.0.0" in new.hosts("TCP")
        assert new.hosts("management") == new.hosts("metrics") == {"127.0.0.1"}
        Shell(tmp_path, FINISH, old).run()
        with Operator(new, login="admin:secret") as operator:
            assert [user["name"] for user in operator.call("GET", "users")] == ["admin"]
            operator.call("PUT", "users", "admin", body={"password": "new", "tags": ""})
    with Shell(tmp_path, START.splitlines()[-1], old) as again, Operator(again) as operator:
        operator.channel("admin", "new").queue_declare("orders", passive=True)
