"""What a shovel does as RabbitMQ's does. tests/reference runs these with RabbitMQ at either end."""

import pytest

from tests.links.sites import numbers
from tests.support.amqp import consumer_count, exists
from tests.support.waiting import wait_until


def test_a_backlog_and_what_follows_arrive_in_order(way):
    way.source.declare("in")
    way.target.declare("out")
    bodies = [b"", bytes(300_000), *(body * 100 for body in numbers(1500))]
    way.source.fill("in", bodies)
    way.shovel()
    way.source.fill("in", numbers(10))
    assert way.target.bodies("out", len(bodies) + 10) == bodies + numbers(10)
    way.owner.call("DELETE", "shovels", "vhost", way.owner.vhost, "s")
    wait_until(lambda: not consumer_count(way.source.amqp, "in"))
    assert way.source.ready("in") == way.target.ready("out") == 0
    assert way.owner.call("GET", "parameters", "shovel", way.owner.vhost) == []


@pytest.mark.parametrize("mode", ["on-confirm", "on-publish", "no-ack"])
def test_both_ends_can_be_dialled_and_missing_queues_are_declared(near, far, mode):
    arguments = {"src_queue_args": {"x-max-length": 50}, "dest_queue_args": {"x-max-length": 60}}
    near.shovel(far, far, ack_mode=mode, **arguments)
    status = near.await_shovel()
    far.declare("in", **{"x-max-length": 50})
    far.declare("out", **{"x-max-length": 60})
    far.fill("in", numbers(30))
    assert far.bodies("out", 30) == numbers(30)
    bare = far.uri().replace("guest:guest@", "")
    expected = {"type": "dynamic", "vhost": near.vhost, "src_protocol": "amqp091"}
    expected |= {"src_uri": bare, "dest_uri": bare, "src_queue": "in", "dest_queue": "out"}
    assert status.items() >= expected.items()


@pytest.mark.parametrize("key", [None, "new.key"])
def test_from_an_exchange_to_an_exchange(way, key):
    way.target.declare("out")
    way.target.amqp.queue_bind("out", "amq.topic", "#")
    ends = {"src_queue": None, "src_exchange": "amq.topic", "src_exchange_key": "a.*"}
    way.shovel(**ends, dest_queue=None, dest_exchange_key=key)
    way.owner.await_shovel(src_exchange="amq.topic", src_exchange_key="a.*")
    for each in ("b.unwanted", "a.wanted"):
        way.source.fill(each, [each.encode()], "amq.topic")
    [(method, _, body)] = way.target.receive("out", 1)
    assert (method.exchange, method.routing_key) == ("amq.topic", key or "a.wanted")
    assert body == b"a.wanted"
    way.owner.call("DELETE", "parameters", "shovel", way.owner.vhost, "s")
    wait_until(lambda: way.source.call("GET", "queues", way.source.vhost) == [])


def test_what_it_has_gathered_from_an_exchange_outlasts_it(near):
    if not near.is_leveret():
        pytest.skip("RabbitMQ drops it")
    near.shovel(near, near, src_queue=None, src_exchange="amq.fanout", dest_predeclared=True)
    wait_until(lambda: len(near.call("GET", "bindings", near.vhost)) == 2)
    near.fill("", numbers(5), "amq.fanout")
    near.shovel(near, near)
    near.await_shovel()
    near.fill("", numbers(1), "amq.fanout")
    assert near.drain(f"shovel: s ({near.vhost})") == numbers(5)


@pytest.mark.parametrize(("after", "moved"), [(7, 7), ("queue-length", 20), (0, 0)])
def test_a_shovel_with_a_count_moves_that_many_and_deletes_itself(way, after, moved):
    way.source.declare("in")
    way.target.declare("out")
    way.source.fill("in", numbers(20))
    way.shovel(src_delete_after=after, src_prefetch_count=5)
    wait_until(lambda: not way.owner.call("GET", "parameters", "shovel", way.owner.vhost))
    way.source.await_ready("in", 20 - moved)
    assert way.target.drain("out") == numbers(moved)
    assert way.source.drain("in") == numbers(20 - moved, moved)


def test_the_consoles_move_of_an_empty_queue_ends_at_once(near):
    near.declare("in")
    protocols = {"src_protocol": "amqp091", "dest_protocol": "amqp091"}
    near.shovel(
        near,
        near,
        "Move from in",
        src_delete_after="queue-length",
        src_consumer_args={},
        **protocols,
    )
    wait_until(lambda: not near.call("GET", "parameters", "shovel", near.vhost))


def test_headers_and_properties_are_added_when_asked_for(near, far):
    near.shovel(
        near,
        far,
        dest_add_forward_headers=True,
        dest_add_timestamp_header=True,
        dest_publish_properties={"app_id": "shovel", "priority": 3},
    )
    near.await_shovel()
    near.fill("in", [b"x"], headers={"own": 1, "x-shovelled": [{"earlier": 1}]}, app_id="shop")
    [(_, properties, _)] = far.receive("out", 1)
    assert (properties.app_id, properties.priority, properties.delivery_mode) == ("shovel", 3, 2)
    assert properties.headers.pop("x-shovelled-timestamp") > 1_600_000_000
    trail = {
        "shovelled-by": near.call("GET", "cluster-name")["name"],
        "shovel-type": "dynamic",
        "shovel-name": "s",
        "shovel-vhost": near.vhost,
        "src-uri": near.seen_from(near),
        "dest-uri": far.uri().replace("guest:guest@", ""),
        "src-queue": "in",
        "dest-queue": "out",
    }
    assert properties.headers == {"own": 1, "x-shovelled": [trail, {"earlier": 1}]}


def test_a_changed_parameter_takes_effect_and_is_read_back_as_given(near, far):
    value = {"src_uri": near.seen_from(near), "src_queue": "in", "dest_uri": [far.uri()]}
    assert near.put_parameter("shovel", "s", **value, dest_queue="old")[0] == 201
    near.await_shovel(dest_queue="old")
    assert near.put_parameter("shovel", "s", **value, dest_queue="new")[0] == 204
    near.await_shovel(dest_queue="new")
    near.fill("in", numbers(5))
    assert far.bodies("new", 5) == numbers(5)
    shown = near.call("GET", "parameters", "shovel", near.vhost, "s")
    assert shown["value"]["dest-uri"] == [far.uri()]
    assert shown == near.call("GET", "shovels", "vhost", near.vhost, "s")


def test_predeclared_queues_are_not_made(near, far):
    near.shovel(near, far, dest_predeclared=True)
    near.await_shovel("terminated")
    assert not exists(far.connect(), "out")
    far.declare("out")
    near.await_shovel()


@pytest.mark.parametrize(
    "change",
    [
        {"src_uri": None},
        {"src_queue": None},
        {"src_exchange": "both"},
        {"dest_exchange": "both"},
        {"src_uri": "http://127.0.0.1"},
        {"dest_uri": "amqp:///no-such-vhost"},
        {"unknown": 1},
        {"ack_mode": "never"},
        {"src_prefetch_count": "1"},
        {"src_delete_after": -1},
        {"src_delete_after": 1, "ack_mode": "no-ack"},
        {"dest_publish_properties": {"colour": "red"}},
        {"dest_add_forward_headers": "yes"},
    ],
    ids=str,
)
def test_an_invalid_parameter_is_refused(near, change):
    here = near.seen_from(near)
    value = {"src_uri": here, "dest_uri": here, "src_queue": "in", "dest_queue": "out"} | change
    given = {key: each for key, each in value.items() if each is not None}
    status, answer = near.put_parameter("shovel", "s", **given)
    assert (status, answer["reason"][:17]) == (400, "Validation failed")
    assert near.call("GET", "parameters", "shovel", near.vhost) == []
