"""After `leveret migrate`, old and new messages are in one place and in order, each once."""

import signal

import pytest

from tests.links.migrating import tally
from tests.links.sites import numbers
from tests.support.streams import STREAM
from tests.support.waiting import wait_until

SHARDS = ("a", "b", "c", "d")


def publish_to_each_key(site, exchange, age):
    with site.connect() as connection:
        channel = connection.channel()
        channel.tx_select()
        for key in range(200):
            channel.basic_publish(exchange, str(key), b"%d %d" % (key, age))
        channel.tx_commit()


def declare_shards(site, internal=False, **arguments):
    site.amqp.exchange_declare("hash", "x-consistent-hash", durable=True, internal=internal)
    site.amqp.exchange_declare("front", "fanout", durable=True)
    site.amqp.exchange_bind("hash", "front")
    site.declare(*SHARDS, **arguments)
    for queue in reversed(SHARDS):
        site.amqp.queue_bind(queue, "hash", "1")


@pytest.mark.parametrize(
    ("entrance", "internal"), [("hash", False), ("front", False), ("front", True)]
)
def test_a_keys_old_and_new_messages_meet_behind_a_hash_exchange(migration, entrance, internal):
    source, target = migration.source, migration.target
    declare_shards(source, internal)
    for age in (0, 1):
        publish_to_each_key(source, entrance, age)
    for queue in SHARDS:
        source.fill(queue, [b"direct %s" % queue.encode()])
    migration.run()
    publish_to_each_key(target, entrance, 2)
    found = {}
    for queue in SHARDS:
        bodies = target.drain(queue)
        bodies.remove(b"direct %s" % queue.encode())
        for key, age in map(bytes.split, bodies):
            found.setdefault((key, queue), []).append(age)
    assert list(found.values()) == [[b"0", b"1", b"2"]] * 200
    assert not [x for x in target.call("GET", "exchanges", target.vhost) if "migrate" in x["name"]]


def test_spreading_messages_anew_drops_none_at_a_limit(migration):
    source, target = migration.source, migration.target
    declare_shards(source)
    migration.run()
    publish_to_each_key(source, "hash", 0)
    target.set_policy("limit", "^a$", {"max-length": 10})
    migration.run(status=3)
    assert sum(site.ready(queue) for site in (source, target) for queue in SHARDS) == 200


@pytest.mark.timeout(120)
def test_going_back_and_forth_a_stream_gains_only_what_it_lacks(migration):
    source, target = migration.source, migration.target
    source.declare("log", **STREAM)
    source.fill("log", numbers(100))
    migration.run()
    target.fill("log", numbers(5, 100))
    source.fill("log", [b"between"])
    assert tally(migration.run().out, "log")[0] == 1
    target.fill("log", numbers(5, 105))
    with migration.reversed() as back:
        assert tally(back.run().out, "log")[0] == 10
    source.fill("log", [b"last"])
    assert tally(migration.run().out, "log")[0] == 1
    assert source.replay("log", b"last") == [*numbers(100), b"between", *numbers(10, 100), b"last"]
    assert target.replay("log", b"last") == [*numbers(105), b"between", *numbers(5, 105), b"last"]


def test_a_stream_that_has_just_got_messages_of_its_own_is_not_copied_into(migration):
    source, target = migration.source, migration.target
    source.declare("log", **STREAM)
    source.fill("log", numbers(3))
    with target:
        target.declare("log", **STREAM)
        target.fill("log", [b"its own"])
        output = migration.run(status=3).out
    assert "has messages already" in output and output.endswith("3 remain on the source.\n")


def test_a_publisher_that_waits_until_its_queue_has_caught_up_overtakes_nothing(
    migration, tmp_path
):
    source, target = migration.source, migration.target
    source.declare("q", "idle")
    worker = source.connect().channel()
    worker.basic_qos(prefetch_count=1)
    worker.basic_consume("q", lambda *_: None)
    source.fill("q", numbers(5000))
    with migration.started(tmp_path, "--follow") as process:
        wait_until(lambda: "its consumers are still on the source" in process.said())
        caught_up = f"queue 'q' in vhost '{source.vhost}': caught up"
        assert caught_up not in process.said() and "Every queue" not in process.said()
        worker.close()
        wait_until(lambda: caught_up in process.said(), 60)
        target.fill("q", [b"new"])
        wait_until(lambda: "Every queue has caught up." in process.said())
        process.send_signal(signal.SIGINT)
        assert process.wait(40) == 0
    assert "behind again" not in process.said()
    assert target.drain("q") == [*numbers(5000), b"new"]
