"""A durable shovel that moves a backlog of persistent 1 KiB messages, Leveret beside RabbitMQ.

Both ends are the same product, with default settings. Each backlog is read back and checked.
"""

import argparse
import contextlib
import statistics
import time
from pathlib import Path

from leveret.broker.bench.meter import cpu_seconds
from tests.benchmarks import brokers
from tests.benchmarks.loads import declare, drain, fill, fresh_broker, require, require_depth
from tests.support.operator import Operator
from tests.support.rabbitmq import RabbitMQ

SIZE = 1024
TARGET_RATIO = 3
PATIENCE_SECONDS = 120
# The source and the destination. Broker 0 runs the shovel.
WAYS = {"Within one broker": (0, 0), "To another broker": (0, 1), "From another broker": (1, 0)}


@contextlib.contextmanager
def leverets():
    with fresh_broker() as near, fresh_broker() as far:
        yield near, far


@contextlib.contextmanager
def rabbitmqs():
    plugins = ("rabbitmq_management", "rabbitmq_shovel")
    with (
        brokers.scratch() as folder,
        RabbitMQ(Path(folder, "near"), plugins=plugins) as near,
        RabbitMQ(Path(folder, "far"), plugins=()) as far,
    ):
        near.wait_for_api()
        yield near, far


def shovel(pair, way, count):
    """Returns the messages a second, and both brokers' processor time for one, in microseconds."""
    source, destination = (brokers.Running(pair[at].url, pair[at].pid, 0, None) for at in way)
    src_uri, dest_uri = (pair[at].url if at else "amqp:///%2F" for at in way)
    value = {"src-uri": src_uri, "src-queue": "in", "dest-uri": dest_uri, "dest-queue": "out"}
    declare(source, "in")
    declare(destination, "out")
    fill(source, ["in"], count, SIZE)
    operator, parameter = Operator(pair[0]), ("parameters", "shovel", "/", "bench")
    with destination.dialer().open() as watcher:
        cpu, began = sum(cpu_seconds(each.pid) for each in pair), time.monotonic()
        operator.call("PUT", *parameter, body={"value": value})
        while watcher.depth("out") < count:
            require(time.monotonic() < began + PATIENCE_SECONDS, "the shovel is stuck")
            time.sleep(0.01)
        seconds = time.monotonic() - began
        cpu = sum(cpu_seconds(each.pid) for each in pair) - cpu
    drain(destination, "out", count, SIZE)
    operator.call("DELETE", *parameter)
    require_depth(source, "in", 0)
    return count / seconds, 1e6 * cpu / count


def measure(start, count, rounds):
    with start() as pair:
        samples = {
            name: [shovel(pair, way, count) for _ in range(rounds)] for name, way in WAYS.items()
        }
    return {
        name: [statistics.median(figures) for figures in zip(*each, strict=True)]
        for name, each in samples.items()
    }


def main():
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--messages", type=int, default=100_000, help="in each backlog")
    parser.add_argument("--rounds", type=int, default=1, help="the median of so many is given")
    parser.add_argument("--alone", action="store_true", help="leave RabbitMQ out")
    options = parser.parse_args()
    ours = measure(leverets, options.messages, options.rounds)
    theirs = {} if options.alone else measure(rabbitmqs, options.messages, options.rounds)
    print(f"On {brokers.machine()}. The target is {TARGET_RATIO} times RabbitMQ's rate.\n")
    print("| Shovel | Leveret, msg/s | CPU, µs | RabbitMQ, msg/s | CPU, µs | Ratio |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for name in WAYS:
        cells = [f"{each[name][0]:,.0f} | {each[name][1]:.1f}" for each in (ours, theirs) if each]
        rest = f"{ours[name][0] / theirs[name][0]:.1f}" if theirs else "| |"
        print(f"| {name} | {' | '.join(cells)} | {rest} |")


if __name__ == "__main__":
    main()
