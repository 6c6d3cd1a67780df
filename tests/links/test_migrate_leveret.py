"""What only a Leveret has, as a migration's source or its target."""

import pytest

from tests.links.migrating import section
from tests.support.amqp import channel_error, publish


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
