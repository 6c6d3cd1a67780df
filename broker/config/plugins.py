"""The plugins whose features are built in, and what listing them in `enabled_plugins` does."""

from collections.abc import Iterable
from typing import NamedTuple

from leveret.broker.core.settings import WebSockets


class Protocol(NamedTuple):
    port: int
    web_port: int
    web_tls_port: int
    subprotocols: tuple[str, ...]
    sends_text: bool = False  # Over a WebSocket, by default.


# The protocols beside AMQP. Each is served by `server.py` in the folder of its name.
PROTOCOLS: dict[str, Protocol] = {
    "mqtt": Protocol(1883, 15675, 15676, ("mqtt", "mqttv3.1")),
    "stomp": Protocol(61613, 15674, 15673, ("v10.stomp", "v11.stomp", "v12.stomp"), True),
}
# Each has two kinds of listener. A kind names its keys, and `rabbitmq_<kind>` is its plugin.
PLUGIN_KINDS = tuple(kind for name in PROTOCOLS for kind in (name, f"web_{name}"))
WEB_AMQP = "web_amqp"  # No plugin, and no port of its own: its WebSockets are at the HTTP API's.
PROTOCOL_PLUGINS = tuple(f"rabbitmq_{kind}" for kind in PLUGIN_KINDS)

MANAGEMENT = "rabbitmq_management"
PROMETHEUS = "rabbitmq_prometheus"
EVENT_EXCHANGE = "rabbitmq_event_exchange"
# Their features are there whatever the list says.
ALWAYS_ON = (
    "rabbitmq_auth_backend_cache",
    "rabbitmq_auth_backend_http",
    "rabbitmq_auth_backend_ldap",
    "rabbitmq_auth_backend_oauth2",
    "rabbitmq_auth_mechanism_ssl",
    "rabbitmq_consistent_hash_exchange",
    "rabbitmq_delayed_message_exchange",
    "rabbitmq_exchange_federation",
    "rabbitmq_federation",
    "rabbitmq_federation_common",
    "rabbitmq_message_deduplication",
    "rabbitmq_queue_federation",
    "rabbitmq_random_exchange",
    "rabbitmq_recent_history_exchange",
    "rabbitmq_shovel",
)
_HTTP_PARTS = ("rabbitmq_management_agent", "rabbitmq_web_dispatch")
# Listing one of these only brings in the plugin whose port it adds to.
_ADDITIONS = {
    "rabbitmq_federation_management": MANAGEMENT,
    "rabbitmq_federation_prometheus": PROMETHEUS,
    "rabbitmq_shovel_management": MANAGEMENT,
    "rabbitmq_shovel_prometheus": PROMETHEUS,
}
WITH_PORTS = frozenset((MANAGEMENT, PROMETHEUS, *PROTOCOL_PLUGINS))
BUILT_IN_PLUGINS = tuple(
    sorted((*WITH_PORTS, EVENT_EXCHANGE, *ALWAYS_ON, *_HTTP_PARTS, *_ADDITIONS))
)

_NEEDS = {
    MANAGEMENT: _HTTP_PARTS,
    PROMETHEUS: _HTTP_PARTS,
    **{addition: (plugin, *_HTTP_PARTS) for addition, plugin in _ADDITIONS.items()},
    **{f"rabbitmq_web_{name}": (f"rabbitmq_{name}",) for name in PROTOCOLS},
    **{
        f"rabbitmq_web_{name}_examples": (f"rabbitmq_web_{name}", f"rabbitmq_{name}")
        for name in PROTOCOLS
    },
    "rabbitmq_top": (MANAGEMENT, *_HTTP_PARTS),
    "rabbitmq_management_visualiser": (MANAGEMENT, *_HTTP_PARTS),
}

# What the HTTP API calls each kind of listener, without TLS and with it.
LISTENER_NAMES = {
    "amqp": ("amqp", "amqp/ssl"),
    "management": ("http", "https"),
    "metrics": ("http/prometheus", "https/prometheus"),
    **{name: (name, f"{name}/ssl") for name in PROTOCOLS},
    **{f"web_{name}": (f"http/web-{name}", f"https/web-{name}") for name in PROTOCOLS},
}
# Other names that a health check takes for those.
LISTENER_ALIASES = {
    **dict.fromkeys(("amqp091", "amqp0.9.1", "amqp0-9-1", "amqp0_9_1"), "amqp"),
    **dict.fromkeys(("management", "management_ui", "ui", "http_api"), "http"),
    "prometheus": "http/prometheus",
    **{
        name + end: f"{name}/ssl"
        for name in ("amqp", *PROTOCOLS)
        for end in ("s", "+ssl", "+tls", "/tls")
    },
    **{f"web{mark}{name}": f"http/web-{name}" for name in PROTOCOLS for mark in "-_"},
    **{
        f"web{mark}{name}{end}": f"https/web-{name}"
        for name in PROTOCOLS
        for mark in "-_"
        for end in ("+ssl", "+tls", "/ssl", "/tls")
    },
}
PLUGIN_OF_KIND = {
    "management": MANAGEMENT,
    "metrics": PROMETHEUS,
    **dict(zip(PLUGIN_KINDS, PROTOCOL_PLUGINS, strict=True)),
}


def usual_websockets(kind: str) -> WebSockets | None:
    """None for a kind of listener that has none."""
    if kind == WEB_AMQP:
        return WebSockets(kind, ("amqp",), path=None)
    if not kind.startswith("web_"):
        return None
    protocol = PROTOCOLS[kind.removeprefix("web_")]
    return WebSockets(kind, protocol.subprotocols, sends_text=protocol.sends_text)


def with_dependencies(plugins: Iterable[str]) -> set[str]:
    return {each for plugin in plugins for each in (plugin, *_NEEDS.get(plugin, ()))}
