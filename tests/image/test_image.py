"""The image as `docker run` and compose files use it."""

import json
import os
import shutil
import urllib.request
from pathlib import Path

import pika
import pytest

from tests.image.conftest import HOST
from tests.support.amqp import connection_error, drain, publish
from tests.support.api import Api
from tests.support.waiting import wait_until

LOGIN = {"RABBITMQ_DEFAULT_USER": "app", "RABBITMQ_DEFAULT_PASS": "secret"}
HOME = "/var/lib/rabbitmq"

# Whichever test comes first waits for the build.
pytestmark = pytest.mark.timeout(1200)


def user_of(container):
    status = Path(f"/proc/{container.main_pid()}/status").read_text()
    fields = dict(line.split(":", 1) for line in status.splitlines())
    return {int(number) for number in (fields["Uid"] + fields["Gid"]).split()}


def store_a_message(channel):
    channel.queue_declare("q", durable=True)
    channel.confirm_delivery()
    publish(channel, "q", b"kept", delivery_mode=2)


def rabbitmq_folder(folder):
    """Laid out as a RabbitMQ leaves it."""
    node = folder / "mnesia/rabbit@host"
    node.mkdir(parents=True)
    (node / "rabbit_durable_queue.DCD").write_bytes(b"theirs")
    (folder / ".erlang.cookie").write_text("COOKIE")
    return folder


def fingerprint(folder):
    return {
        path: (path.stat().st_uid, path.stat().st_ctime_ns)
        for path in folder.rglob("*")
        if "leveret" not in path.relative_to(folder).parts
    }


def test_it_runs_compiled_and_unprivileged_and_stops_cleanly(container, connect):
    broker = container(env=LOGIN)
    assert not broker.is_healthy()
    broker.launch()
    wait_until(broker.is_healthy, timeout=60)
    channel = connect().channel()
    store_a_message(channel)
    assert "running compiled" in broker.log and "WARNING" not in broker.log.upper(), broker.log
    assert user_of(broker) == {999}
    assert broker.stop() == 0
    with connection_error(320):
        channel.connection.process_data_events(10)
    assert not broker.is_healthy()
    broker.start()
    assert drain(connect().channel(), "q") == [b"kept"]
    broker.kill()
    assert not broker.is_healthy()
    assert broker.start().is_healthy()


def test_it_has_no_build_tools(image):
    tools = ["usr/bin/gcc", "source", "opt/leveret/bin/pip", "opt/leveret/bin/mypy"]
    assert [tool for tool in tools if os.path.lexists(image.root / tool)] == []


def test_http_is_reached_from_outside_without_the_test_controls(container):
    container(env=LOGIN).start()
    api = Api.at(f"http://{HOST}:15672", "app", "secret")
    assert api.call("GET", "overview")["product_name"] == "Leveret"
    assert api.status("POST", "testing/reset") == 404
    with urllib.request.urlopen(f"http://{HOST}:15672/") as console:
        assert b"<html" in console.read()
    with pytest.raises(OSError, match="refused"):
        urllib.request.urlopen(f"http://{HOST}:15692/metrics")


def test_guest_stays_on_loopback_unless_named(container, connect):
    container().start()
    assert connect("amqp://guest:guest@127.0.0.1").is_open
    with pytest.raises(pika.exceptions.ProbableAuthenticationError, match="RABBITMQ_DEFAULT_USER"):
        connect(f"amqp://guest:guest@{HOST}")


def test_rabbitmqs_commands_are_on_the_path(container, connect):
    broker = container(env=LOGIN).start()
    script = """
        rabbitmq-diagnostics -q ping
        rabbitmq-diagnostics -q check_running
        rabbitmq-diagnostics -q check_port_connectivity
        rabbitmqctl status
        rabbitmqctl node_health_check
        </dev/tcp/127.0.0.1/5672
        rabbitmq-plugins enable rabbitmq_delayed_message_exchange
        rabbitmqctl add_user worker 'two words'
        rabbitmqctl set_permissions -p / worker '.*' '.*' '.*'
    """
    assert "Ping succeeded" in broker.output("bash", "-ec", script)
    assert connect(f"amqp://worker:two%20words@{HOST}").is_open
    assert broker.exec("rabbitmq-plugins", "enable", "rabbitmq_mqtt").returncode == 70
    broker.output("rabbitmqctl", "stop")
    assert broker.process.wait(10) == 0


def test_mounted_files_configure_it(container, connect):
    definitions = {"queues": [{"name": "orders", "vhost": "/", "durable": True}]}
    files = {
        "rabbitmq.conf": "load_definitions = /etc/rabbitmq/definitions.json\r\n",
        "conf.d/20-port.conf": "listeners.tcp.default = 5673\n",
        "definitions.json": json.dumps(definitions),
        "enabled_plugins": "[rabbitmq_management,rabbitmq_delayed_message_exchange].",
    }
    broker = container(env=LOGIN, files=files).start()
    connect(f"amqp://app:secret@{HOST}:5673").channel().queue_declare("orders", passive=True)
    assert broker.is_healthy()


def test_what_is_not_implemented_stops_it_by_name(container):
    broker = container(files={"enabled_plugins": "[rabbitmq_mqtt]."})
    broker.launch()
    assert broker.process.wait(30) == 1
    assert "rabbitmq_mqtt" in broker.log


@pytest.mark.parametrize(
    "command",
    [
        ["--port", "5680"],
        ["rabbitmq-server", "--port", "5680"],
        ["leveret", "serve", "--port", "5680"],
        ["sh", "-c", "rabbitmq-plugins enable --offline rabbitmq_management && "
         "exec docker-entrypoint.sh rabbitmq-server --port 5680"],
        ["sh", "-c", "rabbitmq-server -detached && rabbitmqctl await_startup && "
         "rabbitmqctl shutdown && exec rabbitmq-server --port 5680"],
    ],
)  # fmt: skip
def test_the_command_can_be_replaced(container, connect, command):
    broker = container(env=LOGIN, command=command).start()
    connect(f"amqp://app:secret@{HOST}:5680").close()
    assert user_of(broker) == {999}
    assert broker.stop() == 0


@pytest.mark.parametrize("user", [None, "999:999", "1234:1234"])
def test_a_rabbitmqs_data_is_left_as_it_is(container, connect, tmp_path, user):
    folder = rabbitmq_folder(tmp_path / "volume")
    folder.chmod(0o755 if user is None else 0o1777)
    before = fingerprint(folder)
    broker = container(env=LOGIN, volumes={HOME: folder}, user=user).start()
    store_a_message(connect().channel())
    assert user_of(broker) == {1234 if user == "1234:1234" else 999}
    assert broker.is_healthy()
    assert broker.stop() == 0
    assert fingerprint(folder) == before
    assert sorted(os.listdir(folder)) == [".erlang.cookie", "leveret", "mnesia"]


@pytest.mark.parametrize("mode", [0o755, 0o700])
def test_a_fresh_folder_of_roots_is_taken_over(container, connect, tmp_path, mode):
    (tmp_path / "fresh").mkdir(mode)
    broker = container(env=LOGIN, volumes={HOME: tmp_path / "fresh"}).start()
    store_a_message(connect().channel())
    assert user_of(broker) == {999} and broker.is_healthy()
    assert {path.stat().st_uid for path in (tmp_path / "fresh").rglob("*")} == {999}
    assert (tmp_path / "fresh").stat().st_uid == (0 if mode == 0o755 else 999)


def test_a_root_that_may_not_drop_its_rights_does_not_serve(container):
    broker = container()
    broker.options += ["--cap-drop=CAP_SETUID", "--cap-drop=CAP_SETGID"]
    broker.launch()
    assert broker.process.wait(30) == 1
    assert "name that one with 'user:'" in broker.log


def test_an_empty_folder_may_be_mounted_for_the_configuration(container, connect, tmp_path):
    (tmp_path / "empty").mkdir()
    container(env=LOGIN, volumes={"/etc/rabbitmq": tmp_path / "empty"}).start()
    assert connect().is_open


def test_a_folder_that_it_cannot_write_to_is_explained(container, tmp_path):
    (tmp_path / "roots").mkdir(0o755)
    broker = container(volumes={HOME: tmp_path / "roots"}, user="999:999")
    broker.launch()
    assert broker.process.wait(30) == 1
    assert "cannot write to /var/lib/rabbitmq/leveret" in broker.log
    assert "leave 'user:' out" in broker.log


@pytest.mark.parametrize("user", [None, "999:999"])
def test_data_is_kept_when_only_the_mnesia_folder_is_mounted(container, connect, tmp_path, user):
    folder = rabbitmq_folder(tmp_path / "volume") / "mnesia"
    if user:
        shutil.chown(folder, 999, 999)
    before = fingerprint(folder)
    first = container(env=LOGIN, volumes={f"{HOME}/mnesia": folder}, user=user).start()
    store_a_message(connect().channel())
    first.kill()
    second = container(env=LOGIN, volumes={f"{HOME}/mnesia": folder}, user=user).start()
    assert drain(connect().channel(), "q") == [b"kept"]
    assert second.is_healthy() and second.stop() == 0
    assert second.start().is_healthy()
    assert fingerprint(folder) == before
