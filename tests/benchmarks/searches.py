"""What previews and searches cost among many queues and in a deep one.

    python -m tests.benchmarks.searches [QUEUES [MESSAGES]]

The broker runs in this process, on a temporary folder, and is asked through its HTTP port.
"""

import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from leveret.broker.access.principal import OPERATOR
from leveret.broker.core.counters import Traffic
from leveret.broker.core.settings import MIB, Address, Settings
from leveret.broker.operations.operations import Operations
from leveret.broker.operations.publisher import Publisher
from leveret.broker.runtime.collector import Collector
from leveret.broker.runtime.service import COMPILED, Service
from leveret.protocol.properties import header_from_python
from leveret.protocol.strings import make_address
from tests.benchmarks.history import timed
from tests.support.api import Api


async def fill(service, queue, count, body, properties_of=lambda number: {"delivery_mode": 2}):
    publisher = Publisher(Operations(service.node, "/", OPERATOR), Traffic(), None)
    for first in range(0, count, 5000):
        with service.node.turns:
            for number in range(first, min(first + 5000, count)):
                if number < 100_000:  # The rest have the last of these.
                    header = header_from_python(len(body), properties_of(number))
                    publisher.read_header(header)
                message = publisher.message(make_address("", queue), header, body)
                publisher.send(message, publisher.route(message, False), False)
        await service.durable()


async def report(api, label, *request):
    began = time.monotonic()
    asked = asyncio.ensure_future(asyncio.to_thread(api.request, *request))
    _, longest = await timed(asyncio.wait([asked]))
    seconds, answer = time.monotonic() - began, asked.result().json()
    figures = {k: v for k, v in answer.items() if type(v) is int and v}
    print(f"{label}: {seconds:.2f} s, longest turn {longest * 1000:.0f} ms, {figures}")
    return answer


async def among_queues(service, api, count):
    operations = Operations(service.node, "/", OPERATOR)
    for number in range(count):
        with service.node.turns:
            operations.declare_queue(f"q{number}", False, False, False, {"x-max-length": b"b\x09"})
            operations.bind("amq.fanout", "queue", f"q{number}", "", {})
        await asyncio.sleep(0)
    message = {"routing_key": "", "payload": ""}
    for extra in ({}, {}, {"report": True}):
        await report(
            api, f"publish {extra}", "POST", "exchanges/V/amq.fanout/publish", message | extra
        )
    policy = {"pattern": "^q", "definition": {"max-length": 1}}
    await report(api, "policy", "PUT", "preview/policies/V/p", policy)
    await report(api, "vhost", "DELETE", "preview/vhosts/V")
    await report(api, "queue", "DELETE", "preview/queues/V/q1")


async def in_depth(service, api, count):
    escaped = json.dumps({"customer": "张伟 ü", "n": [1, 2]}).encode()
    for queue in ("deep", "varied", "huge"):
        await asyncio.to_thread(api.put, f"queues/V/{queue}", durable=True)
    await fill(service, "deep", count, escaped)
    await fill(service, "varied", 100_000, escaped, lambda n: {"headers": {"n": n, "a": "b"}})
    await fill(service, "huge", 1, escaped * (16 * MIB // len(escaped)))
    for changes in ({"x-max-length-bytes": 1000}, {"x-message-ttl": 1000}):
        await report(api, f"{changes}", "PATCH", "preview/queues/V/deep/arguments", changes)
    for queue in ("deep", "varied", "huge"):
        await report(api, f"search {queue}", "GET", f"queues/V/{queue}/messages?search=no, such")
    last = await report(api, "last", "GET", f"queues/V/deep/messages?offset={count - 1}")
    await report(api, "by id", "GET", f"queues/V/deep/messages?id={last['items'][0]['id']}")


async def measure(queues=50_000, messages=10_000_000):
    print(f"{queues} queues, {messages} messages, {'compiled' if COMPILED else 'interpreted'}")
    with tempfile.TemporaryDirectory() as folder:
        http = [Address("127.0.0.1", 0)]
        service = Service(Settings(listeners=[], management_listeners=http, data_dir=Path(folder)))
        await service.start()
        Collector(lambda: service)  # As in `leveret serve`.
        api = Api.at(f"http://127.0.0.1:{service.ports[0].address.port}")
        await in_depth(service, api, messages)
        await among_queues(service, api, queues)
        await service.stop()


if __name__ == "__main__":
    uvloop.run(measure(*map(int, sys.argv[1:])))
