"""What a shovel's parameter asks for."""

from dataclasses import dataclass

from leveret.broker.core.intake import MAX_TTL_MS
from leveret.broker.state.parameter_keys import ParameterKeys, invalid
from leveret.protocol.errors import not_implemented
from leveret.protocol.properties import NAMES, get_property, header_from_python
from leveret.protocol.tables import Table
from leveret.protocol.uris import Uri

SHOVEL = "shovel"
QUEUE_LENGTH = "queue-length"
# Marks a queue that a link has made for itself. The name is RabbitMQ's.
PURPOSE = "x-internal-purpose"
_SHORTEST_DURATION = 60  # In seconds. RabbitMQ raises a shorter one to this too.


@dataclass(frozen=True)
class ShovelEnd:
    uris: tuple[Uri, ...]
    protocol: str
    queue: str | None
    exchange: str | None
    key: str | None
    queue_arguments: Table
    predeclared: bool

    def places(self) -> set[tuple[str, int, str]]:
        return {(uri.host, uri.port, uri.vhost) for uri in self.uris}

    def named(self) -> dict[str, str]:
        """What the parameter names at this end, by its key less `src-` or `dest-`."""
        given = {"exchange": self.exchange, "exchange-key": self.key, "queue": self.queue}
        return {key: name for key, name in given.items() if name is not None}


@dataclass(frozen=True)
class ShovelSettings:
    source: ShovelEnd
    destination: ShovelEnd
    ack_mode: str
    prefetch: int
    reconnect_delay: float
    delete_after: int | str | None  # A count, `QUEUE_LENGTH`, or never.
    duration: int | None  # The seconds after which it deletes itself.
    consumer_tag: str | None
    consumer_arguments: Table
    forward_headers: bool
    timestamp_header: bool
    properties: dict[int, bytes]  # To set on each message, in wire form.

    def returns_to_its_queue(self) -> bool:
        """Whether each message would go round for ever, if both ends were one vhost."""
        queue, to = self.source.queue, self.destination
        return queue is not None and queue == (to.key if to.exchange == "" else to.queue)


def read_shovel(value: object) -> ShovelSettings:
    """Raises AmqpError."""
    given = ParameterKeys(value)
    if given.flag("internal") or given.get("internal_owner") is not None:
        raise not_implemented("Leveret does not implement internal shovels")
    shovel = ShovelSettings(
        _end(given, "src"),
        _end(given, "dest"),
        given.ack_mode(),
        given.prefetch("src-prefetch-count", "prefetch-count"),
        given.reconnect_delay(),
        _delete_after(given),
        _duration(given),
        given.name("src-consumer-name") or None,
        given.table("src-consumer-args"),
        given.flag("dest-add-forward-headers", "add-forward-headers"),
        given.flag("dest-add-timestamp-header", "add-timestamp-header"),
        _properties(given),
    )
    given.check_all_read()
    if not (shovel.source.queue or shovel.source.exchange):
        raise invalid("Must specify 'src-exchange' or 'src-queue'")
    if shovel.destination.queue == "":
        raise invalid("dest-queue should not be empty")
    if shovel.ack_mode == "no-ack" and isinstance(shovel.delete_after, int):
        raise invalid("Cannot specify 'no-ack' and numerical 'delete-after'")
    return shovel


def _end(given: ParameterKeys, side: str) -> ShovelEnd:
    if given.get(f"{side}-protocol") == "amqp10":
        raise not_implemented(f"Leveret does not implement AMQP 1.0, which {side}-protocol names")
    end = ShovelEnd(
        given.uris(f"{side}-uri", "/"),
        given.choice(f"{side}-protocol", "amqp091", "local"),
        given.name(f"{side}-queue"),
        given.name(f"{side}-exchange"),
        given.name(f"{side}-exchange-key"),
        given.table(f"{side}-queue-args"),
        given.flag(f"{side}-predeclared"),
    )
    if end.queue is not None and end.exchange is not None:
        raise invalid(f"Cannot specify '{side}-exchange' and '{side}-queue'")
    if end.protocol == "local" and any(uri.host for uri in end.uris):
        raise invalid(f"with the protocol local, {side}-uri must have no host, as in amqp:///vhost")
    return end


def _delete_after(given: ParameterKeys) -> int | str | None:
    value = given.get("src-delete-after", "delete-after")
    if value in (None, "never"):
        return None
    if value == QUEUE_LENGTH:
        return QUEUE_LENGTH
    if type(value) is not int or not 0 <= value < 1 << 62:
        raise invalid(
            "src-delete-after should be a number greater than or equal to 0, "
            '"never" or "queue-length"'
        )
    return value


def _duration(given: ParameterKeys) -> int | None:
    seconds = given.count(None, "src-delete-after-duration", least=1, most=MAX_TTL_MS // 1000)
    return seconds and max(seconds, _SHORTEST_DURATION)


def _properties(given: ParameterKeys) -> dict[int, bytes]:
    values = given.mapping("dest-publish-properties", "publish-properties")
    if "headers" in values:
        raise invalid("dest-publish-properties cannot set headers")
    try:
        header = header_from_python(0, values)
    except ValueError as error:
        raise invalid(f"dest-publish-properties is invalid: {error}") from None
    return {NAMES.index(name): get_property(header, NAMES.index(name)) for name in values}
