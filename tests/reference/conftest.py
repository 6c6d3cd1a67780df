"""These tests need a RabbitMQ: Debian's, or the one that RABBITMQ_PREFIX names."""

import pytest

from tests.support.operator import Operator
from tests.support.rabbitmq import RabbitMQ
from tests.support.waiting import wait_until


@pytest.fixture(scope="session")
def managed_rabbitmq(tmp_path_factory):
    plugins = ("rabbitmq_management", "rabbitmq_consistent_hash_exchange")
    with RabbitMQ(tmp_path_factory.mktemp("managed"), plugins=plugins) as rabbitmq:

        def overview():
            try:
                status, answer = Operator(rabbitmq).request("GET", "overview")
            except OSError:
                return None
            return status == 200 and answer

        rabbitmq.major = int(wait_until(overview, 60)["rabbitmq_version"].split(".")[0])
        yield rabbitmq
