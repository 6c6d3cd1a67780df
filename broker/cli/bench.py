"""`leveret bench`: measure any AMQP 0-9-1 broker."""

import contextlib
import dataclasses
import json
import math
import signal
import sys
from collections.abc import Callable, Iterator

import click

from leveret.broker.bench.meter import Result, resident_mib
from leveret.broker.bench.runs import COMPILED, Bench
from leveret.broker.bench.workloads import WORKLOADS
from leveret.broker.cli.pipeline import to_uri
from leveret.broker.cli.terminal import printable
from leveret.broker.client.blocking import PATIENCE_SECONDS, Dialer, explained
from leveret.broker.client.errors import BrokerError
from leveret.protocol.uris import Uri

_EPILOG = "\b\nWorkloads:\n" + "\n".join(f"  {name:17} {what}" for name, what in WORKLOADS.items())


def _positive(_context: click.Context, _parameter: click.Parameter, value: float) -> float:
    if not 0 < value < math.inf:
        raise click.BadParameter("it must be a number above 0")
    return value


def _local_pid(_context: click.Context, _parameter: click.Parameter, pid: int | None) -> int | None:
    if pid is not None:
        try:
            resident_mib(pid)
        except OSError:
            raise click.BadParameter(f"/proc shows no process {pid}") from None
    return pid


@click.command(epilog=_EPILOG, context_settings={"show_default": True})
@click.argument("uri", metavar="URL", envvar="LEVERET_BENCH_URL", callback=to_uri)
@click.option(
    "-w",
    "--workload",
    "workloads",
    type=click.Choice(list(WORKLOADS)),
    metavar="NAME",
    multiple=True,
    help="A workload to run; may be repeated. The default is all of them.",
)
@click.option("--seconds", default=Bench.seconds, callback=_positive, help="Time per workload.")
@click.option(
    "--rate", default=Bench.rate, type=click.IntRange(1), help="Messages a second in `latency`."
)
@click.option(
    "--depth", default=Bench.depth, type=click.IntRange(1, 10**12), help="Messages in `backlog`."
)
@click.option(
    "--timeout",
    default=PATIENCE_SECONDS,
    callback=_positive,
    help="Seconds of silence after which a workload fails.",
)
@click.option(
    "--broker-pid",
    type=int,
    callback=_local_pid,
    help="The broker's process on this Linux machine, to report its CPU time and memory.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of a table.")
def bench(
    uri: Uri,
    workloads: tuple[str, ...],
    seconds: float,
    rate: int,
    depth: int,
    timeout: float,
    broker_pid: int | None,
    as_json: bool,
) -> None:
    """Measure any AMQP 0-9-1 broker.

    URL looks like amqp://guest:guest@localhost:5672/%2F.

    This loads the broker as hard as it can, through queues and exchanges named bench-*, which it
    deletes afterwards. A message that is lost, doubled or out of order fails its workload, and
    the exit status is then 1. Set LEVERET_BENCH_URL to keep a password off the command line.
    """
    # Being terminated should leave no queues behind either.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    dialer = Dialer(uri, timeout, "leveret bench")
    try:
        with explained(), dialer.open() as client:
            broker = {key: client.connection.told(key) for key in ("product", "version")}
            if version := client.connection.told("leveret_version"):
                broker = {"product": "Leveret", "version": version}
    except BrokerError as error:
        raise click.ClickException(printable(str(error))) from None
    results: list[Result] = []
    failures: dict[str, str] = {}
    chosen = list(dict.fromkeys(workloads or WORKLOADS))
    for number, workload in enumerate(chosen, 1):
        try:
            with _progress(f"{workload} ({number}/{len(chosen)})") as on_progress:
                run = Bench(dialer, seconds, rate, depth, broker_pid, on_progress)
                results += run.run(workload)
        except BrokerError as error:
            failures[workload] = printable(str(error))
    if as_json:
        report = {
            "broker": {**broker, "address": dialer.address, "vhost": uri.vhost},
            "compiled": COMPILED,
            "results": [dataclasses.asdict(result) for result in results],
            "failures": failures,
        }
        click.echo(json.dumps(report, indent=2))
    elif results:
        _print_table(printable(f"{broker['product']} at {dialer.address}"), results)
    if failures:
        raise click.ClickException("\n".join(f"{name}: {why}" for name, why in failures.items()))


@contextlib.contextmanager
def _progress(label: str) -> Iterator[Callable[[float], None]]:
    if not sys.stderr.isatty():
        click.echo(label, err=True)
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    # A thread that refreshes the bar would take the interpreter from the traffic at any time.
    with Progress(console=Console(stderr=True), auto_refresh=False, transient=True) as progress:
        task = progress.add_task(label, total=1)
        yield lambda done: progress.update(task, completed=done, refresh=True)


def _print_table(title: str, results: list[Result]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table("Workload", title=title, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.add_column("Per second", justify="right")
    table.add_column("")
    table.add_column("Client CPU", justify="right")
    if results[0].broker_resident_mib is not None:
        table.add_column("Broker\nµs each", justify="right")
        table.add_column("Broker\nMiB", justify="right")
    notes = []
    for result in results:
        load = f"{'* ' if result.client_bound else ''}{result.client_cpu:.0%}"
        row = [result.workload, f"{result.rate:,.0f}", result.unit, load]
        if result.broker_resident_mib is not None:
            row += [f"{result.broker_cpu_us_each:,.2f}", f"{result.broker_resident_mib:,.0f}"]
        table.add_row(*row)
        if result.latency_ms:
            figures = ", ".join(f"{name} {ms:.2f} ms" for name, ms in result.latency_ms.items())
            notes.append(f"Latency: {figures}")
    if any(result.client_bound for result in results):
        notes.append("* This client was the limit, so the broker may be faster.")
    if not COMPILED:
        notes.append("This client runs interpreted. A compiled install sends several times more.")
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(table)
    for note in notes:
        console.print(note)
