"""One broker with STOMP for these tests. With --rabbitmq it is a RabbitMQ."""

import contextlib

import pytest

from tests.support.daemon import Daemon
from tests.support.rabbitmq import RabbitMQ, free_port
from tests.support.stomp import LISTENERS, Stomp


@pytest.fixture(scope="session")
def broker(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stomp")
    if not request.config.getoption("--rabbitmq"):
        with Daemon(folder, config=LISTENERS + request.config.getoption("--broker-config")) as own:
            own.stomp_port, own.web_port = own.port_of("stomp"), own.port_of("web_stomp")
            yield own
        return
    reference = RabbitMQ(folder, plugins=("rabbitmq_web_stomp", "rabbitmq_management"))
    reference.stomp_port, reference.web_port = free_port(), free_port()
    reference.settings = {
        "stomp.listeners.tcp.1": f"127.0.0.1:{reference.stomp_port}",
        "web_stomp.tcp.ip": "127.0.0.1",
        "web_stomp.tcp.port": reference.web_port,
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
