"""Frame-level clients for the broker under test."""

import contextlib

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
