"""What only a Leveret has, as a migration's source or its target."""

import contextlib

import pytest

from tests.links.migrating import Migration, section, tally
from tests.links.sites import Site, numbers
from tests.support.amqp import channel_error, publish
from tests.support.commands import leveret
from tests.support.daemon import Daemon
from tests.support.waiting import wait_until

IN_ORDER = {"x-group-by": "routing_key", "x-retry-delays": [10**7]}


def test_delayed_messages_and_a_link_to_the_target_are_named(migration):
    source = migration.source
    source.amqp.exchange_declare(
        "later", "x-delayed-message", arguments={"x-delayed-type": "fanout"}
    )
    source.fill("", [b"x", b"y"], "later", headers={"x-delay": 10**7})
    source.shovel(source, migration.target)
    output = migration.run(status=3).out
    for heading in ("Will not carry over", "Out of reach"):
        assert "2 messages in delayed exchange 'later'" in section(output, heading)
    assert "round in a circle" in section(output, "Will not carry over")
    assert migration.target.shovels() == {}


def test_retained_messages_are_named_if_the_source_speaks_mqtt(near_broker, tmp_path):
    with (
        Daemon(tmp_path, config="mqtt.listeners.tcp.1 = 0") as broker,
        Site(broker, "mqtt") as site,
    ):
        output = Migration(site, near_broker).run("--dry-run").out
    assert "retained messages" in section(output, "Will not carry over")


def test_dropped_messages_that_are_set_aside_are_named(migration):
    source = migration.source
    source.declare("short", **{"x-max-length": 1, "x-keep-dropped": 10**7})
    source.fill("short", numbers(3))
    wait_until(lambda: sum(x["messages"] for x in source.call("GET", "dropped", source.vhost)) == 2)
    left_out = section(migration.run().out, "Will not carry over")
    assert "2 dropped messages (maxlen) of queue 'short'" in left_out


def fail_first(site, queue):
    site.amqp.basic_nack(site.amqp.basic_get(queue)[0].delivery_tag)
    site.ready(queue)


def test_what_a_schedule_holds_back_is_named(migration):
    source = migration.source
    source.declare("paused")
    source.declare("grouped", **IN_ORDER)
    source.declare("rated", **{"x-delivery-rate": 100})
    for queue in ("paused", "grouped", "rated"):
        source.fill(queue, numbers(3))
    source.call("PUT", "queues", source.vhost, "paused", "pause")
    fail_first(source, "grouped")
    output = migration.run(status=3).out
    assert "it is paused on the source" in section(output, "Will not carry over")
    assert "no faster than its delivery-rate" in section(output, "Note")
    assert [tally(output, each) for each in ("paused", "grouped", "rated")] == [
        (0, 3, 0, 0),
        (0, 2, 0, 0),
        (3, 0, 0, 3),
    ]
    assert "nothing has moved" not in output and "dead letter" not in output
    assert "1 message of queue 'grouped'" in section(output, "Out of reach")
    assert "6 remain on the source" in output


def test_publishers_are_not_told_to_switch_while_a_key_waits_for_a_retry(migration, tmp_path):
    source = migration.source
    source.declare("q", **IN_ORDER)
    source.fill("q", [b"first"])
    fail_first(source, "q")
    with migration.started(tmp_path, "--follow") as process:
        wait_until(lambda: "for a retry" in process.said() or "caught up" in process.said(), 30)
        assert "caught up" not in process.said()
        source.call("POST", "queues", source.vhost, "q", "retries", "release", body={"all": True})
        wait_until(lambda: "caught up" in process.said(), 30)
        assert migration.target.drain("q") == [b"first"]


@pytest.mark.parametrize("may_write", ["^amq.default$", "^x$"])
def test_publishing_into_a_queue_takes_the_rights_to_both_ways(near, unique, may_write):
    near.declare("q")
    channel = near.channel(near.add_user(unique("user"), write=may_write))
    channel.queue_declare("q", passive=True, arguments={"x-publish-into": True})
    with channel_error(403, "write access to exchange ..."):
        publish(channel, "k", b"x", exchange="x")
    assert near.ready("q") == 0


def test_it_waits_out_an_alarm_at_the_target(far, tmp_path):
    far.declare("q")
    with Daemon(tmp_path / "target") as broker, contextlib.ExitStack() as stack:
        migration = Migration(far, broker)
        target = stack.push(migration.target)
        process = stack.enter_context(migration.started(tmp_path, "--follow"))
        limit = ("ctl", "--data-dir", broker.data_dir, "set_disk_free_limit")
        assert leveret(*limit, "1000000GB").status == 0
        wait_until(lambda: target.request("GET", "health", "checks", "alarms")[0] == 503)
        far.fill("q", numbers(100))
        wait_until(lambda: "blocks publishers" in process.said())
        assert leveret(*limit, "1MB").status == 0
        target.await_ready("q", 100)
        assert target.drain("q") == numbers(100)
