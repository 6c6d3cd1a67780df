"""Three Leveret nodes on PostgreSQL with a synchronous standby, beside three RabbitMQ nodes.

RabbitMQ's queues are quorum queues. All of it shares this machine, one cluster at a time.
"""

import argparse
import contextlib
import os
import signal
import statistics
import time
from functools import partial
from pathlib import Path

from leveret.broker.bench.runs import Bench
from leveret.broker.client.blocking import Dialer
from leveret.protocol.uris import parse_uri
from tests.benchmarks import brokers
from tests.benchmarks.loads import declare, fill, require
from tests.support.cluster import Cluster
from tests.support.network import Network
from tests.support.postgres import Postgres
from tests.support.rabbitmq import RabbitMQ
from tests.support.raw import RawClient

SECONDS = 4
WAITING = 1_000_000


class Target:
    """One node of either broker, as `loads` wants it."""

    def __init__(self, url, pid):
        self.url, self.pid = url, pid

    def dialer(self):
        return Dialer(parse_uri(self.url), patience=120)

    def rate(self, workload, seconds=SECONDS):
        return Bench(self.dialer(), seconds).run(workload)[0].rate


@contextlib.contextmanager
def rabbitmq():
    """Yields the node that will lead the queues, and another."""
    with brokers.scratch() as folder, contextlib.ExitStack() as stack:
        nodes = [RabbitMQ(Path(folder, name), plugins=()) for name in "abc"]
        for number, node in enumerate(nodes):
            node.first = nodes[0]
            node.settings = {"default_queue_type": "quorum"} | {
                f"cluster_formation.classic_config.nodes.{at + 1}": each.name
                for at, each in enumerate(nodes[: number + 1])
            }
            stack.enter_context(node)
        yield [Target(node.url, node.pid) for node in nodes[:2]]


@contextlib.contextmanager
def leveret(postgres, undisturbed=False):
    url = postgres.new_database()
    name = url.rpartition("/")[2]
    with (
        brokers.scratch() as folder,
        open(os.devnull, "w") as logs,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(postgres.primary.query, f"drop database {name} with (force)")
        stack.enter_context(contextlib.redirect_stdout(logs))
        cluster = stack.enter_context(Cluster(Path(folder), url))
        nodes = cluster.start("abc")
        targets = [Target(node.url, node.process.pid) for node in nodes[:2]]
        targets[0].database_mib = lambda: (
            postgres.primary.query(f"select pg_database_size('{name}')")[0][0] / (1 << 20)
        )
        targets[0].await_standbys = partial(cluster.await_standbys, 2)
        yield targets
        require(not undisturbed or "no longer leads" not in nodes[0].log, "a standby took over")


def longest_wait(leader, other, strike):
    """Between two confirms, for a publisher at the other node that reconnects when it must."""
    declare(leader, "probe")
    strike_at, longest, since = time.monotonic() + 1, 0, 0
    last = time.monotonic()
    try:
        while since < 100:
            with contextlib.suppress(OSError, EOFError), RawClient(other.url, 60) as client:
                client.login().call("confirm.select")
                while since < 100:
                    if strike_at and time.monotonic() > strike_at:
                        strike()
                        strike_at = 0
                    client.publish("probe", b"", delivery_mode=2)
                    if client.receive().name == "basic.ack":
                        longest, last = max(longest, time.monotonic() - last), time.monotonic()
                        since += not strike_at
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(leader.pid, signal.SIGKILL)
    return longest


def wait_when_cut_off():
    """Each node has a network namespace, which takes root."""
    with (
        Network() as network,
        Postgres(network.host, standby=True) as postgres,
        brokers.scratch() as folder,
        open(os.devnull, "w") as logs,
        contextlib.redirect_stdout(logs),
        Cluster(Path(folder), postgres.new_database(), network) as cluster,
    ):
        nodes = cluster.start("abc")
        leader, other = (Target(node.url, node.process.pid) for node in nodes[:2])
        return longest_wait(leader, other, partial(network.cut, nodes[0].namespace))


def measure(start, samples, is_leveret):
    def note(name, value):
        samples.setdefault(name, []).append(value)

    with start(**{"undisturbed": True} if is_leveret else {}) as (leader, other):
        for workload in ("durable", "one-confirm"):
            note(f"`{workload}`, messages a second", leader.rate(workload))
            note(f"`{workload}` through another node", other.rate(workload))
    for name, how in (("killed", signal.SIGKILL), ("frozen", signal.SIGSTOP)):
        with start() as (leader, other):
            wait = longest_wait(leader, other, partial(os.kill, leader.pid, how))
            note(f"Wait for a confirm when the leader is {name}, s", wait)
    if is_leveret:
        with start() as (leader, other):
            declare(leader, "deep")
            fill(leader, ["deep"], WAITING, 1024)
            leader.await_standbys()
            note("Database with a million 1 KiB messages waiting, MiB", leader.database_mib())
            wait = longest_wait(leader, other, partial(os.kill, leader.pid, signal.SIGKILL))
            note("Wait when the leader is killed with those waiting, s", wait)
        with start(undisturbed=True) as (leader, other):
            for third in ("first", "second", "third"):
                leader.rate("durable", 10)
                note(f"Database after the {third} 10 s of `durable`, MiB", leader.database_mib())


def main():
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="the median of so many is given")
    parser.add_argument("--alone", action="store_true", help="leave RabbitMQ out")
    options = parser.parse_args()
    ours, theirs = {}, {}
    for _ in range(options.rounds):
        with Postgres(standby=True) as postgres:
            measure(partial(leveret, postgres), ours, True)
        if not os.geteuid():
            ours.setdefault("Wait when the leader is cut off, s", []).append(wait_when_cut_off())
        if not options.alone:
            measure(rabbitmq, theirs, False)
    print(f"On {brokers.machine()}.\n\n| Measure | Leveret | RabbitMQ |\n| --- | ---: | ---: |")
    for name in ours:
        medians = [statistics.median(each[name]) for each in (ours, theirs) if name in each]
        cells = [f"{value:,.0f}" if value >= 20 else f"{value:.2f}" for value in medians]
        print(f"| {name} | {' | '.join([*cells, ''][:2])} |")


if __name__ == "__main__":
    main()
