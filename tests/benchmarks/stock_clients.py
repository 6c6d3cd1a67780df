"""Cross-checks with clients that share no code with `leveret bench`.

`python -m tests.benchmarks.stock_clients CLIENT ROLE URL QUEUE COUNT` runs one side of a Python
check, so that the publisher and the consumer each get a process.
"""

import asyncio
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from leveret.broker.bench.topology import unique_name

PREFETCH = 500
BODY = b"x" * 1016
# PerfTest has no limit on undelivered messages, so without confirms a backlog may build up.
PERFTEST = {
    "transient": ["--size", "16", "--autoack"],
    "acked": ["--size", "1024", "--qos", "500"],
    "durable": ["--size", "1024", "--qos", "500", "--flag", "persistent", "--confirm", "1000"],
}
# The JVM compiles the client during these.
WARM_UP_SECONDS = 2
PYTHON_MESSAGES_A_SECOND = {"pika": 10_000, "aio-pika": 4000}


def fetch_perftest(folder):
    """Return the command that starts PerfTest, and its version."""
    shutil.copy(Path(__file__).parent / "perftest/pom.xml", folder)
    maven = ["mvn", "--batch-mode", "--quiet", "-Dmdep.outputFile=classpath"]
    _output([*maven, "dependency:build-classpath"], cwd=folder, timeout=600)
    classpath = Path(folder, "classpath").read_text()
    version = re.search(r"perf-test-([\d.]+)\.jar", classpath)[1]
    return ["java", "-cp", classpath, "com.rabbitmq.perf.PerfTest"], version


def perftest_rate(command, broker, workload, seconds):
    """The mean of the rates at which PerfTest says it received, once it is warm."""
    queue = unique_name()
    options = ["--uri", broker.url, "--queue", queue, "--predeclared", *PERFTEST[workload]]
    # It reports once a second, but may stop before the last report.
    limit = WARM_UP_SECONDS + max(round(seconds), 1) + 1
    with broker.dialer().open() as connection:
        connection.call("queue.declare", queue=queue, durable=True)
        printed = _output([*command, *options, "--time", str(limit)], timeout=limit + 120)
        connection.call("queue.delete", queue=queue)
    rates = [int(rate) for rate in re.findall(r"received: (\d+) msg/s", printed)][WARM_UP_SECONDS:]
    if not any(rates):
        raise RuntimeError(f"PerfTest received nothing:\n{printed}")
    return sum(rates) / len(rates)


def python_rate(client, broker, seconds):
    """1 KiB messages with an ack each, from the first delivery to the last."""
    queue = unique_name()
    count = max(round(PYTHON_MESSAGES_A_SECOND[client] * seconds), 100)

    def command(role):
        python = [sys.executable, "-Wignore::DeprecationWarning", "-m", __spec__.name]
        return [*python, client, role, broker.url, queue, str(count)]

    with broker.dialer().open() as connection:
        connection.call("queue.declare", queue=queue, durable=True)
        with subprocess.Popen(command("publish")) as publisher:
            try:
                elapsed = float(_output(command("consume"), timeout=60 + 20 * seconds))
            finally:
                publisher.kill()
        connection.call("queue.delete", queue=queue)
    return (count - 1) / elapsed


def _output(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


class Tally:
    def __init__(self, count):
        self._count = count
        self._due = 0

    def is_last(self, body):
        if body != self._due.to_bytes(8) + BODY:
            sys.exit(f"message {self._due} is lost, damaged or out of order")
        if not self._due:
            self._began = time.monotonic()
        self._due += 1
        if self._due == self._count:
            print(time.monotonic() - self._began)
        return self._due == self._count


def with_pika(role, url, queue, count):
    import pika

    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        channel = connection.channel()
        if role == "publish":
            while not channel.queue_declare(queue, passive=True).method.consumer_count:
                time.sleep(0.01)
            for number in range(count):
                channel.basic_publish("", queue, number.to_bytes(8) + BODY)
            return
        tally = Tally(count)
        channel.basic_qos(prefetch_count=PREFETCH)
        for method, _, body in channel.consume(queue):
            channel.basic_ack(method.delivery_tag)
            if tally.is_last(body):
                break


async def with_aio_pika(role, url, queue, count):
    import aio_pika

    async with await aio_pika.connect(url) as connection:
        channel = await connection.channel(publisher_confirms=False)
        source = await channel.get_queue(queue)
        if role == "publish":
            while not (await source.declare()).consumer_count:
                await asyncio.sleep(0.01)
            for number in range(count):
                message = aio_pika.Message(number.to_bytes(8) + BODY)
                await channel.default_exchange.publish(message, queue)
            return
        tally = Tally(count)
        await channel.set_qos(prefetch_count=PREFETCH)
        async with source.iterator() as messages:
            async for message in messages:
                await message.ack()
                if tally.is_last(message.body):
                    break


if __name__ == "__main__":
    client, role, url, queue, count = sys.argv[1:]
    if client == "pika":
        with_pika(role, url, queue, int(count))
    else:
        asyncio.run(with_aio_pika(role, url, queue, int(count)))
