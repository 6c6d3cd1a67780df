"""One PostgreSQL for all tests that leave it alone, with a database for each."""

import pytest

from tests.support.cluster import Cluster
from tests.support.postgres import Postgres


@pytest.fixture(scope="package")
def postgres():
    with Postgres() as running:
        yield running


@pytest.fixture
def cluster(postgres, tmp_path):
    with Cluster(tmp_path, postgres.new_database()) as nodes:
        yield nodes


def put(node, queue, *bodies, **properties):
    """Durably."""
    with node.client() as client:
        client.call("confirm.select")
        client.call("queue.declare", queue=queue, durable=True)
        for body in bodies:
            client.publish(queue, body, **{"delivery_mode": 2} | properties)
            client.expect("basic.ack")


def take(node, queue):
    with node.client() as client:
        return client.drain(queue)
