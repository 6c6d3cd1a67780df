"""The tutorial patterns through aio-pika, which confirms every publish by default."""

import asyncio
import datetime

import aio_pika
import pytest
from aio_pika import DeliveryMode, ExchangeType, Message
from aio_pika.patterns import RPC

from tests.support.waiting import eventually


@pytest.fixture
async def connection(broker_url):
    async with await aio_pika.connect(broker_url) as connection:
        yield connection


@pytest.fixture
async def channel(connection):
    return await connection.channel()


async def send(exchange, key, *bodies, **properties):
    for body in bodies:
        await exchange.publish(Message(body, **properties), key, mandatory=False)


async def subscribe(queue, **options):
    inbox = asyncio.Queue()
    await queue.consume(inbox.put, **options)
    return inbox


async def drain(queue):
    bodies = []
    while message := await queue.get(no_ack=True, fail=False):
        bodies.append(message.body)
    return bodies


async def test_hello_world(channel, queue):
    hello = await channel.declare_queue(queue)
    await send(channel.default_exchange, queue, b"Hello World!")
    async with hello.iterator() as messages:
        message = await anext(messages)
        await message.ack()
    assert (message.body, message.routing_key) == (b"Hello World!", queue)
    assert await drain(hello) == []


async def test_work_queue_hands_a_lost_workers_task_to_another(connection, channel, declare):
    name, workers = declare.queue(durable=True), []
    for _ in range(2):
        worker = await connection.channel()
        await worker.set_qos(prefetch_count=1)
        workers.append((worker, await subscribe(await worker.declare_queue(name, durable=True))))
    (lost, lost_inbox), (_, inbox) = workers
    await send(
        channel.default_exchange, name, b"1", b"2", b"3", delivery_mode=DeliveryMode.PERSISTENT
    )
    assert (await lost_inbox.get()).body == b"1"
    for body in (b"2", b"3"):
        async with (task := await inbox.get()).process():
            assert (task.body, task.redelivered) == (body, False)
    await lost.close()
    task = await inbox.get()
    assert (task.body, task.redelivered) == (b"1", True)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (
            ExchangeType.FANOUT,
            {"": [b"kern.error", b"app.info"], "x": [b"kern.error", b"app.info"]},
        ),
        (ExchangeType.DIRECT, {"kern.error": [b"kern.error"], "app": []}),
        (ExchangeType.TOPIC, {"*.info": [b"app.info"], "#": [b"kern.error", b"app.info"]}),
    ],
    ids=["fanout", "direct", "topic"],
)
async def test_publish_and_subscribe(channel, unique, kind, expected):
    logs = await channel.declare_exchange(unique(), kind, auto_delete=True)
    queues = {key: await channel.declare_queue(exclusive=True) for key in expected}
    for key, queue in queues.items():
        await queue.bind(logs, key)
    for key in ("kern.error", "app.info"):
        await send(logs, key, key.encode())
    assert {key: await drain(queue) for key, queue in queues.items()} == expected


async def test_rpc(channel, unique):
    async def double(*, number):
        return 2 * number

    name, rpc = unique(), await RPC.create(channel)
    await rpc.register(name, double, auto_delete=True)
    answers = await asyncio.gather(*(rpc.call(name, {"number": n}) for n in range(20)))
    assert answers == list(range(0, 40, 2))
    await rpc.close()


async def test_many_confirms_in_flight(channel, declare):
    name = declare.queue(durable=True)
    messages = [Message(b"%d" % n, delivery_mode=DeliveryMode.PERSISTENT) for n in range(500)]
    confirms = await asyncio.gather(*(channel.default_exchange.publish(m, name) for m in messages))
    assert [confirm.name for confirm in confirms] == ["Basic.Ack"] * 500
    assert (await channel.get_queue(name)).declaration_result.message_count == 500


async def test_returned_message_raises(connection, unique):
    channel = await connection.channel(on_return_raises=True)
    with pytest.raises(aio_pika.exceptions.DeliveryError) as caught:
        await channel.default_exchange.publish(Message(b"lost"), unique(), mandatory=True)
    assert (caught.value.frame.reply_code, caught.value.message.body) == (312, b"lost")


async def test_properties_and_a_large_body(channel):
    properties = {
        "headers": {"text": "雪", "number": -500, "nested": {"list": [1, True, None]}},
        "content_type": "application/octet-stream",
        "correlation_id": "c",
        "priority": 4,
        "timestamp": datetime.datetime(2024, 5, 6, tzinfo=datetime.UTC),
    }
    queue, body = await channel.declare_queue(exclusive=True), bytes(range(256)) * 4000
    await send(channel.default_exchange, queue.name, body, **properties)
    message = await queue.get(no_ack=True)
    assert message.body == body
    assert {name: getattr(message, name) for name in properties} == properties


async def test_failed_task_is_dead_lettered(channel):
    dead = await channel.declare_queue(exclusive=True)
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead.name}
    work = await channel.declare_queue(exclusive=True, arguments=arguments)
    await send(channel.default_exchange, work.name, b"poison")
    with pytest.raises(ValueError):
        async with (task := await work.get()).process():
            int(task.body)
    [death] = (await eventually(lambda: dead.get(fail=False))).headers["x-death"]
    assert (death["reason"], death["queue"], death["count"]) == ("rejected", work.name, 1)
    assert isinstance(death["time"], datetime.datetime)


async def test_errors_raise_their_own_classes(connection, queue, unique):
    with pytest.raises(aio_pika.exceptions.ChannelNotFoundEntity):
        await (await connection.channel()).get_queue(unique())
    with pytest.raises(aio_pika.exceptions.ChannelPreconditionFailed):
        await (await connection.channel()).declare_queue(queue, durable=True)


async def test_robust_connection(broker_url, queue):
    async with await aio_pika.connect_robust(broker_url) as connection:
        channel = await connection.channel()
        inbox = await subscribe(await channel.declare_queue(queue), no_ack=True)
        await send(channel.default_exchange, queue, b"body")
        assert (await inbox.get()).body == b"body"
