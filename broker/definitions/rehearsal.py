"""Tries a document out on a scratch node, to learn what it defines and whether it is valid.

The scratch node borrows from the real one only what the next object refers to, and is emptied now
and then, so it stays small whatever the sizes of the document and of the broker.
"""

import contextlib
import copy
from collections.abc import Generator

from leveret.broker.access.makers import maker_of
from leveret.broker.access.principal import OPERATOR, Principal
from leveret.broker.core.pacing import Pace
from leveret.broker.definitions.differences import changes_between
from leveret.broker.definitions.document import Document, Item
from leveret.broker.definitions.holdings import user_record
from leveret.broker.definitions.sections import Sections
from leveret.broker.operations.administration import Administration
from leveret.broker.operations.names import one_line
from leveret.broker.state.node import Node
from leveret.broker.state.records import (
    Definition,
    ExchangeRecord,
    ParameterRecord,
    PermissionRecord,
    PolicyRecord,
    QueueRecord,
    UserRecord,
    VhostRecord,
)
from leveret.broker.state.vhost import VirtualHost
from leveret.protocol.errors import access_refused, precondition_failed

_ITEMS_BETWEEN_CLEARINGS = 50


class Rehearsal:
    """Afterwards `records` has the definitions in order, but for `policies` and `links`.

    `user` must be an administrator. An import leaves what exists, so it gets no record of that.
    `afresh` gives a record for each object of the document, as if the broker had none of them.
    """

    def __init__(
        self, node: Node, content: object, vhost: str | None, user: Principal, afresh: bool = False
    ) -> None:
        if not user.is_administrator():
            raise access_refused("only an administrator may import definitions")
        self.document = Document(content, vhost)
        if vhost is not None:
            Administration(node).vhost(vhost)
        self.records: list[Definition] = []
        self.policies: dict[str, list[PolicyRecord]] = {}  # By vhost.
        self.links: list[ParameterRecord] = []
        self.counts: dict[str, int] = {}  # By section, of the objects that are taken.
        self.notes: dict[str, bool] = {}  # With whether each tells of something left out.
        self.limited: set[str] = set()  # The vhosts whose limits the document sets.
        self.left_out: set[tuple[str, str, str]] = set()  # Virtual host, kind and name.
        self._user = user
        self._afresh = afresh
        self._node = node
        self._vhost = vhost
        self._queues: dict[str, dict[str, QueueRecord]] = {}  # The new ones, by vhost and name.
        self._exchanges: dict[tuple[str, str], ExchangeRecord] = {}
        self._used: set[VirtualHost] = set()

    async def run(self) -> None:
        with contextlib.closing(self.steps()) as steps:
            async for _ in Pace(self._node.turns).over(steps):
                pass

    def steps(self) -> Generator[None, None, None]:
        """One for each item. Raises AmqpError."""
        self._scratch = scratch = self._node.scratch()
        try:
            sections = Sections(scratch, self._vhost, self.document.is_rabbitmqs)
            for number, (section, item) in enumerate(self.document.items()):
                if not number % _ITEMS_BETWEEN_CLEARINGS:
                    self._clear()
                self._lend(section, item)
                defined: list[Definition] = []
                scratch.registry.rehearsed = defined
                is_taken = sections.take(section, item)
                for record in defined:
                    if isinstance(record, UserRecord) and self._changes_protected(record):
                        is_taken = False
                        self.notes[f"cannot change protected user '{record.name}'"] = True
                    else:
                        self._keep(record, item)
                if is_taken and (section != "vhosts" or self._vhost is None):
                    self.counts[section] = self.counts.get(section, 0) + 1
                yield None
            self.notes |= dict.fromkeys(self.document.omissions, True) | sections.notes
            self.left_out = sections.left_out
            for name, added in () if self._afresh else self._queues.items():
                self.check_queue_limit(name, len(added))
        finally:
            self._clear()
            scratch.release()

    def _clear(self) -> None:
        while self._used:
            vhost = self._used.pop()
            vhost.clear()
            vhost.policies.clear()

    def _changes_protected(self, record: UserRecord) -> bool:
        if not Administration(self._node).is_protected(record.name, self._user):
            return False
        return bool(changes_between(user_record(self._node.users[record.name]), record))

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
            item.fields.get("limits") or item.fields.get("component") == "vhost-limits"
        ):
            self.limited.add(record.name)
        self.records.append(record)

    def check_queue_limit(self, name: str, added: int, prune: bool = False) -> None:
        """A limit that comes with the queues allows them, or some exports would not import."""
        vhost = self._node.vhosts.get(name)
        default = Administration(self._node).blank_vhost(name).limits
        limits, present = (default, 0) if vhost is None else (vhost.limits, len(vhost.queues))
        # Pruning removes the limits that the file lacks, but for the default ones.
        if name in self.limited or (prune and limits != default):
            return
        if 0 <= (limit := limits.get("max-queues", -1)) < present + added:
            raise precondition_failed(
                f"{added} more queues would pass the queue limit ({limit}) of vhost '{name}'"
            )

    def grants_with(self, record: Definition) -> list[PermissionRecord]:
        """The user gets every right on a virtual host that is new."""
        if not isinstance(record, VhostRecord) or record.name in self._node.vhosts:
            return []
        grant = PermissionRecord(record.name, self._user.name, ".*", ".*", ".*")
        return [grant] if Administration(self._node).has_user(self._user) else []

    def with_maker(self, link: ParameterRecord) -> ParameterRecord:
        """A link that names no user has the rights of the one who brings it."""
        is_own = link.user is None and self._user is not OPERATOR
        return link._replace(user=maker_of(self._user)) if is_own else link

    def _lend(self, section: str, item: Item) -> None:
        texts = {key: text for key, text in item.fields.items() if isinstance(text, str)}
        self._lend_user(texts.get("name" if section == "users" else "user", ""))
        if section == "vhosts":
            # Or a new vhost would give a default user its first password again.
            for default in self._node.settings.default_users:
                self._lend_user(default.name)
        name = self._vhost or texts.get("name" if section == "vhosts" else "vhost", "")
        real = self._node.vhosts.get(name)
        if real is not None and name not in self._scratch.vhosts:
            self._scratch.registry.apply(real.record())
        vhost = self._scratch.vhosts.get(name)
        if vhost is None:
            return
        self._used.add(vhost)
        link = texts.get("component", ""), texts.get("name", "")
        if real is not None and link in real.parameters:
            vhost.parameters[link] = real.parameters[link]  # For a shovel's place in a stream.
        if section in ("queues", "exchanges", "bindings"):
            if self._afresh and section != "bindings":
                real = None
            vhost.limits = {}  # The queues are counted at the end.
            for field in texts.keys() & ("name", "source", "destination"):
                self._lend_queue(vhost, real, one_line(texts[field]))
                self._lend_exchange(vhost, real, one_line(texts[field]))

    def _lend_user(self, name: str) -> None:
        if name in self._node.users and name not in self._scratch.users:
            self._scratch.users[name] = lent = copy.deepcopy(self._node.users[name])
            if self._afresh:
                lent.permissions.clear()
                lent.topic_permissions.clear()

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
