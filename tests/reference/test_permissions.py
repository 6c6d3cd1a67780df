"""Proves on RabbitMQ what the tests of permissions expect of Leveret."""

import pytest

from tests.process.test_permissions import *  # noqa: F403


@pytest.fixture(scope="module")
def managed(managed_rabbitmq):
    return managed_rabbitmq
