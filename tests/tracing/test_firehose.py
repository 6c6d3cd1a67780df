"""The firehose. tests/reference runs these on RabbitMQ too."""

import pytest

from tests.support.amqp import Inbox, drain, message_count, publish, take, temporary_queue

TRACE = "amq.rabbitmq.trace"


def switch(operator, on):
    operator.call("PUT", "vhosts", operator.vhost, body={"tracing": on})


@pytest.fixture
def traced(operator):
    """A channel, with the queue `jobs` on amq.topic and all copies going to `copies`."""
    switch(operator, True)
    channel = operator.channel()
    for queue, exchange in (("jobs", "amq.topic"), ("copies", TRACE)):
        channel.queue_declare(queue, durable=True)
        channel.queue_bind(queue, exchange, "#")
    return channel


def test_the_vhost_says_whether_it_is_traced(operator):
    def is_traced():
        return operator.call("GET", "vhosts", operator.vhost)["tracing"]

    assert is_traced() is False
    switch(operator, True)
    operator.call("PUT", "vhosts", operator.vhost, body={"description": "the same"})
    assert is_traced() is True
    assert "tracing" not in str(operator.call("GET", "definitions")["vhosts"])
    switch(operator, False)
    assert is_traced() is False


def test_a_publish_and_a_get_are_copied(operator, traced):
    given = {"content_type": "text/plain", "delivery_mode": 2, "priority": 3, "timestamp": 5}
    headers = {"CC": ["b"], "n": 1}
    publish(traced, "a", b"one", exchange="amq.topic", headers=headers | {"BCC": ["c"]}, **given)
    take(traced, "jobs")
    both = {
        "exchange_name": "amq.topic",
        "routing_keys": ["a", "b", "c"],
        "properties": given | {"headers": headers},
        "vhost": operator.vhost,
        "user": "guest",
        "channel": traced.channel_number,
        "node": operator.call("GET", "overview")["node"],
    }
    for key, own in (
        ("publish.amq.topic", {"routed_queues": ["jobs"]}),
        ("deliver.jobs", {"redelivered": 0}),
    ):
        method, properties, body = take(traced, "copies")
        assert (method.exchange, method.routing_key, body) == (TRACE, key, b"one")
        assert (both | own).items() <= properties.headers.items()
        assert properties.headers["connection"].endswith(f" -> 127.0.0.1:{operator.broker.port}")
        assert properties.delivery_mode is None


def test_a_redelivery_is_marked_with_an_integer(traced):
    inbox = Inbox(traced, "jobs")
    publish(traced, "jobs", b"one")
    inbox.wait_for(1)
    traced.basic_reject(inbox.deliveries[0][0].delivery_tag)
    inbox.wait_for(2)
    copies = [take(traced, "copies") for _ in range(3)]
    assert [method.routing_key for method, _, _ in copies] == ["publish.", *["deliver.jobs"] * 2]
    assert [repr(each.headers["redelivered"]) for _, each, _ in copies[1:]] == ["0", "1"]


def test_what_has_no_route_is_copied(traced):
    publish(traced, "nobody", b"one", exchange="amq.direct")
    method, properties, _ = take(traced, "copies")
    assert (method.routing_key, properties.headers["routed_queues"]) == ("publish.amq.direct", [])


def test_a_copy_is_not_copied_and_a_dead_letter_is_no_publish(traced):
    dying = temporary_queue(traced, {"x-dead-letter-exchange": "amq.topic"})
    publish(traced, dying, b"one")
    traced.basic_reject(take(traced, dying, auto_ack=False)[0].delivery_tag, requeue=False)
    take(traced, "jobs")
    keys = [take(traced, "copies")[0].routing_key for _ in range(3)]
    assert keys == ["publish.", f"deliver.{dying}", "deliver.jobs"]
    publish(traced, "nobody", b"last", exchange="amq.direct")
    assert take(traced, "copies")[2] == b"last"


def test_http_is_traced_too(operator, traced):
    body = {"routing_key": "jobs", "payload": "one", "payload_encoding": "string", "properties": {}}
    operator.call("POST", "exchanges", operator.vhost, "amq.default", "publish", body=body)
    body = {"count": 1, "ackmode": "ack_requeue_false", "encoding": "auto"}
    operator.call("POST", "queues", operator.vhost, "jobs", "get", body=body)
    copies = [take(traced, "copies") for _ in range(2)]
    assert {(method.routing_key, each.headers["user"]) for method, each, _ in copies} == {
        ("publish.", "guest"),
        ("deliver.jobs", "guest"),
    }


def test_a_transaction_is_traced_with_its_user(operator, traced):
    channel = operator.connect().channel()
    channel.tx_select()
    publish(channel, "jobs", b"one")
    channel.tx_commit()
    assert take(traced, "copies")[1].headers["user"] == "guest"


def test_a_full_trace_queue_costs_the_publisher_nothing(traced):
    full = temporary_queue(traced, {"x-max-length": 1, "x-overflow": "reject-publish"})
    traced.queue_bind(full, TRACE, "#")
    publish(traced, "jobs", b"1", b"2", b"3")
    assert drain(traced, "jobs") == [b"1", b"2", b"3"]


def test_nothing_is_copied_once_it_is_off(operator, traced):
    switch(operator, False)
    channel = operator.channel()
    publish(channel, "jobs", b"one")
    take(channel, "jobs")
    assert message_count(channel, "copies") == 0
