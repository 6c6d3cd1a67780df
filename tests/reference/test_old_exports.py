"""Proves on RabbitMQ what the tests of old exports expect of Leveret."""

import pytest

from tests.process.test_old_exports import *  # noqa: F403


@pytest.fixture
def managed(managed_rabbitmq):
    return managed_rabbitmq
