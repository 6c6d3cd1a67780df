"""Leveret runs the links, and the other end is a RabbitMQ."""

import pytest

from tests.links.conftest import *  # noqa: F403
from tests.links.test_federation import *  # noqa: F403
from tests.links.test_federation_edges import *  # noqa: F403
from tests.links.test_obstacles import *  # noqa: F403
from tests.links.test_own_queues import *  # noqa: F403
from tests.links.test_routes import *  # noqa: F403
from tests.links.test_shovels import *  # noqa: F403
from tests.links.test_sizes import *  # noqa: F403
from tests.links.test_streams import *  # noqa: F403


@pytest.fixture
def far_broker(linking_rabbitmq):
    return linking_rabbitmq
