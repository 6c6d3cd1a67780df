"""All that is defined in a broker. Each change reaches the state, the catalog and the events here.

One `apply` puts a definition into effect, in a running broker and at a start.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

from leveret.broker.access.principal import Permission
from leveret.broker.access.users import TopicPermission, User
from leveret.broker.core.context import Context
from leveret.broker.lanes.dropped import DroppedRoom
from leveret.broker.routing.router import EVENT
from leveret.broker.state import records
from leveret.broker.state.catalog import Catalog
from leveret.broker.state.definition_events import (
    Event,
    events_of,
    events_of_deletion,
    events_of_end,
)
from leveret.broker.state.events import EVENT_EXCHANGE, Events
from leveret.broker.state.link_changes import LinkChanges
from leveret.broker.state.notices import Notices
from leveret.broker.state.policies import Policy
from leveret.broker.state.records import Definition, Key, key_of, policy_key
from leveret.broker.state.vhost import VirtualHost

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
        self.seeded: records.Seeded | None = None
        self.recovered_sessions: list[records.SessionRecord] = []  # Until the HTTP API takes them.
        self.link_changes = LinkChanges()
        self.events = Events(context)
        self.dropped_room = DroppedRoom(context)
        # Called when someone may have lost a right, so that open connections can be checked.
        # They get that built-in user's name, or None if it may be anyone.
        self.on_revoked: list[Callable[[str | None], None]] = []
        # Called when a user's password or tags may have changed.
        self.on_user_changed: list[Callable[[User], None]] = []
        # In a rehearsal this gets what is defined, in place of the catalog.
        self.rehearsed: list[Definition] | None = None
        # Each gets the key of whatever is defined, with its record, or is removed, with None.
        self.observers: list[Callable[[Key, Definition | None], None]] = []
        self.commits_under_way = 0  # Imports and plans that are half carried out.
        self._context = context

    def define(self, record: Definition, who: str = "") -> None:
        """`who` is the user whom its events name."""
        news = list(events_of(record, self.vhosts, self.users)) if self.events.are_on else []
        durable = self.apply(record)
        if isinstance(record, records.PolicyRecord):
            self.vhosts[record.vhost].policies.changed_by = who
        self._emit(news, who)
        for observer in self.observers:
            observer(key_of(record), record)
        if self.rehearsed is not None:
            self.rehearsed.append(record)
        elif durable:
            self.catalog.put(record)

    def apply(self, record: Definition) -> bool:
        """Add or change what it defines. Returns whether the log needs the record."""
        self._context.changed()
        match record:
            case records.QueueRecord():
                return self.vhost(record.vhost).put_queue(record).durable
            case records.ExchangeRecord():
                return self.vhost(record.vhost).put_exchange(record).durable
            case records.BindingRecord():
                vhost = self.vhost(record.vhost)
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
                self.vhost(record.vhost).policies.put(Policy(*record[1:]), operator)
            case records.ParameterRecord():
                self.vhost(record.vhost).put_parameter(record)
            case records.VhostRecord():
                vhost = self.vhosts.get(record.name) or self._add_vhost(record.name)
                vhost.description, vhost.tags, vhost.default_queue_type, vhost.limits = record[1:5]
                vhost.protected = record.protected
                if record.tracing is not None:
                    vhost.firehose.switch(record.tracing)
                return not vhost.is_being_deleted
            case records.UserRecord():
                user = self.users.setdefault(record.name, User(*record))
                user.password_hash, user.algorithm, user.tags, user.limits = record[1:5]
                user.old_password = record.old_password
                for callback in self.on_user_changed:
                    callback(user)
            case records.PermissionRecord():
                name = self.vhost(record.vhost).name
                self._user(record.user).permissions[name] = Permission(*record[2:])
                self._revoked(record.user)
            case records.TopicPermissionRecord():
                key = self.vhost(record.vhost).name, record.exchange
                self._user(record.user).topic_permissions[key] = TopicPermission(*record[3:])
                self._revoked(record.user)
            case records.GlobalParameterRecord():
                self.global_parameters[record.name] = record.value
            case records.SessionRecord():
                self.recovered_sessions.append(record)
            case records.Seeded():
                self.seeded = record
        return True

    def _add_vhost(self, name: str) -> VirtualHost:
        context, settings = Context(self._context.shared, name), self._context.settings
        vhost = VirtualHost(
            name, context, self._ended, self.link_changes, self.events, self.dropped_room
        )
        self.vhosts[name] = vhost
        with_events = settings.event_exchange_vhost or settings.default_vhost
        if settings.event_exchange and name == with_events:
            exchange = vhost.add_built_in(EVENT_EXCHANGE, "topic", True)
            self.events.notices = Notices(context, vhost.router, exchange, EVENT)
        return vhost

    def delete(self, key: Key, who: str = "") -> None:
        """The key must exist. `VirtualHost` deletes queues, exchanges, bindings and links."""
        self._remove(key, who)
        if key[0] in ("user", "permission", "topic_permission"):
            self._revoked(key[1] if key[0] == "user" else key[2])

    def _remove(self, key: Key, who: str) -> None:
        match key:
            case "user", name:
                for vhost in self.vhosts:
                    self._remove_rights(self.users[name], vhost, who)
                del self.users[name]
            case "permission", vhost, user:
                del self.users[user].permissions[vhost]
            case "topic_permission", vhost, user, exchange:
                del self.users[user].topic_permissions[vhost, exchange]
            case "policy" | "operator_policy" as kind, vhost, name:
                self.vhosts[vhost].policies.delete(name, kind == "operator_policy")
                self.vhosts[vhost].policies.changed_by = who
            case "global_parameter", name:
                del self.global_parameters[name]
            case _:
                raise ValueError(f"the registry cannot delete {key}")
        self._forget(key)
        self._emit(events_of_deletion(key), who)

    def _remove_rights(self, user: User, vhost: str, who: str) -> None:
        if vhost in user.permissions:
            self._remove(("permission", vhost, user.name), who)
        for exchange in user.topic_exchanges(vhost):
            self._remove(("topic_permission", vhost, user.name, exchange), who)

    def deleting_vhost(self, vhost: VirtualHost, who: str = "") -> Iterator[None]:
        """Steps for `Steps`. After a crash between them, the next start drops what is left."""
        name, deletion = vhost.name, records.VhostDeletion(vhost.name)
        if not vhost.is_being_deleted:
            vhost.is_being_deleted = True
            self._forget(("vhost", name))
            self.catalog.put(deletion)
        yield from vhost.thin_out()
        if self.vhosts.get(name) is not vhost:  # Another request has finished it meanwhile.
            return
        del self.vhosts[name]
        for user in self.users.values():
            self._remove_rights(user, name, who)
        self._revoked(None)
        vhost.clear()
        vhost.context.timers.stop()
        vhost.context.clock.forget()
        for operator in (False, True):
            for policy in vhost.policies.by_name(operator):
                self.catalog.delete(policy_key(name, policy, operator))
        self.catalog.delete(key_of(deletion))
        self._emit(events_of_deletion(("vhost", name)), who)

    def _ended(self, record: Definition, who: str) -> None:
        self._forget(key_of(record))
        if self.events.are_on:
            self._emit(events_of_end(record), who)

    def _forget(self, key: Key) -> None:
        self.catalog.delete(key)
        for observer in self.observers:
            observer(key, None)

    def _emit(self, events: Iterable[Event], who: str) -> None:
        if self.events.are_on:
            for key, facts in events:
                self.events.emit(key, who, facts)

    def vhost(self, name: str) -> VirtualHost:
        return _defined(self.vhosts, "vhost", name)

    def _user(self, name: str) -> User:
        return _defined(self.users, "user", name)

    def _revoked(self, user: str | None) -> None:
        for callback in self.on_revoked:
            callback(user)
