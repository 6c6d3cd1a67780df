"""`leveret serve` and `leveret config` as commands: starting, refusing, stopping and the log."""

import configparser
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pika
import pytest

from tests.support.amqp import channel_error, connection_error, drain, publish, wait_for_close
from tests.support.api import fetch
from tests.support.daemon import LEVERET, READY, Daemon
from tests.support.operator import Operator
from tests.support.raw import RawClient
from tests.support.sockets import free_port
from tests.support.waiting import wait_until

ANY_PORTS = ("--port", "0", "--management-port", "0")


def leveret(folder, *arguments, prefix=(), **env):
    command = [*prefix, *LEVERET, *map(str, arguments)]
    kept = {name: os.environ.get(name, "") for name in ("PATH", "PYTHONPATH")}
    env = {"HOME": str(folder)} | kept | env
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=30)


def refusal(folder, *flags, **options):
    result = leveret(folder, "serve", *ANY_PORTS, *flags, **options)
    assert result.returncode != 0 and READY not in result.stdout
    (line,) = result.stderr.splitlines()
    return line


class Bare(Daemon):
    """With no flags but those given."""

    def command(self):
        return [*LEVERET, "serve", *self.flags]


def test_by_default_it_is_durable_in_the_users_folder_and_on_loopback(tmp_path):
    with Bare(tmp_path, *ANY_PORTS, env={"HOME": str(tmp_path), "XDG_DATA_HOME": ""}) as daemon:
        shared = "Library/Application Support" if sys.platform == "darwin" else ".local/share"
        assert f"data: {tmp_path / shared / 'leveret'}\n" in daemon.log
        assert any((tmp_path / shared / "leveret").iterdir())
        assert set(re.findall(r"listener on (\S+):", daemon.log)) <= {"127.0.0.1", "[::1]"}
        assert re.search("running (compiled|interpreted)", daemon.log)
        assert daemon.log.endswith(f"{READY}\n") and not daemon.port_of("metrics")


def test_in_memory_writes_nothing(tmp_path):
    with Daemon(tmp_path, "--in-memory", env={"HOME": str(tmp_path)}) as daemon:
        assert "data: in memory" in daemon.log and daemon.stop() == 0
    assert os.listdir(tmp_path) == ["log"]


@pytest.mark.parametrize("flag", ["--port", "--management-port"])
def test_a_taken_port(tmp_path, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = refusal(tmp_path, flag, port, "--data-dir", "data")
    assert line == f"leveret: cannot listen on localhost:{port}: Address already in use"
    assert not (tmp_path / "data").exists()


def test_one_port_for_two_listeners(tmp_path):
    port = free_port()
    assert "already in use" in refusal(tmp_path, "--port", port, "--management-port", port)


def test_a_taken_default_management_port_is_only_a_warning(tmp_path):
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # Then something else holds it.
            held.enter_context(socket.create_server(("127.0.0.1", 15672)))
        with Bare(tmp_path, "--port", "0", "--in-memory") as daemon:
            assert "going on without the HTTP API" in daemon.log and not daemon.management_port


def test_a_locked_folder_is_refused_and_its_owner_undisturbed(daemon, tmp_path):
    assert "is locked by another Leveret" in refusal(tmp_path, "--data-dir", daemon.data_dir)
    assert (daemon.data_dir / "control.sock").is_socket()


def test_an_unwritable_folder(tmp_path):
    (tmp_path / "data").mkdir(0o500)
    # Without this capability, root obeys permissions too.
    prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    line = refusal(tmp_path, "--data-dir", "data", prefix=prefix)
    assert str(tmp_path / "data") in line and "Permission denied" in line


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--prot", "1"], "--prot"),
        (["--port", "70000"], "70000"),
        (["--bind", "two words"], "--bind: "),
        (["--in-memory", "--data-dir", "d"], "exclude each other"),
        (["--data-dir", "typo.conf/d"], "Not a directory"),
        (["--config", "absent.conf"], "cannot read absent.conf"),
        (
            ["--config", "typo.conf"],
            "typo.conf:2: unknown key 'hartbeat'; did you mean 'heartbeat'?",
        ),
        (["--definitions", "typo.conf"], "typo.conf is not valid JSON"),
    ],
)
def test_a_mistake_gives_one_line(tmp_path, flags, complaint):
    (tmp_path / "typo.conf").write_text("\nhartbeat = 5\n")
    assert complaint in refusal(tmp_path, *flags)


def test_invalid_definitions_leave_a_blank_folder_blank(tmp_path):
    (tmp_path / "1.json").write_text('{"vhosts": [{"name": "first"}]}')
    (tmp_path / "2.json").write_text('{"queues": [{"name": "q", "vhost": "absent"}]}')
    line = refusal(tmp_path, "--data-dir", "data", "--definitions", ".", RABBITMQ_DEFAULT_USER="x")
    assert line.endswith("invalid definitions in 2.json: queues[0] 'q': no vhost 'absent'")
    with Daemon(tmp_path) as daemon:
        assert [vhost["name"] for vhost in Operator(daemon).call("GET", "vhosts")] == ["/"]


def test_a_mistake_at_the_end_of_long_definitions_leaves_a_used_folder_as_it_was(tmp_path):
    with Daemon(tmp_path) as daemon:
        Operator(daemon).call("PUT", "vhosts", "kept")
    vhosts = [{"name": f"v{n}", "description": "x" * 100_000} for n in range(200)]
    (tmp_path / "d.json").write_text(json.dumps({"vhosts": vhosts, "queues": [{"name": "q"}]}))
    assert "'vhost' is missing" in refusal(
        tmp_path, "--data-dir", "data", "--definitions", "d.json"
    )
    with Daemon(tmp_path) as daemon:
        assert [each["name"] for each in Operator(daemon).call("GET", "vhosts")] == ["/", "kept"]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_closes_clients_syncs_and_exits_0(daemon, connect, how):
    channel = connect(daemon.url).channel()
    channel.queue_declare("q", durable=True)
    publish(channel, "q", b"unconfirmed", delivery_mode=2)
    channel.queue_declare("q", passive=True)
    daemon.process.send_signal(how)
    with connection_error(320, "broker forced connection closure with reason 'shutdown'"):
        wait_for_close(channel.connection)
    assert daemon.process.wait(15) == 0
    assert drain(connect(daemon.start().url).channel(), "q") == [b"unconfirmed"]


def test_systemd_is_told_when_it_is_ready_and_the_pid_file_lasts_as_long(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("notify")
        systemd.settimeout(15)
        with Daemon(
            tmp_path, env={"NOTIFY_SOCKET": "notify", "RABBITMQ_PID_FILE": "pid"}
        ) as daemon:
            assert systemd.recv(100) == b"READY=1"
            assert (tmp_path / "pid").read_text() == str(daemon.process.pid)
            assert daemon.stop() == 0 and not (tmp_path / "pid").exists()


def test_the_systemd_units_command_starts_with_an_empty_configuration(tmp_path):
    unit = configparser.ConfigParser()
    unit.read_string((Path(__file__).parents[2] / "packaging/leveret.service").read_text())
    service = unit["Service"]
    _, *words = service["ExecStart"].split()
    for root, key in (("etc", "ConfigurationDirectory"), ("var/lib", "StateDirectory")):
        (tmp_path / root / service[key]).mkdir(parents=True)
    (tmp_path / "etc" / service["ConfigurationDirectory"] / "rabbitmq.conf").touch()
    command = [*LEVERET, *(word.removeprefix("/") for word in words)]
    command += ["--port", "0", "--management-port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any(READY in line for line in process.stdout)
        finally:
            process.terminate()
            process.communicate(timeout=30)
    assert process.returncode == 0
    assert any((tmp_path / "var/lib" / service["StateDirectory"]).iterdir())


def test_settings_reach_clients(tmp_path, connect):
    config = """
        heartbeat = 7
        channel_max = 9
        frame_max = 8192
        max_message_size = 1kB
        connection_max = 1
        prometheus.tcp.port = 0
        tcp_listen_options.backlog = 1
    """
    with Daemon(tmp_path, config=config) as daemon:
        assert "leveret.conf:8: tcp_listen_options.backlog has no effect" in daemon.log
        page = fetch(f"http://127.0.0.1:{daemon.port_of('metrics')}/metrics")
        assert "rabbitmq_connections" in page.text
        connection = connect(daemon.url)
        agreed = connection._impl.params
        assert (agreed.heartbeat, agreed.channel_max, agreed.frame_max) == (7, 9, 8192)
        with pytest.raises(pika.exceptions.AMQPConnectionError):
            connect(daemon.url)
        wait_until(lambda: "connection_max allows 1" in daemon.log)
        channel = connection.channel()
        channel.confirm_delivery()
        with channel_error(406, "message size 1001 is larger than configured max size 1000"):
            publish(channel, "q", bytes(1001))


FORGERY = "x\n2030-01-01 [error] forged \x1b[2J\u2028"


def cause_closes(daemon, connect):
    channel = connect(daemon.url).channel()
    channel.confirm_delivery()
    with channel_error(404):
        publish(channel, "", b"", exchange=FORGERY)
    channel.connection.close()
    RawClient(daemon.url).login().close()
    Operator(daemon).refusal(vhost="absent")


def test_the_log_says_in_one_line_why_each_connection_or_channel_closed(daemon, connect):
    cause_closes(daemon, connect)
    for why in (
        r"\[warning\] closed channel 1 of \S+ -> \S+ in basic.publish: NOT_FOUND - no exchange 'x",
        r"\[info\] closed connection \S+ -> \S+ the client closed it \(200 Normal shutdown\)",
        r"\[warning\] closed connection \S+ -> \S+ the client's socket closed",
        r"\[warning\] closed connection \S+ -> \S+ NOT_ALLOWED - vhost absent not found",
    ):
        wait_until(lambda why=why: re.search(why, daemon.log))
    for line in daemon.log.splitlines():
        assert line.isprintable() and re.match(r"\S+ [\d:.+-]+ \[(info|warning)\] ", line)


def test_json_levels_and_a_file(tmp_path, connect):
    config = "log.console.level = warning\nlog.dir = logs\nlog.file = all.log\n"
    with Daemon(tmp_path, "--log-format", "json", config=config) as daemon:
        cause_closes(daemon, connect)
        assert daemon.stop() == 0
    events = [json.loads(line) for line in daemon.log.splitlines()]
    assert {e["domain"] for e in events if e["level"] == "info"} == {"leveret.startup"}
    assert any(FORGERY in event["msg"] and event["time"] for event in events)
    assert "user 'guest' opened vhost '/'" in (tmp_path / "logs/all.log").read_text()


def test_config_prints_values_and_sources_but_no_secret(tmp_path):
    (tmp_path / "a.conf").write_text(
        "heartbeat = 5\nssl_options.password = s3cr3t\nraft.x = s3cr3t"
    )
    env = dict.fromkeys(("RABBITMQ_DEFAULT_PASS", "RABBITMQ_ERLANG_COOKIE"), "s3cr3t")
    env["RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS"] = "-setcookie s3cr3t"
    plain, as_json = (
        leveret(tmp_path, "config", "--config", "a.conf", "--port", "7", *more, **env).stdout
        for more in ([], ["--json"])
    )
    assert {
        "heartbeat = 5 # a.conf:1",
        "channel_max = 2047 # default",
        "default_pass = (hidden) # RABBITMQ_DEFAULT_PASS",
        "listeners.tcp.default = localhost:7 # --port",
        "# no effect: raft.x # a.conf:3",
    } <= {" ".join(line.split()) for line in plain.splitlines()}
    assert json.loads(as_json)["values"]["heartbeat"] == {"value": "5", "source": "a.conf:1"}
    assert "s3cr3t" not in plain + as_json
