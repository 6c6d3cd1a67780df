"""What goes on in a real broker while latency is measured: compaction, and an open console."""

import base64
import contextlib
import http.client
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from leveret.broker.bench.topology import unique_name
from tests.benchmarks.brokers import SegmentWatch
from tests.benchmarks.loads import one_message

STRAGGLER_SECONDS = 0.05
# Five times as often as RabbitMQ's console refreshes, so that a short run meets several polls.
POLL_SECONDS = 1.0
PAGES = ("/api/overview", "/api/queues")


def poll_console(console):
    for page in PAGES:
        login = base64.b64encode(b"guest:guest").decode()
        console.request("GET", page, headers={"Authorization": f"Basic {login}"})
        response = console.getresponse()
        body = response.read()
        if response.status != 200:
            raise RuntimeError(f"GET {page} answered {response.status}: {body[:200]!r}")
        json.loads(body)


@contextlib.contextmanager
def stragglers_and_console(broker):
    """Leave persistent messages scattered through the log, and poll the API as a page would.

    Yields a dict that is filled at the end with what happened meanwhile.
    """
    stop = threading.Event()
    seen = {"stragglers": 0, "console_polls": 0}
    queue = unique_name()
    watch = SegmentWatch(broker.data_dir) if broker.data_dir else None

    def scatter():
        message = one_message("", queue, 1024, delivery_mode=2)
        while not stop.wait(STRAGGLER_SECONDS):
            connection.sock.sendall(message)
            seen["stragglers"] += 1
            if watch:
                watch.look()
                seen["compactions"] = watch.compactions

    def browse():
        while not stop.wait(POLL_SECONDS):
            poll_console(console)
            seen["console_polls"] += 1

    console = http.client.HTTPConnection("127.0.0.1", broker.management_port, timeout=30)
    with contextlib.closing(console), broker.dialer().open() as connection:
        _open_console(console)
        connection.call("queue.declare", queue=queue, durable=True)
        with ThreadPoolExecutor() as pool:
            jobs = [pool.submit(scatter), pool.submit(browse)]
            try:
                yield seen
            finally:
                stop.set()
        for job in jobs:
            job.result()


def _open_console(console):
    """HTTP may come up after AMQP, and RabbitMQ answers 500 until it has its first statistics."""
    deadline = time.monotonic() + 30
    while True:
        try:
            return poll_console(console)
        except (ConnectionError, RuntimeError):
            console.close()
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)
