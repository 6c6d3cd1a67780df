"""The broker's processor time for planning and applying a file of many queues.

    python -m tests.benchmarks.plans [QUEUES]

The client is another process. Each queue has arguments of its own.
"""

import asyncio
import json
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import requests
import uvloop

from leveret.broker.core.settings import Address, Settings
from leveret.broker.runtime.collector import Collector
from leveret.broker.runtime.service import COMPILED, Service
from tests.support.definitions import queue

# What is asked, and the TTL that the file gives its first queue.
REQUESTS = (
    ("plan", "all are new", 1000),
    ("apply", "all are new", 1000),
    ("plan", "none differs", 1000),
    ("plan", "all differ", 2000),
    ("apply", "all differ", 2000),
)


def post(url, count, ttl):
    queues = [queue(f"queue-{number}", message_ttl=ttl + number) for number in range(count)]
    response = requests.post(url, json.dumps({"queues": queues}), auth=("guest", "guest"))
    response.raise_for_status()
    return len(response.json()["steps"])


async def measure(count):
    anywhere = [Address("127.0.0.1", 0)]
    service = Service(Settings(listeners=anywhere, management_listeners=anywhere))
    await service.start()
    Collector(lambda: service)  # As in `leveret serve`.
    loop, root = asyncio.get_running_loop(), f"http://{service.management_addresses[0]}/api"
    print(f"{count} queues, {'compiled' if COMPILED else 'interpreted'}")
    print("| Request | Queues | Steps | CPU, s | Longest turn, ms |")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client:
        await loop.run_in_executor(client, post, f"{root}/plan/definitions", 1, 1)
        for verb, case, ttl in REQUESTS:
            url = f"{root}/{verb}/definitions?prune=true"
            steps = loop.run_in_executor(client, post, url, count, ttl)
            began, longest = time.process_time(), 0
            while not steps.done():
                before = time.thread_time()
                await asyncio.sleep(0.001)
                longest = max(longest, time.thread_time() - before)
            spent = time.process_time() - began
            print(f"| `{verb}` | {case} | {steps.result()} | {spent:.2f} | {longest * 1000:.0f} |")
    await service.stop()


if __name__ == "__main__":
    uvloop.run(measure(int(sys.argv[1]) if len(sys.argv) > 1 else 10_000))
