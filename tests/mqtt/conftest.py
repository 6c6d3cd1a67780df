"""One broker with MQTT for these tests. With --rabbitmq it is a RabbitMQ."""

import contextlib

import pytest

import leveret
from tests.support.daemon import Daemon
from tests.support.mqtt import LISTENERS, Mqtt
from tests.support.rabbitmq import RabbitMQ, free_port


@pytest.fixture(scope="session")
def broker(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mqtt")
    if not request.config.getoption("--rabbitmq"):
        config = f"{LISTENERS}web_mqtt.tcp.port = 0\n{request.config.getoption('--broker-config')}"
        with Daemon(folder, config=config) as own:
            own.mqtt_port, own.web_port = own.port_of("mqtt"), own.port_of("web_mqtt")
            yield own
        return
    reference = RabbitMQ(folder, plugins=("rabbitmq_web_mqtt", "rabbitmq_management"))
    reference.mqtt_port, reference.web_port = free_port(), free_port()
    reference.settings = {
        "mqtt.listeners.tcp.1": f"127.0.0.1:{reference.mqtt_port}",
        "web_mqtt.tcp.ip": "127.0.0.1",
        "web_mqtt.tcp.port": reference.web_port,
    }
    with reference:
        reference.version = reference.wait_for_api()["rabbitmq_version"]
        yield reference


@pytest.fixture(scope="session")
def broker_url(broker):
    return broker.url


@pytest.fixture(scope="session")
def rabbitmq_major(broker):
    return int(broker.version.split(".")[0]) if isinstance(broker, RabbitMQ) else None


@pytest.fixture
def dial_at():
    """Opens clients that have sent nothing yet, and drops them after the test."""
    with contextlib.ExitStack() as clients:
        yield lambda *where, **options: clients.enter_context(Mqtt(*where, **options))


@pytest.fixture
def dial(broker, dial_at):
    return lambda version=4: dial_at(broker.mqtt_port, version)


@pytest.fixture
def client(dial):
    return dial().connect()


@pytest.fixture
def topic(unique):
    return unique()


@pytest.fixture(params=[3, 4, pytest.param(5, marks=pytest.mark.rabbitmq4("version 5 is newer"))])
def version(request):
    return request.param


@pytest.fixture
def embedded(dial_at, tmp_path):
    """A broker of the test's own, whose clock it can move."""
    with leveret.Broker(protocols=["mqtt"], management=True, data_dir=tmp_path) as own:
        own.dial = lambda version=5: dial_at(own.port_of("mqtt"), version)
        yield own


@pytest.fixture
def start(dial_at, tmp_path):
    """Starts a Leveret with these settings."""
    with contextlib.ExitStack() as brokers:

        def start(*settings):
            own = brokers.enter_context(Daemon(tmp_path, config=LISTENERS + "\n".join(settings)))
            own.dial = lambda version=5: dial_at(own.port_of("mqtt"), version)
            return own

        yield start
