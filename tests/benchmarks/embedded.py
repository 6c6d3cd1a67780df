"""Times the embedded broker and its controls: python -m tests.benchmarks.embedded"""

import statistics
import time
import warnings
from collections import defaultdict
from contextlib import contextmanager

import pika

ROUNDS = 200
DEADLINES = 1000
UNPAID = {
    "x-message-ttl": 600_000,
    "x-dead-letter-exchange": "",
    "x-dead-letter-routing-key": "cancel",
}

samples = defaultdict(list)


@contextmanager
def timed(name):
    began = time.perf_counter()
    yield
    samples[name].append((time.perf_counter() - began) * 1000)


def one_test(broker):
    with timed("start"):
        broker.start()
    with pika.BlockingConnection(pika.URLParameters(broker.url)) as connection:
        channel = connection.channel()
        channel.queue_declare("cancel", durable=True)
        channel.queue_declare("unpaid", durable=True, arguments=UNPAID)
        channel.basic_publish("", "unpaid", b"order")
        with timed("advance ten minutes, one dead letter"):
            broker.clock.advance(600)
        assert broker.queues()["cancel"].ready == 1
    with timed("restart"):
        broker.restart()
    with timed("reset"):
        broker.reset()
    with timed("stop"):
        broker.stop()


def many_deadlines(broker):
    with broker, pika.BlockingConnection(pika.URLParameters(broker.url)) as connection:
        channel = connection.channel()
        channel.queue_declare("q")
        for hour in range(1, DEADLINES + 1):
            properties = pika.BasicProperties(expiration=str(hour * 3_600_000))
            channel.basic_publish("", "q", b"", properties)
        assert broker.queues()["q"].ready == DEADLINES
        with timed(f"advance a year, {DEADLINES:,} separate deadlines"):
            broker.clock.advance(365 * 86_400)
        assert broker.queues()["q"].ready == 0


def main():
    warnings.filterwarnings("ignore", "BlockingConnection")
    with timed("import, once per process"):
        from leveret import Broker
    from leveret.broker.runtime.service import COMPILED

    for _ in range(ROUNDS):
        one_test(Broker())
    for _ in range(5):
        many_deadlines(Broker())
    print(f"Leveret {'compiled' if COMPILED else 'interpreted'}, in milliseconds\n")
    print("| Step | First | Median | Slowest | Runs |\n| --- | --- | --- | --- | --- |")
    for name, times in samples.items():
        figures = " | ".join(f"{f:.1f}" for f in (times[0], statistics.median(times), max(times)))
        print(f"| {name} | {figures} | {len(times)} |")


if __name__ == "__main__":
    main()
