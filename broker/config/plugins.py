"""The plugins whose features are built in, and what listing them in `enabled_plugins` does."""

from collections.abc import Iterable

MANAGEMENT = "rabbitmq_management"
PROMETHEUS = "rabbitmq_prometheus"
EVENT_EXCHANGE = "rabbitmq_event_exchange"
# Their features are there whatever the list says.
ALWAYS_ON = (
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
BUILT_IN_PLUGINS = tuple(
    sorted((MANAGEMENT, PROMETHEUS, EVENT_EXCHANGE, *ALWAYS_ON, *_HTTP_PARTS, *_ADDITIONS))
)

_NEEDS = {
    MANAGEMENT: _HTTP_PARTS,
    PROMETHEUS: _HTTP_PARTS,
    **{addition: (plugin, *_HTTP_PARTS) for addition, plugin in _ADDITIONS.items()},
    "rabbitmq_top": (MANAGEMENT, *_HTTP_PARTS),
    "rabbitmq_management_visualiser": (MANAGEMENT, *_HTTP_PARTS),
}


def with_dependencies(plugins: Iterable[str]) -> set[str]:
    return {each for plugin in plugins for each in (plugin, *_NEEDS.get(plugin, ()))}
