import contextlib
import os
import tempfile
from pathlib import Path

import pytest

from tests.image import stand_ins
from tests.image.engine import IMAGE, PREFIX, REPOSITORY, Container, Podman, attempt, require, run


def pytest_collection_modifyitems(items):
    # Whichever test comes first waits for the images.
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.timeout(1200))


@pytest.fixture(scope="session")
def engine():
    """Sets DOCKER_HOST if need be. Its value leads to the network of the published ports."""
    require("docker")
    if os.environ.get("DOCKER_HOST"):
        yield contextlib.nullcontext
        return
    with Podman() as podman, pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCKER_HOST", podman.url)
        patch.setenv("DOCKER_BUILDKIT", "0")
        yield podman.network


@pytest.fixture(scope="session")
def build_arguments(engine):
    """Those of the Dockerfile, for a stand-in as its base and the wheel that `make` has built."""
    (wheel,) = REPOSITORY.glob("build/wheel/*.whl")
    try:
        stand_ins.make(wheel)
        yield {"BASE": stand_ins.PYTHON, "WHEEL": str(wheel.relative_to(REPOSITORY))}
    finally:
        for tag in run("docker", "images", "--format={{.Repository}}:{{.Tag}}").split():
            if PREFIX in tag:
                attempt("docker", "rmi", tag)


@pytest.fixture(scope="session")
def image(build_arguments):
    options = [f"--build-arg={name}={value}" for name, value in build_arguments.items()]
    run("docker", "build", "-f", "docker/Dockerfile", "-t", IMAGE, *options, ".", cwd=REPOSITORY)
    return IMAGE


@pytest.fixture
def network(engine):
    with engine():
        yield


@pytest.fixture
def container(image, network, tmp_path, unique):
    """Creates containers, and removes them after the test.

    `volumes` maps a path inside to a folder. `files` are copied to /etc/rabbitmq.
    """
    made = []

    def container(*options, env=(), command=(), user=None, volumes=(), files=(), ports=()):
        name = unique(PREFIX)
        options = [*options, *([f"--user={user}"] if user else [])]
        options += [f"--env={key}={value}" for key, value in dict(env).items()]
        options += [f"--volume={out}:{inside}" for inside, out in dict(volumes).items()]
        options += [f"--publish=127.0.0.1::{port}" for port in (5672, 15672, *ports)]
        run("docker", "create", f"--name={name}", *options, image, *command)
        made.append(Container(name))
        for path, text in dict(files).items():
            file = Path(tempfile.mkdtemp(dir=tmp_path), "file")
            file.write_text(text)
            file.chmod(0o644)
            run("docker", "cp", file, f"{name}:/etc/rabbitmq/{path}")
        return made[-1]

    yield container
    for each in made:
        print(each.log)  # pytest shows it if the test fails.
        attempt("docker", "kill", each.name)
        run("docker", "rm", "--force", "--volumes", each.name)


@pytest.fixture
def broker_url():
    """Each container has a URL of its own, so `connect` has no default."""
