"""`leveret config`, and the flags that it shares with `leveret serve`."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from leveret.broker.cli.terminal import printable
from leveret.broker.config.assignments import ConfigError, Refusals
from leveret.broker.config.configuration import Configuration, Flags
from leveret.broker.config.values import FORMATS, LEVELS


def _path(text: str) -> Path:
    if not text:  # As from an unset shell variable. It would stand for the working folder.
        raise click.BadParameter("it is empty")
    return Path(text)


_PORT = click.IntRange(0, 65535)
_OPTIONS = (
    click.option("--bind", metavar="ADDR", help="Listen here, not on loopback."),
    click.option("--port", type=_PORT, metavar="N", help="The AMQP port: 5672."),
    click.option("--management-port", type=_PORT, metavar="N", help="The HTTP port: 15672."),
    click.option("--data-dir", type=_path, metavar="DIR", help="Keep the data in this folder."),
    click.option("--in-memory", is_flag=True, help="Keep nothing on disk."),
    click.option(
        "--config",
        type=_path,
        metavar="PATH",
        help="A rabbitmq.conf, or a folder like /etc/rabbitmq.",
    ),
    click.option(
        "--definitions",
        type=_path,
        metavar="PATH",
        multiple=True,
        help="Import this JSON file or folder at start.",
    ),
    click.option("--cluster", metavar="URL", help="Be a node of the cluster in this PostgreSQL."),
    click.option("--cluster-name", metavar="NAME", help="Which of its clusters: leveret."),
    click.option("--node-name", metavar="NAME", help="This node's; by default the host's."),
    click.option("--testing", is_flag=True, help="Put the test controls on the HTTP API."),
    click.option("--log-level", type=click.Choice(LEVELS), help="The default is info."),
    click.option("--log-format", type=click.Choice(FORMATS), help="The default is plaintext."),
)


def broker_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def configure(flags: dict[str, Any], lists_all: bool = False) -> Configuration:
    try:
        return Configuration(Flags(**flags), os.environ)
    except ConfigError as error:
        lines = error.lines if lists_all and isinstance(error, Refusals) else [str(error)]
        raise click.ClickException("\nError: ".join(map(printable, lines))) from None


@click.command()
@broker_options
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def config(as_json: bool, **flags: Any) -> None:
    """Check the configuration, and print each value with its source.

    This takes the same flags, variables and files as `leveret serve`. Passwords are hidden.
    """
    configuration = configure(flags, lists_all=True)
    values = sorted(configuration.values.items())
    if as_json:
        report = {
            "values": {key: {"value": each.shown, "source": each.source} for key, each in values},
            "without_effect": configuration.without_effect,
            "notes": configuration.notes,
        }
        click.echo(json.dumps(report, indent=2))
        return
    for key, each in values:
        click.echo(printable(f"{f'{key} = {each.shown}':<55} # {each.source}"))
    for key, source in configuration.without_effect.items():
        click.echo(printable(f"{f'# no effect: {key}':<55} # {source}"))
    for note in configuration.notes:
        click.echo(printable(f"# {note}"))
