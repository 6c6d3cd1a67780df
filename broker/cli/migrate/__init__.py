"""`leveret migrate`: moves definitions and messages from one running broker to another."""

import asyncio
import sys
from collections.abc import Callable
from typing import Any

import click

from leveret.broker.cli.ctl.api import Api
from leveret.broker.cli.ctl.failure import Failure
from leveret.broker.cli.migrate.brokers import Broker
from leveret.broker.cli.migrate.migration import Migration, Options
from leveret.broker.cli.pipeline import to_uri
from leveret.broker.cli.terminal import printable
from leveret.broker.core.clock import Clock
from leveret.broker.core.context import Context, Shared
from leveret.broker.core.settings import Settings
from leveret.broker.core.turns import Turns
from leveret.protocol.uris import Uri
from leveret.storage.memory_disk import MemoryDisk
from leveret.storage.store import Store

_API_SECONDS = 600  # A large import takes RabbitMQ minutes.


def _to_api(_context: click.Context, _parameter: click.Parameter, url: str) -> Api:
    try:
        return Api(url, "", _API_SECONDS)
    except Failure as failure:
        raise click.BadParameter(". ".join(failure.lines)) from None


def _url_option(side: str, kind: str, text: str) -> Callable[[Any], Any]:
    variable = f"LEVERET_{side}_{kind}".upper()
    return click.option(
        f"--{side}-{kind}",
        metavar="URL",
        required=True,
        envvar=variable,
        callback=_to_api if kind == "http" else to_uri,
        help=f"{text}, or set {variable}.",
    )


@click.command()
@_url_option("from", "http", "The source's API: http[s]://admin:password@host:15672")
@_url_option("from", "amqp", "The source's amqp[s]://user:password@host:5672")
@_url_option("to", "http", "The target's API")
@_url_option("to", "amqp", "The target's AMQP URL")
@click.option("--vhost", "vhosts", multiple=True, metavar="NAME", help="Only this one. Repeatable.")
@click.option("--dry-run", is_flag=True, help="Report, and change nothing.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask after the report, on a terminal.")
@click.option("--follow", is_flag=True, help="Keep forwarding, until Ctrl-C or SIGTERM.")
@click.option(
    "--rescan",
    type=click.FloatRange(0.1, 10**6),
    default=15,
    metavar="SECONDS",
    help="How often --follow looks for new definitions: 15.",
)
@click.option("--drop-user-id", is_flag=True, help="Remove a user_id that the target would refuse.")
@click.option("--links", is_flag=True, help="Also copy the links that read from other brokers.")
def migrate(
    from_http: Api,
    from_amqp: Uri,
    to_http: Api,
    to_amqp: Uri,
    vhosts: tuple[str, ...],
    dry_run: bool,
    yes: bool,
    follow: bool,
    rescan: float,
    drop_user_id: bool,
    links: bool,
) -> int:
    """Move from a running RabbitMQ to Leveret, or back.

    It reports what will and will not carry over, copies the definitions that the target lacks, and
    moves each queue's messages in order. A message leaves the source only once the target has
    confirmed it, so the command can be stopped and run again. The exit status is 3 if messages
    remain on the source or cannot be counted there, or if a link still runs only there.
    """
    if follow and links:
        raise click.UsageError(
            "with --follow, --links would bring messages twice: use it afterwards"
        )

    def go_ahead() -> bool:
        if dry_run or yes or not sys.stdin.isatty():
            return not dry_run
        return click.confirm("\nGo ahead?")

    async def run() -> int:
        turns = Turns(asyncio.get_running_loop(), Clock())
        store = Store(turns, MemoryDisk(), lambda _: None, Settings.segment_bytes, None)
        # The disk is in memory, so evicting a message to it would free nothing.
        settings = Settings(max_message_size=1 << 31, message_memory_bytes=1 << 40)
        context = Context(Shared(settings, turns, store))
        source = Broker("source", from_http, from_amqp, context)
        target = Broker("target", to_http, to_amqp, context)
        options = Options(vhosts, follow, rescan, drop_user_id, links, go_ahead)
        try:
            return await Migration(source, target, options).run()
        finally:
            store.release()

    try:
        return asyncio.run(run())
    except* Failure as failures:
        reason = " ".join(map(str, failures.exceptions[0].args))
        raise click.ClickException(printable(reason)) from None
