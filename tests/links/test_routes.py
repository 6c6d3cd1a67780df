"""A destination exchange that has no route for a message, or a full queue among others."""

import pytest

from tests.links.sites import numbers
from tests.support.amqp import publish
from tests.support.waiting import wait_until

TO_DIRECT = {"dest_queue": None, "dest_exchange": "amq.direct"}


def fill_by_keys(site, keys):
    site.declare("in")
    site.amqp.queue_bind("in", "amq.fanout")
    with site.connect() as connection:
        channel = connection.channel()
        for number, key in enumerate(keys):
            channel.basic_publish("amq.fanout", key, b"%d" % number)
    site.await_ready("in", len(keys))


@pytest.mark.parametrize("strays", [{0}, {3, 4, 150}])
def test_a_message_that_fits_no_binding_is_listed_and_holds_up_no_other(way, strays):
    fill_by_keys(way.source, ["stray" if n in strays else "k" for n in range(200)])
    way.target.declare("out")
    way.target.amqp.queue_bind("out", "amq.direct", "k")
    way.shovel(**TO_DIRECT)
    way.owner.await_shovel(forwarded=200 - len(strays), unroutable=len(strays), pending=0)
    assert way.target.drain("out") == [b"%d" % n for n in range(200) if n not in strays]
    assert way.source.ready("in") == 0
    lister = way.target if way.target.broker is way.owner.broker else way.owner
    listed = lister.call("GET", "unroutable", lister.vhost)
    assert [(row["routing_key"], row["returned"]) for row in listed] == [("stray", False)] * len(
        strays
    )
    assert "drops messages that fit no binding" in way.owner.broker.log

    # They are set aside where they last were in this broker, and go on from there.
    is_pulled = way.source.broker is not way.owner.broker
    where = ("exchange", "amq.direct") if is_pulled else ("queue", "in")
    way.target.amqp.queue_bind("out", "amq.direct", "stray")
    path = ("dropped", way.owner.vhost, *where, "put-back")
    assert way.owner.call("POST", *path, body={"all": True})["done"] == len(strays)
    assert sorted(way.target.bodies("out", len(strays))) == sorted(b"%d" % n for n in strays)


def test_a_link_between_other_brokers_sets_aside_more_than_memory_holds(near, far):
    bodies = [b"%04d" % number * 2000 for number in range(120)]
    far.declare("in", "out")
    far.amqp.queue_bind("in", "amq.fanout")
    far.amqp.queue_bind("out", "amq.direct", "k")
    far.fill("k", numbers(300), "amq.fanout")
    far.fill("stray", bodies, "amq.fanout")
    far.fill("k", [b"last"], "amq.fanout")
    near.shovel(far, far, **TO_DIRECT)
    near.await_shovel(forwarded=301, unroutable=120, pending=0)
    [row] = near.call("GET", "dropped", near.vhost)
    assert (row["kind"], row["reason"], row["messages"]) == ("link", "unroutable", 120)
    near.declare("rescued")
    path = ("dropped", near.vhost, "link", row["name"], "put-back")
    assert near.request("POST", *path, body={"all": True})[0] == 400
    near.call("POST", *path, body={"all": True, "destination": "rescued"})
    assert sorted(near.drain("rescued")) == bodies and far.ready("in") == 0


def test_only_those_whose_headers_fit_no_binding_are_dropped(near, far):
    near.declare("in")
    far.declare("out")
    far.amqp.queue_bind("out", "amq.headers", arguments={"kind": "known"})
    with near.connect() as connection:
        channel = connection.channel()
        for number in range(200):
            kind = "new" if number in (150, 153) else "known"
            publish(channel, "in", b"", headers={"kind": kind, "n": number}, delivery_mode=2)
    near.await_ready("in", 200)
    near.shovel(near, far, dest_queue=None, dest_exchange="amq.headers", dest_exchange_key="k")
    near.await_shovel(forwarded=198, unroutable=2)
    arrived = [each[1].headers["n"] for each in far.receive("out", 198)]
    assert arrived == [number for number in range(200) if number not in (150, 153)]


def test_all_wait_for_an_exchange_with_no_bindings(way):
    fill_by_keys(way.source, ["a", "b", "c"] * 10)
    way.shovel(dest_queue=None, dest_exchange="amq.topic")
    status = way.owner.await_shovel("blocked", "no route")
    wait_until(lambda: way.owner.shovels()["s"]["refusals"] > status["refusals"] + 2)
    way.target.declare("out")
    way.target.amqp.queue_bind("out", "amq.topic", "#")
    way.owner.await_shovel(forwarded=30, unroutable=0)
    assert sorted(way.target.drain("out"), key=int) == numbers(30)


def test_all_wait_if_the_shovels_own_key_fits_no_binding(way):
    fill_by_keys(way.source, ["a", "b"] * 5)
    way.target.declare("other", "out")
    way.target.amqp.queue_bind("other", "amq.direct", "other")
    way.shovel(**TO_DIRECT, dest_exchange_key="k")
    way.owner.await_shovel("blocked", "no route for key 'k'")
    way.target.amqp.queue_bind("out", "amq.direct", "k")
    assert way.target.bodies("out", 10) == numbers(10)


def test_it_waits_for_a_missing_queue_but_not_for_a_reply_queue(way):
    fill_by_keys(way.source, ["amq.gen-gone", "out"])
    way.shovel(dest_queue=None, dest_exchange="")
    way.owner.await_shovel("blocked", "no route for key 'out'", unroutable=1)
    way.target.declare("out")
    assert way.target.bodies("out", 1) == [b"1"]


def test_a_full_queue_in_a_fanout_floods_no_other(way):
    way.target.declare("healthy")
    way.target.declare("small", **{"x-max-length": 2, "x-overflow": "reject-publish"})
    for queue in ("healthy", "small"):
        way.target.amqp.queue_bind(queue, "amq.fanout")
    way.source.declare("in")
    way.source.fill("in", numbers(8))
    way.shovel(dest_queue=None, dest_exchange="amq.fanout")
    status = way.owner.await_shovel("blocked", "full")
    if not way.target.is_leveret():
        assert "so it waits 15 s" in status["reason"]
        assert len(copies := way.target.drain("healthy")) == len(set(copies))
        return
    wait_until(lambda: way.owner.shovels()["s"]["refusals"] > 4)
    assert way.target.ready("healthy") == 2
    assert [body for _ in range(4) for body in way.target.bodies("small", 2)] == numbers(8)
    assert way.target.drain("healthy") == numbers(8)


def test_more_unroutable_messages_in_a_row_than_the_prefetch_hold_up_nothing(way):
    way.source.declare("in")
    way.source.amqp.queue_bind("in", "amq.fanout")
    way.target.declare("out")
    way.target.amqp.queue_bind("out", "amq.direct", "bound")
    way.source.fill("unbound", numbers(35), "amq.fanout")
    way.source.fill("bound", numbers(5), "amq.fanout")
    way.shovel(dest_queue=None, dest_exchange="amq.direct", src_prefetch_count=10)
    assert way.target.bodies("out", 5) == numbers(5)
