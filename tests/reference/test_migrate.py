"""`leveret migrate` from a RabbitMQ, and back to one."""

import pytest

from tests.links.conftest import *  # noqa: F403
from tests.links.migrating import Migration, section, tally
from tests.links.test_migrate import *  # noqa: F403
from tests.support.daemon import Daemon


@pytest.fixture(scope="module")
def leveret_broker(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("leveret")) as running:
        yield running


@pytest.fixture(params=["from RabbitMQ", "to RabbitMQ"])
def pair(request, linking_rabbitmq, leveret_broker):
    return (linking_rabbitmq, leveret_broker)[:: 1 if request.param == "from RabbitMQ" else -1]


@pytest.fixture
def far_broker(pair):
    return pair[0]


@pytest.fixture
def near_broker(pair):
    return pair[1]


def test_what_leveret_lacks_is_named(site, linking_rabbitmq, leveret_broker):
    source = site(linking_rabbitmq)
    source.amqp.exchange_declare("dice", "x-local-random", durable=True)
    source.declare("q")
    source.amqp.queue_bind("q", "dice", "")
    chosen = source.amqp.queue_declare("", durable=True).method.queue
    source.fill(chosen, [b"x"])
    output = Migration(source, leveret_broker).run(status=3).out
    for name in ("exchange 'dice'", "binding of queue 'q'", f"messages of queue '{chosen}'"):
        assert name in section(output, "Will not carry over")
    assert tally(output, chosen) == (0, 1, 0, None)


def test_what_rabbitmq_lacks_or_refuses_is_named(site, linking_rabbitmq, leveret_broker):
    source = site(leveret_broker)
    source.amqp.exchange_declare(
        "later", "x-delayed-message", arguments={"x-delayed-type": "direct"}
    )
    source.declare("q")
    source.amqp.queue_bind("q", "later")
    source.set_policy("odd", "^q$", {"queue-version": "new"})
    source.fill("q", [b"x"])
    migration = Migration(source, linking_rabbitmq)
    output = migration.run().out
    assert "lacks the type x-delayed-message" in section(output, "Will not carry over")
    assert "policy 'odd'" in section(output, "The target has refused")
    assert migration.target.drain("q") == [b"x"]
