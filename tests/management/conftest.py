import pytest

from tests.support.api import Api
from tests.support.daemon import Daemon

CONFIG = """
message_memory = 64KiB
management.allowed_hosts.1 = broker.example.com
prometheus.tcp.port = 0
"""


@pytest.fixture(scope="package")
def broker(tmp_path_factory):
    """So little memory that a backlog of a few hundred messages lies on disk."""
    with Daemon(tmp_path_factory.mktemp("management"), config=CONFIG) as running:
        yield running


@pytest.fixture
def api(broker, unique):
    """As guest, in a virtual host of the test's own, whose name has a slash."""
    api = Api(broker, unique("tests/http"))
    api.put("vhosts/V")
    yield api
    api.request("DELETE", "vhosts/V")


@pytest.fixture
def channel(api, connect):
    return connect(api.amqp_url).channel()
