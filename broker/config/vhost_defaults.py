"""Gathers the keys under `default_users`, `default_policies` and `default_limits`."""

from collections.abc import Iterator, Mapping
from typing import Any

from leveret.broker.config.assignments import ConfigError, Value
from leveret.broker.core.settings import DefaultLimits, DefaultPolicy, DefaultUser, Settings

_ALL = ".*"


def add_vhost_defaults(settings: Settings, values: Mapping[str, Value]) -> None:
    for name, given, _ in _entries(values, "default_users"):
        settings.default_users.append(
            DefaultUser(
                given.get("vhost-pattern", _ALL),
                name,
                given.get("tags", []),
                (given.get("configure", _ALL), given.get("write", _ALL), given.get("read", _ALL)),
                given.get("password", ""),
            )
        )
    for _, given, _ in _entries(values, "default_limits.vhosts"):
        settings.default_limits.append(DefaultLimits(given.pop("pattern", _ALL), given))
    for name, given, source in _entries(values, "default_policies.operator"):
        vhosts, queues = given.pop("vhost-pattern", _ALL), given.pop("queue-pattern", _ALL)
        apply_to = given.pop("apply-to", "all")
        if not given:
            raise ConfigError(f"{source}: the default policy '{name}' sets no limit")
        settings.default_policies.append(DefaultPolicy(vhosts, name, queues, apply_to, given))


def _entries(values: Mapping[str, Value], group: str) -> Iterator[tuple[str, dict[str, Any], str]]:
    """In the order of their names: each name, its settings as policies spell them, and a source."""
    found: dict[str, dict[str, Value]] = {}
    for key, given in values.items():
        if key.startswith(f"{group}."):
            name, _, setting = key.removeprefix(f"{group}.").rpartition(".")
            name = name.removesuffix(".classic_queues").replace("\\.", ".")
            found.setdefault(name, {})[setting.replace("_", "-")] = given
    for name, settings in sorted(found.items()):
        source = next(iter(settings.values())).source
        yield name, {setting: given.value for setting, given in settings.items()}, source
