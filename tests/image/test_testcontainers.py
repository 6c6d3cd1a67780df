"""Testcontainers for Python and Java, and then the steps of other modules and options by hand."""

import re
import ssl

import pika
import pytest
from testcontainers.community.rabbitmq import RabbitMqContainer
from testcontainers.core.config import ConnectionMode, testcontainers_config

from tests.clients.programs import build_java
from tests.image.engine import run
from tests.support.amqp import drain, publish
from tests.support.api import Api

GUEST = {"RABBITMQ_DEFAULT_USER": "guest", "RABBITMQ_DEFAULT_PASS": "guest"}


@pytest.fixture
def without_helpers(monkeypatch):
    """The libraries would pull images of their own, to check the engine and to clean up."""
    monkeypatch.setenv("TESTCONTAINERS_RYUK_DISABLED", "true")
    monkeypatch.setenv("TESTCONTAINERS_CHECKS_DISABLE", "true")
    monkeypatch.setenv("TESTCONTAINERS_HOST_OVERRIDE", "127.0.0.1")
    monkeypatch.setattr(testcontainers_config, "ryuk_disabled", True)
    monkeypatch.setattr(testcontainers_config, "tc_host_override", "127.0.0.1")
    monkeypatch.setattr(
        testcontainers_config, "connection_mode_override", ConnectionMode.docker_host
    )


@pytest.fixture(scope="session")
def java_program(tmp_path_factory):
    return build_java("testcontainers", tmp_path_factory.mktemp("java"), "Containers")


@pytest.mark.parametrize(
    "options", [{}, {"port": 5700, "username": "app", "password": "secret", "vhost": "shop"}]
)
def test_the_python_library(image, network, without_helpers, options):
    broker = RabbitMqContainer(image, **options)
    broker.ports = {broker.port: ("127.0.0.1", None)}
    with broker, pika.BlockingConnection(broker.get_connection_params()) as connection:
        channel = connection.channel()
        channel.queue_declare("q", durable=True)
        channel.confirm_delivery()
        publish(channel, "q", b"hello")
        assert drain(channel, "q") == [b"hello"]


def test_the_java_library(image, java_program, network, without_helpers, tmp_path):
    (tmp_path / "rabbitmq.conf").write_text("channel_max = 77\n")
    said = run(*java_program, image, tmp_path / "rabbitmq.conf")
    assert said.splitlines() == ["channel_max 77", "routed"]


def test_node_waits_for_the_log_line_and_connects_as_guest(container, connect):
    broker = container(env=GUEST).start()
    assert connect(broker.url("guest:guest")).is_open
    assert Api.at(broker.http()).call("GET", "whoami")["name"] == "guest"


@pytest.mark.parametrize(
    ("named", "name", "text"),
    [
        ("rabbitmq-custom", "rabbitmq-custom.conf", "channel_max = 77\n"),
        ("rabbitmq-custom.config", "rabbitmq-custom.config", "[{rabbit, [{channel_max, 77}]}].\n"),
    ],
)
def test_java_copies_a_configuration_file(container, connect, named, name, text):
    env = GUEST | {"RABBITMQ_CONFIG_FILE": f"/etc/rabbitmq/{named}"}
    broker = container(env=env, files={name: text}).start()
    # Java's pattern must match a whole line, and is awaited once.
    assert len(re.findall(r"(?m)^.*Server startup complete.*$", broker.log)) == 1
    assert connect(broker.url("guest:guest"))._impl.params.channel_max == 77


def test_java_executes_its_declarations(container):
    broker = container(env=GUEST).start()
    script = """
        rabbitmq-plugins enable rabbitmq_consistent_hash_exchange rabbitmq_management
        rabbitmqadmin declare vhost name=v tracing=false
        rabbitmqadmin declare vhost_limit vhost=v name=max-queues value=9
        rabbitmqadmin declare user name=u password=p tags=
        rabbitmqadmin declare permission vhost=v user=u 'configure=.*' 'write=.*' 'read=.*'
        rabbitmqadmin --vhost=v declare exchange name=x type=topic auto_delete=false \\
            internal=false durable=true 'arguments={}'
        rabbitmqadmin --vhost=v declare queue name=q auto_delete=false durable=true \\
            'arguments={"x-message-ttl":1000}'
        rabbitmqadmin --vhost=v declare binding source=x destination=q routing_key=k \\
            destination_type=queue 'arguments={}'
        rabbitmqadmin declare policy --vhost=v name=p pattern=q 'definition={"max-length":5}'
        rabbitmqadmin declare operator_policy name=o pattern=q priority=1 apply-to=queues \\
            'definition={"max-length":3}'
    """
    broker.output("bash", "-ec", script)
    api = Api.at(broker.http())
    queue = api.call("GET", "queues/v/q")
    assert queue["arguments"] == {"x-message-ttl": 1000, "x-queue-type": "classic"}
    assert queue["policy"] == "p"
    assert [b["routing_key"] for b in api.call("GET", "bindings/v/e/x/q/q")] == ["k"]
    assert api.call("GET", "permissions/v/u")["read"] == ".*"
    # The administrator that Java hands out must be able to use the new virtual host.
    assert api.call("GET", "permissions/v/guest")["write"] == ".*"


@pytest.mark.parametrize("verify", ["verify_none", "verify_peer"])
def test_go_turns_on_tls(container, tmp_path, verify):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    run(
        *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=broker"),
        *("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate),
    )
    settings = {
        "default_user": "guest",
        "default_pass": "guest",
        "listeners.tcp": "none",
        "listeners.ssl.default": 5671,
        "ssl_options.cacertfile": "/etc/rabbitmq/ca_cert.pem",
        "ssl_options.certfile": "/etc/rabbitmq/rabbitmq_cert.pem",
        "ssl_options.keyfile": "/etc/rabbitmq/rabbitmq_key.pem",
        "ssl_options.depth": 1,
        "ssl_options.verify": verify,
        "ssl_options.fail_if_no_peer_cert": str(verify == "verify_peer").lower(),
    }
    files = {
        "rabbitmq-testcontainers.conf": "\n".join(f"{k} = {v}" for k, v in settings.items()),
        "ca_cert.pem": certificate.read_text(),
        "rabbitmq_cert.pem": certificate.read_text(),
        "rabbitmq_key.pem": key.read_text(),
    }
    env = GUEST | {"RABBITMQ_CONFIG_FILE": "/etc/rabbitmq/rabbitmq-testcontainers.conf"}
    broker = container(env=env, files=files, ports=[5671]).start()
    assert "started TLS (SSL) listener on [::]:5671" in broker.log
    context = ssl.create_default_context(cafile=certificate)
    context.load_cert_chain(certificate, key)
    tls = pika.SSLOptions(context, "127.0.0.1")
    parameters = pika.ConnectionParameters("127.0.0.1", broker.port(5671), ssl_options=tls)
    with pika.BlockingConnection(parameters) as connection:
        connection.channel().queue_declare("q")
    broker.await_health()
