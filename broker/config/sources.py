"""Lists what the files and the variables set, the weakest first."""

import re
from collections.abc import Iterator

from leveret.broker.config import erlang, values
from leveret.broker.config.assignments import CLEAR, Assignment, ConfigError, is_there, noted_in
from leveret.broker.config.conf_file import read_conf
from leveret.broker.config.foreign import suggestion
from leveret.broker.config.keys import overruled_by
from leveret.broker.config.locations import Locations
from leveret.broker.config.places import DATA_VARIABLES
from leveret.broker.config.plugins import MANAGEMENT, PROTOCOL_PLUGINS, PROTOCOLS, with_dependencies

# These two keys exist only for variables and flags. They change every plain AMQP listener.
PORT = "amqp port"
HOST = "amqp host"

_KEYS = {
    "LEVERET_BIND": "listeners.bind",
    "LEVERET_CLUSTER": "cluster.url",
    "LEVERET_CLUSTER_NAME": "cluster_name",
    "LEVERET_CLUSTER_ADDRESS": "cluster.address",
    "LEVERET_CLUSTER_PORT": "cluster.port",
    "LEVERET_CLUSTER_ALLOW_FSYNC_OFF": "cluster.allow_fsync_off",
    "LEVERET_NODE_NAME": "cluster.node_name",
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
    "|IO_THREAD_POOL_SIZE|MAX_NUMBER_OF_.*|PLUGINS_DIR|PLUGINS_EXPAND_DIR|FEATURE_FLAGS.*"
    "|SCHEDULER_B.*|SERVER_CODE_PATH|MOTD_FILE|PRODUCT_(NAME|VERSION)|KEEP_PID_FILE_ON_EXIT)"
)
_REFUSED = {
    # RabbitMQ's image refuses these too. To ignore them would leave a broker too open.
    "RABBITMQ_DEFAULT_(USER|PASS)_FILE": "set default_pass = $(<FILE) or the like in rabbitmq.conf",
    "RABBITMQ_SSL_.*": "set listeners.ssl.default and ssl_options.* in rabbitmq.conf",
    "RABBITMQ_MANAGEMENT_SSL_.*": "set management.ssl.* in rabbitmq.conf",
    "RABBITMQ_VM_MEMORY_HIGH_WATERMARK": "set vm_memory_high_watermark.relative in rabbitmq.conf",
    # To ignore these would put messages on another disk than the one that was meant to keep them.
    "RABBITMQ_(QUORUM|STREAM)_DIR": "all data is in one folder, which LEVERET_DATA_DIR names",
}


def all_assignments(
    locations: Locations, notes: list[str], errors: list[ConfigError]
) -> Iterator[Assignment]:
    variables = locations.variables
    conf_files, terms_file = locations.settings_files()
    yield from _prevailing(read_conf(conf_files, locations.environ, notes, errors), notes, errors)
    if terms_file:
        with noted_in(errors):
            yield from erlang.read_config(terms_file)
    for name in _ERLANG_ARGUMENTS:
        with noted_in(errors):
            yield from erlang.read_arguments(variables.get(name, ""), locations.source_of(name))
    with noted_in(errors):
        if listed := listed_plugins(locations):
            yield from _plugins(*listed, notes)
    for name, value in sorted(variables.items()):
        if name.startswith(("RABBITMQ_", "LEVERET_")):
            with noted_in(errors):
                yield from _variable(name, value, locations.source_of(name), notes)


def _prevailing(
    settings: list[Assignment], notes: list[str], errors: list[ConfigError]
) -> Iterator[Assignment]:
    """Between different keys of rabbitmq.conf, the order of the lines does not count."""
    by_key = {each.key: each for each in settings}
    for each in settings:
        if winner := by_key.get(overruled_by(each.key) or ""):
            notes.append(f"{each.source}: {each.key} gives way to {winner.key} at {winner.source}")
            continue
        # RabbitMQ would open a second listener for the older spelling.
        other = by_key.get(each.key.replace("management.listener.", "management.tcp."), each)
        if other.text != each.text:
            errors.append(
                each.error(f"{each.key} differs from {other.key} at {other.source}; keep one")
            )
        yield each


def listed_plugins(locations: Locations) -> tuple[list[str], str] | None:
    """The names and their source, or None if there is no list."""
    if value := locations.variables.get("RABBITMQ_ENABLED_PLUGINS"):
        return values.names(value), locations.source_of("RABBITMQ_ENABLED_PLUGINS")
    path = locations.plugins_file()
    return (erlang.read_plugins(path), str(path)) if path and is_there(path) else None


def _plugins(names: list[str], source: str, notes: list[str]) -> Iterator[Assignment]:
    yield from (Assignment(f"plugins.{name}", "true", source) for name in names)
    enabled = with_dependencies(names)
    needed = sorted(enabled.intersection(PROTOCOL_PLUGINS).difference(names))
    yield from (Assignment(f"plugins.{name}", "true", source) for name in needed)
    for name in PROTOCOLS:
        if f"rabbitmq_{name}" not in enabled:
            yield Assignment(f"{name}.listeners{CLEAR}", "", source)
        if f"rabbitmq_web_{name}" not in enabled:
            yield Assignment(f"web_{name}{CLEAR}", "", source)
    if MANAGEMENT not in enabled:
        notes.append(f"{source}: {MANAGEMENT} is not listed, which turns the HTTP API off")
        yield Assignment("management.ssl" + CLEAR, "", source)
        yield Assignment("management.tcp.listener", "none", source)


def _variable(name: str, value: str, source: str, notes: list[str]) -> Iterator[Assignment]:
    for pattern, instead in _REFUSED.items():
        if re.fullmatch(pattern, name):
            raise ConfigError(f"{name} is not supported; {instead}")
    if name in _KEYS:
        if (name, value) != ("RABBITMQ_NODE_IP_ADDRESS", "auto"):  # RabbitMQ's word for not set.
            yield Assignment(_KEYS[name], value, source)
    elif name == "RABBITMQ_LOGS":
        yield Assignment("log.file", "false" if value.startswith("-") else value, source)
        if value.startswith("-"):
            yield Assignment("log.console", "true", source)
    elif name == "RABBITMQ_LOG":
        for part in values.names(value):
            category, _, level = part.rpartition("=")
            if level == "+json":
                yield Assignment("log.console.formatter", "json", source)
            elif not level.startswith(("+", "-")):
                yield Assignment(f"log.{category or 'default'}.level", level, source)
    elif _WITHOUT_EFFECT.fullmatch(name):
        yield Assignment(f"erlang.{name}", "", source)
    # Applications and Kubernetes set many more with these prefixes, for their own use.
    elif name not in _KNOWN and (hint := suggestion(name, _KNOWN, 0.9)):
        notes.append(f"the variable {name} is not read{hint}")
