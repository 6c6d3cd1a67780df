"""The event exchange. tests/reference runs these on RabbitMQ too."""

import pytest

from tests.support.amqp import channel_error, exists, publish, take, temporary_queue
from tests.support.operator import Operator

EVENTS = "amq.rabbitmq.event"
WHO = "user_who_performed_action"


class Listener:
    def __init__(self, channel):
        self.channel = channel
        self._queue = temporary_queue(channel)
        self._unclaimed = []
        channel.queue_bind(self._queue, EVENTS, "#")

    def expect(self, key, **headers):
        """Wait for such an event, in any order with the others. Returns (properties, body)."""
        while True:
            for event in self._unclaimed:
                method, properties, _ = event
                if method.routing_key == key and headers.items() <= properties.headers.items():
                    self._unclaimed.remove(event)
                    return event[1:]
            try:
                self._unclaimed.append(take(self.channel, self._queue))
            except AssertionError:
                came = [(method.routing_key, each.headers) for method, each, _ in self._unclaimed]
                pytest.fail(f"no {key} with {headers} among {came}")


@pytest.fixture
def events(managed):
    with Operator(managed) as root:
        yield Listener(root.channel())


def test_it_is_an_internal_topic_exchange_of_the_default_vhost(events, operator):
    events.channel.exchange_declare(EVENTS, "topic", durable=True, internal=True)
    assert not exists(operator.connect(), exchange=EVENTS)
    assert EVENTS not in [each["name"] for each in operator.call("GET", "definitions")["exchanges"]]
    with channel_error(403):
        publish(events.channel, "queue.created", b"forged", exchange=EVENTS)


def test_an_event_is_persistent_and_has_a_time_and_no_body(events, operator):
    properties, body = events.expect("vhost.created", name=operator.vhost, **{WHO: "guest"})
    assert (body, properties.delivery_mode) == (b"", 2)
    assert properties.timestamp == properties.headers["timestamp_in_ms"] // 1000


def test_queues_exchanges_and_bindings(events, operator, unique):
    user = operator.add_user(unique("u"))
    channel, here = operator.channel(user), {"vhost": operator.vhost, WHO: user}
    channel.exchange_declare("x", "topic")
    channel.queue_declare("q", durable=True)
    channel.queue_bind("q", "x", "a.#")
    channel.queue_unbind("q", "x", "a.#")
    channel.exchange_bind("x", "amq.direct", "e")
    channel.queue_delete("q")
    channel.exchange_delete("x")
    flags = {"auto_delete": False, **here}
    events.expect("exchange.created", name="x", type="topic", durable=False, **flags)
    kind = "rabbit_classic_queue"
    events.expect("queue.created", name="q", type=kind, durable=True, exclusive=False, **flags)
    for key in ("binding.created", "binding.deleted"):
        ends = {"source_name": "x", "destination_name": "q", "destination_kind": "queue"}
        events.expect(key, routing_key="a.#", source_kind="exchange", **ends, **here)
        events.expect(key, source_name="amq.direct", destination_kind="exchange", **here)
    events.expect("queue.deleted", name="q", type=kind, **here)
    events.expect("exchange.deleted", name="x", **here)


def test_what_ends_by_itself_names_the_broker(events, operator):
    channel = operator.channel()
    name = temporary_queue(channel)
    channel.connection.close()
    events.expect("queue.created", name=name, exclusive=True)
    events.expect("queue.deleted", name=name, **{WHO: "rmq-internal"})


def test_logins_connections_channels_and_consumers(events, operator, unique):
    user, vhost = operator.add_user(unique("u")), operator.vhost
    operator.refusal(user, "wrong")
    events.expect("user.authentication.failure", name=user, auth_mechanism="PLAIN", ssl=False)
    channel = operator.channel(user)
    channel.basic_qos(prefetch_count=3)
    queue = temporary_queue(channel)
    tag = channel.basic_consume(queue, print)
    channel.basic_cancel(tag)
    channel.connection.close()
    name = events.expect("user.authentication.success", name=user)[0].headers["connection_name"]
    port = operator.broker.port
    opened = events.expect("connection.created", name=name, user=user, vhost=vhost, port=port)
    connection = opened[0].headers["pid"]
    opened = events.expect("channel.created", name=f"{name} (1)", number=1, connection=connection)
    pid = opened[0].headers["pid"]
    consumer = {"consumer_tag": tag, "queue": queue, "vhost": vhost, "channel": pid, WHO: user}
    events.expect("consumer.created", ack_required=True, prefetch_count=3, **consumer)
    events.expect("consumer.deleted", **consumer)
    events.expect("channel.closed", pid=pid)
    events.expect("connection.closed", name=name, pid=connection)


def test_users_and_their_rights(events, operator, unique):
    user = operator.add_user(unique("u"), read="^a")
    rights = {"user": user, "vhost": operator.vhost, WHO: "guest"}
    operator.permit_topics(user, write="^w")
    operator.call("PUT", "users", user, body={"password": "hunter2", "tags": "management"})
    operator.call("PUT", "user-limits", user, "max-channels", body={"value": 5})
    operator.call("DELETE", "topic-permissions", operator.vhost, user)
    operator.call("DELETE", "permissions", operator.vhost, user)
    operator.call("DELETE", "users", user)
    for key in ("user.created", "user.password.changed", "user.deleted"):
        assert events.expect(key, name=user)[0].headers.keys() == {"name", WHO, "timestamp_in_ms"}
    events.expect("user.tags.set", name=user, tags=["management"])
    events.expect("user.limits.set", username=user, **{"max-channels": 5})
    events.expect("permission.created", read="^a", write=".*", configure=".*", **rights)
    events.expect("topic.permission.created", exchange="amq.topic", write="^w", **rights)
    events.expect("topic.permission.deleted", **rights)
    events.expect("permission.deleted", **rights)


def test_policies(events, operator):
    here = {"vhost": operator.vhost, WHO: "guest"}
    operator.channel().queue_declare("q", durable=True)
    policy = {"pattern": "^q", "definition": {"max-length": 5}, "priority": 2, "apply-to": "all"}
    operator.set_policy("p", "^q", {"max-length": 5}, priority=2)
    events.expect("policy.set", name="p", **policy, **here)
    events.expect("queue.policy.updated", name="q", **policy, **here)
    operator.call("DELETE", "policies", operator.vhost, "p")
    events.expect("policy.cleared", name="p", **here)
    events.expect("queue.policy.cleared", name="q", **here)
    operator.set_policy("o", "^q", {"max-length": 5}, to="queues", kind="operator-policies")
    operator.call("DELETE", "operator-policies", operator.vhost, "o")
    for key in ("parameter.set", "parameter.cleared"):
        events.expect(key, component="operator_policy", name="o", **here)
    events.expect("operator.policy.cleared", name="o", **here)


def test_vhosts_and_parameters(events, operator, unique):
    vhost, name = operator.vhost, unique("g")
    operator.call("PUT", "vhosts", vhost, body={"description": "new"})
    operator.call("PUT", "vhost-limits", vhost, "max-queues", body={"value": 50})
    operator.call("PUT", "global-parameters", name, body={"value": 1})
    operator.call("DELETE", "global-parameters", name)
    operator.call("DELETE", "vhosts", vhost)
    events.expect("vhost.updated", name=vhost, description="new")
    events.expect("vhost.limits.set", vhost=vhost, **{"max-queues": 50})
    events.expect("parameter.set", component="global", name=name)
    events.expect("parameter.cleared", component="global", name=name)
    events.expect("vhost.deleted", name=vhost, **{WHO: "guest"})


def test_a_shovel(events, operator):
    uri, shovel = f"amqp:///{operator.vhost}", {"vhost": operator.vhost, "name": "s"}
    value = {"src-uri": uri, "dest-uri": uri, "src-queue": "a", "dest-queue": "b"}
    operator.call("PUT", "parameters", "shovel", operator.vhost, "s", body={"value": value})
    events.expect("parameter.set", component="shovel", **shovel)
    events.expect("shovel.worker.status", status="running", **shovel)
    operator.call("DELETE", "parameters", "shovel", operator.vhost, "s")
    events.expect("parameter.cleared", component="shovel", **shovel)
    events.expect("shovel.worker.removed", **shovel)


def test_an_import_names_its_user(events, operator):
    queue = {"name": "imported", "durable": True, "auto_delete": False, "arguments": {}}
    operator.call("POST", "definitions", operator.vhost, body={"queues": [queue]})
    events.expect("queue.created", name="imported", vhost=operator.vhost, **{WHO: "guest"})
