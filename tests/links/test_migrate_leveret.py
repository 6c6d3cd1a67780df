"""What only a Leveret has, as a migration's source or its target."""

import contextlib

import pytest

from tests.cli.conftest import leveret
from tests.links.migrating import Migration, section
from tests.links.sites import numbers
from tests.support.amqp import channel_error, publish
from tests.support.daemon import Daemon
from tests.support.waiting import wait_until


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
