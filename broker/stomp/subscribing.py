"""SUBSCRIBE and UNSUBSCRIBE."""

from leveret.broker.stomp.channel import StompChannel
from leveret.broker.stomp.declarations import consumer_arguments, is_durable
from leveret.broker.stomp.receivers import Receiver
from leveret.protocol.errors import AmqpError
from leveret.protocol.stomp.destinations import TEMP_PREFIX, TOPIC
from leveret.protocol.stomp.frames import Headers, StompError, number_in, shown

_ACK_MODES = (b"auto", b"client", b"client-individual")
_MOST_PREFETCH = 65535


class DuplicateId(StompError):
    """Unlike the others, it closes the connection."""


class Subscribing:
    def __init__(self, channel: StompChannel, session_id: bytes, version: bytes) -> None:
        self._channel = channel
        self._session_id = session_id
        self._version = version
        self._count = 0

    def _tag(self, command: str, headers: Headers) -> str:
        if (name := headers.get(b"id")) is not None:
            if name.startswith(TEMP_PREFIX):
                detail = f"{command} 'id' may not start with {TEMP_PREFIX.decode()}\n"
                raise StompError("Invalid id", detail)
            return self._channel.checked_tag(b"T_" + name)
        if is_durable(headers):
            raise StompError("Missing Header", "Header 'id' is required for durable subscriptions")
        if b"destination" not in headers:
            detail = f"{command} must include a 'destination' or 'id' header"
            raise StompError("Missing destination or id", detail)
        return self._channel.checked_tag(b"Q_" + headers[b"destination"])

    def subscribe(self, headers: Headers) -> None:
        channel, operations = self._channel, self._channel.operations
        destination = channel.declarations.destination("SUBSCRIBE", headers)
        tag = self._tag("SUBSCRIBE", headers)
        if channel.receiver(tag) is not None:
            detail = f"A subscription identified by '{tag}' already exists."
            raise DuplicateId("Duplicated subscription identifier", detail)
        if (mode := headers.get(b"ack", b"auto")) not in _ACK_MODES:
            detail = f"'ack' must be auto, client or client-individual, not '{shown(mode)}'\n"
            raise StompError("Invalid header", detail)
        arguments = consumer_arguments(headers)
        if (prefetch := headers.get(b"prefetch-count")) is not None:
            # As in RabbitMQ, it holds for the later subscriptions too.
            channel.deliveries.prefetch = number_in(b"prefetch-count", prefetch, _MOST_PREFETCH)
        unique = b"%b %d" % (self._session_id, self._count)
        queue, is_new = channel.declarations.source(destination, headers, unique)
        names_ack = mode != b"auto" and self._version == b"1.2"
        receiver = Receiver(tag, self._session_id, names_ack, mode == b"client")
        receiver.destination = shown(headers[b"destination"])
        receiver.source = destination
        try:
            if destination.exchange:
                operations.bind(destination.exchange, "queue", queue, destination.key, {})
            channel.subscribe(queue, receiver, mode == b"auto", arguments)
        except AmqpError:
            if is_new:
                operations.delete_queue(queue)
            raise
        self._count += 1

    def unsubscribe(self, headers: Headers) -> None:
        channel = self._channel
        tag = self._tag("UNSUBSCRIBE", headers)
        if (receiver := channel.receiver(tag)) is None:
            named = "id" if b"id" in headers else "destination"
            raise StompError(
                "No subscription found",
                "UNSUBSCRIBE must refer to an existing subscription.\n"
                f"Subscription to \"{named}='{tag[2:]}'\" not found.\n",
            )
        source = receiver.source
        if source is None or source.kind != TOPIC or not is_durable(headers):
            channel.cancel(tag)
            return
        queue = channel.declarations.own_queue_name(source.key, headers, b"")
        channel.operations.check("configure", "queue", queue)
        channel.cancel(tag)
        channel.operations.delete_queue(queue)
