"""Where the files of a configuration are, and the variables once rabbitmq-env.conf is read."""

import re
from collections.abc import Mapping
from os.path import isdir, isfile
from pathlib import Path

from leveret.broker.config.assignments import ConfigError, is_there, matching_files, read_text
from leveret.broker.config.env_file import read_env_file

_USUAL = ("rabbitmq.conf", "rabbitmq.config", "advanced.config", "enabled_plugins")
_VARIABLES_FILE = "rabbitmq-env.conf"
_PREFIX = "RABBITMQ_"


class Locations:
    """`config` is what --config names: a file, or a folder laid out like /etc/rabbitmq."""

    def __init__(self, config: Path | None, environ: Mapping[str, str], notes: list[str]) -> None:
        self._notes = notes
        self._where: dict[str, str] = {}  # Of the variables that come from a file.
        self.environ = dict(environ)  # What `$(NAME)` may refer to.
        # A compose file turns a variable that it lacks into an empty one.
        self.variables = {name: value for name, value in environ.items() if value}
        self._named = config if config and not isdir(config) else None
        self._folder = self._find_folder(config)
        if config and not self._named:
            self._insist_on_files(config)
        if path := self._path("RABBITMQ_CONF_ENV_FILE") or self._usual(_VARIABLES_FILE):
            self._read_variables(path)

    def _find_folder(self, config: Path | None) -> Path | None:
        if config:
            return config.parent if self._named else config
        folder, main = self._path("LEVERET_CONFIG_DIR"), self._path("RABBITMQ_CONFIG_FILE")
        if folder and not isdir(folder):
            raise ConfigError(f"LEVERET_CONFIG_DIR: there is no folder {folder}")
        return folder or (main and main.parent)

    def _insist_on_files(self, folder: Path) -> None:
        """Or a mistyped or nested folder would leave the defaults in force, in silence."""
        if any(map(self._usual, (*_USUAL, _VARIABLES_FILE))) or self._conf_d():
            return
        nested = [path.parent for name in _USUAL for path in matching_files(folder, f"*/{name}")]
        raise ConfigError(
            f"{folder} holds no configuration: no rabbitmq.conf, conf.d/*.conf or the like; "
            + (f"did you mean {nested[0]}?" if nested else "an empty rabbitmq.conf will do")
        )

    def _path(self, variable: str) -> Path | None:
        return Path(self.variables[variable]) if variable in self.variables else None

    def _usual(self, name: str) -> Path | None:
        return self._folder / name if self._folder and is_there(self._folder / name) else None

    def _read_variables(self, path: Path) -> None:
        found = read_env_file(path, self.environ, self._notes)
        self.environ = {name: each.text for name, each in found.items()} | self.environ
        # RABBITMQ_NAME beats NAME wherever it stands, and the environment beats both.
        for name in sorted(found, key=lambda name: not name.startswith(_PREFIX)):
            variable = _PREFIX + name.removeprefix(_PREFIX)
            if found[name].text and variable not in self.variables:
                self.variables[variable] = found[name].text
                self._where[variable] = found[name].source

    def source_of(self, variable: str) -> str:
        return self._where.get(variable, variable)

    def settings_files(self) -> tuple[list[Path], Path | None]:
        """The files of keys, the weakest first, and the file of Erlang terms that beats them."""
        main, more = self._main_file(), self._more_files()
        advanced = self._path("RABBITMQ_ADVANCED_CONFIG_FILE") or self._usual("advanced.config")
        if main and _holds_terms(main):
            self._pass_over(advanced, main)
            return more, main
        return [main, *more] if main else more, advanced

    def _main_file(self) -> Path | None:
        if named := self._named or self._path("RABBITMQ_CONFIG_FILE"):
            if is_there(named) and not isdir(named):
                return named
            # RabbitMQ's variable may leave the suffix off.
            old, new = (Path(f"{named}{suffix}") for suffix in (".config", ".conf"))
            found = [path for path in (old, new) if isfile(path)] or [named]
        else:
            found = list(filter(None, map(self._usual, ("rabbitmq.config", "rabbitmq.conf"))))
        if len(found) > 1:
            self._pass_over(found[1], found[0])
        return found[0] if found else None

    def _pass_over(self, path: Path | None, winner: Path) -> None:
        if path:
            self._notes.append(f"{path} is not read, because RabbitMQ reads {winner} in its place")

    def _more_files(self) -> list[Path]:
        named = self._path("RABBITMQ_CONFIG_FILES")
        if named is None:
            return self._conf_d()
        return matching_files(named, "*") if isdir(named) else matching_files(Path(), str(named))

    def _conf_d(self) -> list[Path]:
        folder = self._usual("conf.d")
        return matching_files(folder, "*.conf") if folder else []

    def plugins_file(self) -> Path | None:
        """The file need not exist, since it is made when a plugin is first enabled."""
        usual = self._folder and self._folder / "enabled_plugins"
        return self._path("RABBITMQ_ENABLED_PLUGINS_FILE") or usual


def _holds_terms(path: Path) -> bool:
    # A pipe can be read only once.
    if path.suffix in (".conf", ".config") or not isfile(path):
        return path.suffix == ".config"
    return re.match(r"(?:\s|%.*)*+\[", read_text(path)) is not None
