"""Writing, replaying and following a stream, beside RabbitMQ; and one of ten million messages."""

import argparse
import statistics
import sys
import time
from dataclasses import replace
from functools import partial

from leveret.broker.bench.messages import publish_methods, template
from leveret.broker.bench.meter import resident_mib
from leveret.broker.bench.runs import Bench, publisher
from leveret.broker.bench.traffic import UNLIMITED, Consumer, Order, Stream, Traffic
from leveret.broker.bench.workloads import DURABLE
from leveret.broker.client.connection import FRAME_MAX
from leveret.protocol.tables import long_field, text_field, timestamp_field
from tests.benchmarks import brokers
from tests.benchmarks.loads import backlog_consumer, declare, fill, fresh_broker, pings
from tests.support.streams import STREAM

SIZE, COUNT, READERS, SECONDS = 1024, 500_000, 20, 4
LONG, LONG_SIZE = 10_000_000, 16


def subscribe(connection, stream, offset, prefetch=DURABLE.prefetch):
    connection.call("basic.qos", prefetch_count=prefetch)
    connection.call("basic.consume", queue=stream, arguments={"x-stream-offset": offset})


def replay(broker, stream, count, size):
    bench = Bench(broker.dialer(), broker_pid=broker.pid)
    with bench.connections() as connect:
        subscribe(connection := connect(), stream, text_field("first"))
        return bench.drive(
            "replay", Traffic([], [backlog_consumer(connection, stream, count, size)])
        )


def follow(broker, name):
    bench = Bench(broker.dialer(), broker_pid=broker.pid)
    stream, readers = Stream(SIZE, UNLIMITED), []
    stream.copies = READERS
    with bench.connections() as connect:
        for _ in range(READERS):
            subscribe(connection := connect(), name, text_field("next"))
            order = Order(name, 1, [0], False)
            readers.append(
                Consumer(connection.sock, connection.connection.framer, stream, order, True)
            )
        methods, templates = publish_methods("", [name]), [template(SIZE, FRAME_MAX)]
        writer = publisher(connect(), replace(DURABLE, ahead=2000), stream, methods, templates)
        return bench.drive("follow", Traffic([writer], readers), SECONDS)


def rates(broker):
    for name in ("kept", "followed"):
        declare(broker, name, STREAM)
    return {
        "Writing, confirmed": fill(broker, ["kept"], COUNT, SIZE),
        "Replaying": replay(broker, "kept", COUNT, SIZE),
        f"Deliveries to {READERS} readers at the end": follow(broker, "followed"),
    }


def seek_ms(daemon, offset):
    """From `basic.consume` to the first delivery."""
    with daemon.dialer().open() as connection:
        began = time.monotonic()
        subscribe(connection, "long", offset, prefetch=1)
        connection.receive()
        return 1000 * (time.monotonic() - began)


def long_stream():
    with fresh_broker() as daemon:
        declare(daemon, "long", STREAM)
        began = time.time()
        fill(daemon, ["long"], LONG, LONG_SIZE)
        ended = time.time()
        print(f"\nWith {LONG:,} messages written: {resident_mib(daemon.pid):.0f} MiB")
        daemon.stop()
        daemon.start()
        print(f"After a restart: {resident_mib(daemon.pid):.0f} MiB")
        shares = [number / 50 for number in range(50)]
        for what, starts in {
            "an offset": [long_field(int(share * LONG)) for share in shares],
            "a time": [timestamp_field(int(began + share * (ended - began))) for share in shares],
        }.items():
            times = [seek_ms(daemon, start) for start in starts]
            print(
                f"Finding {what}: median {statistics.median(times):.1f}, most {max(times):.1f} ms"
            )
        with pings(daemon) as seen:
            result = replay(daemon, "long", LONG, LONG_SIZE)
        print(
            f"Replaying all: {result.rate:,.0f} a second in {result.broker_resident_mib:.0f} MiB, "
            f"while another client waited at most {seen['longest_ms']:.0f} ms"
        )


def main():
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="the median of so many is given")
    parser.add_argument("--alone", action="store_true", help="leave RabbitMQ out")
    options = parser.parse_args()
    starters = [partial(brokers.leveret, sys.executable), *[brokers.rabbitmq] * (not options.alone)]
    samples = {}
    for _ in range(options.rounds):
        for start in starters:
            with start() as broker:
                for name, result in rates(broker).items():
                    samples.setdefault(name, {}).setdefault(start, []).append(result)
    print(f"On {brokers.machine()}.\n\n| A second | Leveret | RabbitMQ |\n| --- | ---: | ---: |")
    for name, by_broker in samples.items():
        medians = [statistics.median(each.rate for each in runs) for runs in by_broker.values()]
        print(f"| {name} | {' | '.join(f'{median:,.0f}' for median in medians)} |")
    long_stream()


if __name__ == "__main__":
    main()
