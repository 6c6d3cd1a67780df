"""`leveret plugins`: rabbitmq-plugins for a broker whose features are all built in.

It asks no broker and writes no file, so it also works in a Dockerfile.
"""

import re

from leveret import __version__
from leveret.broker.cli.ctl.arguments import GLOBAL, Arguments
from leveret.broker.cli.ctl.failure import OTHER, UNAVAILABLE, USAGE, Failure, report
from leveret.broker.cli.ctl.tables import json_line
from leveret.broker.cli.terminal import printable
from leveret.broker.config.plugins import BUILT_IN_PLUGINS

_OPTIONS = {
    *GLOBAL,
    *("offline", "online", "all", "enabled", "implicitly-enabled", "minimal", "verbose"),
    *("-e", "-E", "-m", "-v"),
}
_HELP = """\
Usage: leveret plugins COMMAND [-q] [--offline] [--formatter json]

  enable NAME...       Succeed if all of these are built in
  disable NAME...      The same; what is built in stays available
  set [NAME...]        The same as enable
  is_enabled NAME...   The same as enable
  list [-m] [PATTERN]  List what is built in; with -m, the names alone"""


def run(line: list[str]) -> int:
    arguments = Arguments()
    try:
        arguments.read(line)
        _execute(arguments)
    except Failure as failure:
        return report(failure, arguments.as_json)
    return 0


def _execute(arguments: Arguments) -> None:
    if "help" in arguments.options or arguments.words[:1] == ["help"]:
        print(_HELP)
        return
    if unknown := arguments.options.keys() - _OPTIONS:
        raise Failure(USAGE, f"Invalid options for this command: {' '.join(sorted(unknown))}")
    match arguments.words:
        case ["list", *pattern] if len(pattern) <= 1:
            _list(arguments, pattern[0] if pattern else ".*")
        case ["enable" | "disable" | "set" | "is_enabled" as verb, *names]:
            _confirm(
                arguments, verb, list(BUILT_IN_PLUGINS) if "all" in arguments.options else names
            )
        case words:
            given = f"'{' '.join(words)}'" if words else "an empty command"
            raise Failure(USAGE, f"Leveret does not implement {given}", *_HELP.splitlines())


def _confirm(arguments: Arguments, verb: str, names: list[str]) -> None:
    if not names and verb != "set":
        raise Failure(USAGE, "not enough arguments.")
    if missing := [name for name in names if name not in BUILT_IN_PLUGINS]:
        raise Failure(
            UNAVAILABLE if verb == "is_enabled" else OTHER,
            f"Leveret does not implement {', '.join(missing)}, and cannot load plugins.",
            "'leveret plugins list' names those that are built in.",
        )
    if arguments.as_json:
        print(json_line({"result": "ok", "enabled": sorted(BUILT_IN_PLUGINS)}))
    elif "silent" not in arguments.options:
        stay = " and stay available" if verb == "disable" else ", so there is nothing to enable"
        print(f"The following plugins are built into Leveret{stay}:")
        for name in names or sorted(BUILT_IN_PLUGINS):
            print(f"  {name}")
        if "rabbitmq_prometheus" in names and verb != "disable":
            print("To serve metrics without a login, set prometheus.tcp.port = 15692.")


def _list(arguments: Arguments, pattern: str) -> None:
    try:
        names = [name for name in sorted(BUILT_IN_PLUGINS) if re.search(pattern, name)]
    except re.error as error:
        raise Failure(USAGE, f"the pattern is no regular expression: {error}") from None
    if arguments.as_json:
        state = {"version": __version__, "enabled": "enabled", "running": True}
        print(json_line({"plugins": [{"name": name, **state} for name in names]}))
        return
    minimal = {"-m", "minimal"} & arguments.options.keys()
    if not arguments.quiet:
        print(printable(f'Listing plugins with pattern "{pattern}" ...'))
        if not minimal:
            print(" Configured: E = enabled\n | Status: * = built in\n |/")
    width = max(map(len, names), default=0)
    for name in names:
        print(name if minimal else f"[E*] {name:{width}} {__version__}")
