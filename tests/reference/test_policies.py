"""Proves on RabbitMQ what the tests of policies expect of Leveret."""

from tests.process.test_policies import *  # noqa: F403
