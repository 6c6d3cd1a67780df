"""Proves on RabbitMQ what the tests of permissions expect of Leveret."""

from tests.process.test_permissions import *  # noqa: F403
