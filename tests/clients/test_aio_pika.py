"""aio-pika's robust connection, and the RPC pattern that ships with it."""

import asyncio
import signal

import aio_pika
import pytest
from aio_pika.patterns import RPC

from tests.support.waiting import eventually


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
async def test_connect_robust_carries_on_after_a_restart(daemon, how):
    async with await aio_pika.connect_robust(daemon.url, reconnect_interval=0.05) as connection:
        reconnected = asyncio.Event()
        connection.reconnect_callbacks.add(lambda _: reconnected.set())
        channel = await connection.channel()
        await channel.set_qos(prefetch_count=1)
        # The restart loses the exchange and the binding, which aio-pika must declare again.
        exchange = await channel.declare_exchange("jobs", "topic")
        queue = await channel.declare_queue("work", durable=True)
        await queue.bind(exchange, "job.*")
        inbox = asyncio.Queue()
        await queue.consume(inbox.put)

        async def publish(body):
            await exchange.publish(aio_pika.Message(body, delivery_mode=2), "job.new")

        await publish(b"unacknowledged")
        await publish(b"waiting")
        assert (await inbox.get()).body == b"unacknowledged"

        await asyncio.to_thread(daemon.stop, how)
        await asyncio.to_thread(daemon.start)
        await reconnected.wait()
        await channel.ready()

        await publish(b"after")
        received = []
        for _ in range(3):
            received.append(await inbox.get())
            await received[-1].ack()
        assert [message.body for message in received] == [b"unacknowledged", b"waiting", b"after"]
        assert received[0].redelivered
        assert not received[2].redelivered


async def test_rpc_pattern(broker_url, unique):
    async def multiply(*, x, y):
        return x * y

    async with await aio_pika.connect_robust(broker_url) as connection:
        server = await RPC.create(await connection.channel())
        client = await RPC.create(await connection.channel())
        method = unique("multiply")
        await server.register(method, multiply, auto_delete=True)
        calls = [client.call(method, {"x": n, "y": 3}) for n in range(20)]
        assert await asyncio.gather(*calls) == list(range(0, 60, 3))
        with pytest.raises(aio_pika.exceptions.MessageProcessError):
            await client.call(unique("unregistered"))


async def test_a_robust_channel_reopens_after_an_error(broker_url, unique):
    async with await aio_pika.connect_robust(broker_url) as connection:
        channel = await connection.channel()
        reopened = []
        channel.reopen_callbacks.add(reopened.append)
        queue = await channel.declare_queue(unique(), exclusive=True)
        inbox = asyncio.Queue()
        await queue.consume(inbox.put, no_ack=True)
        with pytest.raises(aio_pika.exceptions.ChannelNotFoundEntity):
            await channel.get_queue(unique("missing"))
        await eventually(lambda: reopened)
        await channel.default_exchange.publish(aio_pika.Message(b"again"), queue.name)
        assert (await inbox.get()).body == b"again"
