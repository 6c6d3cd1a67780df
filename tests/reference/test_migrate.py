"""`leveret migrate` from a RabbitMQ, and back to one."""

import signal

import pytest

from tests.links.conftest import *  # noqa: F403
from tests.links.migrating import Migration, section, tally
from tests.links.sites import QUORUM, Site, numbers
from tests.links.test_migrate import *  # noqa: F403
from tests.links.test_migrate_counts import *  # noqa: F403
from tests.links.test_migrate_following import *  # noqa: F403
from tests.links.test_migrate_order import *  # noqa: F403
from tests.support.daemon import Daemon
from tests.support.rabbitmq import RabbitMQ
from tests.support.waiting import wait_until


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


def managed(folder, **settings):
    rabbitmq = RabbitMQ(folder, plugins=("rabbitmq_management",))
    rabbitmq.settings = settings
    return rabbitmq


@pytest.mark.timeout(240)
def test_with_statistics_off_messages_are_counted_and_limits_are_kept(
    site, leveret_broker, tmp_path
):
    settings = {"management_agent.disable_metrics_collector": "true"}
    with managed(tmp_path, **settings) as rabbitmq:
        assert rabbitmq.wait_for_api()["disable_stats"]
        with Site(rabbitmq, "links/quiet") as source:
            source.declare("classic")
            source.declare("quorum", **QUORUM)
            source.set_policy("limit", ".", {"max-length": 100})
            for queue in ("classic", "quorum"):
                source.fill(queue, numbers(80))
                for _ in range(50):
                    source.amqp.basic_get(queue)
            with Migration(source, leveret_broker).target as target:
                output = Migration(source, leveret_broker).run(status=3).out
                assert tally(output, "classic") == tally(output, "quorum") == (30, 0, 50, 30)
                assert output.endswith("Moved 60 messages. 100 remain on the source.\n")

                source.amqp.close()
                target.fill("classic", numbers(40))
                back = Migration(target, rabbitmq)
                with back.target:
                    assert tally(back.run(status=3).out, "classic") == (50, 20, 0, 100)


@pytest.mark.timeout(240)
def test_the_queue_of_a_node_that_is_down_is_not_taken_for_empty(leveret_broker, tmp_path):
    first, second = managed(tmp_path / "first"), managed(tmp_path / "second")
    second.first = first
    with first, second:
        for step in (["stop_app"], ["join_cluster", first.name], ["start_app"]):
            second.ctl(*step)
        second.wait_for_api()
        with Site(second, "links/halved") as there:
            there.declare("q", **{"x-queue-leader-locator": "client-local"})
            there.fill("q", numbers(50))
        second.ctl("stop_app")
        migration = Migration(Site(first, "links/halved"), leveret_broker)
        with migration.target:
            output = migration.run(status=3).out
    assert tally(output, "q") == (0, None, None, 0)
    assert "queue 'q'" in section(output, "Not counted")
    assert output.endswith("Some may remain on the source, which has not counted them all.\n")


@pytest.mark.timeout(240)
def test_a_quorum_queue_that_does_not_answer_is_not_taken_for_empty(
    site, linking_rabbitmq, leveret_broker, tmp_path
):
    source = site(linking_rabbitmq)
    source.declare("q", **QUORUM)
    migration = Migration(source, leveret_broker)
    server = f"'{source.vhost}_q'"
    with migration.target:
        source.fill("q", numbers(50))
        linking_rabbitmq.ctl("eval", f"sys:suspend({server}).")
        try:
            assert source.ready("q") == 0
            with migration.started(tmp_path) as process:
                wait_until(lambda: "does not answer" in process.said())
                process.send_signal(signal.SIGINT)
                assert process.wait(90) == 130
                assert "None remain" not in process.said()
                assert "queue 'q'" in section(process.said(), "Not counted")
        finally:
            linking_rabbitmq.ctl("eval", f"sys:resume({server}).")
        migration.run()
        assert migration.target.drain("q") == numbers(50)


@pytest.mark.timeout(240)
def test_rabbitmqs_own_stamp_shortens_a_ttl(leveret_broker, tmp_path):
    settings = {"message_interceptors.incoming.set_header_timestamp.overwrite": "true"}
    with managed(tmp_path, **settings) as rabbitmq:
        rabbitmq.wait_for_api()
        with Site(rabbitmq, "links/stamped") as source:
            source.declare("q")
            source.fill("q", [b"x"], expiration="3600000")
            migration = Migration(source, leveret_broker)
            with migration.target as target:
                assert "1 kept only what was left" in migration.run().out
                assert 3_000_000 < int(target.receive("q", 1)[0][1].expiration) < 3_600_000


@pytest.mark.timeout(240)
def test_a_link_that_the_target_cannot_take_is_no_success(site, leveret_broker, blank_rabbitmq):
    source = site(leveret_broker)
    source.shovel(source, source, src_uri=site(leveret_broker).uri())
    migration = Migration(source, blank_rabbitmq)
    wait_until(lambda: migration.target.call("GET", "nodes")[0].get("applications"), 30)
    with migration.target:
        output = migration.run("--links", status=3).out
    assert "lacks the plugin rabbitmq_shovel" in section(output, "Will not carry over")
    assert output.endswith("The target still lacks 1 link.\n")
