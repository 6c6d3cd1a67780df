"""A client's connection in any protocol: who it is, its vhost, its channels and its end."""

import enum
import logging
from abc import abstractmethod
from asyncio import Transport
from collections import Counter
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Protocol

from leveret.broker.access.backend import Credentials
from leveret.broker.access.logins import LoginRefused
from leveret.broker.access.principal import Principal, Undecided
from leveret.broker.core.buffers import STALL
from leveret.broker.core.clock import MILLISECOND, SECOND
from leveret.broker.core.settings import Address
from leveret.broker.core.turns import Chore
from leveret.broker.operations.audit import Actor
from leveret.broker.operations.operations import Operations
from leveret.broker.sessions import pauses, rechecks
from leveret.broker.sessions.channel import Channel
from leveret.broker.sessions.deliveries import Subscription
from leveret.broker.sessions.events import channel_event
from leveret.broker.sessions.proof import Proof
from leveret.broker.sessions.statistics import SessionStatistics
from leveret.broker.sessions.wire import Wire
from leveret.broker.state.events import Arguments, Facts
from leveret.broker.state.node import Node
from leveret.broker.state.vhost import VirtualHost
from leveret.protocol.errors import AmqpError, Code, LimitReached, not_allowed, precondition_failed
from leveret.protocol.strings import clip
from leveret.protocol.tables import Table, as_text
from leveret.storage.records import NEVER

if TYPE_CHECKING:
    from ssl import SSLObject

# How long a peer has to answer our close, or to read what we sent last.
CLOSE_SECONDS = 5
_NO_PROPERTIES: Table = {}

log = logging.getLogger("leveret.connection")


class State(enum.Enum):
    STARTING = "starting"
    RUNNING = "running"
    CLOSING = "closing"  # We have told the client why, and wait for its answer.
    CLOSED = "closed"


def forced(reason: str) -> AmqpError:
    return AmqpError(Code.CONNECTION_FORCED, reason)


def _count_down(counts: Counter[str], name: str, by: int = 1) -> None:
    counts[name] -= by
    if not counts[name]:
        del counts[name]


def _address(name: object) -> Address:
    return Address(name[0], name[1]) if isinstance(name, tuple) else Address("unknown", 0)


@lru_cache(maxsize=64)
def _shared(address: Address) -> Address:
    """One copy for all the clients of a listener."""
    return address


class Host(Protocol):
    """What a session needs of the list that it is in."""

    node: Node
    certificate_name: Callable[[Transport], str | None]
    connections_opened: int
    connections_closed: int
    channels_opened: int
    channels_closed: int
    # What is open, by the name of its user.
    connections_of: Counter[str]
    channels_of: Counter[str]

    def add(self, session: "Session") -> None: ...
    def remove(self, session: "Session") -> None: ...
    def note_error(self, session: "Session", channel: int, error: AmqpError) -> None: ...


class Session:
    """A protocol's handshake fills in what was agreed, and calls `log_in` and then `open`."""

    # As the HTTP API and the events name it.
    protocol: str
    protocol_term: str
    # What each of its channels counts for against its user's limit. MQTT's clients know of none.
    channel_weight = 1
    rounds_per_tick = 1  # More makes its timeouts coarser, and an idle crowd cheaper.
    _review_at = NEVER  # When its login back end is next asked whether its rights still hold.

    def __init__(self, wire: Wire, host: Host) -> None:
        self.wire = wire
        self.host = host
        self.node = node = host.node
        self.peer = _address(wire.transport.get_extra_info("peername"))
        self.local = _shared(_address(wire.transport.get_extra_info("sockname")))
        if wire.origin is not None:
            self.peer, self.local, _ = wire.origin
        self.name = f"{self.peer} -> {self.local}"
        self.state = State.STARTING
        self.connected_at = node.clock.real
        self.greeted = False  # The client has shown that it speaks the protocol.
        self.client_properties = _NO_PROPERTIES
        self.mechanism = ""
        self.channel_max = 0
        self.frame_max: int = node.settings.frame_max
        self.heartbeat = 0  # In seconds.
        self.principal: Principal | None = None
        self.vhost: VirtualHost | None = None  # The one that it has opened.
        self.operations: Operations | None = None  # While it runs.
        self.channels: dict[int, Channel] = {}
        self._told_blocked = False
        self._give_up_at: int | None = self._handshake_deadline()
        self._proof: Proof | None = None
        self._limited_as = ""
        self._waits = 0  # For answers of login back ends.
        self._heard = self._spoke = (0, 0)  # A byte count, and when it last changed.
        host.add(self)

    # What a protocol decides

    @abstractmethod
    def close(self, error: AmqpError) -> None:
        """Tell the client why, between `begin_closing` and `hang_up`."""

    @abstractmethod
    def close_channel(self, channel: Channel, error: AmqpError) -> None: ...

    @abstractmethod
    def tell_blocked(self, reason: str) -> None:
        """Why its publishes are not read or, with no reason, that they are again."""

    @abstractmethod
    def send_heartbeat(self) -> None: ...

    def heartbeat_limits(self) -> tuple[int, int]:
        """How long the client may be silent, and how long we may. 0 is no limit."""
        return 2 * self.heartbeat * SECOND, self.heartbeat * SECOND // 2

    def missed_heartbeats(self) -> None:
        self.drop(f"missed heartbeats from client, timeout: {self.heartbeat}s")

    def handshake_timeout_ms(self) -> int:
        return self.node.settings.handshake_timeout_ms

    # What it reports

    def octets(self) -> tuple[int, int]:
        """Received and sent."""
        return self.wire.received_bytes, self.wire.output.sent_bytes

    def flow_state(self) -> str:
        wire = self.wire
        if wire.alarmed:
            return "blocked" if wire.pauses & pauses.BLOCKED else "blocking"
        return "flow" if wire.pauses & pauses.BACKLOGGED else "running"

    def consumer_count(self) -> int:
        return sum(len(each.deliveries.subscriptions) for each in self.channels.values())

    def tls(self) -> "SSLObject | None":
        transport = self.wire.transport
        return None if transport.is_closing() else transport.get_extra_info("ssl_object")

    def statistics(self) -> SessionStatistics:
        wire, transport = self.wire, self.wire.transport
        return SessionStatistics(
            state=self.flow_state(),
            channels=len(self.channels),
            reads=wire.reads,
            writes=wire.output.writes,
            unsent_bytes=0 if transport.is_closing() else transport.get_write_buffer_size(),
        )

    # Who it is

    @property
    def connection_name(self) -> str | None:
        """What the client calls it."""
        return as_text(self.client_properties.get("connection_name"))

    def properties(self) -> Table:
        """What the client has said of itself."""
        return self.client_properties

    def _given_name(self) -> str:
        return f" ({clip(given)!r})" if (given := self.connection_name) else ""

    @property
    def label(self) -> str:
        """For the log."""
        return self.name + self._given_name()

    def certificate_name(self) -> str | None:
        """Who its TLS certificate says it is."""
        return self.host.certificate_name(self.wire.transport)

    def log_in(
        self, credentials: Credentials, admitted: Chore, refused: Callable[[LoginRefused], None]
    ) -> None:
        """`refused` is called after the refusal's delay, unless the client has gone by then."""

        def refuse(refusal: LoginRefused) -> None:
            if self.state is State.STARTING:
                self.log_end(logging.WARNING, f"{self.mechanism} login refused: {refusal}")
                refused(refusal)

        def take(outcome: Principal | LoginRefused) -> None:
            if isinstance(outcome, Principal):
                outcome = self._refusal_of_page(outcome) or outcome
            if isinstance(outcome, LoginRefused):
                self._announce_login("failure", {"name": outcome.user, "error": str(outcome)})
                self.wire.pause(pauses.WAITING)
                self.node.turns.call_later(outcome.delay_seconds, refuse, outcome)
            else:
                self.principal = outcome
                self._proof = Proof(self.node, outcome, credentials, self.expired)
                self._announce_login("success", {"name": outcome.name})
                admitted()

        self._check(credentials, take)

    def _refusal_of_page(self, principal: Principal) -> LoginRefused | None:
        """A browser on this machine opens a WebSocket for a page of any site."""
        upgrade = self.wire.upgrade()
        if upgrade and upgrade.not_local and principal.name in self.node.settings.loopback_users:
            hint = f"user '{principal.name}' can only connect via localhost, {upgrade.not_local}"
            return LoginRefused(principal.name, hint, 0, hint)
        return None

    def renew(self, secret: bytes, renewed: Chore) -> None:
        """Go on under another token or password of the same user, or else close."""
        proof = self._proof
        assert proof is not None

        def take(outcome: Principal | LoginRefused) -> None:
            if isinstance(outcome, LoginRefused) or not proof.renew(outcome, secret):
                why = outcome if isinstance(outcome, LoginRefused) else "it is another user's"
                log.warning("connection %s: the new secret is refused: %s", self.label, why)
                raise not_allowed("New secret was refused by one of the backends")
            self._check_all_rights()
            if self.is_open():
                renewed()

        self._check(proof.with_secret(secret), take)

    def _check(
        self, credentials: Credentials, take: Callable[[Principal | LoginRefused], None]
    ) -> None:
        logins, host = self.node.logins, self.peer.host
        outcome: Principal | LoginRefused | None
        try:
            outcome = logins.at_once(credentials, host)
        except LoginRefused as refusal:
            outcome = refusal
        if outcome is not None:
            take(outcome)
        else:
            self._begin_wait()
            logins.when_checked(credentials, host, lambda it: self._end_wait(partial(take, it)))

    def uses_old_password(self) -> bool:
        return self._proof is not None and self._proof.is_old_password()

    def expired(self) -> None:
        self.close(forced("credential expired"))

    # Waiting for a login back end

    def wait_for(self, undecided: Undecided, then: Chore = lambda: None) -> None:
        """Read nothing until the answer is in. The protocol then takes the same request again."""
        self._begin_wait()
        undecided.when_decided(partial(self._end_wait, then))

    def attempt(self, request: Chore, refused: Callable[[AmqpError], None]) -> None:
        """Make a request now, and again after each answer that it has to wait for."""
        try:
            request()
        except Undecided as undecided:
            self.wait_for(undecided, partial(self.attempt, request, refused))
        except AmqpError as error:
            refused(error)

    def _begin_wait(self) -> None:
        self._waits += 1
        self.wire.pause(pauses.ASKING)

    def _end_wait(self, then: Chore) -> None:
        self._waits -= 1
        if not self.is_open():
            return
        if self._give_up_at is not None:
            self._give_up_at = self._handshake_deadline()  # The wait was not the client's fault.
        try:
            then()
        except AmqpError as error:
            self.close(error)
        except Exception as bug:
            self.node.turns.caught(bug)
            self.crashed(bug)
        if not self._waits:
            self.node.turns.soon(self._read_on)

    def _read_on(self) -> None:
        if not self._waits:
            self.wire.resume(pauses.ASKING)

    def _handshake_deadline(self) -> int:
        return self.node.clock.steady + self.handshake_timeout_ms() * MILLISECOND

    # Its vhost

    def _limit(self, name: str) -> int:
        """As in RabbitMQ, a user of any back end has the limits of the built-in namesake."""
        namesake = self.node.users.get(self._limited_as)
        return namesake.limits.get(name, -1) if namesake else -1

    def open(self, name: str) -> None:
        """Enter a vhost. Raises AmqpError, which may be Undecided."""
        user, vhost = self.principal, self.node.vhosts.get(name)
        assert user is not None
        if vhost is None:
            raise not_allowed(f"vhost {name} not found")
        refused = f"access to vhost '{name}' refused for user '{user.name}'"
        if not user.is_current(self.node.users) or not user.may_enter(name):
            raise not_allowed(refused)
        if 0 <= (limit := vhost.limits.get("max-connections", -1)) <= vhost.connections:
            raise LimitReached(
                Code.NOT_ALLOWED, f"{refused}: connection limit ({limit}) is reached"
            )
        self._limited_as = user.limited_as(self.node.users)
        limit = self._limit("max-connections")
        if 0 <= limit <= self.host.connections_of[self._limited_as]:
            raise LimitReached(
                Code.NOT_ALLOWED,
                f"connection refused for user '{user.name}': "
                f"user connection limit ({limit}) is reached",
            )
        way = self.protocol.rpartition(" ")[0]
        who = f"user {user.name!r} at {self.peer}{self._given_name()} over {way}"
        self.vhost = vhost
        self.operations = Operations(
            self.node, name, user, self, Actor(who, True, user.name, self.name)
        )
        self.state = State.RUNNING
        self._give_up_at = None
        self.wire.alarmed = self.node.alarms.blocks(vhost)
        vhost.connections += 1
        self.host.connections_of[self._limited_as] += 1
        if user.may_wait:
            self._review_at = self.node.clock.steady + self.node.logins.chain.review_period
        self.host.connections_opened += 1
        self._announce("connection.created", self.operations)
        log.info("connection %s: user '%s' opened vhost '%s'", self.label, user.name, name)

    def _socket_facts(self) -> Facts:
        return {
            "auth_mechanism": self.mechanism,
            "host": self.local.host,
            "port": self.local.port,
            "peer_host": self.peer.host,
            "peer_port": self.peer.port,
            "protocol": self.protocol_term,
            "ssl": self.wire.transport.get_extra_info("ssl_object") is not None,
        }

    def _announce_login(self, outcome: str, facts: Facts) -> None:
        if (events := self.node.registry.events).are_on:
            facts |= {"connection_name": self.name, "connection_type": "network"}
            events.emit(f"user.authentication.{outcome}", None, facts | self._socket_facts())

    def _announce(self, key: str, operations: Operations) -> None:
        if (events := self.node.registry.events).are_on:
            user = operations.principal.name
            facts: Facts = {"name": self.name, "pid": self.name, "node": self.node.name}
            facts |= {"type": "network", "user": user, "vhost": operations.vhost.name}
            facts |= {"channel_max": self.channel_max, "frame_max": self.frame_max}
            facts["timeout"] = self.heartbeat
            facts["client_properties"] = Arguments(self.properties())
            facts["connected_at"] = self.connected_at // MILLISECOND
            if self.connection_name is not None:
                facts["user_provided_name"] = self.connection_name
            events.emit(key, user, facts | self._socket_facts())

    # Channels

    def add_channel(self, channel: Channel) -> None:
        """Raises AmqpError if its user has too many."""
        user = channel.operations.principal
        limit = self._limit("max-channels") if self.channel_weight else -1
        if 0 <= limit <= self.host.channels_of[self._limited_as]:
            raise not_allowed(
                f"number of channels opened for user '{user.name}' has reached "
                f"the maximum allowed user limit of ({limit})"
            )
        self.channels[channel.number] = channel
        self.host.channels_of[self._limited_as] += self.channel_weight
        self.host.channels_opened += 1
        channel_event("channel.created", channel.operations, channel.deliveries.party)

    def end_channel(self, channel: Channel) -> None:
        del self.channels[channel.number]
        channel.end()
        _count_down(self.host.channels_of, self._limited_as, self.channel_weight)
        self.host.channels_closed += 1
        channel_event("channel.closed", channel.operations, channel.deliveries.party)

    def wake_consumers(self) -> None:
        for channel in list(self.channels.values()):
            channel.deliveries.wake_all()

    # The end

    def is_open(self) -> bool:
        return self.state in (State.STARTING, State.RUNNING)

    def log_end(self, level: int, why: str) -> None:
        if self.is_open():
            log.log(level, "closed connection %s: %s", self.label, why)

    def report(self, error: AmqpError) -> None:
        """Log the error that closes it."""
        is_forced = error.code == Code.CONNECTION_FORCED
        self.log_end(logging.INFO if is_forced else logging.WARNING, str(error))
        if not is_forced:
            self.host.note_error(self, 0, error)

    def crashed(self, bug: Exception) -> None:
        log.error("connection %s hit a bug in Leveret", self.label, exc_info=bug)
        self.close(AmqpError(Code.INTERNAL_ERROR, "see the broker's log"))
        self.hang_up()

    def _release(self) -> None:
        """Give up channels and exclusive queues."""
        if self._proof is not None:
            self._proof.end()
        operations, self.operations = self.operations, None
        if operations is not None:
            for channel in list(self.channels.values()):
                self.end_channel(channel)
            operations.vhost.drop_exclusive_queues(self)
            operations.vhost.connections -= 1
            operations.vhost.received_bytes += self.wire.received_bytes
            operations.vhost.sent_bytes += self.wire.output.sent_bytes
            _count_down(self.host.connections_of, self._limited_as)
            self.host.connections_closed += 1
            self._announce("connection.closed", operations)

    def _enter(self, state: State) -> None:
        self._release()
        self.state = state
        self._give_up_at = self.node.clock.steady + CLOSE_SECONDS * SECOND

    def begin_closing(self) -> None:
        """The client's answer is still read."""
        self._enter(State.CLOSING)
        self.node.turns.call_soon(self.wire.resume, pauses.ANY)

    def stop_listening(self) -> None:
        self._enter(State.CLOSED)
        self.wire.deaf = True

    def hang_up(self) -> None:
        """Once all that was written has been sent."""
        if self.state is not State.CLOSED:
            self.stop_listening()
        self.wire.output.when_sent(self._shut_socket)

    def _shut_socket(self) -> None:
        transport = self.wire.transport
        if transport.is_closing():
            return
        if transport.can_write_eof():
            # Closing with input unread would reset the connection, and our last words with it.
            transport.write_eof()
            self.node.turns.call_soon(self.wire.resume, pauses.ANY)
        else:
            transport.close()

    def drop(self, why: str) -> None:
        """Cut the socket, with no word to the client."""
        self.log_end(logging.WARNING, why)
        self.stop_listening()
        self.wire.transport.abort()
        self.wire.output.end()

    def lost(self, error: Exception | None) -> None:
        # Health checks open the port and leave, many times a minute.
        level = logging.WARNING if self.greeted else logging.DEBUG
        self.log_end(level, f"the client's socket closed{f': {error}' if error else ''}")
        self._release()
        self.state = State.CLOSED
        self.host.remove(self)

    # Alarms, rights and timeouts

    def block(self) -> None:
        """The client publishes while an alarm is raised."""
        self.wire.pause(pauses.BLOCKED)
        self._tell_blocked_once()

    def _tell_blocked_once(self) -> None:
        if not self._told_blocked:
            self._told_blocked = True
            self.tell_blocked(self.node.alarms.reason(self.vhost))

    def follow_alarms(self) -> None:
        wire = self.wire
        wire.alarmed = bool(self.node.alarms.reason(self.vhost))
        wire.make_room()
        if self.node.alarms.unconfirmed_because() and self._may_await_commit():
            self._tell_blocked_once()  # A client that waits for its confirm publishes no more.
        elif not wire.alarmed:
            if self._told_blocked and self.state is State.RUNNING:
                self.tell_blocked("")
            self._told_blocked = False
            self.node.turns.soon(partial(wire.resume, pauses.BLOCKED))

    def _may_await_commit(self) -> bool:
        return any(
            channel.confirms.answered < channel.confirms.published
            if channel.confirms is not None
            else channel.transaction is not None and channel.traffic.publish > 0
            for channel in self.channels.values()
        )

    def check_rights(self) -> None:
        """The catalog has changed, and someone may have lost a right."""
        operations = self.operations
        if operations is None:
            return
        user, vhost = operations.principal, operations.vhost
        if user.expires_at <= self.node.clock.real:
            self.expired()
        elif not user.is_current(self.node.users):
            self.close(forced(f"user '{user.name}' is deleted"))
        elif self.node.vhosts.get(vhost.name) is not vhost:
            self.close(forced(f"vhost '{vhost.name}' is deleted"))
        elif user.follows_catalog():
            self._check_all_rights()

    def _check_all_rights(self, afresh: bool = False) -> None:
        def refused(error: AmqpError) -> None:
            if self.is_open():  # The answer may come after the end.
                self.close(error)

        if (operations := self.operations) is None:
            return
        user = operations.principal.afresh(True) if afresh else operations.principal
        rechecks.check_entry(user, operations.vhost.name, refused)
        for channel in list(self.channels.values()):
            rechecks.check_consumers(user, channel, partial(self.close_channel, channel))

    def tick(self, now: int) -> None:
        if self._give_up_at is not None:
            if now >= self._give_up_at and not (self._waits and self.is_open()):
                self.drop("the handshake timed out")
            return
        wire, output = self.wire, self.wire.output
        if output.stalled_for() > STALL and wire.context.memory.needs_buffers():
            self.drop(f"it has read nothing for {STALL // SECOND} s, and others need the memory")
            return
        longest_silence, beat = self.heartbeat_limits()
        if longest_silence:
            # While we do not read, silence proves nothing.
            unheard = wire.pauses & ~pauses.NOT_READING
            if wire.received_bytes != self._heard[0] or unheard:
                self._heard = (wire.received_bytes, now)
            elif now - self._heard[1] > longest_silence:
                self.missed_heartbeats()
                return
        if beat:
            if output.sent_bytes == self._spoke[0] and now - self._spoke[1] >= beat:
                self.send_heartbeat()
            if output.sent_bytes != self._spoke[0]:
                self._spoke = (output.sent_bytes, now)
        for channel in list(self.channels.values()):
            if late := channel.overdue():
                self.close_channel(channel, _timeout_error(channel, late))
        if now >= self._review_at:  # No event tells when a back end takes a right away.
            self._review_at = now + self.node.logins.chain.review_period
            self._check_all_rights(afresh=True)


def _timeout_error(channel: Channel, late: Subscription) -> AmqpError:
    rules = late.queue.rules
    setting = "x-consumer-timeout" if rules.has_own_consumer_timeout else "consumer_timeout"
    return precondition_failed(
        f"delivery acknowledgement on channel {channel.number} timed out. "
        f"Timeout value used: {rules.consumer_timeout // MILLISECOND} ms. "
        f"It is set by {setting} for {channel.operations.subject('queue', late.queue.name)}"
    )
