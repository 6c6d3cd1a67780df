"""One broker with every protocol for these tests. With --rabbitmq it is a RabbitMQ."""

import contextlib

import pytest

from tests.support.daemon import Daemon
from tests.support.rabbitmq import RabbitMQ, free_port
from tests.support.stomp import LISTENERS, Stomp

_FOR_CROSSING = "mqtt.listeners.tcp.1 = 0\nweb_mqtt.tcp.port = 0\nweb_amqp.enabled = true\n"


@pytest.fixture(scope="session")
def broker(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stomp")
    if not request.config.getoption("--rabbitmq"):
        config = LISTENERS + _FOR_CROSSING + request.config.getoption("--broker-config")
        with Daemon(folder, config=config) as own:
            own.mqtt_port, own.web_mqtt_port = own.port_of("mqtt"), own.port_of("web_mqtt")
            own.stomp_port, own.web_port = own.port_of("stomp"), own.port_of("web_stomp")
            yield own
        return
    reference = RabbitMQ(
        folder, plugins=("rabbitmq_web_stomp", "rabbitmq_web_mqtt", "rabbitmq_management")
    )
    reference.mqtt_port, reference.web_mqtt_port = free_port(), free_port()
    reference.stomp_port, reference.web_port = free_port(), free_port()
    reference.settings = {
        "stomp.listeners.tcp.1": f"127.0.0.1:{reference.stomp_port}",
        "web_stomp.tcp.ip": "127.0.0.1",
        "web_stomp.tcp.port": reference.web_port,
        "mqtt.listeners.tcp.1": f"127.0.0.1:{reference.mqtt_port}",
        "web_mqtt.tcp.ip": "127.0.0.1",
        "web_mqtt.tcp.port": reference.web_mqtt_port,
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
def dial(broker):
    """Opens clients that have sent nothing yet, and drops them after the test."""
    with contextlib.ExitStack() as clients:

        def dial(way="tcp", **options):
            if way == "tcp":
                return clients.enter_context(Stomp.over_tcp(broker.stomp_port))
            return clients.enter_context(Stomp.over_websocket(broker.web_port, **options))

        yield dial


@pytest.fixture
def client(dial):
    return dial().connect()


@pytest.fixture
def name(unique):
    return unique("q")


@pytest.fixture
def queue(name):
    return f"/queue/{name}"
