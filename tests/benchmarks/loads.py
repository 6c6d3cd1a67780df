"""Filling, draining and watching a Leveret of one's own."""

import contextlib
import multiprocessing
import sys
import time
from dataclasses import replace

from librt.strings import BytesWriter

from leveret.broker.bench.errors import BenchError
from leveret.broker.bench.messages import publish_methods, template
from leveret.broker.bench.meter import cpu_seconds
from leveret.broker.bench.runs import Bench, publisher, subscribe
from leveret.broker.bench.traffic import Consumer, Order, Stream, Traffic
from leveret.broker.bench.workloads import DURABLE
from leveret.broker.client.blocking import Dialer
from leveret.broker.client.connection import FRAME_MAX
from leveret.protocol.methods import encode_method
from leveret.protocol.tables import table_from_python
from leveret.protocol.uris import parse_uri
from tests.benchmarks.brokers import TimedDaemon, scratch

PING_SECONDS = 0.002


@contextlib.contextmanager
def fresh_broker(config=""):
    with scratch() as folder, TimedDaemon(folder, sys.executable, config) as daemon:
        yield daemon


def call(daemon, name, /, arguments=None, **fields):
    """One request, on a connection of its own."""
    if arguments:
        fields["arguments"] = table_from_python(arguments)
    with daemon.dialer().open() as connection:
        return connection.call(name, **fields)


def declare(daemon, queue, arguments=None):
    call(daemon, "queue.declare", arguments, queue=queue, durable=True)


def depth(daemon, queue):
    return call(daemon, "queue.declare", queue=queue, passive=True).message_count


def require(holds, complaint):
    if not holds:
        raise BenchError(complaint)


def require_depth(daemon, queue, count):
    found = depth(daemon, queue)
    require(found == count, f"{queue} holds {found:,} messages in place of {count:,}")


def one_message(exchange, key, size, **properties):
    """The frames of a publish, as message number 0."""
    message = template(size, FRAME_MAX, **properties)
    out = BytesWriter()
    message.write_start(out, 0)
    return publish_methods(exchange, [key])[0] + out.getvalue() + message.rest


def fill(daemon, keys, count, size, exchange="", **properties):
    """Publish to each of `keys` in turn, and wait for every confirm."""
    bench = Bench(daemon.dialer(), broker_pid=daemon.pid)
    templates = [template(size, FRAME_MAX, **{"delivery_mode": 2, **properties})]
    with bench.connections() as connect:
        shape = replace(DURABLE, window=5000)
        methods = publish_methods(exchange, keys)
        link = publisher(connect(), shape, Stream(size, count), methods, templates)
        return bench.drive("fill", Traffic([link], []))


def backlog_consumer(connection, queue, count, size, keys=None, acks=True):
    """Checks that `queue` gives back, in order, its share of a `fill` to `keys`."""
    keys = keys or [queue]
    own = [lane for lane, key in enumerate(keys) if key == queue]
    stream = Stream(size, count)
    stream.published = count
    stream.copies = 1
    stream.delivered = count - sum(len(range(lane, count, len(keys))) for lane in own)
    order = Order(queue, len(keys), own, False)
    return Consumer(connection.sock, connection.connection.framer, stream, order, acks)


def drain(daemon, queue, count, size, keys=None):
    bench = Bench(daemon.dialer(), broker_pid=daemon.pid)
    with bench.connections() as connect:
        connection = connect()
        subscribe(connection, queue, DURABLE.prefetch)
        consumer = backlog_consumer(connection, queue, count, size, keys)
        result = bench.drive("drain", Traffic([], [consumer]))
    require_depth(daemon, queue, 0)
    return result


@contextlib.contextmanager
def pings(daemon):
    """A second client, in a process of its own, that asks after its queue again and again.

    Yields a dict that gets the `count` of replies and the `longest_ms` wait at the end, and
    `busiest_ms`: the most of a wait that the broker spent on the processor.
    """
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=_ping, args=(daemon.url, daemon.pid, theirs)
    )
    process.start()
    theirs.close()
    seen = {}
    try:
        ours.recv()
        yield seen
        ours.send("stop")
        seen.update(ours.recv())
    finally:
        process.kill()
        process.join()
        ours.close()


def _ping(url, pid, parent):
    with Dialer(parse_uri(url), patience=120).open() as connection:
        queue = connection.call("queue.declare", exclusive=True).queue
        request = encode_method("queue.declare", queue=queue, passive=True)
        parent.send("ready")
        waits, busiest = [], 0
        while not waits or not parent.poll(PING_SECONDS):
            began, cpu = time.monotonic(), cpu_seconds(pid)
            connection.ask(request)
            connection.reply()
            waits.append(time.monotonic() - began)
            busiest = max(busiest, min(waits[-1], cpu_seconds(pid) - cpu))
    parent.send(
        {"count": len(waits), "longest_ms": 1000 * max(waits), "busiest_ms": 1000 * busiest}
    )
