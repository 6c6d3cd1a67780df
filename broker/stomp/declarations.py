"""The queues and bindings that a client's destinations stand for."""

from typing import final

from leveret.broker.operations.names import one_line
from leveret.broker.operations.operations import Operations
from leveret.broker.queues.queue import Queue
from leveret.protocol.stomp.destinations import (
    EXCHANGE,
    QUEUE,
    TEMP_QUEUE,
    TOPIC_EXCHANGE,
    Destination,
    parse_destination,
    subscription_queue,
)
from leveret.protocol.stomp.frames import Headers, StompError, flag_in, number_in, shown
from leveret.protocol.strings import to_text
from leveret.protocol.tables import (
    Field,
    Table,
    array_field,
    from_python,
    long_field,
    text_field,
    timestamp_field,
)

_TEXT_ARGUMENTS = (
    b"x-dead-letter-exchange",
    b"x-dead-letter-routing-key",
    b"x-delayed-retry-type",
    b"x-delivery-rate",
    b"x-group-by",
    b"x-max-age",
    b"x-overflow",
    b"x-queue-type",
    b"x-retry-delays",
)
_NUMBER_ARGUMENTS = (
    b"x-delayed-retry-max",
    b"x-delayed-retry-min",
    b"x-expires",
    b"x-group-concurrency",
    b"x-keep-dropped",
    b"x-max-length",
    b"x-max-length-bytes",
    b"x-max-priority",
    b"x-message-ttl",
    b"x-stream-filter-size-bytes",
    b"x-stream-max-segment-size-bytes",
)
_LARGEST = (1 << 63) - 1
_FIRST_PRUNING = 64


def is_durable(headers: Headers) -> bool:
    """Of a subscription. `persistent` is the older name."""
    return flag_in(headers, b"durable", False) or flag_in(headers, b"persistent", False)


def _integer(name: bytes, value: bytes) -> Field:
    digits = value.strip()
    number = number_in(name, digits.removeprefix(b"-"), _LARGEST)
    return long_field(-number if digits.startswith(b"-") else number)


def _queue_arguments(headers: Headers) -> Table:
    arguments: Table = {}
    for name, value in headers.items():
        if name in _TEXT_ARGUMENTS:
            arguments[name.decode()] = text_field(to_text(value.strip(b" ")))
        elif name in _NUMBER_ARGUMENTS:
            arguments[name.decode()] = _integer(name, value)
    return arguments


def _stream_offset(value: bytes) -> Field:
    form, equals, number = value.partition(b"=")
    if equals and form == b"offset":
        return _integer(b"x-stream-offset", number)
    if equals and form == b"timestamp":
        return timestamp_field(number_in(b"x-stream-offset", number, _LARGEST))
    return text_field(to_text(value))


def consumer_arguments(headers: Headers) -> Table:
    arguments: Table = {}
    if (offset := headers.get(b"x-stream-offset")) is not None:
        arguments["x-stream-offset"] = _stream_offset(offset)
    if (wanted := headers.get(b"x-stream-filter")) is not None:
        values = [text_field(to_text(each)) for each in wanted.split(b",")]
        arguments["x-stream-filter"] = array_field(values)
    if b"x-stream-match-unfiltered" in headers:
        matches = flag_in(headers, b"x-stream-match-unfiltered", False)
        arguments["x-stream-match-unfiltered"] = from_python(matches)
    if (priority := headers.get(b"x-priority")) is not None:
        arguments["x-priority"] = _integer(b"x-priority", priority)
    return arguments


@final
class Declarations:
    """Of one connection."""

    def __init__(self, operations: Operations) -> None:
        self._operations = operations
        self._topic_exchange: str = operations.vhost.context.settings.stomp_topic_exchange
        # Only the first frame that names a queue declares it, so later ones need not repeat its
        # arguments.
        self._declared: dict[str, Queue] = {}
        self._prune_at = _FIRST_PRUNING

    def destination(self, command: str, headers: Headers) -> Destination:
        if (text := headers.get(b"destination")) is None:
            detail = f"\"{command}\" must include a 'destination' header\n"
            raise StompError("Missing destination", detail)
        destination = parse_destination(text)
        if destination.kind == TEMP_QUEUE:
            detail = f"'{shown(text)}' is not a valid destination for '{command}'\n"
            raise StompError("Invalid destination", detail)
        if destination.exchange == TOPIC_EXCHANGE:
            destination.exchange = self._topic_exchange
        return destination

    def named_queue(self, name: str, headers: Headers, is_send: bool) -> Queue:
        """For `/queue/name`."""
        queue = self._declared.get(name)
        if queue is not None and not queue.deleted:
            return queue
        # On a SEND, `persistent:false` is about the message. RabbitMQ takes it for the queue too,
        # and then makes one that ends with the connection, and the message with it.
        is_about_queue = not is_send or b"exclusive" in headers
        durable = flag_in(headers, b"persistent", True) or not is_about_queue
        durable = flag_in(headers, b"durable", durable)
        queue = self._declare(name, headers, durable, not durable, not durable)
        if len(self._declared) >= self._prune_at:
            self._declared = {key: kept for key, kept in self._declared.items() if not kept.deleted}
            self._prune_at = _FIRST_PRUNING + 2 * len(self._declared)
        self._declared[name] = queue
        return queue

    def _declare(
        self, name: str, headers: Headers, durable: bool, exclusive: bool, auto_delete: bool
    ) -> Queue:
        arguments = _queue_arguments(headers)
        existing = self._operations.vhost.queues.get(name)
        if existing is not None and "x-overflow" not in existing.arguments:
            arguments.pop("x-overflow", None)  # RabbitMQ 4.2 ignores it, so its queues lack it.
        exclusive = flag_in(headers, b"exclusive", exclusive)
        auto_delete = flag_in(headers, b"auto-delete", auto_delete)
        return self._operations.declare_queue(name, durable, exclusive, auto_delete, arguments)

    def own_queue_name(self, key: str, headers: Headers, unique: bytes) -> str:
        """Of a subscription to an exchange or a topic. `unique` names one that is not durable."""
        if name := one_line(to_text(headers.get(b"x-queue-name", b""))):
            return name
        return subscription_queue(key, headers[b"id"] if is_durable(headers) else unique)

    def source(self, destination: Destination, headers: Headers, unique: bytes) -> tuple[str, bool]:
        """The queue to consume, and whether it was made for this subscription alone."""
        if destination.kind == QUEUE:
            return self.named_queue(destination.key, headers, False).name, False
        if not destination.exchange:
            return destination.key, False
        operations = self._operations
        name = self.own_queue_name(destination.key, headers, unique)
        # All rights first, so that a refusal leaves no queue behind.
        operations.check("configure", "queue", name)
        operations.check("read", "queue", name)
        operations.check("write", "queue", name)
        operations.check("read", "exchange", destination.exchange)
        operations.check_topic("read", operations.exchange(destination.exchange), destination.key)
        is_new = name not in operations.vhost.queues
        self._declare(name, headers, is_durable(headers), destination.kind == EXCHANGE, True)
        return name, is_new
