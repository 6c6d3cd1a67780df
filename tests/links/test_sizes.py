"""No size stops a link, and none lets it take more than its share of memory or disk."""

import pytest

from tests.links.sites import numbers
from tests.support.daemon import Daemon
from tests.support.memory import memory
from tests.support.raw import RawClient
from tests.support.streams import STREAM
from tests.support.topology import dead_letters_to
from tests.support.waiting import wait_until

MIB = 1 << 20


def stored_bytes(broker):
    return sum(each.stat().st_size for each in broker.data_dir.glob("*.segment"))


@pytest.mark.parametrize("kind", [{}, STREAM], ids=["queue", "stream"])
def test_large_messages_move_among_small_ones(way, kind):
    bodies = [b"first", bytes(4 * MIB), b"", b"x" * 16 * MIB, b"last"]
    way.source.declare("in", **kind)
    way.target.declare("out")
    way.source.fill("in", bodies)
    way.shovel(src_consumer_args={"x-stream-offset": "first"} if kind else None)
    assert way.target.bodies("out", 5) == bodies


def test_a_federated_queue_fetches_a_large_message(near, up):
    up.declare("q")
    up.fill("q", [bytes(4 * MIB)])
    near.declare("q")
    near.federate(up, "^q$")
    assert near.bodies("q", 1) == [bytes(4 * MIB)]


def test_a_pull_pauses_by_bytes(site, daemon, far):
    near, bodies = site(daemon), [body.rjust(5 * MIB) for body in numbers(20)]
    far.declare("in")
    far.fill("in", bodies)
    near.shovel(far, near, dest_queue=None, dest_exchange="amq.fanout")
    status = near.await_shovel("blocked", pending=4)
    wait_until(lambda: near.shovels()["s"]["refusals"] > status["refusals"] + 2)
    assert near.shovels()["s"]["pending"] == 4 and stored_bytes(daemon) < 30 * MIB
    near.declare("out")
    near.amqp.queue_bind("out", "amq.fanout")
    assert near.bodies("out", 20) == bodies


def test_many_pulls_of_large_messages_stay_within_the_memory_limit(site, tmp_path, far):
    if not far.is_leveret():
        pytest.skip("RabbitMQ takes no message of this size")
    names, body = [f"q{number}" for number in range(12)], bytes(20 << 20)
    far.declare(*names)
    with Daemon(tmp_path, config="vm_memory_high_watermark.absolute = 200MiB") as daemon:
        near = site(daemon)
        for name in names:
            far.amqp.queue_bind(name, "amq.fanout")
            near.shovel(far, near, name, src_queue=name, dest_queue=name)
            near.await_shovel(name=name)
        far.fill("", [body], "amq.fanout")
        for name in names:
            near.await_ready(name, 1)
        assert memory(daemon, "VmHWM") < 200 << 20


def test_a_pull_takes_nothing_at_a_disk_alarm_and_can_be_deleted(site, tmp_path, far):
    far.declare("in")
    far.fill("in", [bytes(MIB)] * 20)
    with Daemon(tmp_path, config="disk_free_limit.absolute = 900TB") as broker:
        near = site(broker)
        near.shovel(far, near)
        assert near.await_shovel("blocked", "low on disk")["pending"] == 0
        near.call("DELETE", "parameters", "shovel", near.vhost, "s")
        assert stored_bytes(broker) < 5 * MIB  # A new segment is given some room at once.
    assert far.ready("in") == 20


def test_replies_wait_for_a_direct_reply_consumer_that_does_not_read(site, daemon):
    near = site(daemon)
    near.declare("in", "requests")
    with RawClient(near.uri()).login() as asker:
        asker.call("basic.consume", queue="amq.rabbitmq.reply-to", no_ack=True)
        asker.publish("requests", reply_to="amq.rabbitmq.reply-to")
        address = near.receive("requests", 1)[0][1].reply_to
        near.fill("in", [bytes(MIB)] * 90)
        near.shovel(near, near, dest_queue=None, dest_exchange="", dest_exchange_key=address)
        assert near.await_shovel("blocked", "is full")["forwarded"] < 90
        assert [len(asker.expect("basic.deliver").body) for _ in range(90)] == [MIB] * 90
    near.await_shovel(forwarded=90)


def test_a_header_that_the_source_has_grown_past_its_frame_is_pulled(near, far):
    far.declare("in")
    far.declare("first", **{"x-message-ttl": 0} | dead_letters_to("in"))
    far.fill("first", [b"full"], headers={"text": "x" * (128 * 1024 - 100)})
    far.await_ready("in", 1)
    near.shovel(far, near)
    near.await_ready("out", 1)
