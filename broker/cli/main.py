"""The `leveret` command. A subcommand is imported only when it is used."""

import importlib
import sys

import click

from leveret import __version__

# Each is the attribute of that name in the module of that name.
_COMMANDS = ("serve", "storage", "bench")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f"leveret.broker.cli.{cmd_name}")
        command: click.Command = getattr(module, cmd_name)
        return command


@click.group(cls=_Commands, invoke_without_command=True)
@click.version_option(__version__, message="Leveret %(version)s")
@click.pass_context
def leveret(context: click.Context) -> None:
    """An AMQP 0-9-1 broker that RabbitMQ's clients use unchanged."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def main() -> None:
    try:
        status = leveret.main(prog_name="leveret", standalone_mode=False)
    except click.ClickException as error:
        click.echo(f"leveret: {error.format_message()}", err=True)
        status = error.exit_code
    except click.Abort:
        status = 130
    sys.exit(status)
