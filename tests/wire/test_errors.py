"""Each refusal's code, scope, text and blamed method, and what a close leaves behind."""

import pytest

from tests.support.amqp import channel_error, connection_error, drain, exists, publish
from tests.support.raw import Field, header_frame, method_frame
from tests.support.topology import named
from tests.support.waiting import wait_until

LOCKED = (
    "cannot obtain exclusive access to locked {}. It could be originally declared on another "
    "connection or the exclusive property value does not match that of the original declaration."
)
QUEUE_METHODS = ["queue.bind", "queue.purge", "basic.get", "basic.consume"]


def expect_channel_error(client, method, code, text):
    """Only the channel closes, so its number can be opened again."""
    assert client.expect_close("channel", code, text, method).channel == 1
    client.call("channel.open")


def refused(client, method, code, text, /, **arguments):
    client.send(method, **arguments)
    expect_channel_error(client, method, code, text)


def on_queue(method, queue):
    if method in ("queue.bind", "queue.unbind"):
        return {"queue": queue, "exchange": "amq.direct"}
    return {"queue": queue, "passive": True} if method == "queue.declare" else {"queue": queue}


@pytest.mark.parametrize("method", [*QUEUE_METHODS, "queue.declare"])
def test_missing_queue(raw, unique, method):
    name = unique("нет")
    refused(raw, method, 404, f"no {named('queue', name)}", **on_queue(method, name))


def test_missing_exchange(raw, unique, queue):
    name = unique()
    text = f"no {named('exchange', name)}"
    refused(raw, "exchange.declare", 404, text, exchange=name, passive=True)
    refused(raw, "queue.bind", 404, text, exchange=name, queue=queue)
    refused(raw, "queue.bind", 404, text, exchange=name, queue=unique())
    raw.publish("key", b"body", name)
    expect_channel_error(raw, "basic.publish", 404, text)


@pytest.mark.parametrize("method", [*QUEUE_METHODS, "queue.unbind", "queue.delete"])
def test_empty_name_before_any_declare(raw, method):
    refused(raw, method, 404, "no previously declared queue", **on_queue(method, ""))


def test_long_reply_text_is_cut_to_fit(raw):
    raw.send("basic.get", queue="n" * 255)
    text = raw.expect_close("channel", 404).reply_text
    assert text == f"NOT_FOUND - no queue '{'n' * 255}"[:252] + "..."


@pytest.mark.differs("RabbitMQ can cut a character in half, or fail on such a text")
@pytest.mark.parametrize("lead", ["", "x"])
def test_long_reply_text_stays_utf8(raw, lead):
    raw.send("basic.get", queue=lead + "é" * 127)
    assert raw.expect_close("channel", 404).reply_text.endswith("éé...")


def test_reserved_prefix(raw):
    text = "{} name 'amq.x' contains reserved prefix 'amq.*'"
    refused(raw, "queue.declare", 403, text.format("queue"), queue="amq.x")
    refused(raw, "exchange.declare", 403, text.format("exchange"), exchange="amq.x", type="direct")


def test_default_exchange_cannot_be_touched(raw, queue):
    text = "operation not permitted on the default exchange"
    refused(raw, "exchange.declare", 403, text, type="direct", durable=True)
    refused(raw, "exchange.declare", 403, text, type="direct", passive=True)
    refused(raw, "exchange.delete", 403, text)
    refused(raw, "queue.bind", 403, text, queue=queue, routing_key="key")
    refused(raw, "queue.unbind", 403, text, queue=queue, routing_key=queue)


@pytest.mark.parametrize("name", ["amq.direct", "amq.missing"])
def test_system_exchange_cannot_be_deleted(raw, name):
    text = f"deletion of system {named('exchange', name)} not allowed"
    refused(raw, "exchange.delete", 403, text, exchange=name)


def test_publish_to_an_internal_exchange(raw, declare):
    exchange = declare.exchange(internal=True)
    raw.publish("key", exchange=exchange)
    text = f"cannot publish to internal {named('exchange', exchange)}"
    expect_channel_error(raw, "basic.publish", 403, text)


@pytest.mark.parametrize(("first", "second"), [(True, False), (False, True), (True, True)])
def test_exclusive_consumer_with_any_other(raw, dial, queue, first, second):
    dial().login().call("basic.consume", queue=queue, exclusive=first)
    text = f"{named('queue', queue)} in exclusive use"
    refused(raw, "basic.consume", 403, text, queue=queue, exclusive=second)


@pytest.mark.parametrize("method", [*QUEUE_METHODS, "queue.declare", "queue.delete"])
def test_another_connections_exclusive_queue(raw, dial, unique, method):
    queue = dial().login().call("queue.declare", queue=unique(), exclusive=True).queue
    text = LOCKED.format(named("queue", queue))
    refused(raw, method, 405, text, **on_queue(method, queue))


def test_another_connections_exclusive_queue_cannot_be_unbound(raw, dial, unique):
    owner, binding = dial().login(), on_queue("queue.unbind", unique())
    owner.call("queue.declare", queue=binding["queue"], exclusive=True)
    owner.call("queue.bind", **binding)
    refused(raw, "queue.unbind", 405, LOCKED.format(named("queue", binding["queue"])), **binding)


def test_redeclare_with_other_exclusivity(raw, dial, unique, queue):
    mine = raw.call("queue.declare", queue=unique(), exclusive=True).queue
    for client, name, exclusive in [
        (raw, queue, True),
        (raw, mine, False),
        (dial().login(), mine, True),
    ]:
        text = LOCKED.format(named("queue", name))
        refused(client, "queue.declare", 405, text, queue=name, exclusive=exclusive)


@pytest.mark.parametrize("current", [False, True])
@pytest.mark.parametrize(
    ("kind", "flag"),
    [
        ("queue", "durable"),
        ("queue", "auto_delete"),
        ("exchange", "durable"),
        ("exchange", "auto_delete"),
        ("exchange", "internal"),
    ],
)
def test_redeclare_with_another_flag(raw, declare, kind, flag, current):
    name = getattr(declare, kind)(**{flag: current})
    fields = {kind: name, flag: not current} | ({"type": "direct"} if kind == "exchange" else {})
    difference = f"received '{not current}' but current is '{current}'".lower()
    text = f"inequivalent arg '{flag}' for {named(kind, name)}: {difference}"
    refused(raw, f"{kind}.declare", 406, text, **fields)


def test_redeclare_with_another_type(raw):
    text = (
        f"inequivalent arg 'type' for {named('exchange', 'amq.direct')}: "
        "received 'fanout' but current is 'direct'"
    )
    refused(raw, "exchange.declare", 406, text, exchange="amq.direct", type="fanout")


@pytest.mark.parametrize(
    ("argument", "current", "received", "difference"),
    [
        ("x-message-ttl", 5, 6, "'6' but current is '5'"),
        ("x-message-ttl", 5, None, "none but current is the value '5' of type 'long'"),
        (
            "x-max-length",
            None,
            Field("I", 5),
            "the value '5' of type 'signedint' but current is none",
        ),
        ("x-dead-letter-exchange", "a", "b", "'b' but current is 'a'"),
        ("x-dead-letter-exchange", None, "", "the value '' of type 'longstr' but current is none"),
    ],
)
def test_redeclare_with_another_argument(raw, declare, argument, current, received, difference):
    queue = declare.queue({} if current is None else {argument: current})
    arguments = {} if received is None else {argument: received}
    text = f"inequivalent arg '{argument}' for {named('queue', queue)}: received {difference}"
    refused(raw, "queue.declare", 406, text, queue=queue, arguments=arguments)


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("x-message-ttl", -1),
        ("x-message-ttl", "5"),
        ("x-message-ttl", 5.0),
        ("x-message-ttl", True),
        ("x-message-ttl", None),
        ("x-message-ttl", 315_360_000_001),
        ("x-max-length", -1),
        ("x-max-length", "5"),
        ("x-dead-letter-routing-key", "without an exchange"),
    ],
)
def test_invalid_queue_argument(raw, unique, argument, value):
    name = unique()
    text = f"invalid arg '{argument}' for {named('queue', name)}: ..."
    refused(raw, "queue.declare", 406, text, queue=name, arguments={argument: value})
    refused(raw, "queue.declare", 404, "...", queue=name, passive=True)


@pytest.mark.parametrize(("value", "kind"), [(Field("I", 1), "signedint"), (None, "void")])
def test_dead_letter_exchange_that_is_not_a_string(raw, unique, value, kind):
    name = unique()
    text = f"invalid type '{kind}' for arg 'x-dead-letter-exchange' in {named('queue', name)}"
    refused(
        raw, "queue.declare", 406, text, queue=name, arguments={"x-dead-letter-exchange": value}
    )


def test_conditional_delete_of_a_queue(raw, dial, queue):
    worker = dial().login()
    worker.call("basic.consume", queue=queue, consumer_tag="t")
    text = named("queue", queue)
    refused(raw, "queue.delete", 406, f"{text} in use", queue=queue, if_unused=True)
    worker.call("basic.cancel", consumer_tag="t")
    raw.publish(queue, b"kept")
    refused(raw, "queue.delete", 406, f"{text} not empty", queue=queue, if_empty=True)
    assert raw.get(queue).body == b"kept"


def test_conditional_delete_of_an_exchange(raw, connect, declare, queue):
    exchange = declare.exchange()
    raw.call("queue.bind", queue=queue, exchange=exchange)
    text = f"{named('exchange', exchange)} in use"
    refused(raw, "exchange.delete", 406, text, exchange=exchange, if_unused=True)
    assert exists(connect(), exchange=exchange)


@pytest.mark.parametrize(("value", "fault"), [("ALL", "value"), ("some", "value"), (1, "type")])
def test_unknown_x_match(raw, declare, queue, value, fault):
    binding = {"exchange": declare.exchange("headers"), "arguments": {"x-match": value}}
    refused(raw, "queue.bind", 406, f"Invalid x-match field {fault} ...", queue=queue, **binding)


@pytest.mark.rabbitmq4("3.x closes the connection with 503")
def test_unknown_exchange_type(raw, unique):
    text = "unknown exchange type 'unheard-of'"
    refused(raw, "exchange.declare", 406, text, exchange=unique(), type="unheard-of")


@pytest.mark.parametrize("method", ["basic.ack", "basic.nack", "basic.reject"])
@pytest.mark.parametrize("tag", [0, 7, 2**64 - 1])
def test_delivery_tag_never_issued(raw, method, tag):
    refused(raw, method, 406, f"unknown delivery tag {tag}", delivery_tag=tag)


@pytest.mark.parametrize("multiple", [False, True])
@pytest.mark.parametrize("state", ["settled", "auto-acked", "another channel's"])
def test_delivery_tag_not_outstanding(raw, queue, state, multiple):
    raw.call("channel.open", 2)
    for body in (b"held", b"second", b"third"):
        raw.publish(queue, body)
    raw.get(queue, no_ack=False)
    if state == "another channel's":
        for _ in range(2):
            wait_until(lambda: raw.get(queue, 2, no_ack=False))
    else:
        raw.get(queue, no_ack=state == "auto-acked")
    if state == "settled":
        raw.send("basic.ack", delivery_tag=2)
    refused(raw, "basic.ack", 406, "unknown delivery tag 2", delivery_tag=2, multiple=multiple)
    # The refused ack settled nothing.
    wait_until(lambda: (message := raw.get(queue)) and message.body == b"held")


@pytest.mark.parametrize(
    "expiration", ["abc", "", "-1", "1.5", " 5", "5 ", "1_0", "315360000001", "9" * 30]
)
def test_invalid_expiration_even_if_unroutable(raw, unique, expiration):
    raw.publish(unique(), expiration=expiration)
    expect_channel_error(raw, "basic.publish", 406, f"invalid expiration '{expiration}': ...")


@pytest.mark.parametrize("user", ["bob", ""])
def test_user_id_of_someone_else(raw, queue, user):
    raw.publish(queue, user_id=user)
    text = f"user_id property set to '{user}' but authenticated user was '{raw.user}'"
    expect_channel_error(raw, "basic.publish", 406, text)
    assert raw.get(queue) is None


RUNNING = "unexpected method in connection state running"
CONNECTION_ERRORS = [
    ("basic.qos", 1, {"prefetch_size": 1}, 540, "prefetch_size!=0 (1)"),
    ("channel.flow", 1, {"active": False}, 540, "active=false"),
    ("basic.qos", 5, {}, 504, "expected 'channel.open'"),
    ("basic.ack", 5, {}, 504, "expected 'channel.open'"),
    ("channel.close", 5, {}, 504, "expected 'channel.open'"),
    ("channel.open", 1, {}, 504, "second 'channel.open' seen"),
    ("channel.open", 0, {}, 504, RUNNING),
    ("basic.qos", 0, {}, 504, RUNNING),
    ("connection.open", 0, {"virtual_host": "/"}, 504, RUNNING),
    ("connection.tune-ok", 0, {}, 504, RUNNING),
    ("connection.close", 1, {}, 503, "unimplemented method"),
    ("basic.qos-ok", 1, {}, 503, "unimplemented method"),
]


@pytest.mark.parametrize(("method", "number", "arguments", "code", "text"), CONNECTION_ERRORS)
def test_connection_error(raw, method, number, arguments, code, text):
    raw.send(method, number, **arguments)
    assert raw.expect_close("connection", code, text, method).channel == 0
    assert raw.read_to_end() == b""


def test_immediate(raw, queue):
    raw.write(method_frame("basic.publish", routing_key=queue, immediate=True), header_frame(0))
    raw.expect_close("connection", 540, "immediate=true", "basic.publish")


def test_consumer_tag_in_use(raw, queue):
    raw.call("basic.consume", queue=queue, consumer_tag="t")
    raw.send("basic.consume", queue=queue, consumer_tag="t")
    raw.expect_close("connection", 530, "attempt to reuse consumer tag 't'", "basic.consume")


def test_closing_channel_discards_its_frames_while_others_work(raw, queue, unique):
    raw.call("channel.open", 2)
    raw.send("basic.get", queue=unique())
    raw.publish(queue, b"sent unawares")
    raw.expect("channel.close")
    raw.publish(queue, b"sent knowingly")
    raw.send("queue.delete", queue=queue)
    raw.publish(queue, b"other channel", channel=2)
    assert raw.get(queue, 2).body == b"other channel"
    raw.send("channel.close-ok")
    raw.call("channel.open")
    assert raw.get(queue) is None


def test_closing_connection_discards_all_work(raw, channel, queue):
    raw.call("channel.open", 2)
    raw.send("channel.flow", active=False)
    raw.expect("connection.close")
    raw.publish(queue, b"discarded", channel=2)
    raw.send("queue.delete", 2, queue=queue)
    raw.send("connection.close-ok")
    assert raw.read_to_end() == b""
    assert drain(channel, queue) == []


def test_closes_that_cross_are_both_answered(raw, unique):
    raw.send("basic.get", queue=unique())
    raw.expect("channel.close")
    raw.call("channel.close")
    raw.send("channel.close-ok")
    assert raw.call("channel.open").channel == 1


def test_reopened_channel_has_no_state_left(raw, queue):
    raw.publish(queue)
    raw.get(queue)
    raw.call("queue.declare", queue=queue)
    raw.call("confirm.select")
    raw.call("basic.qos", prefetch_count=1)
    raw.call("basic.consume", queue=queue, consumer_tag="t")
    refused(raw, "basic.ack", 406, "...", delivery_tag=9)
    wait_until(lambda: raw.call("queue.declare", queue=queue).consumer_count == 0)
    raw.call("basic.consume", queue=queue, consumer_tag="t")
    raw.publish(queue)
    raw.publish(queue)
    assert [raw.expect("basic.deliver").delivery_tag for _ in range(2)] == [1, 2]


def test_pika_sees_a_channel_error_and_carries_on(channel, queue, unique):
    name = unique()
    with channel_error(404, f"no {named('queue', name)}"):
        channel.basic_get(name)
    fresh = channel.connection.channel()
    publish(fresh, queue, b"body")
    assert drain(fresh, queue) == [b"body"]


def test_pika_sees_a_connection_error(channel):
    with connection_error(540, "prefetch_size!=0 (1)"):
        channel.basic_qos(prefetch_size=1)
