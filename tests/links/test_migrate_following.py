"""`leveret migrate --follow` beside links, and through obstacles that pass."""

import signal
import time

import pytest

from tests.links.migrating import section
from tests.links.sites import QUORUM, numbers
from tests.support.amqp import consumer_count, publish
from tests.support.daemon import Daemon
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def third_broker(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("third")) as running:
        yield running


@pytest.fixture
def third(site, third_broker):
    return site(third_broker)


def stop(process, status=0):
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == status, process.said()


def test_a_signal_that_comes_twice_at_once_stops_it_gently(migration, near_broker, tmp_path):
    """`timeout` signals its child, and then the child's process group."""
    migration.source.declare("q")
    with migration.started(tmp_path, "--follow") as process:
        wait_until(lambda: "caught up" in process.said(), 40)
        near_broker.process.send_signal(signal.SIGSTOP)  # So the run cannot end in between.
        try:
            process.terminate()
            time.sleep(0.1)  # Signals that wait together are delivered as one.
            process.terminate()
        finally:
            near_broker.process.send_signal(signal.SIGCONT)
        assert process.wait(60) == 0, process.said()


def test_links_that_read_another_broker_bring_each_message_once(third, migration, tmp_path):
    source, target = migration.source, migration.target
    third.amqp.exchange_declare("x", "topic", durable=True)
    third.declare("in")
    source.subscribe("federated", "k")
    source.federate(third)
    source.set_policy("federate", "^x$", {"federation-upstream": "u"})
    named = {"value": [{"upstream": "u"}]}
    source.call("PUT", "parameters", "federation-upstream-set", source.vhost, "set", body=named)
    source.shovel(third, source)
    source.await_shovel()
    third.await_copies("k")
    with migration.started(tmp_path, "--follow", "--rescan", "0.2") as process:
        third.fill("k", numbers(200), "x")
        third.fill("in", numbers(200))
        for queue in ("federated", "out"):
            target.await_ready(queue, 200)
        stop(process, 3)
    assert target.drain("federated") == target.drain("out") == numbers(200)
    assert not target.links() and not target.shovels()
    assert "Will not" not in process.said() and "has refused" not in process.said()
    left = section(process.said(), "until you add --links")
    assert "shovel 's'" in left and "federation-upstream 'u'" in left
    assert process.said().endswith("None remain on the source. The target still lacks 2 links.\n")

    assert "twice" in migration.run("--follow", "--links", status=2).err
    migration.run("--links")
    target.await_shovel()
    target.await_links()


def test_a_federated_queue_goes_on_fetching_for_it(third, migration, tmp_path):
    source, target = migration.source, migration.target
    for each in (third, source):
        each.declare("q")
    source.federate(third, "^q$")
    source.await_links()
    with migration.started(tmp_path, "--follow"):
        third.fill("q", numbers(20))
        assert target.bodies("q", 20) == numbers(20)


@pytest.mark.timeout(240)  # RabbitMQ looks for such consumers once a minute.
def test_it_resumes_after_the_source_has_timed_its_consumer_out(migration, tmp_path):
    source, target = migration.source, migration.target
    source.declare("q", **{"x-consumer-timeout": 1000})
    source.set_policy("limit", "^q$", {"max-length": 3})
    migration.run()
    source.call("DELETE", "policies", source.vhost, "limit")
    source.fill("q", numbers(9))
    with migration.started(tmp_path, "--follow") as process:
        wait_until(lambda: "timed out" in process.said(), 150)
        # Each further try would count as a delivery.
        wait_until(lambda: "is full" in process.said().partition("timed out")[2])
        assert (source.ready("q"), consumer_count(source.amqp, "q")) == (6, 0)
        assert [body for _ in range(3) for body in target.bodies("q", 3)] == numbers(9)
        stop(process)
    assert target.ready("q") == 0


@pytest.mark.parametrize("side", ["from", "to"])
def test_it_resumes_once_a_right_is_granted(migration, tmp_path, unique, side):
    source, target = migration.source, migration.target
    source.declare("q", **QUORUM)
    user = source.add_user(unique("user"), configure=".*", write="", read="")
    migration.run()
    source.fill("q", numbers(30))
    site = source if side == "from" else target
    migration.urls[f"--{side}-amqp"] = site.uri(f"{user}:secret")
    with migration.started(tmp_path, "--follow") as process:
        wait_until(lambda: "ACCESS_REFUSED" in process.said().partition("are copied")[2])
        site.permit(user)
        target.await_ready("q", 30)
        stop(process)
    assert target.drain("q") == numbers(30)


def test_it_resumes_once_its_login_may_impersonate(migration, tmp_path, unique):
    source, target = migration.source, migration.target
    baker, mover = source.add_user(unique("baker")), source.add_user(unique("mover"))
    source.declare("q")
    migration.run()
    publish(source.channel(baker), "q", b"signed", user_id=baker)
    migration.urls["--to-amqp"] = target.uri(f"{mover}:secret")
    with migration.started(tmp_path, "--follow", "--rescan", "0.2") as process:
        wait_until(lambda: f"a message has the user_id '{baker}'" in process.said())
        target.call("PUT", "users", mover, body={"password": "secret", "tags": "impersonator"})
        assert target.receive("q", 1)[0][1].user_id == baker
        stop(process)
    assert target.ready("q") == 0


def test_a_full_queue_with_large_messages_holds_up_no_other(migration, tmp_path):
    source, target = migration.source, migration.target
    source.declare("large", "small")
    migration.run()
    target.set_policy("limit", "^large$", {"max-length": 1})
    source.fill("large", [bytes([number]) * (4 << 20) for number in range(8)])
    with migration.started(tmp_path, "--follow", "--rescan", "0.2") as process:
        wait_until(lambda: "is full" in process.said(), 30)
        source.fill("small", numbers(3))
        assert target.bodies("small", 3) == numbers(3)
        target.call("DELETE", "policies", target.vhost, "limit")
        assert [body[0] for body in target.bodies("large", 8)] == list(range(8))
        stop(process)
    assert target.ready("large") == 0


def test_a_queue_that_the_target_loses_and_regains_misses_nothing(migration, tmp_path):
    source, target = migration.source, migration.target
    source.declare("q")
    with migration.started(tmp_path, "--follow", "--rescan", "0.2") as process:
        wait_until(lambda: "caught up" in process.said())
        target.amqp.queue_delete("q")
        source.fill("q", numbers(3))
        wait_until(lambda: "the target: " in process.said())
        target.declare("q")
        target.await_ready("q", 3)
        stop(process)
    assert target.drain("q") == numbers(3)


@pytest.mark.parametrize("limit", [{"x-max-length": 10}, {"x-max-length-bytes": 20}])
def test_room_that_another_publisher_has_taken_is_not_used(migration, tmp_path, limit):
    source, target = migration.source, migration.target
    source.declare("q", **limit)
    with migration.started(tmp_path, "--follow") as process:
        wait_until(lambda: "caught up" in process.said(), 30)
        source.fill("q", [b"10"])
        target.await_ready("q", 1)
        target.fill("q", numbers(9, 11))
        source.fill("q", [b"20"])
        wait_until(lambda: "the target's queue" in process.said(), 30)
        assert target.bodies("q", 11) == numbers(11, 10)
