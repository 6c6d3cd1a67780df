"""The one list of a broker's connections, in every protocol, and what is done for them all."""

import logging
import resource
from asyncio import Transport
from collections import Counter
from collections.abc import Callable

from leveret.broker.access.users import User
from leveret.broker.core.clock import SECOND
from leveret.broker.core.pulse import Pulse
from leveret.broker.sessions.output import Flusher
from leveret.broker.sessions.session import Session
from leveret.broker.state.node import Node
from leveret.protocol.errors import AmqpError

# Alarms are checked on every tick, and each connection on one tick in five.
_ROUNDS = 5
# With no more connections than this, and none that needs a heartbeat so soon, idle ticks are rare.
_FEW_SESSIONS = 1000
_SOON = 5 * SECOND
# Left for the log's files, the listeners and HTTP clients.
_SPARE_DESCRIPTORS = 64

log = logging.getLogger("leveret.connection")


class Sessions:
    def __init__(self, node: Node, flusher: Flusher) -> None:
        self.node = node
        self.flusher = flusher
        self.all: dict[Session, None] = {}
        # For tests only: told of an error that closes a channel or, with 0, a connection.
        self.on_error: Callable[[Session, int, AmqpError], None] | None = None
        self.connections_opened = self.connections_closed = 0
        self.channels_opened = self.channels_closed = 0
        self.connections_of = Counter[str]()
        self.channels_of = Counter[str]()
        self.certificate_name: Callable[[Transport], str | None] = lambda transport: None
        self.servers: dict[str, object] = {}  # Of the plugins that the HTTP API asks, by protocol.
        self.on_empty: Callable[[], object] | None = None
        self.suspended = ""  # Why clients are turned away, if they are.
        self._refused_at = 0
        self.by_listener: Counter[str] = Counter()
        self._unvisited: list[Session] = []
        self._ticks = 0
        self.pulse = Pulse(node.turns, self._tick)
        node.alarms.on_change.append(self._alarms_changed)
        node.registry.on_revoked.append(self._check_rights)
        node.alarms.check()

    @property
    def is_full(self) -> bool:
        return 0 < self.max_connections <= len(self.all)

    @property
    def max_connections(self) -> int:
        """Read each time, since `prlimit` can change it while we run."""
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        room = descriptors - min(_SPARE_DESCRIPTORS, descriptors // 2)
        wanted = self.node.settings.connection_max
        return room if wanted is None or 0 < room < wanted else wanted

    def add(self, session: Session) -> None:
        self.all[session] = None
        self.by_listener[session.wire.listener] += 1
        if self.node.context.stopping:
            session.drop("the broker is restarting")
        elif self.suspended:
            session.drop(self.suspended)
        elif limit := self._limit_passed(session.wire.listener):
            session.wire.deaf = True
            session.wire.transport.abort()
            if self.node.clock.real - self._refused_at > SECOND:
                self._refused_at = self.node.clock.real
                log.warning("refusing connections: %s", limit)

    def _limit_passed(self, kind: str) -> str:
        settings = self.node.settings
        if 0 < (most := self.max_connections) < len(self.all):
            if most == settings.connection_max:
                return f"connection_max allows {most}"
            return f"the limit on open files allows {most}; raise 'ulimit -n'"
        plugin = settings.plugin_listeners.get(kind)
        if plugin and plugin.max_connections and plugin.max_connections < self.by_listener[kind]:
            return f"{kind}.max_connections allows {plugin.max_connections}"
        return ""

    def remove(self, session: Session) -> None:
        if session in self.all:
            del self.all[session]
            self.by_listener[session.wire.listener] -= 1
        if not self.all and self.on_empty:
            self.on_empty()

    def note_error(self, session: Session, channel: int, error: AmqpError) -> None:
        if self.on_error is not None:
            self.on_error(session, channel, error)

    def _alarms_changed(self) -> None:
        for session in self.all:
            session.follow_alarms()

    def _check_rights(self, user: str | None) -> None:
        for session in list(self.all):
            account = session.principal and session.principal.account()
            if user is None or (type(account) is User and account.name == user):
                session.check_rights()

    def _tick(self, is_idle: bool) -> bool:
        """Returns whether the next tick can wait."""
        node = self.node
        node.alarms.check()
        share = self._ticks % _ROUNDS
        self._ticks += 1
        if not share:
            number = self._ticks // _ROUNDS
            self._unvisited = [each for each in self.all if not number % each.rounds_per_tick]
        may_rest = is_idle and self._may_rest()
        for session in list(self.all) if may_rest else self._unvisited[share::_ROUNDS]:
            if session in self.all:
                session.tick(node.clock.steady)
        return may_rest

    def _may_rest(self) -> bool:
        if self.node.alarms.raised or self.node.store.is_writing() or len(self.all) > _FEW_SESSIONS:
            return False
        return not any(0 < limit < _SOON for each in self.all for limit in each.heartbeat_limits())

    def close_all(self, error: AmqpError) -> None:
        with self.node.turns:
            for session in list(self.all):
                session.close(error)

    def drop_all(self, why: str) -> None:
        with self.node.turns:
            for session in list(self.all):
                session.drop(why)

    def release(self) -> None:
        self.pulse.stop()
