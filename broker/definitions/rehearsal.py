"""Tries a document out on a scratch node, to learn what it defines and whether it is valid.

The scratch node borrows from the real one only what the next object refers to, and is emptied now
and then, so it stays small whatever the sizes of the document and of the broker.
"""

import copy
from collections.abc import Generator, Iterator

from leveret.broker.definitions.document import Item
from leveret.broker.definitions.sections import Sections
from leveret.broker.operations.operations import one_line
from leveret.broker.state.node import Node
from leveret.broker.state.records import (
    Definition,
    ExchangeRecord,
    ParameterRecord,
    PolicyRecord,
    QueueRecord,
    VhostRecord,
)
from leveret.broker.state.vhost import VirtualHost
from leveret.protocol.errors import precondition_failed

_ITEMS_BETWEEN_CLEARINGS = 50


class Rehearsal:
    """Afterwards `records` has the definitions in order, but for `policies` and `links`."""

    def __init__(self, node: Node, vhost: str | None) -> None:
        self.records: list[Definition] = []
        self.policies: dict[str, list[PolicyRecord]] = {}  # By vhost.
        self.links: list[ParameterRecord] = []
        self.counts: dict[str, int] = {}  # By section, of the objects that are taken.
        self.notes: list[str] = []
        self._node = node
        self._vhost = vhost
        self._queues: dict[str, dict[str, QueueRecord]] = {}  # The new ones, by vhost and name.
        self._exchanges: dict[tuple[str, str], ExchangeRecord] = {}
        self._limited: set[str] = set()  # The vhosts whose limits the document sets.
        self._used: set[VirtualHost] = set()

    def steps(self, items: Iterator[tuple[str, Item]]) -> Generator[None, None, None]:
        """One for each item. Raises AmqpError."""
        self._scratch = scratch = self._node.scratch()
        try:
            sections = Sections(scratch, self._vhost)
            for number, (section, item) in enumerate(items):
                if not number % _ITEMS_BETWEEN_CLEARINGS:
                    self._clear()
                self._lend(section, item)
                defined: list[Definition] = []
                scratch.registry.rehearsed = defined
                if sections.take(section, item):
                    self.counts[section] = self.counts.get(section, 0) + 1
                for record in defined:
                    self._keep(record, item)
                yield None
            self.notes = list(sections.notes)
            self._check_queue_limits()
        finally:
            self._clear()
            scratch.release()

    def _clear(self) -> None:
        while self._used:
            vhost = self._used.pop()
            vhost.clear()
            vhost.policies.clear()

    def _keep(self, record: Definition, item: Item) -> None:
        if isinstance(record, PolicyRecord):
            self.policies.setdefault(record.vhost, []).append(record)
            return
        if isinstance(record, ParameterRecord):
            self.links.append(record)
            return
        if isinstance(record, QueueRecord):
            record = record._replace(owner=self._node.context.new_owner())
            self._queues.setdefault(record.vhost, {})[record.name] = record
        elif isinstance(record, ExchangeRecord):
            record = record._replace(owner=self._node.context.new_owner())
            self._exchanges[record.vhost, record.name] = record
        elif isinstance(record, VhostRecord) and (
            item.fields.get("limits") or "value" in item.fields
        ):
            self._limited.add(record.name)
        self.records.append(record)

    def _check_queue_limits(self) -> None:
        """A limit that comes with the queues allows them, or some exports would not import."""
        for name, added in self._queues.items():
            vhost = self._node.vhosts.get(name)
            if vhost is None or name in self._limited:
                continue
            if 0 <= (limit := vhost.limits.get("max-queues", -1)) < len(vhost.queues) + len(added):
                raise precondition_failed(
                    f"{len(added)} more queues would pass the queue limit ({limit}) "
                    f"of vhost '{name}'"
                )

    def _lend(self, section: str, item: Item) -> None:
        texts = {key: text for key, text in item.fields.items() if isinstance(text, str)}
        user = self._node.users.get(texts.get("name" if section == "users" else "user", ""))
        if user is not None and user.name not in self._scratch.users:
            self._scratch.users[user.name] = copy.deepcopy(user)
        name = self._vhost or texts.get("name" if section == "vhosts" else "vhost", "")
        real = self._node.vhosts.get(name)
        if real is not None and name not in self._scratch.vhosts:
            self._scratch.registry.apply(
                VhostRecord(name, real.description, real.tags, real.default_queue_type, real.limits)
            )
        vhost = self._scratch.vhosts.get(name)
        if vhost is None:
            return
        self._used.add(vhost)
        if section in ("queues", "exchanges", "bindings"):
            vhost.limits = {}  # The queues are counted at the end.
            for field in texts.keys() & ("name", "source", "destination"):
                self._lend_queue(vhost, real, one_line(texts[field]))
                self._lend_exchange(vhost, real, one_line(texts[field]))

    def _lend_queue(self, vhost: VirtualHost, real: VirtualHost | None, name: str) -> None:
        record = self._queues.get(vhost.name, {}).get(name)
        if record is None and real is not None and name in real.queues:
            record = real.queue_record(real.queues[name])
        if record is not None and name not in vhost.queues:
            vhost.put_queue(record)

    def _lend_exchange(self, vhost: VirtualHost, real: VirtualHost | None, name: str) -> None:
        record = self._exchanges.get((vhost.name, name))
        if record is None and real is not None and name in real.exchanges:
            record = real.exchange_record(real.exchanges[name])
        if record is not None and name not in vhost.exchanges:
            vhost.add_exchange(record)
