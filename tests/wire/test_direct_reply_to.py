"""Replies through the pseudo-queue amq.rabbitmq.reply-to."""

import pytest

from tests.support.amqp import Inbox, channel_error, publish, take, temporary_queue
from tests.support.topology import (
    all_received,
    dead_letters_to,
    named,
    outcome,
    round_trip,
)

REPLY_TO = "amq.rabbitmq.reply-to"


def make_request(channel):
    """Start a reply consumer and send a request. Returns its inbox and its reply address."""
    inbox = Inbox(channel, REPLY_TO, auto_ack=True)
    requests = temporary_queue(channel)
    publish(channel, requests, b"request", reply_to=REPLY_TO)
    return inbox, take(channel, requests)[1].reply_to


@pytest.fixture
def server(connect):
    return connect().channel()


def test_a_reply_is_an_ordinary_delivery(channel, server):
    inbox, address = make_request(channel)
    assert address.startswith(f"{REPLY_TO}.")
    publish(server, address, b"x" * 300_000, b"second", correlation_id="7")
    assert inbox.wait_for(2) == [b"x" * 300_000, b"second"]
    method, properties, _ = inbox.deliveries[0]
    assert (method.consumer_tag, method.exchange, method.routing_key) == (inbox.tag, "", address)
    assert (method.delivery_tag, method.redelivered, properties.correlation_id) == (2, False, "7")


def test_only_reply_to_is_rewritten_and_always_to_the_same_address(channel):
    _, address = make_request(channel)
    queue = temporary_queue(channel)
    others = {"correlation_id": REPLY_TO, "headers": {"h": REPLY_TO}, "message_id": "m"}
    publish(channel, queue, b"", reply_to=REPLY_TO, **others)
    properties = take(channel, queue)[1]
    assert properties.reply_to == address
    assert {name: getattr(properties, name) for name in others} == others


def test_a_server_can_pass_the_address_on(channel, server):
    _, address = make_request(channel)
    queue = temporary_queue(server)
    publish(server, queue, b"", reply_to=address)
    assert take(server, queue)[1].reply_to == address


def test_each_channel_has_its_own_address(channel, server):
    first, second = make_request(channel), make_request(channel.connection.channel())
    publish(server, second[1], b"second")
    publish(server, first[1], b"first")
    assert (all_received(first[0], 1), all_received(second[0], 1)) == ([b"first"], [b"second"])


def test_an_address_ends_with_its_consumer(channel, server):
    old_inbox, old_address = make_request(channel)
    channel.basic_cancel(old_inbox.tag)
    inbox, address = make_request(channel)
    publish(server, old_address, b"late")
    publish(server, address, b"current")
    assert all_received(inbox, 1) == [b"current"]


@pytest.mark.parametrize("passive", [True, False])
def test_declaring_an_address_tells_whether_the_client_still_waits(channel, server, passive):
    inbox, address = make_request(channel)
    for name in REPLY_TO, address:
        ok = server.queue_declare(name, passive=passive).method
        assert (ok.queue, ok.message_count, ok.consumer_count) == (name, 0, 1)
    channel.basic_cancel(inbox.tag)
    with channel_error(404, f"no {named('queue', address)}"):
        server.queue_declare(address, passive=passive)


def test_a_reply_to_a_closed_channel_is_confirmed_and_dropped(channel, server):
    _, address = make_request(channel)
    channel.close()
    server.confirm_delivery()
    publish(server, address, b"late")
    assert server.is_open


@pytest.mark.rabbitmq4("3.10 both delivers and returns it")
def test_a_mandatory_reply_is_not_returned(channel, server):
    inbox, address = make_request(channel)
    server.confirm_delivery()
    assert outcome(server, address, b"reply") == "acked"
    assert inbox.wait_for(1) == [b"reply"]


@pytest.mark.parametrize("key", [REPLY_TO, f"{REPLY_TO}.made-up"])
def test_a_made_up_address_has_no_route(channel, key):
    make_request(channel)
    channel.confirm_delivery()
    assert outcome(channel, key) == "returned"


def test_an_address_works_on_the_default_exchange_only(channel, server, unique):
    inbox, address = make_request(channel)
    publish(server, address, b"direct", exchange="amq.direct")
    publish(server, unique(), b"bcc", headers={"BCC": [address]})
    expiring = temporary_queue(server, dead_letters_to(address) | {"x-message-ttl": 0})
    publish(server, expiring, b"dead letter")
    assert sorted(all_received(inbox, 2)) == [b"bcc", b"dead letter"]


@pytest.mark.rabbitmq4("3.10 sends replies before commit")
def test_a_reply_is_part_of_a_transaction(channel, server):
    inbox, address = make_request(channel)
    server.tx_select()
    publish(server, address, b"rolled back")
    server.tx_rollback()
    publish(server, address, b"committed")
    server.tx_commit()
    assert all_received(inbox, 1) == [b"committed"]


@pytest.mark.parametrize("global_qos", [False, True])
def test_replies_ignore_prefetch(channel, server, global_qos):
    channel.basic_qos(prefetch_count=1, global_qos=global_qos)
    inbox, address = make_request(channel)
    publish(server, address, b"a", b"b", b"c")
    assert inbox.wait_for(3) == [b"a", b"b", b"c"]


def test_a_request_needs_the_consumer_on_its_own_channel(channel, unique):
    make_request(channel.connection.channel())
    with channel_error(406, "fast reply consumer does not exist"):
        publish(channel, unique(), b"", reply_to=REPLY_TO)
        round_trip(channel)


def test_the_consumer_must_auto_ack(channel):
    with channel_error(406, "reply consumer cannot acknowledge"):
        Inbox(channel, REPLY_TO)


def test_a_channel_has_one_reply_consumer(channel):
    Inbox(channel, REPLY_TO, auto_ack=True)
    with channel_error(406, "reply consumer already set"):
        Inbox(channel, REPLY_TO, auto_ack=True)


@pytest.mark.parametrize(
    ("method", "arguments"),
    [("basic.get", {}), ("queue.purge", {}), ("queue.bind", {"exchange": "amq.direct"})],
)
def test_it_is_no_queue_to_other_methods(raw, method, arguments):
    assert raw.call("queue.delete", queue=REPLY_TO).message_count == 0
    raw.send(method, queue=REPLY_TO, **arguments)
    raw.expect_close("channel", 404, f"no {named('queue', REPLY_TO)}", method)
