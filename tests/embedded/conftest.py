import pytest

from leveret import Broker


@pytest.fixture
def broker():
    with Broker() as running:
        yield running


@pytest.fixture
def broker_url(broker):
    """What `connect()` and `channel` open, in place of the broker that other folders share."""
    return broker.url
