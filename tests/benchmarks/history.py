"""What the history costs with many queues: memory, processor time and the longest turn.

    python -m tests.benchmarks.history [QUEUES [BUSY [TICKS]]]

Each of the busy queues gets a message at every tick, and ticks follow each other at once.
"""

import asyncio
import sys
import time

import uvloop

from leveret.broker.access.principal import OPERATOR
from leveret.broker.core.counters import Traffic
from leveret.broker.core.settings import MIB, Settings
from leveret.broker.management.history import TICK_SECONDS
from leveret.broker.management.rates import Rates
from leveret.broker.operations.operations import Operations
from leveret.broker.operations.publisher import Publisher
from leveret.broker.runtime.collector import Collector
from leveret.broker.runtime.service import COMPILED, Service
from leveret.protocol.properties import header_from_python
from leveret.protocol.strings import make_address


def publish_to(operations, names):
    publisher, header = Publisher(operations, Traffic(), None), header_from_python(0, {})
    publisher.read_header(header)
    for name in names:
        with operations.vhost.context.turns:
            message = publisher.message(make_address("", name), header, b"")
            publisher.send(message, publisher.route(message, False), False)


async def timed(work):
    """The processor time of all of it, and of its longest turn."""
    task, began, longest = asyncio.create_task(work), time.thread_time(), 0
    while not task.done():
        before = time.thread_time()
        await asyncio.sleep(0)
        longest = max(longest, time.thread_time() - before)
    task.result()
    return time.thread_time() - began, longest


async def measure(count=50_000, busy=50_000, ticks=100):
    now = time.time()
    service = Service(Settings(listeners=[]), now=lambda: now)
    await service.start()
    operations, names = Operations(service.node, "/", OPERATOR), [f"q{n}" for n in range(count)]
    for name in names:
        operations.declare_queue(name, False, False, False, {"x-max-length": b"b\x01"})
    Collector(lambda: service)  # As in `leveret serve`.
    rates, costs = Rates(service.sessions), []
    publish_to(operations, names)
    for _ in range(ticks):
        publish_to(operations, names[:busy])
        now += TICK_SECONDS
        costs.append(await timed(rates.sample()))
    history = rates.of_destinations
    held = sys.getsizeof(history.rows) + sum(map(sys.getsizeof, history.rows.values()))
    print(
        f"{count} queues, {busy} busy, {ticks} ticks, {'compiled' if COMPILED else 'interpreted'}: "
        f"{held / MIB:.0f} MiB, steps of {history.coarseness * TICK_SECONDS} s, "
        f"{sum(cost for cost, _ in costs) / ticks * 1000:.0f} ms for each tick, "
        f"longest turn {max(longest for _, longest in costs) * 1000:.0f} ms"
    )
    await service.stop()


if __name__ == "__main__":
    uvloop.run(measure(*map(int, sys.argv[1:])))
