import pytest

from tests.support.daemon import Daemon


@pytest.fixture(scope="module")
def managed(tmp_path_factory):
    """A broker that one file's tests share. In tests/reference it is a RabbitMQ."""
    with Daemon(tmp_path_factory.mktemp("managed")) as daemon:
        yield daemon


@pytest.fixture
def reconnect(daemon, connect):
    """Opens a confirming channel to the daemon as it runs now."""

    def reconnect():
        channel = connect(daemon.url).channel()
        channel.confirm_delivery()
        return channel

    return reconnect
