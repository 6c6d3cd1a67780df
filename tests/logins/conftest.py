"""With --rabbitmq, the tests that are not marked `differs` run on RabbitMQ."""

import pytest

from tests.logins.brokers import running
from tests.support.login_service import LoginService
from tests.support.provider import Provider
from tests.support.slapd import Slapd


@pytest.fixture(scope="session")
def rabbitmq_major(request):
    return 4 if request.config.getoption("--rabbitmq") else None


@pytest.fixture(scope="session")
def broker_url():
    """There is no shared broker here, so `connect` must be given a URL."""


@pytest.fixture(scope="session")
def broker_with(request, tmp_path_factory):
    """`with broker_with(settings, advanced)` runs the broker under test."""

    def broker_with(settings, advanced="[].", flags=("--in-memory",)):
        is_reference = request.config.getoption("--rabbitmq")
        return running(tmp_path_factory.mktemp("broker"), settings, advanced, flags, is_reference)

    return broker_with


@pytest.fixture(scope="module")
def service():
    with LoginService() as started:
        yield started


@pytest.fixture(scope="module")
def slapd(tmp_path_factory):
    with Slapd(tmp_path_factory.mktemp("slapd")) as started:
        yield started


@pytest.fixture(scope="module")
def provider(tmp_path_factory):
    with Provider(tmp_path_factory.mktemp("provider")) as running:
        yield running
