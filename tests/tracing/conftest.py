import pytest

from tests.support.daemon import Daemon
from tests.support.operator import own_vhost

WITH_EVENTS = {"RABBITMQ_ENABLED_PLUGINS": "rabbitmq_management,rabbitmq_event_exchange"}


@pytest.fixture(scope="package")
def managed(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("tracing"), env=WITH_EVENTS) as daemon:
        yield daemon


@pytest.fixture
def operator(managed, unique):
    with own_vhost(managed, unique("v")) as operator:
        yield operator
