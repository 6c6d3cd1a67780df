"""The `leveret` command. It imports only the subcommand that is used."""

import os
import sys

from leveret.broker.cli.terminal import abandon_stdout


def run(line: list[str]) -> int:
    """`ctl`, `plugins` and `definitions` have rabbitmqctl's syntax and statuses, not click's."""
    if line[:1] == ["ctl"]:
        from leveret.broker.cli import ctl

        return ctl.run(line[1:])
    if line[:1] == ["plugins"]:
        from leveret.broker.cli import plugins

        return plugins.run(line[1:])
    if line[:1] == ["definitions"]:
        from leveret.broker.cli import definitions

        return definitions.run(line[1:])
    from leveret.broker.cli import group

    return group.run(line)


def main() -> None:
    sys.stdin = sys.stdin or open(os.devnull)  # noqa: SIM115 - If it is closed, it reads as empty.
    try:
        status = run(sys.argv[1:])
        if sys.stdout:
            sys.stdout.flush()
    except BrokenPipeError:
        abandon_stdout()
        status = 141  # As if by SIGPIPE: a command may have been cut off before its work.
    except KeyboardInterrupt:
        status = 130
    sys.exit(status)
