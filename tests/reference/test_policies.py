"""Proves on RabbitMQ what the tests of policies expect of Leveret."""

import pytest

from tests.process.test_policies import *  # noqa: F403


@pytest.fixture(scope="module")
def managed(managed_rabbitmq):
    return managed_rabbitmq
