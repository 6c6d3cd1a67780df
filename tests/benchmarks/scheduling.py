"""Retries and groups, with persistent messages of 1 KiB, each answered singly.

The parts `retry` and `keys` run beside RabbitMQ. `noisy` needs 11 GB of disk.
"""

import contextlib
import random
import re
import select
import statistics
import sys
import time

from leveret.broker.bench.meter import cpu_seconds, resident_mib
from tests.benchmarks import brokers, verdicts
from tests.benchmarks.loads import fresh_broker, require
from tests.benchmarks.tables import figure
from tests.overload.conftest import MIB, count, message
from tests.support.api import Api
from tests.support.memory import memory
from tests.support.raw import RawClient, method_frame
from tests.support.waiting import wait_until

SIZE = 1024
MESSAGE_MEMORY_MIB = 64
PATIENCE = 600
GROUPED = {"x-group-by": "header:key"}
_DELIVERED = re.compile(rb"#(\d{8}) (\d{8})#")  # The start of a body: its key and its number.
_MARK_SIZE = 19


def login(stack, url):
    return stack.enter_context(RawClient(url, timeout=PATIENCE)).login()


def publishes(numbers, key_of, exchange=""):
    """The frames for the queue `q`, in pieces. The key is in the header `key`, and in the body."""
    one = message(
        "q", b"#KKKKKKKK NNNNNNNN#".ljust(SIZE), delivery_mode=2, headers={"key": "K" * 8}
    )
    plain = method_frame("basic.publish", routing_key="q")
    one = method_frame("basic.publish", exchange=exchange, routing_key="q") + one[len(plain) :]
    form = re.sub(b"K{8}|N{8}", b"%08d", one.replace(b"%", b"%%"))
    for at in range(0, len(numbers), 500):
        some = numbers[at : at + 500]
        yield b"".join(
            [form % (key, key, n) for n, key in zip(some, map(key_of, some), strict=True)]
        )


def fill(client, total, key_of):
    for piece in publishes(range(total), key_of):
        client.write(piece)
    wait_until(lambda: count(client, "q") == total, PATIENCE)


class Worker:
    """It gives one answer to every delivery. It looks only at the bodies, to keep up."""

    def __init__(self, client, queue, prefetch, answer):
        client.call("basic.qos", prefetch_count=prefetch)
        client.send("basic.consume", queue=queue, nowait=True)
        self.socket = client.socket
        self._front, self._back = answer[:11], answer[19:]  # Around the delivery tag.
        self._answered, self._rest = 0, b""

    def fileno(self):
        return self.socket.fileno()

    def work(self):
        """Returns the key and the number of each message that has come."""
        data = self.socket.recv(1 << 20)
        require(data, "the broker hung up")
        data = self._rest + data
        found, self._rest = _DELIVERED.findall(data), data[1 - _MARK_SIZE :]
        tags = range(self._answered + 1, self._answered + len(found) + 1)
        self._answered += len(found)
        self.socket.sendall(b"".join([self._front + tag.to_bytes(8) + self._back for tag in tags]))
        return found


def work_until(workers, total, meanwhile=lambda done: None, in_order=False):
    done, latest = 0, {}
    while done < total:
        meanwhile(done)
        ready = select.select(workers, [], [], PATIENCE)[0]
        require(ready, f"deliveries stopped after {done:,} of {total:,}")
        for worker in ready:
            found = worker.work()
            done += len(found)
            for key, number in found if in_order else ():
                require(number > latest.get(key, b""), f"{number} came out of order")
                latest[key] = number
    return done


def each_broker(measure):
    """What `measure` gives for Leveret and for RabbitMQ, which run one after the other."""
    figures = []
    for is_ours, start in ((True, lambda: brokers.leveret(sys.executable)), (False, _rabbitmq)):
        with start() as broker, contextlib.ExitStack() as stack:
            figures.append(measure(broker, lambda: login(stack, broker.url), is_ours))
    return figures


def _rabbitmq():
    return brokers.rabbitmq(plugins=("rabbitmq_consistent_hash_exchange",))


def beside_rabbitmq(sheet, what, measure, times):
    ours, theirs = each_broker(measure)
    detail = f"{figure(ours)} µs against {figure(theirs)} µs: {figure(theirs / ours)} times less"
    sheet.at_most(f"{what}, of RabbitMQ's", 100 * ours / theirs, round(100 / times, 1), "%", detail)


def retry(sheet):
    """20,000 messages fail again and again, and wait 100 ms each time."""

    def measure(broker, connect, is_ours):
        client, population = connect(), sheet.scaled(20_000)
        if is_ours:
            arguments = {"x-retry-delays": [100]}
        else:
            back = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "q"}
            waiting = back | {"x-message-ttl": 100}
            client.call("queue.declare", queue="wait", durable=True, arguments=waiting)
            arguments = back | {"x-dead-letter-routing-key": "wait"}
        client.call("queue.declare", queue="q", durable=True, arguments=arguments)
        fill(client, population, int)
        workers = [Worker(connect(), "q", 500, method_frame("basic.reject", requeue=is_ours))]
        work_until(workers, population)
        before = cpu_seconds(broker.pid)
        retries = work_until(workers, 10 * population)
        return 1e6 * (cpu_seconds(broker.pid) - before) / retries

    beside_rabbitmq(sheet, "CPU for one retry", measure, 15)


def keys(sheet):
    """The keys come at random. The publisher stays up to 10,000 ahead of the consumers."""

    def measure(broker, connect, is_ours):
        client, total, draw = connect(), sheet.scaled(400_000), random.Random(1).randrange
        if is_ours:
            client.call("queue.declare", queue="q", durable=True, arguments=GROUPED)
            exchange, queues = "", ["q"] * 20
        else:
            exchange, queues = "x", [f"q{number}" for number in range(20)]
            hashing = {"type": "x-consistent-hash", "arguments": {"hash-header": "key"}}
            client.call("exchange.declare", exchange="x", durable=True, **hashing)
            for queue in queues:
                client.call("queue.declare", queue=queue, durable=True)
                client.call("queue.bind", queue=queue, exchange="x", routing_key="1")
        workers = [Worker(connect(), queue, 100, method_frame("basic.ack")) for queue in queues]
        pieces, sent = publishes(range(total), lambda _: draw(10_000), exchange), 0

        def publish(done):
            nonlocal sent
            while sent < min(done + 10_000, total):
                client.write(next(pieces))
                sent += 500

        before = cpu_seconds(broker.pid)
        work_until(workers, total, publish, in_order=True)
        return 1e6 * (cpu_seconds(broker.pid) - before) / total

    beside_rabbitmq(sheet, "CPU for a message of 10,000 keys, with 20 consumers", measure, 10)


def restart(daemon, is_whole):
    """The seconds from the start of the process, after a kill, until `is_whole` holds.

    With them comes a text that gives the broker's CPU time.
    """
    daemon.kill()
    began = time.monotonic()
    daemon.start()
    while not is_whole():
        require(time.monotonic() < began + PATIENCE, "the queue did not come back whole")
        time.sleep(0.03)
    return time.monotonic() - began, f"{figure(cpu_seconds(daemon.pid))} s of CPU"


def has_groups(daemon, total):
    groups = Api(daemon).get("queues/V/q/groups", key="none")
    return groups["total"] == total and not groups["sorting"]


def noisy(sheet):
    """One worker holds a message of the noisy key, and another waits for the quiet ones."""
    total = sheet.scaled(10_000_000)
    with fresh_broker() as daemon, contextlib.ExitStack() as stack:
        client = login(stack, daemon.url)
        client.call("queue.declare", queue="q", durable=True, arguments=GROUPED)
        fill(client, total, lambda _: 0)
        client.call("tx.select")
        client.write(next(publishes([0], lambda _: 1)))
        client.call("tx.commit")
        seconds, used = restart(daemon, lambda: has_groups(daemon, 2))
        client, worker = login(stack, daemon.url), login(stack, daemon.url)
        require(client.get("q", no_ack=False), "the noisy key has no message")
        began = time.monotonic()
        worker.call("basic.consume", queue="q", no_ack=True)
        require(worker.expect("basic.deliver").body.startswith(b"#00000001"), "a wrong key came")
        waits = [time.monotonic() - began]
        for key in range(2, 100):
            piece = next(publishes([0], lambda _, key=key: key))
            began = time.monotonic()
            client.write(piece)
            worker.expect("basic.deliver")
            waits.append(time.monotonic() - began)
        detail = f"the longest of 99; the median is {figure(1000 * statistics.median(waits))} ms, "
        detail += f"and the one that lay on disk took {figure(1000 * waits[0])} ms"
        sheet.at_most(f"A quiet key behind {total:,}", 1000 * max(waits), 10, " ms", detail)
        sheet.at_most("A restart with those, until all are sorted", seconds, 2, " s", used)


def _many(total, are_keys):
    """The CPU for each message's whole life, the memory above idle, and the time of a restart."""
    arguments = GROUPED if are_keys else {"x-retry-delays": [3_600_000]}
    with fresh_broker() as daemon, contextlib.ExitStack() as stack:
        client, api = login(stack, daemon.url), Api(daemon)
        client.call("queue.declare", queue="q", durable=True, arguments=arguments)

        def is_whole():
            if are_keys:
                return has_groups(daemon, total)
            return api.get("queues/V/q")["messages_retrying"] == total

        is_whole()  # The first request loads the HTTP server, which belongs to idle memory.
        idle, before = resident_mib(daemon.pid), cpu_seconds(daemon.pid)
        fill(client, total, int)
        if not are_keys:
            nack = method_frame("basic.nack", requeue=True)
            work_until([Worker(login(stack, daemon.url), "q", 500, nack)], total)
        wait_until(is_whole, PATIENCE)
        cpu = cpu_seconds(daemon.pid) - before
        mib = resident_mib(daemon.pid) - idle, memory(daemon, "VmHWM") / MIB - idle
        time.sleep(1)  # For the last answers to reach the disk.
        start = restart(daemon, is_whole)
        before = cpu_seconds(daemon.pid)
        if not are_keys:
            api.call("PATCH", "queues/V/q/arguments", {"x-retry-delays": [1]})
        work_until([Worker(login(stack, daemon.url), "q", 500, method_frame("basic.ack"))], total)
        return 1e6 * (cpu + cpu_seconds(daemon.pid) - before) / total, mib, start


def _million(sheet, what, are_keys):
    total = sheet.scaled(1_000_000)
    (few, _, _), (cpu, (now, peak), start) = (_many(n, are_keys) for n in (total // 10, total))
    detail = f"above idle, at its peak; {figure(now)} MiB in the end"
    sheet.at_most(f"Memory for {total:,} {what}", peak, MESSAGE_MEMORY_MIB, " MiB", detail)
    detail = f"{figure(cpu)} µs against {figure(few)} µs, from publish to ack"
    sheet.at_most("CPU for each, against a tenth as many", cpu / few, 2, "×", detail)
    sheet.at_most("A restart with those", start[0], 2, " s", start[1])


PARTS = {
    "retry": retry,
    "keys": keys,
    "noisy": noisy,
    "many-keys": lambda sheet: _million(sheet, "keys", True),
    "many-retries": lambda sheet: _million(sheet, "messages that wait for a retry", False),
}

if __name__ == "__main__":
    verdicts.main("tests.benchmarks.scheduling", __doc__, PARTS)
