"""The image as `docker run` and compose files use it."""

import base64
import json
import os
import shutil
import urllib.request

import pika
import pytest

from tests.image.engine import is_podman, podman, run, until
from tests.support.amqp import connection_error, drain, publish
from tests.support.api import Api
from tests.support.mqtt import Mqtt
from tests.support.stomp import Stomp

LOGIN = {"RABBITMQ_DEFAULT_USER": "app", "RABBITMQ_DEFAULT_PASS": "secret"}
HOME = "/var/lib/rabbitmq"


def user_of(container):
    status = container.output("cat", "/proc/1/status")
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
    broker = container(env=LOGIN).launch()
    broker.await_health()
    channel = connect(broker.url()).channel()
    store_a_message(channel)
    assert "running compiled" in broker.log and "WARNING" not in broker.log.upper(), broker.log
    assert user_of(broker) == {999}
    assert broker.stop() == 0
    with connection_error(320):
        channel.connection.process_data_events(10)
    broker.start()
    assert drain(connect(broker.url()).channel(), "q") == [b"kept"]
    broker.kill()
    broker.start().await_health()


def test_the_engine_is_told_to_check_its_health_within_the_first_second(image):
    (described,) = json.loads(run(*(podman() if is_podman() else ["docker"]), "inspect", image))
    check = described.get("Healthcheck") or described["Config"]["Healthcheck"]
    assert 0 < check["StartInterval"] < 10**9 < check["StartPeriod"]


def test_it_is_not_healthy_without_a_broker(container):
    idle = container(command=["sleep", "infinity"]).launch()
    health = until(lambda: (now := idle.inspect()["State"]["Health"]).get("Log") and now)
    assert health["Status"] == "starting" and health["Log"][0]["ExitCode"] != 0


def test_it_has_no_build_tools(container):
    listing = container(command=["find", "/", "/usr/bin", "/opt/leveret/bin", "-maxdepth", "1"])
    assert listing.launch().wait() == 0
    tools = {"/usr/bin/gcc", "/source", "/opt/leveret/bin/pip", "/opt/leveret/bin/mypy"}
    assert not tools & set(listing.log.split())


def test_http_is_reached_from_outside_without_the_test_controls(container):
    broker = container(env=LOGIN, ports=[15692]).start()
    api = Api.at(broker.http(), "app", "secret")
    assert api.call("GET", "overview")["product_name"] == "Leveret"
    assert api.status("POST", "testing/reset") == 404
    with urllib.request.urlopen(broker.http()) as console:
        assert b"<html" in console.read()
    with pytest.raises(OSError):
        urllib.request.urlopen(f"{broker.http(15692)}/metrics")


def test_guest_stays_on_loopback_unless_named(container, connect):
    broker = container().start()
    login = "import urllib.request as u; u.urlopen(u.Request(%r, headers=%r))"
    guest = {"Authorization": "Basic " + base64.b64encode(b"guest:guest").decode()}
    broker.output("python3", "-c", login % ("http://127.0.0.1:15672/api/whoami", guest))
    with pytest.raises(pika.exceptions.ProbableAuthenticationError, match="RABBITMQ_DEFAULT_USER"):
        connect(broker.url("guest:guest"))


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
    assert connect(broker.url("worker:two%20words")).is_open
    assert broker.exec("rabbitmq-plugins", "enable", "rabbitmq_stream").returncode == 70
    # The engine may end the command together with the container.
    broker.exec("rabbitmqctl", "stop")
    assert broker.wait() == 0


def test_mounted_files_configure_it(container, connect):
    definitions = {"queues": [{"name": "orders", "vhost": "/", "durable": True}]}
    files = {
        "rabbitmq.conf": "load_definitions = /etc/rabbitmq/definitions.json\r\n",
        "conf.d/20-port.conf": "listeners.tcp.default = 5673\n",
        "definitions.json": json.dumps(definitions),
        "enabled_plugins": "[rabbitmq_management,rabbitmq_delayed_message_exchange].",
    }
    broker = container(env=LOGIN, files=files, ports=[5673]).start()
    connect(broker.url(port=5673)).channel().queue_declare("orders", passive=True)
    broker.await_health()


def test_a_plugin_opens_its_port_at_the_next_start(container):
    broker = container(env=LOGIN, ports=[61613, 15674, 1883]).start()
    broker.output("rabbitmq-plugins", "enable", "--offline", "rabbitmq_web_stomp", "rabbitmq_mqtt")
    broker.stop()
    broker.start()
    broker.await_health()
    for way, port in ((Stomp.over_tcp, 61613), (Stomp.over_websocket, 15674)):
        way(broker.port(port)).connect(login="app", passcode="secret").disconnect()
    Mqtt(broker.port(1883)).connect(login=("app", "secret")).close()
    with Stomp.over_tcp(broker.port(61613)) as stranger:
        assert "guest" in stranger.refusal()


def test_what_is_not_implemented_stops_it_by_name(container):
    broker = container(files={"enabled_plugins": "[rabbitmq_stream]."})
    broker.launch()
    assert broker.wait() == 1
    assert "rabbitmq_stream" in broker.log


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
    broker = container(env=LOGIN, command=command, ports=[5680]).start()
    connect(broker.url(port=5680)).close()
    assert user_of(broker) == {999}
    assert broker.stop() == 0


@pytest.mark.parametrize("user", [None, "999:999", "1234:1234"])
def test_a_rabbitmqs_data_is_left_as_it_is(container, connect, tmp_path, user):
    folder = rabbitmq_folder(tmp_path / "volume")
    folder.chmod(0o755 if user is None else 0o1777)
    before = fingerprint(folder)
    broker = container(env=LOGIN, volumes={HOME: folder}, user=user).start()
    store_a_message(connect(broker.url()).channel())
    assert user_of(broker) == {1234 if user == "1234:1234" else 999}
    broker.await_health()
    assert broker.stop() == 0
    assert fingerprint(folder) == before
    assert sorted(os.listdir(folder)) == [".erlang.cookie", "leveret", "mnesia"]


@pytest.mark.parametrize("mode", [0o755, 0o700])
def test_a_fresh_folder_of_roots_is_taken_over(container, connect, tmp_path, mode):
    (tmp_path / "fresh").mkdir(mode)
    broker = container(env=LOGIN, volumes={HOME: tmp_path / "fresh"}).start()
    store_a_message(connect(broker.url()).channel())
    assert user_of(broker) == {999}
    broker.await_health()
    assert {path.stat().st_uid for path in (tmp_path / "fresh").rglob("*")} == {999}
    assert (tmp_path / "fresh").stat().st_uid == (0 if mode == 0o755 else 999)


def test_a_root_that_may_not_drop_its_rights_does_not_serve(container):
    broker = container("--cap-drop=SETUID", "--cap-drop=SETGID")
    broker.launch()
    assert broker.wait() == 1
    assert "name that one with 'user:'" in broker.log


def test_an_empty_folder_may_be_mounted_for_the_configuration(container, connect, tmp_path):
    (tmp_path / "empty").mkdir()
    broker = container(env=LOGIN, volumes={"/etc/rabbitmq": tmp_path / "empty"}).start()
    assert connect(broker.url()).is_open


def test_a_folder_that_it_cannot_write_to_is_explained(container, tmp_path):
    (tmp_path / "roots").mkdir(0o755)
    broker = container(volumes={HOME: tmp_path / "roots"}, user="999:999")
    broker.launch()
    assert broker.wait() == 1
    assert "cannot write to /var/lib/rabbitmq/leveret" in broker.log
    assert "leave 'user:' out" in broker.log


@pytest.mark.parametrize("user", [None, "999:999"])
def test_data_is_kept_when_only_the_mnesia_folder_is_mounted(container, connect, tmp_path, user):
    folder = rabbitmq_folder(tmp_path / "volume") / "mnesia"
    if user:
        shutil.chown(folder, 999, 999)
    before = fingerprint(folder)
    first = container(env=LOGIN, volumes={f"{HOME}/mnesia": folder}, user=user).start()
    store_a_message(connect(first.url()).channel())
    first.kill()
    second = container(env=LOGIN, volumes={f"{HOME}/mnesia": folder}, user=user).start()
    assert drain(connect(second.url()).channel(), "q") == [b"kept"]
    second.await_health()
    assert second.stop() == 0
    second.start().await_health()
    assert fingerprint(folder) == before
