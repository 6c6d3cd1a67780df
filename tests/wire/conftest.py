"""Frame-level clients, and queues and exchanges that last for one test."""

import contextlib
from types import SimpleNamespace

import pytest

from tests.support.raw import RawClient


@pytest.fixture
def dial(broker_url):
    """Opens raw clients that have sent nothing yet, and drops them after the test."""
    with contextlib.ExitStack() as clients:
        yield lambda url=broker_url: clients.enter_context(RawClient(url))


@pytest.fixture
def raw(dial):
    """A raw client that has logged in and opened channel 1."""
    return dial().login()


@pytest.fixture
def declare(broker_url, unique):
    """Declares queues and exchanges that any connection may use, and deletes them after the test.

    `declare.queue(arguments, durable=True)` and `declare.exchange("topic")` return the new name.
    """
    with RawClient(broker_url).login() as client:
        made = []

        def make(kind, **fields):
            name = {kind: unique(kind)}
            client.call(f"{kind}.declare", **name, **fields)
            made.append((kind, name))
            return name[kind]

        yield SimpleNamespace(
            queue=lambda arguments=None, **flags: make("queue", arguments=arguments, **flags),
            exchange=lambda type="direct", **flags: make("exchange", type=type, **flags),
        )
        for kind, name in made:
            client.call(f"{kind}.delete", **name)


@pytest.fixture
def queue(declare):
    return declare.queue()


@pytest.fixture
def confirming(channel):
    """Puts `channel` in confirm mode, so that a publish has arrived when it returns."""
    channel.confirm_delivery()
