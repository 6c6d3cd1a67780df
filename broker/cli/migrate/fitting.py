"""Which of the source's objects the target can take, found out without changing the target."""

import asyncio
from abc import abstractmethod
from collections.abc import Iterator

from leveret.broker.cli.migrate.brokers import Broker
from leveret.broker.cli.migrate.queues import Object
from leveret.broker.core.clock import Clock
from leveret.broker.core.settings import Settings
from leveret.broker.definitions.document import Item
from leveret.broker.definitions.sections import Sections
from leveret.broker.state.node import Node
from leveret.broker.state.upstreams import POLICY_KEYS
from leveret.protocol.errors import AmqpError
from leveret.storage.memory_disk import MemoryDisk

_DEDUPLICATION = "x-message-deduplication"
# RabbitMQ 4.2 can run these without the plugin that they were split from.
_FEDERATION_PARTS = ("rabbitmq_exchange_federation", "rabbitmq_queue_federation")


def named(section: str, item: Object) -> str:
    """As a report calls it."""
    where = f" in vhost '{item['vhost']}'" if "vhost" in item else ""
    if section == "bindings":
        to = f"{item['destination_type']} '{item['destination']}'"
        return f"the binding of {to} to exchange '{item['source']}'{where}"
    if section.endswith("permissions"):
        return f"the {section.replace('_', ' ')} of user '{item['user']}'{where}"
    noun = {"policies": "policy", "parameters": item.get("component")}.get(section, section[:-1])
    return f"{str(noun).replace('_', ' ')} '{item['name']}'{where}"


class Fitting:
    """Objects must be tried in the order of their sections."""

    @abstractmethod
    def try_out(self, section: str, item: Object) -> tuple[bool, list[str]]:
        """Whether it is taken, and what is to be said about it."""

    def close(self) -> None:
        pass


class LeveretFitting(Fitting):
    """Imports each into a broker in memory."""

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self._node = Node(Settings(), loop, Clock(), MemoryDisk(), 1 << 40, lambda _: None)
        self._node.registry.rehearsed = []
        self._sections = Sections(self._node, None, from_rabbitmq=True)

    def try_out(self, section: str, item: Object) -> tuple[bool, list[str]]:
        self._sections.notes.clear()
        if vhost := self._node.vhosts.get(item.get("vhost", "")):
            vhost.limits = {}  # An import allows the queues that come with their limit.
        try:
            taken = self._sections.take(section, Item(item, named(section, item)))
        except AmqpError as error:
            return False, [error.reason]
        return taken, [
            note.removeprefix("left out " * (not taken)) for note in self._sections.notes
        ]

    def close(self) -> None:
        self._node.release()


class RabbitFitting(Fitting):
    """Goes by its plugins. Whatever else it refuses is named as the definitions are copied."""

    def __init__(self, target: Broker, nodes: list[Object]) -> None:
        self._types = {each["name"] for each in target.overview.get("exchange_types", [])}
        self._has_mirrors = str(target.overview.get("rabbitmq_version")).startswith("3.")
        self._plugins = {each["name"] for node in nodes for each in node.get("applications", [])}
        if not self._plugins.isdisjoint(_FEDERATION_PARTS):
            self._plugins.add("rabbitmq_federation")

    def _lacks(self, plugin: str) -> Iterator[str]:
        # A node that has only just started lists nothing.
        if self._plugins and plugin not in self._plugins:
            yield f"the target lacks the plugin {plugin}"

    def _obstacles(self, section: str, item: Object) -> Iterator[str]:
        keys, component = item.get("definition") or {}, item.get("component", "")
        if section == "exchanges" and item["type"] not in self._types:
            yield f"the target lacks the type {item['type']}"
        if component == "shovel":
            yield from self._lacks("rabbitmq_shovel")
        if component.startswith("federation") or any(key in POLICY_KEYS for key in keys):
            yield from self._lacks("rabbitmq_federation")
        if _DEDUPLICATION in keys:
            yield from self._lacks("rabbitmq_message_deduplication")
        if not self._has_mirrors and any(key.startswith("ha-") for key in keys):
            yield "the target has no mirrored queues"

    def try_out(self, section: str, item: Object) -> tuple[bool, list[str]]:
        name = named(section, item)
        if obstacle := next(self._obstacles(section, item), None):
            return False, [f"{name}: {obstacle}"]
        if _DEDUPLICATION in (item.get("arguments") or {}):
            lack = self._lacks("rabbitmq_message_deduplication")
            return True, [f"{name} will not deduplicate: {why}" for why in lack]
        if section == "parameters" and "user" in item:
            return True, [f"{name} will not be held to the rights of user '{item['user']}'"]
        return True, []


async def fitting_for(target: Broker) -> Fitting:
    if target.is_leveret:
        return LeveretFitting()
    return RabbitFitting(target, await target.ask("GET", "nodes"))
