"""Whether Leveret's cost grows in step with connections, queues and bindings, and never leaks."""

import contextlib
import os
import time
from functools import partial

from leveret.broker.bench.meter import cpu_seconds, resident_mib
from leveret.broker.client.blocking import ask_all, close_all
from tests.benchmarks import brokers, verdicts
from tests.benchmarks.loads import fill, fresh_broker, one_message, require, require_depth

# Ten times the size may cost this many times as much and still count as about linear.
LINEAR = 15
# Under this, a change in resident memory says more about the allocator than about the broker.
MEMORY_FLOOR_MIB = 1
LEAK_BYTES = 100
BOUND_QUEUES = 100


class Costs:
    def __init__(self, daemon):
        self._daemon = daemon
        self._resident = resident_mib(daemon.pid)
        self.found = {}

    @contextlib.contextmanager
    def cpu(self, what):
        before = cpu_seconds(self._daemon.pid)
        yield
        self.found[f"CPU to {what}"] = cpu_seconds(self._daemon.pid) - before, "s"

    def memory(self):
        added = resident_mib(self._daemon.pid) - self._resident
        self.found["Memory to hold"] = max(added, MEMORY_FLOOR_MIB), "MiB"

    def restart(self):
        self._daemon.crash_and_restart()
        self.found["Time to restart with"] = self._daemon.start_seconds, "s"


def _descriptors(daemon):
    return len(os.listdir(f"/proc/{daemon.pid}/fd"))


def connections(daemon, costs, count):
    limit = brokers.allow_many_files()
    require(limit > count + 100, f"the limit of {limit} open files is too low: raise ulimit -Hn")
    with costs.cpu("open"):
        opened = daemon.dialer().open_many(count)
    costs.memory()
    with costs.cpu("answer each of"):
        ask_all(opened, "basic.qos")
    with costs.cpu("close"):
        close_all(opened)


def queues(daemon, costs, count):
    names = [f"queue-{number}" for number in range(count)]
    with costs.cpu("declare"), daemon.dialer().open() as connection:
        connection.call_each("queue.declare", ({"queue": q, "durable": True} for q in names))
    with costs.cpu("publish once to each of"):
        fill(daemon, names, count, 16)
    costs.memory()
    costs.restart()
    for name in (names[0], names[-1]):
        require_depth(daemon, name, 1)
    with costs.cpu("delete"), daemon.dialer().open() as connection:
        connection.call_each("queue.delete", ({"queue": name} for name in names))


def bindings(daemon, costs, count):
    names = [f"queue-{number}" for number in range(BOUND_QUEUES)]
    bound = [
        {"exchange": "amq.topic", "queue": names[n % BOUND_QUEUES], "routing_key": f"orders.t{n}.*"}
        for n in range(count)
    ]
    with daemon.dialer().open() as connection:
        connection.call_each("queue.declare", ({"queue": q, "durable": True} for q in names))
        with costs.cpu("add"):
            connection.call_each("queue.bind", bound)
    costs.memory()
    costs.restart()
    with costs.cpu("route once through each of"):
        fill(daemon, [f"orders.t{n}.new" for n in range(count)], count, 16, exchange="amq.topic")
    with daemon.dialer().open() as connection:
        routed = sum(map(connection.depth, names))
        require(routed == count, f"{routed:,} messages were routed in place of {count:,}")
        with costs.cpu("remove"):
            connection.call_each("queue.unbind", bound)


def linear(sheet, exercise, full_count):
    large = sheet.scaled(full_count // 10) * 10
    found = []
    for count in (large // 10, large):
        with fresh_broker() as daemon:
            # The first connection loads code that the others share.
            with daemon.dialer().open():
                costs = Costs(daemon)
            exercise(daemon, costs, count)
            found.append(costs.found)
    tenth, whole = found
    for what, (cost, unit) in whole.items():
        small = tenth[what][0]
        label = f"{what} {large:,} {exercise.__name__}, over a tenth as many"
        sheet.at_most(label, cost / small, LINEAR, "×", f"{cost:.3g} {unit} and {small:.3g} {unit}")


def churn_connections(daemon, turns):
    """Each consumes from a queue of its own. Half say goodbye, and half just hang up."""
    dialer = daemon.dialer()
    for _ in range(turns):
        opened = dialer.open_many(10)
        ask_all(opened, "queue.declare", exclusive=True)
        ask_all(opened, "basic.consume")
        close_all(opened[:5])
        for connection in opened[5:]:
            connection.sock.close()


def churn_queues(daemon, turns):
    """Each has a new name, and is deleted with a binding and a message."""
    with daemon.dialer().open() as connection:
        for _ in range(turns):
            names = [f"queue-{os.urandom(8).hex()}" for _ in range(10)]
            connection.call_each("queue.declare", ({"queue": q, "durable": True} for q in names))
            connection.call_each(
                "queue.bind",
                ({"queue": q, "exchange": "amq.topic", "routing_key": f"{q}.*"} for q in names),
            )
            for name in names:
                connection.sock.sendall(one_message("amq.topic", f"{name}.x", 16, delivery_mode=2))
            connection.call_each("queue.delete", ({"queue": name} for name in names))


def leaks(sheet, churn, noun):
    """A first pass fills the caches and the allocator's pools, so a second should add nothing."""
    turns = sheet.scaled(3000)
    with fresh_broker() as daemon:
        after = []
        for _ in range(2):
            churn(daemon, turns)
            time.sleep(1)
            after.append((resident_mib(daemon.pid), _descriptors(daemon)))
    (first, files), (second, files_later) = after
    what = f"after {10 * turns:,} more {noun} came and went"
    each = (second - first) * (1 << 20) / (10 * turns)
    detail = f"from {first:.1f} to {second:.1f} MiB"
    sheet.at_most(f"Memory left by each, {what}", each, LEAK_BYTES, " B", detail)
    detail = f"from {files} to {files_later}"
    sheet.at_most(f"Open files left {what}", files_later - files, 0, "", detail)


PARTS = {
    "connections": partial(linear, exercise=connections, full_count=10_000),
    "queues": partial(linear, exercise=queues, full_count=50_000),
    "bindings": partial(linear, exercise=bindings, full_count=200_000),
    "connection-churn": partial(leaks, churn=churn_connections, noun="connections"),
    "queue-churn": partial(leaks, churn=churn_queues, noun="queues"),
}

if __name__ == "__main__":
    verdicts.main(__spec__.name, __doc__, PARTS)
