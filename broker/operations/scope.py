"""What the operations within a virtual host share: who acts, their rights, and the audit lines."""

from functools import partial

from leveret.broker.access.principal import Principal, Right, passes
from leveret.broker.core.party import Party
from leveret.broker.operations.audit import BROKER, Actor
from leveret.broker.queues.queue import Queue
from leveret.broker.routing.exchange import Exchange
from leveret.broker.routing.resources import Resource
from leveret.broker.state.node import Node
from leveret.broker.state.records import Key
from leveret.broker.state.vhost import VirtualHost, kind_of
from leveret.protocol.errors import (
    not_found,
)
from leveret.protocol.tables import Table, table_to_python


def arguments_text(arguments: Table) -> str:
    return f", arguments {table_to_python(arguments)}" if arguments else ""


class Scope:
    """One principal's view of one virtual host.

    `connection` is whatever owns this caller's exclusive queues. Success may be reported only once
    `batch` is durable.
    """

    __slots__ = (
        "_registry",
        "_unused_name",
        "_who",
        "actor",
        "batch",
        "connection",
        "events",
        "principal",
        "vhost",
    )

    def __init__(
        self,
        node: Node,
        vhost: str,
        principal: Principal,
        connection: object = None,
        actor: Actor = BROKER,
    ) -> None:
        if vhost not in node.vhosts:
            raise not_found(f"no vhost '{vhost}'")
        self.vhost: VirtualHost = node.vhosts[vhost]
        self.principal = principal
        self.actor = actor
        self._who = principal.name or actor.user
        self.batch = 0
        self.events = node.registry.events
        self._registry = node.registry
        self.connection = connection
        self._unused_name = ""

    def subject(self, kind: str, name: str) -> str:
        return f"{kind} '{name}' in vhost '{self.vhost.name}'"

    def party(self, channel: int) -> Party:
        user = self.principal
        return Party(user.name, self.actor.connection, channel, user.owner_key())

    def did(self, verb: str, target: Resource, details: str = "", routine: bool = False) -> None:
        """Log an action. Whatever a connection does to its own exclusive queue is routine."""
        routine = routine or (isinstance(target, Queue) and target.exclusive_to is not None)
        if not routine or self.actor.tells_routine():
            subject = f"{kind_of(target)} {target.name!r} in vhost {self.vhost.name!r}"
            self.actor.did(f"{verb} {subject}{details}", routine)

    def check(self, right: Right, kind: str, name: str) -> None:
        self.principal.check(right, self.vhost.name, kind, name)

    def check_topic(self, right: Right, exchange: Exchange, key: str) -> None:
        if exchange.routes_as == "topic":
            self.principal.check_topic(right, self.vhost.name, exchange.name, key)

    def may_use_topics(self, right: Right, exchange: str, keys: list[str]) -> bool:
        """An exchange that is gone may have been a topic exchange."""
        named = self.vhost.exchanges.get(exchange)
        if named is not None and named.routes_as != "topic":
            return True
        check = partial(self.principal.check_topic, right, self.vhost.name, exchange)
        return all(passes(partial(check, key)) for key in keys)

    def _depends_on(self, key: Key) -> None:
        if (batch := self._registry.catalog.batch_of(key)) > self.batch:
            self.batch = batch
