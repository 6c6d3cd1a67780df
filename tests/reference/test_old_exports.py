"""Proves on RabbitMQ what the tests of old exports expect of Leveret."""

from tests.process.test_old_exports import *  # noqa: F403
