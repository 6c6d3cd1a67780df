"""Finds the files and reads the variables, and lists what they set, the weakest first."""

import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from leveret.broker.config import erlang
from leveret.broker.config.assignments import Assignment, ConfigError, read_text
from leveret.broker.config.conf_file import matching_files, read_conf
from leveret.broker.config.foreign import suggestion
from leveret.broker.config.places import DATA_VARIABLES

# These two keys exist only for variables and flags. They change every plain AMQP listener.
PORT = "amqp port"
HOST = "amqp host"

_KEYS = {
    "LEVERET_BIND": "listeners.bind",
    "LEVERET_TESTING": "testing",
    "RABBITMQ_DEFAULT_USER": "default_user",
    "RABBITMQ_DEFAULT_PASS": "default_pass",
    "RABBITMQ_DEFAULT_VHOST": "default_vhost",
    "RABBITMQ_NODE_PORT": PORT,
    "RABBITMQ_NODE_IP_ADDRESS": HOST,
    "RABBITMQ_LOG_BASE": "log.dir",
    "RABBITMQ_PID_FILE": "pid_file",
}
_ERLANG_ARGUMENTS = (
    "RABBITMQ_SERVER_ERL_ARGS",
    "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS",
    "RABBITMQ_SERVER_START_ARGS",
)
_OTHERS = (
    "RABBITMQ_CONFIG_FILE",
    "RABBITMQ_CONFIG_FILES",
    "RABBITMQ_ADVANCED_CONFIG_FILE",
    "RABBITMQ_CONF_ENV_FILE",
    "RABBITMQ_ENABLED_PLUGINS_FILE",
    "RABBITMQ_ENABLED_PLUGINS",
    "RABBITMQ_LOGS",
    "RABBITMQ_LOG",
)
_KNOWN = (*_KEYS, *_ERLANG_ARGUMENTS, *_OTHERS, *DATA_VARIABLES)
_WITHOUT_EFFECT = re.compile(
    "RABBITMQ_(NODENAME|USE_LONGNAME|ERLANG_COOKIE|DIST_PORT|DISTRIBUTION_BUFFER_SIZE|CTL_.*"
    "|IO_THREAD_POOL_SIZE|MAX_NUMBER_OF_.*|PLUGINS_DIR|PLUGINS_EXPAND_DIR|FEATURE_FLAGS.*)"
)
# RabbitMQ's image refuses these too. To ignore them would leave a broker more open than was meant.
_REFUSED = {
    "RABBITMQ_DEFAULT_(USER|PASS)_FILE": "set default_user and default_pass",
    "RABBITMQ_SSL_.*": "set listeners.ssl.default and ssl_options.*",
    "RABBITMQ_MANAGEMENT_SSL_.*": "set management.ssl.*",
    "RABBITMQ_VM_MEMORY_HIGH_WATERMARK": "set vm_memory_high_watermark.relative",
}


def _listed(value: str) -> list[str]:
    return [part.strip() for part in value.split(",") if part.strip()]


class Sources:
    """`config` is what --config names: a file, or a folder laid out like /etc/rabbitmq."""

    def __init__(self, config: Path | None, environ: Mapping[str, str], notes: list[str]) -> None:
        self._notes = notes
        self._environ = environ
        self._where: dict[str, str] = {}  # Of the variables that come from a file.
        # A compose file turns a variable that it lacks into an empty one.
        self.variables = {name: value for name, value in environ.items() if value}
        self._folder = self._path("LEVERET_CONFIG_DIR")
        named = config or self._path("RABBITMQ_CONFIG_FILE")
        if config and config.is_dir():
            self._folder, named = config, None
        elif named and (config or not self._folder):
            self._folder = named.parent
        self._read_variables_file()  # Which may name the main file too.
        self._main = self._main_file(named if config else self._path("RABBITMQ_CONFIG_FILE"))

    def _path(self, variable: str) -> Path | None:
        return Path(self.variables[variable]) if variable in self.variables else None

    def _usual(self, name: str) -> Path | None:
        path = self._folder / name if self._folder else None
        return path if path and path.exists() else None

    def source_of(self, variable: str) -> str:
        return self._where.get(variable, variable)

    def _read_variables_file(self) -> None:
        """rabbitmq-env.conf is a shell script, of which only plain assignments are understood."""
        path = self._path("RABBITMQ_CONF_ENV_FILE") or self._usual("rabbitmq-env.conf")
        found = {}
        for number, line in enumerate(read_text(path).split("\n") if path else [], 1):
            if line.strip().startswith("#") or not line.strip():
                continue
            match = re.fullmatch(r"\s*(?:export\s+)?(?:RABBITMQ_)?(\w+)=([^$`]*)", line)
            try:
                (value,) = (shlex.split(match[2], comments=True) or [""]) if match else []
            except ValueError:
                raise ConfigError(f"{path}:{number}: expected a plain NAME=value") from None
            if match and value:
                found[f"RABBITMQ_{match[1]}"] = (value, f"{path}:{number}")
        for name in found.keys() - self.variables.keys():
            self.variables[name], self._where[name] = found[name]

    def _main_file(self, named: Path | None) -> Path | None:
        if named is None:
            return self._usual("rabbitmq.conf") or self._usual("rabbitmq.config")
        # RabbitMQ's variable may leave the suffix off.
        candidates = [Path(f"{named}{suffix}") for suffix in ("", ".conf", ".config")]
        return next((path for path in candidates if path.exists() and not path.is_dir()), named)

    def assignments(self) -> Iterator[Assignment]:
        yield from self._files()
        for name in _ERLANG_ARGUMENTS:
            yield from erlang.read_arguments(self.variables.get(name, ""), self.source_of(name))
        for name, value in sorted(self.variables.items()):
            if name.startswith(("RABBITMQ_", "LEVERET_")):
                yield from self._variable(name, value, self.source_of(name))

    def _files(self) -> Iterator[Assignment]:
        more = self._path("RABBITMQ_CONFIG_FILES") or self._usual("conf.d")
        if more and more.is_dir():
            extras = matching_files(more, "*.conf")
        else:
            extras = matching_files(Path(), str(more)) if more else []
        for path in filter(None, (self._main, *extras)):
            if path.suffix == ".config":
                yield from erlang.read_config(path)
            else:
                yield from read_conf(path, self._environ, self._notes)
        advanced = self._path("RABBITMQ_ADVANCED_CONFIG_FILE") or self._usual("advanced.config")
        if advanced:
            yield from erlang.read_config(advanced)
        plugins = self._path("RABBITMQ_ENABLED_PLUGINS_FILE") or self._usual("enabled_plugins")
        # RabbitMQ makes this file when a plugin is first enabled.
        if plugins and plugins.exists() and "RABBITMQ_ENABLED_PLUGINS" not in self.variables:
            yield from erlang.read_plugins(plugins)

    def _variable(self, name: str, value: str, source: str) -> Iterator[Assignment]:
        for pattern, instead in _REFUSED.items():
            if re.fullmatch(pattern, name):
                raise ConfigError(f"{name} is not supported; {instead} in a configuration file")
        if name in _KEYS:
            yield Assignment(_KEYS[name], value, source)
        elif name == "RABBITMQ_LOGS":
            yield Assignment("log.file", "false" if value.startswith("-") else value, source)
            if value.startswith("-"):
                yield Assignment("log.console", "true", source)
        elif name == "RABBITMQ_LOG":
            for part in _listed(value):
                category, _, level = part.rpartition("=")
                if level == "+json":
                    yield Assignment("log.console.formatter", "json", source)
                elif not level.startswith(("+", "-")):
                    yield Assignment(f"log.{category or 'default'}.level", level, source)
        elif name == "RABBITMQ_ENABLED_PLUGINS":
            yield from (
                Assignment(f"plugins.{plugin}", "true", source) for plugin in _listed(value)
            )
        elif _WITHOUT_EFFECT.fullmatch(name):
            yield Assignment(f"erlang.{name}", "", source)
        # Applications and Kubernetes set many more with these prefixes, for their own use.
        elif name not in _KNOWN and (hint := suggestion(name, _KNOWN, 0.9)):
            self._notes.append(f"the variable {name} is not read{hint}")
