"""All that is defined in a broker. One `apply` brings a definition to life, live or at a start."""

import contextlib
from collections.abc import Callable, Mapping
from typing import TypeVar

from leveret.broker.access.principal import Permission
from leveret.broker.access.users import TopicPermission, User
from leveret.broker.core.context import Context
from leveret.broker.state import records
from leveret.broker.state.catalog import Catalog
from leveret.broker.state.definition_events import events_of
from leveret.broker.state.events import Events
from leveret.broker.state.link_changes import LinkChanges
from leveret.broker.state.policies import Policy
from leveret.broker.state.records import Definition
from leveret.broker.state.vhost import VirtualHost
from leveret.protocol.errors import AmqpError

T = TypeVar("T")


class Dangling(Exception):
    """A definition refers to one that is not there."""


def _defined(among: Mapping[str, T], kind: str, name: str) -> T:
    if name not in among:
        raise Dangling(f"{kind} '{name}'")
    return among[name]


class Registry:
    """Nothing here checks a request; the operations do."""

    def __init__(self, context: Context) -> None:
        self.catalog = Catalog(context)
        self.vhosts: dict[str, VirtualHost] = {}
        self.users: dict[str, User] = {}
        self.global_parameters: dict[str, object] = {}
        self.link_changes = LinkChanges()
        self.events = Events(context)
        # Called when someone may have lost a right, so that open connections can be checked.
        self.on_revoked: list[Callable[[], None]] = []
        # Called when a user's password or tags may have changed.
        self.on_user_changed: list[Callable[[User], None]] = []
        # In a rehearsal this gets what is defined, in place of the catalog.
        self.rehearsed: list[Definition] | None = None
        self._context = context

    def define(self, record: Definition, who: str = "") -> None:
        """`who` is the user whom its events name."""
        news = list(events_of(record, self.vhosts, self.users)) if self.events.are_on else []
        durable = self.apply(record)
        if isinstance(record, records.PolicyRecord):
            self.vhosts[record.vhost].policies_changed_by = who
        for key, facts in news:
            self.events.emit(key, who, facts)
        if self.rehearsed is not None:
            self.rehearsed.append(record)
        elif durable:
            self.catalog.put(record)

    def merge(self, record: Definition, who: str = "") -> None:
        """Define what a rehearsal gave. Whatever others have done since then counts as later."""
        with contextlib.suppress(Dangling, AmqpError):
            if isinstance(record, records.QueueRecord):
                vhost = self._vhost(record.vhost)
                if record.name in vhost.queues:
                    return
                vhost.queues_declared += 1
                vhost.queues_created += 1
            elif isinstance(record, records.ExchangeRecord) and (
                record.name in self._vhost(record.vhost).exchanges
            ):
                return
            elif isinstance(record, records.ParameterRecord):
                old = self._vhost(record.vhost).parameters.get((record.component, record.name))
                # The same file at each start must not begin a shovel's count again.
                if old is not None and old.value == record.value and old.user == record.user:
                    return
            self.define(record, who)

    def apply(self, record: Definition) -> bool:
        """Add or change what it defines. Returns whether the log needs the record."""
        self._context.changed()
        match record:
            case records.QueueRecord():
                return self._vhost(record.vhost).put_queue(record).durable
            case records.ExchangeRecord():
                return self._vhost(record.vhost).add_exchange(record).durable
            case records.BindingRecord():
                vhost = self._vhost(record.vhost)
                source = _defined(vhost.exchanges, "exchange", record.source)
                kind = record.destination_type
                if kind == "queue":
                    return vhost.bind(
                        source, _defined(vhost.queues, kind, record.destination), record
                    )
                return vhost.bind(
                    source, _defined(vhost.exchanges, kind, record.destination), record
                )
            case records.PolicyRecord():
                operator = isinstance(record, records.OperatorPolicyRecord)
                self._vhost(record.vhost).put_policy(Policy(*record[1:]), operator)
            case records.ParameterRecord():
                self._vhost(record.vhost).put_parameter(record)
            case records.VhostRecord():
                if record.name not in self.vhosts:
                    context = Context(self._context.shared, record.name)
                    self.vhosts[record.name] = VirtualHost(
                        record.name, context, self.catalog, self.link_changes, self.events
                    )
                vhost = self.vhosts[record.name]
                vhost.description, vhost.tags, vhost.default_queue_type, vhost.limits = record[1:5]
                if record.tracing is not None:
                    vhost.firehose.switch(record.tracing)
            case records.UserRecord():
                user = self.users.setdefault(record.name, User(*record))
                user.password_hash, user.algorithm, user.tags, user.limits = record[1:]
                for callback in self.on_user_changed:
                    callback(user)
            case records.PermissionRecord():
                name = self._vhost(record.vhost).name
                self._user(record.user).permissions[name] = Permission(*record[2:])
                self.revoked()
            case records.TopicPermissionRecord():
                key = self._vhost(record.vhost).name, record.exchange
                self._user(record.user).topic_permissions[key] = TopicPermission(*record[3:])
                self.revoked()
            case records.GlobalParameterRecord():
                self.global_parameters[record.name] = record.value
        return True

    def _vhost(self, name: str) -> VirtualHost:
        return _defined(self.vhosts, "vhost", name)

    def _user(self, name: str) -> User:
        return _defined(self.users, "user", name)

    def revoked(self) -> None:
        for callback in self.on_revoked:
            callback()
