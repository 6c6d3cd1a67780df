"""The wills of one vhost's clients. Each is a note from its CONNECT on, and so outlasts a crash.

    due u64 | delay in seconds u32 | MQTT version u8 | envelope, with its size u32 | body

A will is due `NEVER` while its client is connected.
"""

import logging
import struct
from functools import partial
from typing import Final, NamedTuple, final

from leveret.broker.access.principal import Undecided
from leveret.broker.core.clock import SECOND
from leveret.broker.core.counters import MQTT_VERSIONS, Traffic
from leveret.broker.core.intake import restart_expiry
from leveret.broker.core.message import Message, from_envelope
from leveret.broker.mqtt.messages import flags_of
from leveret.broker.operations.operations import Operations
from leveret.broker.operations.publisher import Publisher
from leveret.protocol.errors import AmqpError
from leveret.protocol.mqtt.codes import RETAIN
from leveret.protocol.tables import sized, sized_end
from leveret.storage.records import NEVER

# A note's key is this and the client id.
WILL: Final = b"w"
_HEAD: Final = struct.Struct(">QIB")

log: Final = logging.getLogger("leveret.connection")


class KeptWill(NamedTuple):
    message: Message
    delay: int
    version: int
    due: int = NEVER


def may_publish(by: Operations, will: KeptWill, client_id: str) -> bool:
    """Logs why not. Raises Undecided."""
    try:
        Publisher(by, Traffic(), None).route(will.message, False)
    except Undecided:
        raise
    except AmqpError as error:
        _log_drop(client_id, error)
        return False
    return True


def _log_drop(client_id: str, error: AmqpError) -> None:
    log.warning("dropped the will of MQTT client %r: %s", client_id, error.reason)


@final
class Wills:
    """`broker` has every right, since a client's own are checked while it is connected."""

    def __init__(self, broker: Operations) -> None:
        self._broker = broker
        self._vhost = broker.vhost

    def put(self, client_id: str, will: KeptWill) -> None:
        head, message = _HEAD.pack(will.due, will.delay, will.version), will.message
        note = head + sized(message.envelope()) + message.body
        self._vhost.notes.put(WILL + client_id.encode(), note)

    def _get(self, client_id: str) -> KeptWill | None:
        note = self._vhost.notes.get(WILL + client_id.encode())
        if note is None:
            return None
        due, delay, version = _HEAD.unpack_from(note)
        end = sized_end(note, _HEAD.size, len(note))
        message = from_envelope(note[_HEAD.size + 4 : end], note[end:], 0, NEVER)
        return KeptWill(message, delay, version, due)

    def drop(self, client_id: str) -> None:
        self._vhost.notes.delete(WILL + client_id.encode())

    def check_right(self, client_id: str, by: Operations) -> None:
        """Drop the will if its client may no longer publish it."""
        try:
            if (will := self._get(client_id)) and not may_publish(by, will, client_id):
                self.drop(client_id)
        except Undecided:
            pass  # It was allowed at CONNECT, and no back end has said otherwise.

    def trigger(self, client_id: str, may_wait: bool) -> int:
        """Its client has gone. Returns when the will is due, or `NEVER` if none waits."""
        will = self._get(client_id)
        if will is None:
            return NEVER
        if not (will.delay and may_wait):
            self.publish(client_id)
            return NEVER
        if will.due == NEVER:
            will = will._replace(due=self._vhost.context.clock.now + will.delay * SECOND)
            self.put(client_id, will)
        return will.due

    def publish(self, client_id: str) -> None:
        """In this batch, but not within the work of a queue that has closed a connection."""
        if will := self._get(client_id):
            self.drop(client_id)
            self._vhost.context.turns.defer(partial(self._send, will, client_id))

    def _send(self, will: KeptWill, client_id: str) -> None:
        vhost, message = self._vhost, will.message
        if vhost.is_being_deleted:
            return
        restart_expiry(message, vhost.context.clock.now)
        publisher = Publisher(self._broker, Traffic(), None, MQTT_VERSIONS[will.version])
        try:
            publisher.send(message, publisher.route(message, False), False)
        except AmqpError as error:
            _log_drop(client_id, error)
            return
        if flags_of(message) & RETAIN:
            vhost.retained.offer(message)
