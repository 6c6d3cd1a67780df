"""`nowait` drops the reply and nothing else. Any stray reply fails the next `raw` call."""

import pytest


def test_a_whole_topology_without_replies(raw, unique):
    front, back, queue = unique(), unique(), unique()
    for exchange in front, back:
        raw.send("exchange.declare", exchange=exchange, type="fanout", nowait=True)
    raw.send("queue.declare", queue=queue, exclusive=True, nowait=True)
    raw.send("exchange.bind", destination=back, source=front, nowait=True)
    raw.send("queue.bind", queue=queue, exchange=back, nowait=True)
    raw.publish("", b"routed", exchange=front)
    assert raw.get(queue).body == b"routed"

    raw.send("exchange.unbind", destination=back, source=front, nowait=True)
    raw.publish("", b"unbound", exchange=front)
    assert raw.get(queue) is None


def test_durable_declarations_without_replies(raw, unique):
    name = unique()
    raw.send("exchange.declare", exchange=name, type="fanout", durable=True, nowait=True)
    raw.send("queue.declare", queue=name, durable=True, nowait=True)
    raw.send("queue.bind", queue=name, exchange=name, nowait=True)
    raw.publish("", b"a", exchange=name, delivery_mode=2)
    assert raw.get(name).body == b"a"
    raw.send("queue.delete", queue=name, nowait=True)
    raw.call("exchange.delete", exchange=name, if_unused=True)


def test_passive_declares(raw):
    queue = raw.call("queue.declare", exclusive=True).queue
    raw.send("queue.declare", queue=queue, passive=True, nowait=True)
    raw.send("exchange.declare", exchange="amq.direct", passive=True, nowait=True)
    assert raw.get(queue) is None


def test_purge(raw):
    queue = raw.call("queue.declare", exclusive=True).queue
    raw.publish(queue)
    raw.send("queue.purge", queue=queue, nowait=True)
    assert raw.get(queue) is None


@pytest.mark.parametrize("kind", ["queue", "exchange"])
def test_delete(raw, unique, kind):
    name = {kind: unique()}
    raw.call(f"{kind}.declare", **name, **({"type": "direct"} if kind == "exchange" else {}))
    raw.send(f"{kind}.delete", **name, nowait=True)
    raw.send(f"{kind}.declare", **name, passive=True)
    raw.expect_close("channel", 404, f"no {kind} ...", f"{kind}.declare")


def test_consume_and_cancel(raw):
    queue = raw.call("queue.declare", exclusive=True).queue
    raw.send("basic.consume", queue=queue, consumer_tag="t", no_ack=True, nowait=True)
    raw.publish(queue, b"delivered")
    assert raw.expect("basic.deliver").consumer_tag == "t"
    raw.send("basic.cancel", consumer_tag="t", nowait=True)
    raw.send("basic.cancel", consumer_tag="unknown", nowait=True)
    raw.publish(queue, b"kept")
    assert raw.get(queue).body == b"kept"


def test_server_made_names(raw, unique):
    key = unique()
    raw.send("queue.declare", exclusive=True, nowait=True)
    raw.send("queue.bind", exchange="amq.direct", routing_key=key, nowait=True)
    raw.send("basic.consume", no_ack=True, nowait=True)
    raw.publish(key, exchange="amq.direct")
    assert raw.expect("basic.deliver").consumer_tag.startswith("amq.ctag-")


def test_confirm_select(raw, unique):
    raw.send("confirm.select", nowait=True)
    raw.publish(unique())
    assert raw.expect("basic.ack").delivery_tag == 1


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("queue.declare", {"queue": "missing", "passive": True}),
        ("queue.bind", {"queue": "missing", "exchange": "amq.direct"}),
        ("queue.purge", {"queue": "missing"}),
        ("basic.consume", {"queue": "missing"}),
        ("exchange.declare", {"exchange": "missing", "passive": True}),
        ("exchange.bind", {"destination": "missing", "source": "amq.direct"}),
    ],
)
def test_errors_are_still_reported(raw, unique, method, arguments):
    missing = unique()
    arguments = {name: missing if v == "missing" else v for name, v in arguments.items()}
    raw.send(method, **arguments, nowait=True)
    assert f"'{missing}'" in raw.expect_close("channel", 404, "no ...", method).reply_text
