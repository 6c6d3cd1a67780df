"""These tests need a RabbitMQ: Debian's, or the one that RABBITMQ_PREFIX names."""

import contextlib

import pytest

from tests.support.rabbitmq import RabbitMQ


@contextlib.contextmanager
def with_management(folder, *plugins):
    with RabbitMQ(folder, plugins=("rabbitmq_management", *plugins)) as rabbitmq:
        rabbitmq.major = int(rabbitmq.wait_for_api()["rabbitmq_version"].split(".")[0])
        yield rabbitmq


@pytest.fixture(scope="session")
def managed_rabbitmq(tmp_path_factory):
    folder = tmp_path_factory.mktemp("managed")
    with with_management(folder, "rabbitmq_consistent_hash_exchange") as rabbitmq:
        yield rabbitmq


@pytest.fixture(scope="module")
def managed(managed_rabbitmq):
    """The broker of the tests that are imported from tests/process."""
    return managed_rabbitmq


@pytest.fixture
def blank_rabbitmq(tmp_path):
    with with_management(tmp_path) as rabbitmq:
        yield rabbitmq


@pytest.fixture(scope="session")
def eventful_rabbitmq(tmp_path_factory):
    plugins = ("rabbitmq_event_exchange", "rabbitmq_shovel")
    with with_management(tmp_path_factory.mktemp("eventful"), *plugins) as rabbitmq:
        yield rabbitmq


@pytest.fixture(scope="session")
def linking_rabbitmq(tmp_path_factory):
    plugins = ("rabbitmq_shovel_management", "rabbitmq_federation_management")
    plugins += ("rabbitmq_consistent_hash_exchange",)
    with with_management(tmp_path_factory.mktemp("linking"), *plugins) as rabbitmq:
        yield rabbitmq
