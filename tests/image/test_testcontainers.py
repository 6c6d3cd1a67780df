"""What the RabbitMQ modules of Testcontainers set, copy, wait for and execute.

The libraries need a Docker engine, so their steps are repeated here.
"""

import re
import ssl

import pika
import pytest

from tests.image.buildah import run
from tests.image.conftest import HOST
from tests.support.api import Api
from tests.support.waiting import wait_until

GUEST = {"RABBITMQ_DEFAULT_USER": "guest", "RABBITMQ_DEFAULT_PASS": "guest"}
GUEST_URL = f"amqp://guest:guest@{HOST}"

# Whichever test comes first waits for the build.
pytestmark = pytest.mark.timeout(1200)


def test_node_waits_for_the_log_line_and_connects_as_guest(container, connect):
    container(env=GUEST).start()
    assert connect(f"amqp://{HOST}:5672").is_open
    assert Api.at(f"http://{HOST}:15672").call("GET", "whoami")["name"] == "guest"


def test_python_sets_the_port_and_waits_for_a_connection(container, connect):
    container(env=GUEST | {"RABBITMQ_NODE_PORT": "5700"}).launch()

    def opened():
        try:
            return connect(f"{GUEST_URL}:5700")
        except pika.exceptions.AMQPConnectionError:
            return None

    wait_until(opened, timeout=60).channel().queue_declare("q")


@pytest.mark.parametrize(
    ("named", "name", "text"),
    [
        ("rabbitmq-custom.conf", "rabbitmq-custom.conf", "channel_max = 77\n"),
        ("rabbitmq-custom", "rabbitmq-custom.conf", "channel_max = 77\n"),
        ("rabbitmq-custom.config", "rabbitmq-custom.config", "[{rabbit, [{channel_max, 77}]}].\n"),
    ],
)
def test_java_copies_a_configuration_file(container, connect, named, name, text):
    env = GUEST | {"RABBITMQ_CONFIG_FILE": f"/etc/rabbitmq/{named}"}
    broker = container(env=env, files={name: text}).start()
    # Java's pattern must match a whole line, and is awaited once.
    assert len(re.findall(r"(?m)^.*Server startup complete.*$", broker.log)) == 1
    assert connect(GUEST_URL)._impl.params.channel_max == 77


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
    api = Api.at(f"http://{HOST}:15672")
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
        *("-addext", f"subjectAltName=IP:{HOST}", "-keyout", key, "-out", certificate),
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
    broker = container(env=env, files=files).start()
    assert "started TLS (SSL) listener on [::]:5671" in broker.log
    context = ssl.create_default_context(cafile=certificate)
    context.load_cert_chain(certificate, key)
    parameters = pika.ConnectionParameters(HOST, 5671, ssl_options=pika.SSLOptions(context, HOST))
    with pika.BlockingConnection(parameters) as connection:
        connection.channel().queue_declare("q")
    assert broker.is_healthy()
