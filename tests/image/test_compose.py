"""Compose checks the files, and buildah runs the services as they describe them."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.image.buildah import REPOSITORY, run
from tests.image.conftest import HOST
from tests.support.waiting import wait_until

# Whichever test comes first waits for the build.
pytestmark = pytest.mark.timeout(1200)


def services_of(path):
    if shutil.which("docker-compose"):
        compose = ["docker-compose"]
    else:
        assert shutil.which("docker"), "install Docker Compose 2 or later; it needs no engine"
        compose = ["docker", "compose"]
    services = json.loads(run(*compose, "-f", path, "config", "--format", "json"))["services"]
    for build in filter(None, (service.get("build") for service in services.values())):
        assert Path(build["context"], build["dockerfile"]).is_file()
    return services


def test_the_broker_file_names_guest_and_publishes_on_loopback(container, connect):
    service = services_of(REPOSITORY / "docker/compose.yaml")["broker"]
    assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
    env = service["environment"]
    broker = container(env=env).start()
    assert [volume["target"] for volume in service["volumes"]] == list(broker.volumes)
    assert all(f"0.0.0.0:{port['target']}" in broker.log for port in service["ports"])
    # A published port makes a client come from outside. pika's default login is guest.
    assert connect(f"amqp://{HOST}").is_open


def test_the_manuals_first_line_is_all_that_guest_needs(container, connect):
    first = re.search(r"```\w*\n(\w+): (\w+)\n```", (REPOSITORY / "docs/docker.md").read_text())
    container(env={first[1]: first[2]}).start()
    assert connect(f"amqp://{HOST}").is_open


def test_the_examples_tests_pass_once_the_broker_is_healthy(container, example_image):
    services = services_of(REPOSITORY / "docker/example/compose.yaml")
    assert services["tests"]["depends_on"]["broker"]["condition"] == "service_healthy"
    broker = container(env=services["broker"]["environment"])
    broker.launch()
    wait_until(broker.is_healthy, timeout=60)
    # Compose's name server would answer for "broker".
    env = services["tests"]["environment"]
    env = {name: value.replace("@broker:", f"@{HOST}:") for name, value in env.items()}
    tests = container(example_image, env=env)
    tests.launch()
    assert tests.process.wait(60) == 0 and "2 passed" in tests.log, tests.log


def test_the_documented_migration_is_a_valid_file_that_works(container, connect, tmp_path):
    (text,) = re.findall(r"```yaml\n(.*?)```", (REPOSITORY / "docs/docker.md").read_text(), re.S)
    (tmp_path / "compose.yaml").write_text(text)
    (service,) = services_of(tmp_path / "compose.yaml").values()
    broker = container(env=service["environment"]).start()
    broker.output(*service["healthcheck"]["test"][1:])
    assert connect().is_open


def test_an_invalid_file_would_be_noticed(tmp_path):
    (tmp_path / "compose.yaml").write_text("services: {broker: {image: leveret, prots: []}}")
    with pytest.raises(AssertionError, match="prots"):
        services_of(tmp_path / "compose.yaml")
