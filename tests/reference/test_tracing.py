"""Proves on RabbitMQ 4 what the tests of the firehose and the event exchange expect of Leveret."""

import pytest

from tests.tracing.conftest import *  # noqa: F403
from tests.tracing.test_events import *  # noqa: F403
from tests.tracing.test_firehose import *  # noqa: F403


@pytest.fixture(scope="module")
def managed(eventful_rabbitmq):
    if eventful_rabbitmq.major < 4:
        pytest.skip("Leveret follows RabbitMQ 4.x here")
    return eventful_rabbitmq
