"""These tests need a RabbitMQ: Debian's, or the one that RABBITMQ_PREFIX names."""

import pytest

from tests.support.rabbitmq import RabbitMQ


@pytest.fixture(scope="session")
def managed_rabbitmq(tmp_path_factory):
    plugins = ("rabbitmq_management", "rabbitmq_consistent_hash_exchange")
    with RabbitMQ(tmp_path_factory.mktemp("managed"), plugins=plugins) as rabbitmq:
        rabbitmq.major = int(rabbitmq.wait_for_api()["rabbitmq_version"].split(".")[0])
        yield rabbitmq


@pytest.fixture(scope="module")
def managed(managed_rabbitmq):
    """The broker of the tests that are imported from tests/process."""
    return managed_rabbitmq


@pytest.fixture(scope="session")
def eventful_rabbitmq(tmp_path_factory):
    plugins = ("rabbitmq_management", "rabbitmq_event_exchange", "rabbitmq_shovel")
    with RabbitMQ(tmp_path_factory.mktemp("eventful"), plugins=plugins) as rabbitmq:
        rabbitmq.major = int(rabbitmq.wait_for_api()["rabbitmq_version"].split(".")[0])
        yield rabbitmq


@pytest.fixture(scope="session")
def linking_rabbitmq(tmp_path_factory):
    plugins = (
        "rabbitmq_management",
        "rabbitmq_shovel_management",
        "rabbitmq_federation_management",
    )
    with RabbitMQ(tmp_path_factory.mktemp("linking"), plugins=plugins) as rabbitmq:
        rabbitmq.wait_for_api()
        yield rabbitmq
