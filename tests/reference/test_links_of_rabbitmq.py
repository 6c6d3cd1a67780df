"""RabbitMQ runs the links, and the other end is a Leveret. This proves what the tests expect."""

import pytest

from tests.links.conftest import *  # noqa: F403
from tests.links.test_federation import *  # noqa: F403
from tests.links.test_shovels import *  # noqa: F403


@pytest.fixture
def near_broker(linking_rabbitmq):
    return linking_rabbitmq
