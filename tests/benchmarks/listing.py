"""How long the HTTP API holds the broker up while it lists many queues.

    python -m tests.benchmarks.listing [QUEUES]

The longest turn is in processor time, so that other programs on the machine do not count. The
round trips are those of a client in another process, by the clock.
"""

import asyncio
import multiprocessing
import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pika
import requests
import uvloop

from leveret.broker.access.principal import OPERATOR
from leveret.broker.core.settings import Address, Settings
from leveret.broker.operations.operations import Operations
from leveret.broker.runtime.service import COMPILED, Service

PATHS = (
    "api/queues",
    "api/queues?page=1&sort=messages&sort_reverse=true",
    "api/queues?page=1&sort=message_stats.publish_details.rate",
    "api/queues?page=1&name=7$&use_regex=true",
    "api/bindings",
    "api/definitions",
    "api/overview",
    "metrics",
    "metrics/per-object",
)


def fetch(url):
    with requests.get(url, auth=("guest", "guest"), stream=True) as response:
        response.raise_for_status()
        return sum(map(len, response.iter_content(1 << 20)))


def fetch_beside_messages(url, port):
    trips = []
    connection = pika.BlockingConnection(pika.ConnectionParameters("127.0.0.1", port))
    with connection, ThreadPoolExecutor() as pool:
        channel = connection.channel()
        queue = channel.queue_declare("", exclusive=True).method.queue
        deliveries = channel.consume(queue, auto_ack=True)
        size = pool.submit(fetch, url)
        while not trips or not size.done():
            sent = time.perf_counter()
            channel.basic_publish("", queue, b"x")
            next(deliveries)
            trips.append(time.perf_counter() - sent)
            time.sleep(0.005)
    return size.result(), sorted(trips)


async def measure(count):
    anywhere = [Address("127.0.0.1", 0)]
    service = Service(Settings(listeners=anywhere, management_listeners=anywhere))
    await service.start()
    operations = Operations(service.node, "/", OPERATOR)
    for number in random.sample(range(count), count):
        operations.declare_queue(f"queue-{number}", True, False, False, {})
        operations.bind("amq.direct", "queue", f"queue-{number}", str(number), {})
    await service.durable()
    loop = asyncio.get_running_loop()
    root, port = f"http://{service.management_addresses[0]}", service.addresses[0].port
    print(f"{count} queues, {'compiled' if COMPILED else 'interpreted'}")
    print("| Request | MB | CPU, s | Longest turn, ms | Round trip, ms: median | longest |")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client:
        await loop.run_in_executor(client, fetch, f"{root}/api/whoami")
        for path in PATHS:
            result = loop.run_in_executor(client, fetch_beside_messages, f"{root}/{path}", port)
            began, longest = time.thread_time(), 0
            while not result.done():
                before = time.thread_time()
                await asyncio.sleep(0.001)
                longest = max(longest, time.thread_time() - before)
            size, trips = result.result()
            print(
                f"| `{path}` | {size / 1e6:.1f} | {time.thread_time() - began:.2f} "
                f"| {longest * 1000:.0f} | {trips[len(trips) // 2] * 1000:.0f} "
                f"| {trips[-1] * 1000:.0f} |"
            )
    await service.stop()


if __name__ == "__main__":
    uvloop.run(measure(int(sys.argv[1]) if len(sys.argv) > 1 else 50_000))
