"""Retries and groups with pika and aio-pika. Spring and Celery have theirs in their own files."""

import asyncio
import random
import time
from collections import defaultdict

import aio_pika
import pika
import pytest

from tests.support.waiting import eventually

pytestmark = pytest.mark.differs("RabbitMQ ignores these arguments")


def test_pika_gets_a_nacked_message_again_after_each_delay(channel, unique):
    queue, tries = unique(), []
    channel.queue_declare(queue, exclusive=True, arguments={"x-retry-delays": [100, 300]})
    channel.basic_publish("", queue, b"order", pika.BasicProperties(headers={}))
    for method, properties, _ in channel.consume(queue):
        tries.append((time.time(), (properties.headers or {}).get("x-acquired-count")))
        if len(tries) == 3:
            break
        channel.basic_nack(method.delivery_tag)
    (first, second, third), counts = zip(*tries, strict=True)
    assert counts == (None, 1, 2)
    assert second - first >= 0.1 and third - second >= 0.3


async def test_aio_pika_workers_keep_each_customers_order_through_failures(broker_url, unique):
    arguments = {"x-group-by": "header:customer", "x-retry-delays": "10,20"}
    done, busy, overlaps, draw = defaultdict(list), set(), [], random.Random(1).random

    async def handle(message):
        customer = message.headers["customer"]
        try:
            async with message.process(requeue=True):
                overlaps.extend(busy & {customer})
                busy.add(customer)
                await asyncio.sleep(draw() / 500)
                busy.discard(customer)
                if draw() < 0.3:
                    raise ConnectionError("the bank is down")
                done[customer].append(int(message.body))
        except ConnectionError:
            pass

    async with await aio_pika.connect(broker_url) as connection:
        name = unique()
        for _ in range(4):
            channel = await connection.channel()
            await channel.set_qos(prefetch_count=3)
            queue = await channel.declare_queue(name, exclusive=True, arguments=arguments)
            await queue.consume(handle)
        for number in range(100):
            message = aio_pika.Message(b"%d" % number, headers={"customer": number % 10})
            await channel.default_exchange.publish(message, name)
        await eventually(lambda: sum(map(len, done.values())) == 100)
    assert done == {customer: list(range(customer, 100, 10)) for customer in range(10)}
    assert not overlaps
