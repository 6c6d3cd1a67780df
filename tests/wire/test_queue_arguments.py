"""Which queue arguments are accepted, and which must match when a queue is declared again."""

import pytest

from tests.support.amqp import channel_error, exists, temporary_queue
from tests.support.raw import Field
from tests.support.topology import HOUR, named

TEN_YEARS = 315_360_000_000
INTEGERS = ["x-expires", "x-message-ttl", "x-max-length", "x-max-length-bytes", "x-max-priority"]
# A valid value for each argument that is compared, with its wire type as pika sends it.
COMPARED = {
    "x-expires": (HOUR, "signedint"),
    "x-message-ttl": (5, "signedint"),
    "x-max-length": (5, "signedint"),
    "x-max-length-bytes": (5, "signedint"),
    "x-max-priority": (5, "signedint"),
    "x-queue-version": (2, "signedint"),
    "x-overflow": ("drop-head", "longstr"),
    "x-dead-letter-exchange": ("a", "longstr"),
    "x-queue-mode": ("lazy", "longstr"),
    "x-single-active-consumer": (False, "bool"),
}


@pytest.mark.parametrize(
    "arguments",
    [
        {"x-expires": TEN_YEARS, "x-message-ttl": TEN_YEARS},
        {"x-message-ttl": 0, "x-max-length": 0, "x-max-length-bytes": 0, "x-max-priority": 0},
        {"x-max-length": 2**63 - 1, "x-max-length-bytes": 2**63 - 1, "x-max-priority": 255},
        {"x-queue-mode": "default", "x-queue-version": 1, "x-queue-type": "classic"},
        {"x-queue-master-locator": "min-masters", "x-ha-policy": "all", "note": {"a": [1]}},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_values_at_the_edges_are_accepted(channel, arguments):
    assert exists(channel.connection, temporary_queue(channel, arguments))


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        *((name, -1, "...") for name in INTEGERS),
        *((name, "10", '"expected integer, got longstr"') for name in INTEGERS),
        ("x-expires", True, '"expected integer, got bool"'),
        ("x-expires", None, '"expected integer, got void"'),
        ("x-expires", 0, "..."),
        ("x-expires", TEN_YEARS + 1, "..."),
        ("x-message-ttl", TEN_YEARS + 1, "..."),
        ("x-max-priority", 256, "..."),
        ("x-overflow", "drop-tail", "..."),
        ("x-overflow", 1, "..."),
        ("x-dead-letter-routing-key", "no exchange", "..."),
        ("x-single-active-consumer", 1, "..."),
        ("x-single-active-consumer", "true", "..."),
        ("x-queue-mode", "eager", "\"unsupported queue mode 'eager'\""),
        ("x-queue-version", 3, "\"unsupported queue version '3'\""),
        ("x-queue-type", "other", "\"unsupported queue type 'other'\""),
        ("x-queue-type", 1, "..."),
    ],
)
def test_an_invalid_value_makes_no_queue(channel, unique, name, value, reason):
    queue = unique()
    with channel_error(406, f"invalid arg '{name}' for {named('queue', queue)}: {reason}"):
        channel.queue_declare(queue, arguments={name: value})
    assert not exists(channel.connection, queue)


@pytest.mark.parametrize(("value", "kind"), [(1, "signedint"), (None, "void"), (b"x", "binary")])
def test_a_dead_letter_exchange_must_be_a_string(channel, unique, value, kind):
    queue = unique()
    text = f"invalid type '{kind}' for arg 'x-dead-letter-exchange' in {named('queue', queue)}"
    with channel_error(406, text):
        channel.queue_declare(queue, arguments={"x-dead-letter-exchange": value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x-delivery-limit", 1),
        ("x-dead-letter-strategy", "at-most-once"),
        ("x-quorum-initial-group-size", 1),
        ("x-max-in-memory-length", 1),
        ("x-max-age", "1D"),
        ("x-stream-max-segment-size-bytes", 1000),
    ],
)
def test_another_queue_types_argument_is_refused(channel, unique, name, value):
    queue = unique()
    text = f"invalid arg '{name}' for {named('queue', queue)} of queue type rabbit_classic_queue"
    with channel_error(406, text):
        channel.queue_declare(queue, arguments={name: value})


@pytest.mark.parametrize("name", COMPARED)
def test_an_argument_can_be_neither_added_nor_left_out(channel, unique, name):
    value, kind = COMPARED[name]
    shown = f"the value '{str(value).lower()}' of type '{kind}'"
    for current, received, text in [
        ({}, {name: value}, f"received {shown} but current is none"),
        ({name: value}, {}, f"received none but current is {shown}"),
    ]:
        queue, own = unique(), channel.connection.channel()
        for _ in range(2):
            own.queue_declare(queue, exclusive=True, arguments=current)
        with channel_error(406, f"inequivalent arg '{name}' for {named('queue', queue)}: {text}"):
            own.queue_declare(queue, exclusive=True, arguments=received)


@pytest.mark.parametrize(
    ("name", "current", "received", "text"),
    [
        ("x-message-ttl", 5, 2**33, "received '8589934592' but current is '5'"),
        ("x-message-ttl", 5, "a", "received 'a' but current is '5'"),
        ("x-dead-letter-routing-key", "a", "b", "received 'b' but current is 'a'"),
        ("x-single-active-consumer", True, False, "received 'false' but current is 'true'"),
    ],
)
def test_a_changed_value_is_refused(channel, unique, name, current, received, text):
    queue, base = unique(), {"x-dead-letter-exchange": ""}
    channel.queue_declare(queue, exclusive=True, arguments=base | {name: current})
    with channel_error(406, f"inequivalent arg '{name}' for {named('queue', queue)}: {text}"):
        channel.queue_declare(queue, exclusive=True, arguments=base | {name: received})


@pytest.mark.parametrize(
    "arguments", [{"x-queue-type": "classic"}, {"x-consumer-timeout": HOUR}, {"x-note": 1}], ids=str
)
def test_some_arguments_are_not_compared(channel, unique, arguments):
    for order in [{}, arguments], [arguments, {}]:
        queue = unique()
        for each in order:
            assert (
                channel.queue_declare(queue, exclusive=True, arguments=each).method.queue == queue
            )


def test_a_limit_means_the_same_at_every_integer_width(raw, unique):
    queue = unique()
    for kind in "bBsuIil":
        arguments = {"x-max-length": Field(kind, 1)}
        raw.call("queue.declare", queue=queue, exclusive=True, arguments=arguments)
        raw.publish(queue, kind.encode())
    assert raw.get(queue).body == b"l"


@pytest.mark.parametrize(
    ("name", "current", "received", "shown"),
    [
        ("x-message-ttl", 10, Field("d", 10.0), "'10.0' but current is '10'"),
        ("x-message-ttl", 10, Field("f", 10.0), "'10.0' but current is '10'"),
        ("x-max-length", 1, True, "'true' but current is '1'"),
        ("x-single-active-consumer", True, 1, "'1' but current is 'true'"),
    ],
)
def test_an_equal_value_of_another_kind_is_inequivalent(
    raw, declare, name, current, received, shown
):
    queue = declare.queue({name: current})
    raw.send("queue.declare", queue=queue, arguments={name: received})
    raw.expect_close(
        "channel", 406, f"inequivalent arg '{name}' for {named('queue', queue)}: received {shown}"
    )
