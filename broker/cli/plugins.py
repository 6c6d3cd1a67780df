"""`leveret plugins`: rabbitmq-plugins for a broker whose features are all built in.

It keeps `enabled_plugins`, which decides at each start which plugins' ports open, and whether there
is an event exchange. No broker needs to run, so it works in a Dockerfile.
"""

import os
from pathlib import Path
from typing import Any

from leveret import __version__
from leveret.broker.access.patterns import check_pattern, finds
from leveret.broker.cli.ctl.api import Api
from leveret.broker.cli.ctl.arguments import GLOBAL, Arguments
from leveret.broker.cli.ctl.control import NoBroker
from leveret.broker.cli.ctl.failure import OTHER, UNAVAILABLE, USAGE, Failure, report
from leveret.broker.cli.ctl.tables import json_line
from leveret.broker.cli.terminal import printable
from leveret.broker.config.assignments import ConfigError
from leveret.broker.config.configuration import Configuration, Flags
from leveret.broker.config.locations import Locations
from leveret.broker.config.places import default_data_folder
from leveret.broker.config.plugins import (
    ALWAYS_ON,
    BUILT_IN_PLUGINS,
    EVENT_EXCHANGE,
    LISTENER_NAMES,
    MANAGEMENT,
    PLUGIN_OF_KIND,
    PROMETHEUS,
    WITH_PORTS,
    with_dependencies,
)
from leveret.broker.config.sources import listed_plugins
from leveret.protocol.errors import AmqpError

_OPTIONS = {
    *(GLOBAL - {"url"}),
    *("config", "offline", "online", "all", "enabled", "implicitly-enabled", "minimal", "verbose"),
    *("-e", "-E", "-m", "-v"),
}
# The plugins that open a port, by its protocol in the HTTP API.
_BY_PROTOCOL = {
    name: plugin for kind, plugin in PLUGIN_OF_KIND.items() for name in LISTENER_NAMES[kind]
}
_MARKS = {"enabled": "E*", "implicit": "e*", "not_enabled": "  "}
_HELP = """\
Usage: leveret plugins COMMAND [--config PATH] [--data-dir DIR] [--offline] [-q] [--formatter json]

  enable NAME...               Add these to enabled_plugins
  disable NAME...              Take these out, with those that need them
  set [NAME...]                Make these the whole list
  is_enabled NAME...           Succeed if all of these are on
  list [-E|-e] [-m] [PATTERN]  All, the listed, or all that are on; with -m, the names alone

A port opens or closes only when the broker starts, and so the event exchange comes or goes.
While it runs, such a change needs --offline."""


def run(line: list[str]) -> int:
    arguments = Arguments()
    try:
        arguments.read(line)
        arguments.check_node(None)
        _execute(arguments)
    except Failure as failure:
        return report(failure, arguments.as_json)
    except ConfigError as error:
        return report(Failure(OTHER, str(error)), arguments.as_json)
    return 0


def _execute(arguments: Arguments) -> None:
    if "help" in arguments.options or arguments.words[:1] == ["help"]:
        print(_HELP)
        return
    if unknown := arguments.options.keys() - _OPTIONS:
        raise Failure(USAGE, f"Invalid options for this command: {' '.join(sorted(unknown))}")
    if arguments.options.get("config") == "":
        raise Failure(USAGE, "--config is empty")
    plugins = _Plugins(arguments)
    match arguments.words:
        case ["list", *pattern] if len(pattern) <= 1:
            plugins.print_list(pattern[0] if pattern else ".*")
        case ["enable" | "disable" | "is_enabled"] if "all" not in arguments.options:
            raise Failure(USAGE, "not enough arguments.")
        case ["is_enabled", *names]:
            plugins.check_enabled(set(names or BUILT_IN_PLUGINS))
        case ["enable", *names]:
            named = set(names or BUILT_IN_PLUGINS)
            plugins.change_to(plugins.listed | named, named, set())
        case ["disable", *names]:
            named = set(names or plugins.listed)
            kept = {name for name in plugins.listed if not with_dependencies([name]) & named}
            plugins.change_to(kept, set(), named)
        case ["set", *names]:
            plugins.change_to(set(names), set(names), set())
        case words:
            given = f"'{' '.join(words)}'" if words else "an empty command"
            raise Failure(USAGE, f"Leveret does not implement {given}", *_HELP.splitlines())


def _refuse_unknown(names: set[str], status: int = OTHER) -> None:
    if unknown := sorted(names.difference(BUILT_IN_PLUGINS)):
        raise Failure(
            status,
            f"Leveret does not implement {', '.join(unknown)}, and cannot load plugins.",
            "'leveret plugins list' names those that are built in.",
        )


class _Plugins:
    def __init__(self, arguments: Arguments) -> None:
        self._arguments = arguments
        self._options = arguments.options
        self._config = Path(self._options["config"]) if "config" in self._options else None
        self._locations = Locations(self._config, os.environ, [])
        found = listed_plugins(self._locations)
        self.listed = set(found[0]) if found else {MANAGEMENT}
        self._on = with_dependencies(self.listed).union(ALWAYS_ON)

    def check_enabled(self, names: set[str]) -> None:
        _refuse_unknown(names, UNAVAILABLE)
        if off := sorted(names - self._on):
            raise Failure(UNAVAILABLE, f"Not enabled: {', '.join(off)}")
        self._say("The following plugins are enabled:", names)

    def change_to(self, wanted: set[str], enabled: set[str], disabled: set[str]) -> None:
        """`enabled` and `disabled` are those that the command named."""
        _refuse_unknown(enabled | (disabled - self.listed))
        before, after = with_dependencies(self.listed), with_dependencies(wanted)
        going = disabled | (before - after)
        if stuck := sorted(going.intersection(ALWAYS_ON)):
            raise Failure(OTHER, f"Leveret has built in, and cannot turn off: {', '.join(stuck)}")
        if ports := (going | with_dependencies(enabled)) & WITH_PORTS:
            self._check_ports(ports, going, wanted)
        if EVENT_EXCHANGE in going | enabled:
            self._check_events(EVENT_EXCHANGE in after)
        remarks = []
        if wanted != self.listed and (problem := self._write(wanted)):
            if going or (after - before) & {*WITH_PORTS, EVENT_EXCHANGE}:
                raise Failure(OTHER, f"Nothing was changed, because {problem}.")
            remarks.append(f"They are on already, but the list is unchanged, because {problem}.")
        elif (before ^ after) & WITH_PORTS:
            remarks.append("Ports open or close when the broker next starts with this list.")
        elif EVENT_EXCHANGE in before ^ after:
            remarks.append("The event exchange comes or goes when the broker next starts.")
        self._say("The following plugins have been configured:", after, *remarks)

    def _check_ports(self, plugins: set[str], going: set[str], wanted: set[str]) -> None:
        served = self._served_with(wanted)
        if PROMETHEUS in going & served:
            raise Failure(
                OTHER, "Nothing was changed: prometheus.* keys keep the metrics port open."
            )
        serving = None if "offline" in self._options else self._serving()
        if serving is not None and (pending := sorted(plugins & (serving ^ served))):
            raise Failure(
                OTHER,
                f"Nothing was changed: a running broker cannot open or close the port of "
                f"{' or '.join(pending)}.",
                "Repeat this with --offline, and restart the broker.",
            )

    def _check_events(self, are_wanted: bool) -> None:
        nodes = None if "offline" in self._options else self._ask("nodes")
        if nodes and are_wanted != any(
            EVENT_EXCHANGE in n.get("enabled_plugins", ()) for n in nodes
        ):
            raise Failure(
                OTHER,
                f"Nothing was changed: a running broker cannot turn {EVENT_EXCHANGE} on or off.",
                "Repeat this with --offline, and restart the broker.",
            )

    def _served_with(self, names: set[str]) -> set[str]:
        """The plugins whose ports would be open after a start with this list."""
        environ = {**os.environ, "RABBITMQ_ENABLED_PLUGINS": ",".join(names) + ","}
        try:
            settings = Configuration(Flags(self._config), environ).settings
        except ConfigError:  # In a Dockerfile, it may refer to variables that are set only later.
            return with_dependencies(names) & WITH_PORTS
        listeners = {
            MANAGEMENT: settings.management_listeners or settings.management_tls_listeners,
            PROMETHEUS: settings.metrics_listeners or settings.metrics_tls_listeners,
        }
        others = {
            PLUGIN_OF_KIND[kind] for kind in settings.plugin_listeners if kind in PLUGIN_OF_KIND
        }
        return others | {plugin for plugin, found in listeners.items() if found}

    def _serving(self) -> set[str] | None:
        """The plugins whose ports are open now, or None if no broker runs."""
        if (overview := self._ask("overview")) is None:
            return None
        protocols = {listener["protocol"] for listener in overview["listeners"]}
        return {plugin for protocol, plugin in _BY_PROTOCOL.items() if protocol in protocols}

    def _ask(self, where: str) -> Any:
        """None if no broker runs."""
        folder = self._options.get("data-dir") or default_data_folder(self._locations.variables)
        try:
            return Api(None, folder, self._arguments.timeout(60)).get(where)
        except NoBroker:
            if "online" in self._options:
                raise
            return None

    def _write(self, names: set[str]) -> str | None:
        """Returns why it cannot be done."""
        path = self._locations.plugins_file()
        if "RABBITMQ_ENABLED_PLUGINS" in self._locations.variables:
            return "RABBITMQ_ENABLED_PLUGINS holds the list"
        if path is None:
            return "neither --config nor LEVERET_CONFIG_DIR names a folder for enabled_plugins"
        try:
            # In place, since it may be a mount of its own, and must keep its owner.
            path.write_text(f"[{','.join(sorted(names))}].\n")
        except OSError as error:
            return f"{path} cannot be written: {error.strerror}"
        return None

    def _say(self, heading: str, names: set[str], *remarks: str) -> None:
        if self._arguments.as_json:
            print(json_line({"result": "ok", "enabled": sorted(names), "notes": remarks}))
        elif "silent" not in self._options:
            lines = [heading, *(f"  {name}" for name in sorted(names)), *remarks]
            print("\n".join(map(printable, lines)))

    def print_list(self, pattern: str) -> None:
        try:
            check_pattern(pattern)
        except AmqpError as error:
            raise Failure(USAGE, error.reason) from None
        states = dict.fromkeys(self._on, "implicit") | dict.fromkeys(self.listed, "enabled")
        if {"-e", "implicitly-enabled"} & self._options.keys():
            shown = self._on
        elif {"-E", "enabled"} & self._options.keys():
            shown = self.listed
        else:
            shown = self._on.union(BUILT_IN_PLUGINS)
        rows = {n: states.get(n, "not_enabled") for n in sorted(shown) if finds(pattern, n)}
        if self._arguments.as_json:
            plugins = [
                {"name": name, "version": __version__, "enabled": state, "running": name in states}
                for name, state in rows.items()
            ]
            print(json_line({"plugins": plugins}))
            return
        minimal = {"-m", "minimal"} & self._options.keys()
        if not self._arguments.quiet:
            print(printable(f'Listing plugins with pattern "{pattern}" ...'))
            if not minimal:
                print(" Configured: E = explicitly enabled; e = implicitly enabled")
                print(" | Status: * = on\n |/")
        width = max(map(len, rows), default=0)
        for name, state in rows.items():
            print(printable(name if minimal else f"[{_MARKS[state]}] {name:{width}} {__version__}"))
