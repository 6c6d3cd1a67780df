"""Nothing is lost, whatever stands in a shovel's way. In tests/reference `far` is a RabbitMQ."""

import pytest

from tests.links.relay import Relay
from tests.links.sites import QUORUM, Site, numbers
from tests.support.amqp import consumer_count
from tests.support.raw import RawClient
from tests.support.streams import STREAM
from tests.support.topology import dead_letters_to
from tests.support.waiting import wait_until

FULL = {"x-max-length": 5, "x-overflow": "reject-publish"}


def strict_source(site, limit=0):
    """With no limit given, a message that comes back even once goes to `dead`."""
    site.declare("dead")
    site.declare("in", **QUORUM, **dead_letters_to("dead"), **{"x-delivery-limit": limit})


def await_refusals(site, count):
    wait_until(lambda: site.shovels()["s"]["refusals"] >= count)


@pytest.fixture
def relay(far):
    with Relay(far.broker.port) as running:
        yield running


def test_properties_pass_byte_for_byte(way):
    """With fields that no client library would write back as they came. RabbitMQ sorts them."""
    fields = b"\x01af\x7f\x7f\x00\x01\x01bB\x09\x01mx\x00\x00\x00\x02\xff\x00\x01zu\x00\x07"
    table = len(fields).to_bytes(4) + fields
    properties = b"\xb0\x44\x02ct" + table + b"\x02" + bytes(7) + b"\x01" + b"\x01c"
    way.shovel()
    way.owner.await_shovel()
    with RawClient(way.source.uri()).login() as client:
        client.publish("in", b"body", property_bytes=properties)
        with RawClient(way.target.uri()).login() as reader:
            reader.call("basic.consume", queue="out", no_ack=True)
            _, header, body = (reader.read_frame()[2] for _ in range(3))
    assert (header[12:], body) == (properties, b"body")


def test_with_no_route_it_waits_and_says_so(way):
    strict_source(way.source)
    way.source.fill("in", numbers(50))
    way.shovel(dest_queue=None, dest_exchange="amq.direct", dest_exchange_key="k")
    way.owner.await_shovel("blocked", "exchange 'amq.direct' has no route for key 'k'")
    await_refusals(way.owner, 3)
    way.target.declare("out")
    way.target.amqp.queue_bind("out", "amq.direct", "k")
    assert way.target.bodies("out", 50) == numbers(50)
    assert "reason" not in way.owner.await_shovel(forwarded=50, pending=0)
    assert way.source.ready("dead") == way.target.ready("out") == 0


def test_a_full_queue_gets_the_rest_in_order_as_it_makes_room(way):
    strict_source(way.source)
    way.source.fill("in", numbers(15))
    way.target.declare("out", **FULL)
    way.shovel()
    way.owner.await_shovel("blocked", "full", forwarded=5)
    await_refusals(way.owner, 3)
    assert [body for _ in range(3) for body in way.target.bodies("out", 5)] == numbers(15)
    assert way.source.ready("dead") == 0


def test_a_refused_user_id_uses_up_no_delivery_limit(way, unique):
    strict_source(way.source)
    way.target.declare("out")
    name = unique("mover")
    for site in (way.source, way.owner, way.target):
        site.add_user(name, tags="policymaker")
    way.source.fill("in", numbers(40))
    way.source.fill("in", numbers(10, 40), user_id="guest")
    mover = Site(way.owner.broker, way.owner.vhost, f"{name}:secret")
    start, to = (
        end.seen_from(way.owner).replace("guest:guest", f"{name}:secret")
        for end in (way.source, way.target)
    )
    mover.shovel(way.source, way.target, src_uri=start, dest_uri=to)
    await_refusals(way.owner, 4)
    assert "user_id property set to 'guest'" in way.owner.shovels()["s"]["reason"]
    tags = {"password": "secret", "tags": "policymaker,impersonator"}
    way.target.call("PUT", "users", name, body=tags)
    way.owner.await_shovel(forwarded=50)
    assert way.target.drain("out") == numbers(50)
    assert way.source.ready("dead") == 0


def test_a_destination_that_is_down_is_tried_again(near, far, relay):
    strict_source(near)
    near.fill("in", numbers(20))
    relay.is_down = True
    near.shovel(near, far, dest_uri=far.uri(port=relay.port))
    status = near.await_shovel("terminated", f"destination amqp://127.0.0.1:{relay.port}/")
    wait_until(lambda: relay.accepted >= 3)
    assert (status["pending"], near.ready("in")) == (0, 20)
    relay.is_down = False
    near.await_shovel(forwarded=20)
    assert far.drain("out") == numbers(20)


def test_a_message_stays_at_its_source_until_it_is_confirmed(near, far, relay):
    strict_source(near)
    near.shovel(near, far, dest_uri=far.uri(port=relay.port) + "?heartbeat=1")
    near.await_shovel()
    relay.is_mute = True
    near.fill("in", numbers(3))
    far.await_ready("out", 1)
    assert near.call("GET", "queues", near.vhost, "in")["messages"] == 3
    near.await_shovel("terminated", "missed its heartbeats", forwarded=0)
    relay.is_mute, relay.is_down = False, True
    wait_until(lambda: "lost" in near.shovels()["s"]["reason"] or relay.accepted > 1)
    relay.is_down = False
    near.await_shovel(forwarded=3)
    assert far.drain("out") == [b"0", *numbers(3)]
    assert near.ready("dead") == 0


def test_a_destination_that_never_confirms_is_reported_and_dialled_again(near, far, relay):
    near.declare("in")
    near.shovel(near, far, dest_uri=far.uri(port=relay.port) + "?heartbeat=1")
    near.await_shovel()
    relay.drops_confirms = True
    near.fill("in", numbers(3))
    near.await_shovel("blocked", "does not confirm", forwarded=0)
    assert "does not confirm" in near.broker.log and relay.accepted == 1
    relay.drops_confirms = False
    near.await_shovel(forwarded=3)
    assert relay.accepted == 2
    assert far.drain("out") == [b"0", *numbers(3)]


def test_a_broker_that_accepts_and_says_nothing_is_reported(near, far, relay):
    relay.is_mute = True
    near.shovel(near, far, dest_uri=far.uri(port=relay.port))
    near.await_shovel("terminated", "it does not answer")


def test_a_source_that_keeps_closing_is_not_read_again_while_the_link_is_stuck(near, far, relay):
    """As when its consumer timeout strikes again and again. Each time would count as a delivery."""
    strict_source(far, limit=1)
    far.fill("in", numbers(20))
    ends = {"dest_queue": None, "dest_exchange": "amq.fanout"}
    near.shovel(far, near, src_uri=far.uri(port=relay.port), **ends)
    near.await_shovel("blocked", pending=20)
    relay.is_down = True
    status = near.await_shovel("terminated", "no route", pending=1)
    relay.is_down = False
    far.await_ready("in", 20)
    await_refusals(near, status["refusals"] + 2)
    assert (relay.accepted, far.ready("in")) == (1, 20)
    near.declare("out")
    near.amqp.queue_bind("out", "amq.fanout")
    assert near.bodies("out", 21) == [b"0", *numbers(20)]
    assert far.ready("dead") == 0


def test_a_deleted_queue_at_either_end_is_declared_again(way):
    way.shovel()
    way.owner.await_shovel()
    way.target.amqp.queue_delete("out")
    way.source.amqp.queue_delete("in")
    wait_until(lambda: way.source.request("GET", "queues", way.source.vhost, "in")[0] == 200)
    way.source.fill("in", numbers(20))
    way.owner.await_shovel(forwarded=20)
    assert way.target.drain("out") == numbers(20)


def test_the_next_uri_is_tried_and_a_delay_of_zero_gives_up(near, far, relay):
    relay.is_down = True
    near.shovel(near, far, dest_uri=[far.uri(port=relay.port), far.uri()])
    assert str(far.broker.port) in near.await_shovel()["dest_uri"]
    near.shovel(near, far, dest_uri=far.uri(port=relay.port), reconnect_delay=0)
    near.await_shovel("terminated")
    relay.is_down = False
    wait_until(lambda: not consumer_count(near.amqp, "in"))
    near.call("DELETE", "shovels", "vhost", near.vhost, "s", "restart")
    near.await_shovel()
    assert relay.accepted == 3


def test_changing_a_busy_shovel_neither_repeats_nor_reorders(way):
    way.source.declare("in")
    way.target.declare("out")
    way.source.fill("in", numbers(3000))
    for prefetch in (3, 4, 5, 1000):
        way.shovel(src_prefetch_count=prefetch)
        wait_until(lambda: way.owner.shovels()["s"]["forwarded"] or not way.source.ready("in"))
    assert way.target.bodies("out", 3000) == numbers(3000)
    assert way.target.ready("out") == 0


def test_a_stream_passes_through_a_small_queue_into_another_stream(way):
    way.source.declare("in", **STREAM)
    way.source.fill("in", numbers(1500))
    way.target.declare("out", **{"x-max-length": 40, "x-overflow": "reject-publish"})
    way.target.declare("copy", **STREAM)
    first = {"x-stream-offset": "first"}
    way.shovel(src_consumer_args=first)
    way.shovel(name="copy", src_consumer_args=first, dest_queue="copy")
    way.owner.await_shovel("blocked")
    assert way.target.replay("copy", b"1499") == numbers(1500)
    assert sorted(way.target.bodies("out", 1500), key=int) == numbers(1500)


def test_whoever_deletes_a_shovels_queue_has_time_to_declare_it_otherwise(way):
    way.shovel(reconnect_delay=20)
    way.owner.await_shovel()
    way.source.amqp.queue_delete("in")
    way.owner.await_shovel("terminated", "queue 'in' is gone")
    way.source.declare("in", **{"x-max-length": 9})
    way.source.fill("in", numbers(3))
    assert way.target.bodies("out", 3) == numbers(3)
