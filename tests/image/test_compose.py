"""The compose files, and the manual's, as Compose runs them."""

import re

import pytest

from tests.image.compose import Project
from tests.image.engine import PREFIX, REPOSITORY, until
from tests.support.amqp import drain, publish
from tests.support.api import Api

GUEST = "guest:guest"
MANUAL = (REPOSITORY / "docs/docker.md").read_text()


@pytest.fixture
def project(image, build_arguments, network, tmp_path, unique):
    made = []

    def project(path, **variables):
        made.append(
            Project(REPOSITORY / path, unique(PREFIX), tmp_path, build_arguments, variables)
        )
        return made[-1]

    yield project
    for each in made:
        each.remove()


def store(connection, body):
    with connection:
        channel = connection.channel()
        channel.queue_declare("q", durable=True)
        channel.confirm_delivery()
        publish(channel, "q", body, delivery_mode=2)


def test_the_broker_keeps_its_messages_through_every_kind_of_restart(project, connect):
    compose = project("docker/compose.yaml")
    compose.up()
    broker = compose.container("broker")
    url = broker.url(GUEST)
    store(connect(url), b"restarted")

    compose("restart")
    broker.await_health()
    store(connect(url), b"exited")

    starts = broker.log.count("Server startup complete")
    broker.exec("rabbitmqctl", "stop")
    until(lambda: broker.log.count("Server startup complete") > starts)
    store(connect(url), b"removed")

    compose("down")
    compose.up()
    assert drain(connect(url).channel(), "q") == [b"restarted", b"exited", b"removed"]


def test_a_standby_takes_over_from_a_killed_leader(project, connect):
    compose = project("docker/cluster.yaml", DATABASE_PASSWORD="secret")
    assert sum("build" in service for service in compose.services.values()) == 1
    compose.up()
    nodes = [compose.container(name) for name in ("one", "two")]
    standby, leader = sorted(nodes, key=lambda node: node.log.rfind("this node leads") >= 0)
    store(connect(standby.url(GUEST)), b"before")

    takeovers = standby.log.count("this node leads")
    leader.kill()
    until(lambda: standby.log.count("this node leads") > takeovers)
    store(connect(standby.url(GUEST)), b"after")

    compose.up()
    assert drain(connect(leader.url(GUEST)).channel(), "q") == [b"before", b"after"]


def test_the_examples_tests_pass(project):
    compose = project("docker/example/compose.yaml")
    compose("up", "--wait", "broker")
    assert "2 passed" in compose("run", "--build", "--rm", "tests")


def test_the_manuals_file_works_and_a_memory_limit_is_heeded(project, connect, tmp_path):
    (text,) = re.findall(r"```yaml\n(.*?)```", MANUAL, re.S)
    (tmp_path / "compose.yaml").write_text(text)
    compose = project(tmp_path / "compose.yaml")
    compose.services["rabbitmq"]["mem_limit"] = "400m"
    compose.up()
    broker = compose.container("rabbitmq")
    assert connect(broker.url()).is_open
    (node,) = Api.at(broker.http(), "app", "secret").call("GET", "nodes")
    assert node["mem_limit"] == pytest.approx(0.6 * 400 * 2**20)


def test_the_manuals_first_line_is_all_that_guest_needs(container, connect):
    name, value = re.search(r"```\w*\n(\w+): (\w+)\n```", MANUAL).groups()
    assert connect(container(env={name: value}).start().url(GUEST)).is_open
