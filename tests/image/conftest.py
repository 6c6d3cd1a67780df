import ctypes
import os

import pytest

from tests.image.buildah import REPOSITORY, Container, Image, make_base, run

# Not a loopback address, so the broker sees a client as it sees one from outside its container.
HOST = "192.0.2.10"
_CLONE_NEWNET = 0x40000000


@pytest.fixture(scope="session")
def image():
    make_base()
    with Image("leveret", REPOSITORY / "docker/Dockerfile", REPOSITORY) as built:
        yield built


@pytest.fixture(scope="session")
def example_image():
    make_base()
    folder = REPOSITORY / "docker/example"
    with Image("leveret-example", folder / "Dockerfile", folder) as built:
        yield built


@pytest.fixture
def own_network():
    """Moves the test, and all that it starts, to an empty network, where every port is free."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as before:
        assert libc.unshare(_CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            run("ip", "link", "set", "lo", "up")
            run("ip", "address", "add", f"{HOST}/32", "dev", "lo")
            yield
        finally:
            assert libc.setns(before.fileno(), _CLONE_NEWNET) == 0


@pytest.fixture
def container(image, own_network, tmp_path):
    """Makes containers, and kills them after the test."""
    made = []

    def container(of=image, **options):
        made.append(Container(of, tmp_path, **options))
        return made[-1]

    yield container
    for each in made:
        each.kill()


@pytest.fixture
def broker_url():
    return f"amqp://app:secret@{HOST}:5672/%2F"
