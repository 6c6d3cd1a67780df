"""`leveret migrate`. In tests/reference the source is a RabbitMQ, and then the target."""

import contextlib
import json
import signal
import threading

import pytest

from tests.links.migrating import Migration, section, tally
from tests.links.sites import QUORUM, numbers
from tests.support.amqp import Inbox, consumer_count, exists, publish
from tests.support.daemon import Daemon
from tests.support.streams import STREAM
from tests.support.waiting import wait_until


def test_it_reports_and_then_carries_definitions_and_messages_over(migration, unique):
    source, target, user = migration.source, migration.target, unique("baker")
    source.add_user(user)
    source.set_policy("limit", "^plain$", {"max-length": 5000})
    source.subscribe("plain", "k")
    source.subscribe("twin", "k")
    source.declare("quorum", **QUORUM)
    source.declare("empty")
    source.amqp.queue_declare("passing", auto_delete=True)
    source.amqp.queue_declare("mine", exclusive=True)
    source.fill("k", [b"routed"], "x", headers={"CC": ["plain"], "n": 1}, app_id="shop")
    source.fill("plain", [b"copied"], headers={"CC": ["twin"]})
    for queue in ("plain", "quorum"):
        source.fill(queue, numbers(1200))
    source.fill("passing", numbers(5))
    source.shovel(source, source, src_queue="empty", dest_queue="plain")
    source.await_shovel()

    report = migration.run("--dry-run").out
    assert "2,409 messages in 5 queues" in section(report, "Will carry over")
    assert "queue 'mine'" in section(report, "Will not carry over")
    assert "shovel 's'" in section(report, "Note")
    assert target.request("GET", "vhosts", target.vhost)[0] == 404

    output = migration.run().out
    assert output.startswith(report) and "guest:guest" not in output
    assert tally(output, "plain") == (1202, 0, 0, 1202)
    assert tally(output, "twin") == (2, 0, 0, 2)
    assert tally(output, "empty") == (0, 0, 0, 0)
    assert output.endswith("Moved 2,409 messages. None remain on the source.\n")
    method, properties, _ = target.receive("twin", 1)[0]
    assert method.routing_key == "k" and (method.exchange == "x") == target.is_leveret()
    assert (properties.headers, properties.app_id) == ({"CC": ["plain"], "n": 1}, "shop")
    assert target.drain("plain") == [b"routed", b"copied", *numbers(1200)]
    assert target.drain("quorum") == numbers(1200)
    assert [target.amqp.basic_get("passing", True)[2] for _ in range(5)] == numbers(5)
    assert exists(source.connect(), "passing")
    publish(target.channel(user), "k", b"new", exchange="x")
    assert target.drain("twin") == [b"copied", b"new"]
    assert target.call("GET", "policies", target.vhost, "limit")
    target.await_shovel()
    exchanges = target.call("GET", "exchanges", target.vhost)
    assert not [each for each in exchanges if "migrate" in each["name"]]

    # A second run undoes nothing that has been changed on the target.
    target.call("PUT", "users", user, body={"password": "changed", "tags": ""})
    again = migration.run().out
    assert "definitions: nothing" in again and f"user '{user}' differs" in again
    assert target.connect(user, "changed").is_open


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=lambda how: how.name)
def test_under_traffic_it_can_be_stopped_and_run_again(migration, tmp_path, how):
    source, target = migration.source, migration.target
    source.declare("classic")
    source.declare("quorum", **QUORUM)
    queues, sent, enough = ("classic", "quorum"), [0], threading.Event()

    def traffic():
        while not enough.is_set() and sent[0] < 200_000:
            for queue in queues:
                source.fill(queue, numbers(250, sent[0]))
            sent[0] += 250

    publisher = threading.Thread(target=traffic)
    publisher.start()
    try:
        with migration.started(tmp_path, "--follow") as process:
            wait_until(lambda: all(target.ready(queue) > 300 for queue in queues), 40)
            process.send_signal(how)
            assert process.wait(40) in (-signal.SIGKILL, 0, 3)
        stopped_at = sent[0]
        wait_until(lambda: sent[0] > stopped_at + 250, 30)
    finally:
        enough.set()
        publisher.join()
    wait_until(lambda: not any(consumer_count(source.amqp, queue) for queue in queues))
    output = migration.run().out
    for queue in queues:
        assert tally(output, queue)[0] > 0
        arrived = target.drain(queue)
        assert list(dict.fromkeys(arrived)) == numbers(sent[0])
        assert len(arrived) - sent[0] <= (500 if how == signal.SIGKILL else 0)


def connections_of_migrate(site):
    return [
        each["name"]
        for each in site.call("GET", "connections")
        if each.get("client_properties", {}).get("connection_name") == "leveret migrate"
    ]


def test_it_forwards_while_applications_switch_over(migration, tmp_path):
    source, target = migration.source, migration.target
    source.declare("served", "unserved")
    old_worker = Inbox(source.connect().channel(), "served", auto_ack=True)
    with migration.started(tmp_path, "--follow", "--rescan", "0.2") as process:
        wait_until(lambda: "its consumers are still on the source" in process.said())
        source.fill("served", numbers(3))
        source.fill("unserved", numbers(3))
        assert old_worker.wait_for(3) == target.bodies("unserved", 3) == numbers(3)
        old_worker.channel.close()
        source.fill("served", [b"after the switch"])
        assert target.bodies("served", 1) == [b"after the switch"]

        source.declare("late")
        source.fill("late", [b"x"])
        wait_until(lambda: exists(target.amqp.connection, "late"))
        assert target.bodies("late", 1) == [b"x"]
        for name in wait_until(lambda: connections_of_migrate(target), 30):
            target.request("DELETE", "connections", name)
        source.fill("unserved", [b"after the loss"])
        assert target.bodies("unserved", 1) == [b"after the loss"]
        process.send_signal(signal.SIGTERM)
        assert process.wait(40) == 0
    assert tally(process.said(), "served") == (1, 0, 0, 0)


def test_what_the_target_refuses_stays_at_the_source_and_is_named(migration, unique):
    source, target, user = migration.source, migration.target, unique("baker")
    source.add_user(user)
    source.declare("signed", "held")
    source.fill("signed", numbers(2))
    publish(source.channel(user), "signed", b"2", user_id=user)
    source.fill("held", [b"x"])
    assert source.amqp.basic_get("held")[2] == b"x"
    wait_until(lambda: source.call("GET", "queues", source.vhost, "held").get("messages"))
    output = migration.run(status=3).out
    assert "impersonator" in section(output, "Note")
    assert f"a message has the user_id '{user}'" in output
    assert (tally(output, "signed"), tally(output, "held")) == ((2, 1, 0, 2), (0, 0, 1, 0))
    assert output.endswith("2 remain on the source.\n")
    source.amqp.close()
    migration.run("--drop-user-id")
    assert target.drain("signed") == numbers(3)


@pytest.mark.timeout(120)
def test_runs_that_stop_at_a_message_lose_nothing_to_a_delivery_limit(
    migration, unique, tmp_path, monkeypatch
):
    source, target, user = migration.source, migration.target, unique("till")
    monkeypatch.chdir(tmp_path)
    source.add_user(user)
    source.declare("q", **{"x-queue-type": "quorum", "x-delivery-limit": 1})
    source.fill("q", numbers(5))
    publish(source.channel(user), "q", b"5", user_id=user)
    source.await_ready("q", 6)
    source.fill("q", numbers(10, 6))
    assert migration.run(status=3).out.endswith("11 remain on the source.\n")
    assert migration.run(status=3).out.endswith("It has dropped 1 message.\n")
    [saved] = tmp_path.glob("leveret-migrate-*.jsonl")
    assert json.loads(saved.read_text())["payload"] == "5"
    migration.run()
    assert target.drain("q") == numbers(5) + numbers(10, 6)


def test_a_full_queue_is_waited_for_and_gets_its_messages_in_order(migration, tmp_path):
    source, target = migration.source, migration.target
    source.declare("q", **{"x-overflow": "reject-publish"})
    source.fill("q", numbers(9))
    source.set_policy("limit", "^q$", {"max-length": 3})
    wait_until(lambda: source.call("GET", "queues", source.vhost, "q").get("policy"))
    assert "the target's queue is full" in migration.run(status=3).out
    assert (source.ready("q"), target.ready("q")) == (6, 3)
    with migration.started(tmp_path, "--follow") as process:
        wait_until(lambda: "the target's queue is full" in process.said())
        assert [body for _ in range(3) for body in target.bodies("q", 3)] == numbers(9)


def test_a_stream_is_copied_once_however_often_it_runs(migration):
    source, target = migration.source, migration.target
    source.declare("log", **STREAM)
    for first in (0, 700):
        source.fill("log", numbers(700, first))
        source.replay("log", b"%d" % (first + 699))
        assert tally(migration.run().out, "log")[0] == 700
    assert target.replay("log", b"1399") == source.replay("log", b"1399") == numbers(1400)


@pytest.mark.timeout(120)
def test_a_stream_that_was_replaced_on_either_side_is_not_taken_for_copied(migration):
    source, target = migration.source, migration.target
    source.declare("log", **STREAM)
    source.fill("log", numbers(100))
    migration.run()
    source.amqp.queue_delete("log")
    source.declare("log", **STREAM)
    source.fill("log", numbers(150, 1000))
    source.replay("log", b"1149")
    assert "is not the one that was copied before" in migration.run(status=3).out
    target.amqp.queue_delete("log")
    migration.run()
    assert target.replay("log", b"1149") == numbers(150, 1000)


@pytest.mark.timeout(120)
def test_a_replaced_stream_is_told_by_its_properties_if_the_bodies_are_alike(migration):
    source = migration.source
    for status in (0, 3):
        source.amqp.queue_delete("log")
        source.declare("log", **STREAM)
        source.fill("log", numbers(10), message_id=str(status))
        source.replay("log", b"9")
        said = migration.run(status=status).out
    assert "is not the one that was copied before" in said


def test_a_shovel_that_has_read_a_stream_does_not_read_its_copy(migration):
    source = migration.source
    source.declare("in", **STREAM)
    source.fill("in", numbers(20))
    source.shovel(source, source, src_consumer_args={"x-stream-offset": "first"})
    source.await_shovel()
    source.await_ready("out", 20)
    assert "it reads a stream" in section(migration.run().out, "Will not carry over")
    assert migration.target.drain("out") == numbers(20)


def test_the_target_can_be_killed_in_the_middle(far, tmp_path):
    far.declare("q", **QUORUM)
    far.fill("q", numbers(5000))
    with Daemon(tmp_path / "target") as broker:
        migration = Migration(far, broker)
        with contextlib.ExitStack() as stack:
            target = stack.push(migration.target)
            process = stack.enter_context(migration.started(tmp_path, "--follow"))
            wait_until(lambda: target.ready("q"))
            broker.kill()
            far.fill("q", numbers(1000, 5000))
            wait_until(lambda: "in vhost" in process.said().partition("are copied")[2])
            broker.start()
            target.reconnect()
            assert target.drain_until("q", b"5999") == numbers(6000)
            process.send_signal(signal.SIGTERM)
            assert process.wait(40) == 0


def test_a_login_with_narrow_rights_moves_what_it_may_and_names_the_rest(migration, unique):
    source, target = migration.source, migration.target
    source.declare("open", "closed")
    for queue in ("open", "closed"):
        source.fill(queue, numbers(3))
    reader = source.add_user(unique("reader"), configure=".*", write="", read="^open$")
    migration.urls["--from-amqp"] = source.uri(f"{reader}:secret")
    output = migration.run(status=3).out
    assert (tally(output, "open"), tally(output, "closed")) == ((3, 0, 0, 3), (0, 3, 0, 0))
    assert "the source: ACCESS_REFUSED" in output

    migration.urls["--from-amqp"] = source.uri()
    migration.urls["--to-amqp"] = target.uri(f"{reader}:secret")
    assert "the target: ACCESS_REFUSED" in migration.run(status=3).out
    assert source.drain("closed") == numbers(3)


def test_urls_that_do_not_belong_together_change_nothing(migration):
    migration.source.declare("q")
    right = dict(migration.urls)
    for wrong, complaint in (
        ({"--to-http": right["--from-http"]}, "the same broker"),
        ({"--to-amqp": right["--from-amqp"]}, "lead to different brokers"),
        ({"--to-amqp": right["--to-amqp"].replace(":guest@", ":hunter2@")}, "Login was refused"),
        ({"--from-http": right["--from-http"].replace(":guest@", ":hunter2@")}, "source's API"),
    ):
        migration.urls = right | wrong
        outcome = migration.run(status=1)
        assert complaint in outcome.err and "hunter2" not in outcome.err
    assert migration.target.request("GET", "vhosts", migration.target.vhost)[0] == 404
