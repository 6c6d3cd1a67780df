import asyncio
import copy

import aio_pika
import pika
import pytest

from leveret import Broker
from tests.support.amqp import connection_error, drain, publish
from tests.support.api import Api
from tests.support.waiting import wait_until

DEFINITIONS = {
    "exchanges": [{"name": "orders", "vhost": "/", "type": "topic", "durable": True}],
    "queues": [{"name": "billing", "vhost": "/", "durable": True, "arguments": {}}],
    "bindings": [
        {
            "source": "orders",
            "vhost": "/",
            "destination": "billing",
            "destination_type": "queue",
            "routing_key": "order.*",
        }
    ],
    "policies": [
        {"name": "cap", "vhost": "/", "pattern": "^billing$", "definition": {"max-length": 9}}
    ],
}


def test_dropped_connections_get_no_goodbye_and_their_messages_come_back(broker, channel, connect):
    channel.queue_declare("q")
    channel.queue_declare("mine", exclusive=True)
    publish(channel, "q", b"m")
    channel.basic_get("q")
    assert broker.drop_connections() == 1
    assert list(broker.queues()) == ["q"]
    with pytest.raises(pika.exceptions.StreamLostError):
        channel.queue_declare("q")
    assert connect().channel().basic_get("q")[0].redelivered


def test_blocked_publishers_are_told_and_lose_nothing(broker, channel, connect):
    events = []
    channel.connection.add_on_connection_blocked_callback(lambda *_: events.append("blocked"))
    channel.connection.add_on_connection_unblocked_callback(lambda *_: events.append("unblocked"))

    def told(count):
        channel.connection.process_data_events(0)
        return len(events) == count

    channel.queue_declare("q")
    publish(channel, "q", b"before")
    broker.block_publishers()
    publish(channel, "q", b"during")
    wait_until(lambda: told(1))
    assert drain(connect().channel(), "q") == [b"before"]
    assert "publishers are blocked" in broker.report()
    broker.unblock_publishers()
    assert [message.body for message in broker.messages("q")] == [b"during"]
    wait_until(lambda: told(2))
    assert events == ["blocked", "unblocked"]


def test_the_next_confirmed_publishes_are_nacked_and_discarded(broker, channel):
    channel.queue_declare("q")
    broker.nack_next(2)
    publish(channel, "q", b"unconfirmed")
    channel.confirm_delivery()
    for _ in range(2):
        with pytest.raises(pika.exceptions.NackError):
            publish(channel, "q", b"nacked")
    publish(channel, "q", b"confirmed")
    assert drain(channel, "q") == [b"unconfirmed", b"confirmed"]
    assert [m.outcome for m in broker.history()] == ["routed", "nacked", "nacked", "routed"]
    with pytest.raises(ValueError, match="from 0 to"):
        broker.nack_next(-1)


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_restart_keeps_only_what_is_durable(tmp_path, connect, on_disk):
    with Broker(data_dir=tmp_path if on_disk else None) as broker:
        url = broker.url
        channel = connect(url).channel()
        channel.queue_declare("kept", durable=True)
        channel.queue_declare("lost")
        publish(channel, "kept", b"unacked", b"persistent", delivery_mode=2)
        channel.basic_get("kept")
        publish(channel, "kept", b"transient")
        for _ in range(2):
            broker.restart()
        with connection_error(320, "broker forced connection closure with reason 'shutdown'"):
            channel.connection.process_data_events(30)
        assert (broker.url, list(broker.queues())) == (url, ["kept"])
        channel = connect(url).channel()
        assert drain(channel, "kept") == [b"unacked", b"persistent"]
        publish(channel, "kept", b"after")
        bodies = [message.body for message in broker.history()]
        assert bodies == [b"unacked", b"persistent", b"transient", b"after"]


@pytest.mark.parametrize("fault", [Broker.restart, Broker.drop_connections])
async def test_a_robust_client_recovers(broker, fault):
    async with await aio_pika.connect_robust(broker.url, reconnect_interval=0.01) as connection:
        channel = await connection.channel()
        queue = await channel.declare_queue("q")
        received = asyncio.Queue()
        await queue.consume(received.put, no_ack=True)
        back = asyncio.Event()
        connection.reconnect_callbacks.add(lambda *_: back.set())
        fault(broker)
        await back.wait()
        await channel.default_exchange.publish(aio_pika.Message(b"m"), "q")
        assert (await received.get()).body == b"m"


def unsalted(definitions):
    return definitions | {"users": [user | {"password_hash": ""} for user in definitions["users"]]}


def test_a_reset_leaves_exactly_the_loaded_definitions(connect):
    with Broker(definitions=copy.deepcopy(DEFINITIONS), management=True) as broker:
        api = Api.at(broker.management_url)
        loaded = unsalted(api.call("GET", "definitions"))
        channel = connect(broker.url).channel()
        channel.queue_declare("extra")
        channel.queue_bind("billing", "amq.fanout")
        publish(channel, "order.new", b"old", exchange="orders")
        channel.exchange_delete("orders")
        everything = {"configure": ".*", "write": ".*", "read": ".*"}
        for path, body in {
            "vhosts/extra": {},
            "users/extra": {"password": "p", "tags": ""},
            "permissions/%2F/extra": everything,
            "permissions/%2F/guest": everything | {"configure": "^x"},
            "topic-permissions/%2F/guest": {"exchange": "orders", "write": "^$", "read": "^$"},
            "policies/%2F/cap": {"pattern": ".*", "definition": {"max-length": 1}},
            "operator-policies/%2F/extra": {"pattern": ".*", "definition": {"message-ttl": 0}},
            "vhost-limits/%2F/max-queues": {"value": 0},
            "user-limits/guest/max-channels": {"value": 1},
            "global-parameters/extra": {"value": 1},
        }.items():
            api.call("PUT", path, body)
        broker.nack_next(5)
        broker.block_publishers()
        publish(channel, "billing", b"blocked")

        broker.reset()
        assert unsalted(api.call("GET", "definitions")) == loaded
        assert (broker.history(), broker.messages("billing")) == ([], [])
        channel = channel.connection.channel()
        channel.confirm_delivery()
        publish(channel, "order.new", b"new", exchange="orders")
        assert drain(channel, "billing") == [b"new"]


def test_a_reset_drops_what_an_earlier_run_left_in_the_folder(tmp_path, connect):
    with Broker(data_dir=tmp_path) as broker:
        connect(broker.url).channel().queue_declare("old", durable=True)
    with Broker(data_dir=tmp_path, definitions=DEFINITIONS) as broker:
        assert sorted(broker.queues()) == ["billing", "old"]
        broker.reset()
        broker.restart()
        assert list(broker.queues()) == ["billing"]
