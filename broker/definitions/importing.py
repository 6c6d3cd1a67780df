"""Merges a document into a node, whole or not at all.

A rehearsal turns it into the catalog's records, or refuses it. Defining those cannot fail. A
running broker stages them first, so that it can take many turns and still survive a crash.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from leveret.broker.access.passwords import algorithm_in_export
from leveret.broker.access.principal import OPERATOR, Principal
from leveret.broker.core.coroutines import in_steps
from leveret.broker.core.pacing import Pace
from leveret.broker.definitions.document import SECTIONS, Item, items_of
from leveret.broker.definitions.rehearsal import Rehearsal
from leveret.broker.lanes.numbers import STAGED_DEFINITIONS
from leveret.broker.lanes.staging import Staging
from leveret.broker.operations.administration import Administration
from leveret.broker.state.node import Node
from leveret.broker.state.records import (
    Definition,
    ExchangeRecord,
    PermissionRecord,
    QueueRecord,
    VhostRecord,
    encode,
)
from leveret.protocol.errors import access_refused, precondition_failed

_OUTSIDE_VHOSTS = ("users", "vhosts", "permissions", "topic_permissions", "global_parameters")


class Imported(NamedTuple):
    counts: dict[str, int]  # By section, of the objects that the broker now has as they were given.
    notes: list[str]  # On what was left out or has no effect.


class Import:
    """With `vhost`, all goes into that one. Each of the ways to run it may raise AmqpError.

    `user` must be an administrator, and gets every right on the virtual hosts that are new.
    """

    def __init__(
        self, node: Node, document: Any, vhost: str | None = None, user: Principal = OPERATOR
    ) -> None:
        if not user.is_administrator():
            raise access_refused("only an administrator may import definitions")
        if not isinstance(document, dict):
            raise precondition_failed("definitions must be a JSON object")
        if document.keys().isdisjoint(SECTIONS):
            raise precondition_failed(
                f"there are no definitions in it: it has none of {', '.join(SECTIONS)}"
            )
        if vhost is not None:
            Administration(node).vhost(vhost)
        self._node = node
        self._document = document
        self._vhost = vhost
        self._user = user
        self._who = user.name
        self._rehearsal = Rehearsal(node, vhost)
        self._notes = [
            f"left out the unknown section '{name}'"
            for name, value in document.items()
            if name not in SECTIONS and isinstance(value, list) and value
        ]

    def at_once(self) -> Imported:
        """In this turn, for a broker that serves nobody else meanwhile."""
        for _ in self._rehearsal.steps(self._items()):
            pass
        for group in self._groups():
            for record in group:
                self._node.registry.merge(record, self._who)
        return self._result()

    async def in_turns(self) -> Imported:
        """Once the rehearsal is over the import goes through, even if this is cancelled."""
        await self._rehearse()
        await in_steps(self._node.turns, self._stage_and_define())
        return self._result()

    async def preview(self) -> tuple[Imported, Iterator[list[Definition]]]:
        """What it would report, and the records that it would define. Nothing changes."""
        await self._rehearse()
        return self._result(), self._groups()

    async def _rehearse(self) -> None:
        with contextlib.closing(self._rehearsal.steps(self._items())) as steps:
            async for _ in Pace(self._node.turns).over(steps):
                pass

    def _result(self) -> Imported:
        return Imported(self._rehearsal.counts, self._notes + self._rehearsal.notes)

    def _items(self) -> Iterator[tuple[str, Item]]:
        document = self._document
        version = document.get("rabbitmq_version", document.get("rabbit_version"))
        implied = algorithm_in_export(version)
        sources: set[str] = set()
        for section in SECTIONS:
            for item in items_of(document, section):
                if self._vhost is not None and section in _OUTSIDE_VHOSTS:
                    why = "which an import into one vhost does not take"
                    self._notes.append(f"left out '{section}', {why}")
                    break
                if self._vhost is not None and "vhost" in item.fields:
                    self._check_source(item, sources)
                if section == "users" and implied:
                    item.fields.setdefault("hashing_algorithm", implied)
                yield section, item

    def _check_source(self, item: Item, sources: set[str]) -> None:
        """One vhost's objects may go into another, but a whole broker's must not be mixed."""
        with item.blamed():
            source = item.text("vhost")
            sources.add(source)
            if len(sources) > 1 or (source != self._vhost and self._document.get("vhosts")):
                raise precondition_failed(
                    f"it belongs to vhost '{source}'. These are the definitions of a whole broker: "
                    "import them without naming a vhost, or export the one vhost that you want"
                )

    def _groups(self) -> Iterator[list[Definition]]:
        """The records, in the groups that must be defined in one step."""
        user = self._user
        for record in self._rehearsal.records:
            group = [record]
            if (
                isinstance(record, VhostRecord)
                and record.name not in self._node.vhosts
                and Administration(self._node).has_user(user)
            ):
                # The document's own permissions come later, and replace this one.
                group.append(PermissionRecord(record.name, user.name, ".*", ".*", ".*"))
            yield group
        # Last, so that the dead letters of a new limit find their exchange and its bindings. And
        # together, or a policy could cut a queue that the next one was to spare.
        for policies in self._rehearsal.policies.values():
            yield list(policies)
        # A shovel that began sooner would declare its queues without their arguments.
        for link in self._rehearsal.links:
            yield [
                link._replace(user=user.name)
                if user is not OPERATOR and link.user is None
                else link
            ]

    def _stage_and_define(self) -> Iterator[None]:
        context = self._node.context
        staging = Staging(context, context.new_owner(), "")
        staged: list[list[tuple[Definition, int]]] = []
        for group in self._groups():
            staged.append([(record, _stage(staging, record)) for record in group])
            yield None
        staging.commit()
        staged.reverse()
        self._rehearsal.records.clear()
        while staged:
            for record, position in staged.pop():
                self._node.registry.merge(record, self._who)
                if position:
                    staging.settle(position)
            yield None
        staging.end()


def _stage(staging: Staging, record: Definition) -> int:
    """Returns the staged record's position, or 0 for what a restart would drop anyway."""
    if isinstance(record, QueueRecord | ExchangeRecord) and not record.durable:
        return 0
    return staging.add_record(STAGED_DEFINITIONS, encode(record), b"")
