"""The subcommands of `leveret`. Each is imported only when it is used."""

import importlib

import click

from leveret import __version__

# Each is the attribute of that name in the module of that name.
_COMMANDS = (
    "serve",
    "config",
    "publish",
    "consume",
    "trace",
    "migrate",
    "storage",
    "cluster",
    "bench",
    "admin",
)
# `main` starts these itself, so they are here only to be listed.
_LISTED = {
    "ctl": "Operate a running broker, as with rabbitmqctl.",
    "definitions": "Plan and apply the changes that make a broker match a file.",
    "plugins": "Answer to what scripts ask of rabbitmq-plugins.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_COMMANDS[:2], *_LISTED, *_COMMANDS[2:]]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _LISTED:
            return click.Command(cmd_name, help=_LISTED[cmd_name])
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


def run(arguments: list[str]) -> int:
    try:
        return leveret.main(arguments, prog_name="leveret", standalone_mode=False) or 0
    except click.ClickException as error:
        click.echo(f"leveret: {error.format_message()}", err=True)
        return error.exit_code
    except click.Abort:
        return 130
