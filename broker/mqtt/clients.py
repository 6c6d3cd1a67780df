"""The MQTT sessions of one vhost, by client id. A *lasting* one outlives its connection.

A session's subscriptions and messages are in its queues. The rest of it is here, and in the vhost's
notes if it lasts.
"""

import json
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, Final, final

from leveret.broker.access.principal import OPERATOR, Principal
from leveret.broker.core.clock import SECOND
from leveret.broker.core.timers import Timer
from leveret.broker.mqtt.filters import options_of, shares_field, shares_in
from leveret.broker.mqtt.flights import RECEIVED, SENT, Flights
from leveret.broker.mqtt.wills import WILL, Wills
from leveret.broker.operations.operations import Operations
from leveret.broker.queues.queue import Queue
from leveret.broker.state.node import Node
from leveret.broker.state.records import SHARED
from leveret.broker.state.vhost import VirtualHost
from leveret.protocol.mqtt.codes import FOREVER
from leveret.protocol.mqtt.requests import Options
from leveret.protocol.mqtt.topics import Topics
from leveret.protocol.strings import SHORT_STRING_MAX, to_bytes, to_text
from leveret.protocol.tables import Table
from leveret.storage.records import NEVER

if TYPE_CHECKING:
    from leveret.broker.mqtt.feed import Feed
    from leveret.broker.sessions.session import Session

_QUEUE_PREFIX: Final = "mqtt-subscription-"
LONGEST_CLIENT_ID: Final = SHORT_STRING_MAX - len(_QUEUE_PREFIX + "qos0")

# A note's key is this and the client id.
_SESSION: Final = b"c"
# Definitions have a session's queues but not its note, so this argument repeats its groups.
_SHARES: Final = "x-mqtt-shares"


def queue_names(client_id: str) -> tuple[str, str]:
    """For its subscriptions with QoS 0, and for the others."""
    return f"{_QUEUE_PREFIX}{client_id}qos0", f"{_QUEUE_PREFIX}{client_id}qos1"


def share_queue_name(text: str) -> str:
    return "mqtt-share-" + text.removeprefix("$share/")


def expiry_arguments(seconds: int) -> Table:
    return {} if seconds == FOREVER else {"x-expires": b"l" + (1000 * seconds).to_bytes(8, "big")}


@final
class Client:
    def __init__(self, client_id: str, user: str, expiry: int) -> None:
        self.id = client_id
        self.user = self.owner_key = user
        self.expiry = expiry  # In seconds, from the end of its connection.
        self.is_lasting = expiry > 0
        self.connection: Session | None = None
        self.ends_at = NEVER
        self.queues = 0  # A bit for each of `queue_names` that it has.
        self.shares: dict[str, Options] | None = None  # By the whole filter.
        self.flights: Flights | None = None
        self.feed: Feed | None = None
        self.will_at = NEVER  # When its will is due, if that is delayed.
        self.timer: Timer | None = None


@final
class Clients:
    def __init__(self, node: Node, vhost: VirtualHost) -> None:
        self.vhost = vhost
        self.by_id: dict[str, Client] = {}
        self.connected = 0
        self._registry = node.registry
        self._members = Counter[str]()  # Of shared subscriptions, by their queue's name.
        self._broker = Operations(node, vhost.name, OPERATOR)
        self.wills = Wills(self._broker)
        vhost.notes.on_cleared = self._forget_all
        self._recover()

    def _recover(self) -> None:
        vhost, notes = self.vhost, self.vhost.notes.items()
        for key, value in notes:
            if key.startswith(_SESSION):
                self._recover_session(key[1:].decode(), value)
        for key, value in notes:
            kind = key[:1]
            client_id = key[3 if kind in (RECEIVED, SENT) else 1 :].decode()
            client = self.by_id.get(client_id)
            if kind == WILL:
                due = self.wills.trigger(client_id, client is not None and client.expiry > 0)
                if client is not None:
                    client.will_at = due
            elif client is None:  # A repair has lost its session.
                vhost.notes.delete(key)
            elif kind != _SESSION:
                self.flights_of(client).recover(kind, int.from_bytes(key[1:3]), value)
        for client in self.by_id.values():
            if client.ends_at == NEVER and client.expiry != FOREVER:  # It was connected.
                self._count_down(client)
            self._watch(client)
        for queue in list(vhost.queues.values()):
            if SHARED in queue.arguments and queue.name not in self._members:
                vhost.delete_queue(queue)
            elif queue.name.startswith(_QUEUE_PREFIX):
                self.rank_queues(queue.name.removeprefix(_QUEUE_PREFIX)[:-4])

    def _recover_session(self, client_id: str, note: bytes) -> None:
        user, expiry, ends_at, queues, shares, owner_key = json.loads(note)
        client = self.by_id[client_id] = Client(client_id, user, expiry)
        client.owner_key = owner_key
        client.is_lasting, client.ends_at, client.queues = True, ends_at, queues
        client.shares = {text: Options(*each) for text, each in shares.items()} or None
        self._members.update(map(share_queue_name, shares))

    def save(self, client: Client) -> None:
        if client.is_lasting and self._has(client):
            note = client.user, client.expiry, client.ends_at, client.queues, client.shares or {}
            text = json.dumps((*note, client.owner_key))
            self.vhost.notes.put(_SESSION + client.id.encode(), text.encode())
            self._repeat_shares(client)

    def _repeat_shares(self, client: Client) -> None:
        field = shares_field(client.shares) if client.shares else None
        for queue in self.queues_of(client.id):
            if queue.exclusive_to is None and queue.arguments.get(_SHARES) != field:
                arguments = {key: old for key, old in queue.arguments.items() if key != _SHARES}
                arguments |= {_SHARES: field} if field else {}
                record = self.vhost.queue_record(queue)._replace(arguments=arguments)
                self._registry.define(record, client.user)

    def imported_shares(self, client_id: str) -> list[tuple[bytes, Options]]:
        """The shared subscriptions of a session that so far has only its queues."""
        queues = [] if client_id in self.by_id else self.queues_of(client_id)
        return list(shares_in(queues[0].arguments.get(_SHARES)).items()) if queues else []

    def _has(self, client: Client) -> bool:
        return self.by_id.get(client.id) is client

    def _forget_all(self) -> None:
        """The vhost is being emptied, and takes the queues and the notes away itself."""
        for client in list(self.by_id.values()):
            if client.timer is not None:
                client.timer.cancel()
            if client.connection is None:
                del self.by_id[client.id]
            client.shares, client.will_at = None, NEVER
        self._members.clear()

    # What a session has

    def flights_of(self, client: Client) -> Flights:
        if client.flights is None:
            client.flights = Flights(self.vhost.notes, client.id.encode(), client.is_lasting)
        return client.flights

    def queues_of(self, client_id: str) -> list[Queue]:
        queues = self.vhost.queues
        return [queues[name] for name in queue_names(client_id) if name in queues]

    def _queue_bits(self, client_id: str) -> int:
        """As in `Client.queues`."""
        first, second = queue_names(client_id)
        return (1 if first in self.vhost.queues else 0) | (2 if second in self.vhost.queues else 0)

    def subscriptions_of(self, client: Client, topics: Topics) -> list[tuple[str, Options, str]]:
        """Each one's filter, its options and the name of its queue."""
        own = [
            (to_text(topics.filter_of(to_bytes(binding.key))), options_of(binding), queue.name)
            for queue in self.queues_of(client.id)
            for binding in queue.inbound
        ]
        shares = (client.shares or {}).items()
        return own + [(text, options, share_queue_name(text)) for text, options in shares]

    def rank_queues(self, client_id: str) -> None:
        """So that a message which filters in both queues match is delivered once."""
        queues = self.queues_of(client_id)
        if len(queues) == 2:
            self.vhost.router.rank(queues[1], queues[0])

    def _take_stock(self, client: Client) -> bool:
        """False if an operator or a policy has deleted one of its queues, whose group it leaves."""
        queues = self.vhost.queues
        lost = [text for text in client.shares or () if share_queue_name(text) not in queues]
        for text in lost:
            self.leave_share(client, text)
        return not lost and not client.queues & ~self._queue_bits(client.id)

    def join_share(self, client: Client, text: str, options: Options) -> None:
        client.shares = client.shares or {}
        if text not in client.shares:
            self._members[share_queue_name(text)] += 1
        client.shares[text] = options

    def leave_share(self, client: Client, text: str) -> None:
        if client.shares and client.shares.pop(text, None) is not None:
            name = share_queue_name(text)
            self._members[name] -= 1
            if not self._members[name]:
                del self._members[name]
                if name in self.vhost.queues:
                    self.vhost.delete_queue(self.vhost.queues[name], client.user)

    def set_expiry(self, client: Client, seconds: int) -> None:
        client.expiry = seconds
        for queue in self.queues_of(client.id) if seconds else []:
            wanted = expiry_arguments(seconds).get("x-expires")
            can_expire = queue.durable and not queue.is_replayable()
            if can_expire and queue.arguments.get("x-expires") != wanted:
                self._broker.change_queue_arguments(queue.name, {"x-expires": wanted})

    # Connections coming and going

    def attach(
        self,
        client_id: str,
        connection: "Session",
        principal: Principal,
        expiry: int,
        is_clean: bool,
    ) -> tuple[Client, bool]:
        """Also says whether the session was there. It must have no other connection."""
        client, user = self.by_id.get(client_id), principal.name
        if client is not None and (is_clean or client.ends_at <= self.vhost.context.clock.now):
            self.end(client)
            client = None
        elif is_clean:
            self._delete_queues(client_id, user)
        if client is None:
            # An import brings the queues of a session without its note.
            is_present = bool(self.queues_of(client_id))
            client = self.by_id[client_id] = Client(client_id, user, expiry)
            client.is_lasting = client.is_lasting or is_present
        else:
            is_present = self._take_stock(client)
            self.wills.drop(client_id)
            client.will_at = NEVER
        if not is_present and client.flights is not None:
            client.flights.end()  # The client is about to forget its side of them.
            client.flights = None
        self.connected += 1
        client.connection, client.user, client.ends_at = connection, user, NEVER
        client.owner_key = principal.owner_key()
        self.set_expiry(client, expiry)
        self.note_queues(client)
        self._watch(client)
        return client, is_present

    def note_queues(self, client: Client) -> None:
        client.queues = self._queue_bits(client.id)
        if client.queues == 3:
            self.rank_queues(client.id)
        self.save(client)

    def detach(self, client: Client, by: Operations) -> None:
        """`by` has the rights that its will needs."""
        client.connection = None
        self.connected -= 1
        self.wills.check_right(client.id, by)
        client.will_at = self.wills.trigger(client.id, client.expiry > 0)
        if not client.expiry or self.vhost.is_being_deleted:
            self.end(client)
            return
        if client.expiry != FOREVER:
            self._count_down(client)
        self._watch(client)

    def _count_down(self, client: Client) -> None:
        client.ends_at = self.vhost.context.clock.now + client.expiry * SECOND
        self.save(client)

    def _watch(self, client: Client) -> None:
        if client.timer is not None:
            client.timer.cancel()
            client.timer = None
        if (due := min(client.ends_at, client.will_at)) != NEVER:
            client.timer = Timer(self.vhost.context.timers, partial(self._on_timer, client))
            client.timer.fire_by(due)

    def _on_timer(self, client: Client) -> None:
        now = self.vhost.context.clock.now
        if not self._has(client):
            return
        if client.ends_at <= now:
            self.end(client)
            return
        if client.will_at <= now:
            self.wills.publish(client.id)
            client.will_at = NEVER
        self._watch(client)

    def end(self, client: Client) -> None:
        """The session must have no connection."""
        del self.by_id[client.id]
        client.ends_at = client.will_at = NEVER
        self.wills.publish(client.id)
        self._watch(client)
        for text in list(client.shares or ()):
            self.leave_share(client, text)
        if client.flights is not None:
            client.flights.end()
        self._delete_queues(client.id, client.user)
        self.vhost.notes.delete(_SESSION + client.id.encode())

    def _delete_queues(self, client_id: str, user: str) -> None:
        for queue in self.queues_of(client_id):
            if queue.exclusive_to is None:
                self.vhost.delete_queue(queue, user)
