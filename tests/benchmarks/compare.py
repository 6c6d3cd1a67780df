"""Leveret against RabbitMQ, side by side: `python -m tests.benchmarks.compare`.

Each round starts both afresh with their default settings. They take turns at each workload, since a
shared machine's speed drifts from minute to minute, and the one that waits is frozen.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import shlex
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from leveret.broker.bench.meter import resident_mib
from leveret.broker.bench.workloads import WORKLOADS
from leveret.broker.client.blocking import close_all
from tests.benchmarks import background, brokers, stock_clients
from tests.benchmarks.chart import chart
from tests.benchmarks.tables import (
    INTERPRETED,
    LEVERET,
    LEVERET_TLS,
    NO_POLLING,
    RABBITMQ,
    RABBITMQ_TLS,
    markdown,
    summarise,
)
from tests.benchmarks.verdicts import positive
from tests.support.certificates import Authority

PARTS = ("rates", "footprint", "variants", "latency", "clients")
VARIED = ("transient", "acked", "durable", "topic", "one-confirm", "round-trip", "large")
VARIED += ("retry", "expiry", "get", "transactions", "quorum")
IDLE_SECONDS = 1.5
CONNECTIONS = 1000


class Comparison:
    def __init__(self, options):
        self.options = options
        self.starters = {
            RABBITMQ: brokers.rabbitmq,
            LEVERET: partial(brokers.leveret, options.python),
        }
        #: For each broker and measure, one sample a round.
        self.samples = {}
        self.failures = []
        self.about = {"machine": brokers.machine(), "sync_us": brokers.sync_microseconds()}
        self._began = time.monotonic()

    def run(self):
        options = self.options
        if {"rates", "footprint"} & set(options.parts):
            for number, starters in enumerate(self._orders(options.rounds), 1):
                self._attempt(f"round {number}", self._round, starters)
            if options.interpreted_python:
                for _ in range(options.interpreted_rounds):
                    start = partial(brokers.leveret, options.interpreted_python)
                    self._attempt(INTERPRETED, self._round, [(INTERPRETED, start)])
        if "variants" in options.parts:
            self._attempt("variants", self._variants)
        if "latency" in options.parts:
            self._attempt("latency", self._latency)
        if "clients" in options.parts:
            self._attempt("clients", self._stock_clients)
        self.about["minutes"] = (time.monotonic() - self._began) / 60

    def _orders(self, rounds):
        """Who goes first alternates, so that a drift in the machine's speed favours neither."""
        pair = list(self.starters.items())
        return [pair[::-1] if number % 2 else pair for number in range(rounds)]

    def _turns(self, rounds):
        return [turn for order in self._orders(rounds) for turn in order]

    def _attempt(self, what, measure, *arguments):
        """One failure should not cost the other measurements."""
        print(f"[{time.monotonic() - self._began:4.0f} s] {what}", file=sys.stderr, flush=True)
        try:
            measure(*arguments)
        except FileNotFoundError:
            # A missing program will be just as missing in the next turn.
            raise
        except Exception as error:
            self.failures.append(f"{what}: {type(error).__name__}: {error}")
            print(self.failures[-1], file=sys.stderr)

    def _note(self, name, measure, **sample):
        self.samples.setdefault(name, {}).setdefault(measure, []).append(sample)

    def _round(self, starters):
        with contextlib.ExitStack() as stack:
            running = {}
            for name, start in starters:
                running[name] = broker = stack.enter_context(start())
                if "footprint" in self.options.parts:
                    self._attempt(f"{name}: footprint", self._footprint, name, broker)
                broker.freeze()
                stack.callback(broker.thaw)
            for workload in self.options.workloads if "rates" in self.options.parts else ():
                for name, broker in running.items():
                    broker.thaw()
                    self._attempt(f"{name}: {workload}", self._rate, name, broker, workload)
                    broker.freeze()

    def _variants(self):
        leveret = self.starters[LEVERET]
        with brokers.scratch() as folder:
            authority = Authority(Path(folder))
            # The load generator inherits it.
            os.environ["SSL_CERT_FILE"] = str(authority.folder / "ca.pem")
            try:
                for name, start in {
                    NO_POLLING: partial(leveret, settings={"busy_poll": 0}),
                    LEVERET_TLS: partial(leveret, authority=authority),
                    RABBITMQ_TLS: partial(brokers.rabbitmq, authority=authority),
                }.items():
                    with start() as broker:
                        for workload in VARIED:
                            self._attempt(f"{name}: {workload}", self._rate, name, broker, workload)
            finally:
                del os.environ["SSL_CERT_FILE"]

    def _footprint(self, name, broker):
        self._note(name, "start", value=broker.start_seconds)
        time.sleep(IDLE_SECONDS)
        self._note(name, "idle-memory", value=resident_mib(broker.pid))
        dialer = broker.dialer()
        # The first connection loads code that the others share.
        with dialer.open() as first:
            self._identify(name, first.connection.told("version"))
            before = resident_mib(broker.pid)
            connections = dialer.open_many(CONNECTIONS)
            time.sleep(IDLE_SECONDS)
            added = resident_mib(broker.pid) - before
            close_all(connections)
        self._note(name, "connection-memory", value=added * 1024 / CONNECTIONS)

    def _identify(self, name, version):
        if name == RABBITMQ:
            self.about["rabbitmq"] = version

    def _bench(self, name, broker, workload, *flags):
        """The generator always comes from `--python`, whichever broker it measures."""
        options = self.options
        command = [options.python, "-m", "leveret", "bench", broker.url, "--json"]
        command += ["--workload", workload, "--broker-pid", str(broker.pid)]
        command += ["--seconds", str(options.seconds), "--depth", str(options.depth), *flags]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr.strip())
        report = json.loads(done.stdout)
        self._identify(name, report["broker"]["version"])
        self.about["compiled"] = report["compiled"]
        return report["results"]

    def _rate(self, name, broker, workload):
        stolen, began = brokers.stolen_seconds(), time.monotonic()
        results = self._bench(name, broker, workload)
        share = (brokers.stolen_seconds() - stolen) / (time.monotonic() - began) / os.cpu_count()
        for result in results:
            self._note(name, result.pop("workload"), stolen=share, **result)

    def _latency(self):
        if "durable" not in self.samples.get(RABBITMQ, {}):
            with brokers.rabbitmq() as broker:
                self._rate(RABBITMQ, broker, "durable")
        top = statistics.median(sample["rate"] for sample in self.samples[RABBITMQ]["durable"])
        self.about["latency_rate"] = rate = round(top / 2)
        for name, start in self._turns(self.options.rounds):
            self._attempt(f"{name}: latency at {rate:,}/s", self._latency_turn, name, start, rate)

    def _latency_turn(self, name, start, rate):
        flags = ["--rate", str(rate), "--seconds", str(self.options.latency_seconds)]
        with start(console=True) as broker, background.stragglers_and_console(broker) as seen:
            [result] = self._bench(name, broker, "latency", *flags)
        self._note(name, "latency", rate=result["rate"], **result["latency_ms"], **seen)

    def _stock_clients(self):
        checks = {}
        seconds = self.options.seconds
        for client in stock_clients.PYTHON_MESSAGES_A_SECOND:
            label = f"{client} {importlib.metadata.version(client)}, acked"
            checks[label] = partial(stock_clients.python_rate, client, seconds=seconds)
        with brokers.scratch() as folder:
            command, version = stock_clients.fetch_perftest(folder)
        for workload in stock_clients.PERFTEST:
            checks[f"PerfTest {version}, {workload}"] = partial(
                stock_clients.perftest_rate, command, workload=workload, seconds=seconds
            )
        self.about["clients"] = list(checks)
        for name, start in self._turns(self.options.client_rounds):
            with start() as broker:
                for label, check in checks.items():
                    self._attempt(f"{name}: {label}", self._check, name, broker, label, check)

    def _check(self, name, broker, label, check):
        self._note(name, label, rate=check(broker=broker))


def interpreter(path):
    # Not resolved: a virtual environment's Python is a link that must keep its place.
    if not (os.path.isfile(path) and os.access(path, os.X_OK)):
        raise argparse.ArgumentTypeError(f"{path} is not a program")
    return os.path.abspath(path)


def parse_options():
    rated = [name for name in WORKLOADS if name != "latency"]
    parser = argparse.ArgumentParser(
        prog="python -m tests.benchmarks.compare",
        description="Measure Leveret and RabbitMQ in turns.",
        epilog="RABBITMQ_PREFIX names a conda environment with the RabbitMQ to use in place of "
        "Debian's. TMPDIR picks the disk.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--python", type=interpreter, default=sys.executable, help="the compiled install")
    add("--interpreted-python", type=interpreter, help="an interpreted install, to measure too")
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="what to measure")
    add("--workloads", nargs="+", choices=rated, default=rated, metavar="NAME", help="for rates")
    add("--seconds", type=positive(float), default=2.0, help="per workload")
    add("--latency-seconds", type=positive(float), default=8.0, help="per latency run")
    add("--depth", type=positive(int), default=300_000, help="messages in the backlog")
    add("--rounds", type=positive(int), default=3, help="turns per broker")
    add("--interpreted-rounds", type=positive(int), default=1, help="turns when interpreted")
    add("--client-rounds", type=positive(int), default=1, help="turns for the stock clients")
    add("--output", type=Path, default=Path("build/bench"), help="folder for the three files")
    return parser.parse_args()


def main():
    options = parse_options()
    options.output.mkdir(parents=True, exist_ok=True)
    brokers.allow_many_files()
    comparison = Comparison(options)
    try:
        comparison.run()
    except FileNotFoundError as error:
        comparison.failures.append(str(error))
    finally:
        # Ten minutes of samples are worth keeping even if the last step fails.
        about = comparison.about | {
            "command": shlex.join(["python", "-m", __spec__.name, *sys.argv[1:]]),
            **{key: getattr(options, key) for key in ("seconds", "rounds", "depth")},
        }
        medians = summarise(comparison.samples)
        report = {"about": about, "medians": medians, "failures": comparison.failures}
        text = markdown(report)
        report["samples"] = comparison.samples
        (options.output / "results.json").write_text(json.dumps(report, indent=1) + "\n")
        (options.output / "results.md").write_text(text, encoding="utf-8")
        (options.output / "performance.svg").write_text(chart(report), encoding="utf-8")
        print(text)
    print(f"Wrote results.json, results.md and performance.svg in {options.output}")
    return 1 if comparison.failures else 0


if __name__ == "__main__":
    sys.exit(main())
