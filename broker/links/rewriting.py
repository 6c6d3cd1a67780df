"""Where a link sends a message, and what it adds. Unless it is asked to, it changes no byte."""

from abc import abstractmethod
from typing import final

from leveret.broker.core.clock import SECOND, VhostClock
from leveret.broker.core.message import Message
from leveret.broker.routing.hops import RECEIVED_FROM, Stop
from leveret.protocol.properties import USER_ID, get_headers, with_headers, with_property
from leveret.protocol.strings import address_exchange, address_key, short_string
from leveret.protocol.tables import (
    Table,
    array_field,
    as_array,
    as_int,
    as_table,
    long_field,
    table_field,
    text_field,
)


def prepend(table: Table, name: str, item: Table) -> None:
    """To a list of tables such as `x-shovelled`, in which the latest is first."""
    table[name] = array_field([table_field(item), *(as_array(table.get(name)) or [])])


def no_route(address: bytes) -> str:
    return f"exchange '{address_exchange(address)}' has no route for key '{address_key(address)}'"


class Rewriter:
    """An exchange or a key that is None stays the message's own."""

    def __init__(self, exchange: str | None, key: str | None) -> None:
        self.names_queue = exchange == "" and key is not None
        self._exchange = b"" if exchange is None else short_string(exchange)
        self._key = b"" if key is None else short_string(key)
        self._fixed = self._exchange + self._key if self._exchange and self._key else b""

    def is_fixed(self) -> bool:
        """Whether all messages get one address."""
        return bool(self._fixed)

    def address(self, message: Message) -> bytes:
        if self._fixed:
            return self._fixed
        own = message.address
        key_at = own[0] + 1
        return (self._exchange or own[:key_at]) + (self._key or own[key_at:])

    @abstractmethod
    def header(self, message: Message, redelivered: bool) -> bytes:
        """Empty for a message that is not to be sent on."""


@final
class ShovelRewriter(Rewriter):
    def __init__(
        self,
        exchange: str | None,
        key: str | None,
        properties: dict[int, bytes],
        clock: VhostClock | None,
    ) -> None:
        """With a clock it adds the time."""
        super().__init__(exchange, key)
        self.trail: Table | None = None  # For `x-shovelled`.
        self._properties = list(properties.items())
        self._clock = clock

    def header(self, message: Message, redelivered: bool) -> bytes:
        header = message.header
        for which, value in self._properties:
            header = with_property(header, which, value)
        if self.trail is None and self._clock is None:
            return header
        headers = get_headers(header)
        if self.trail is not None:
            prepend(headers, "x-shovelled", self.trail)
        if self._clock is not None:
            headers["x-shovelled-timestamp"] = long_field(self._clock.now // SECOND)
        return with_headers(header, headers)


def _flag(value: bool) -> bytes:
    return b"t\x01" if value else b"t\x00"


def _unsigned(header: bytes, trusts_user_id: bool) -> bytes:
    """Another broker's users are not this one's."""
    return header if trusts_user_id else with_property(header, USER_ID, b"")


@final
class ExchangeRewriter(Rewriter):
    def __init__(self, exchange: str, trusts_user_id: bool, here: Stop, max_hops: int) -> None:
        super().__init__(exchange, None)
        self._trusts_user_id = trusts_user_id
        self._here = here
        self._max_hops = max_hops
        self._origin: Table = {}

    def set_origin(self, uri: str, exchange: str, upstream: Stop) -> None:
        self._origin = {"uri": text_field(uri), "exchange": text_field(exchange)}
        self._origin.update(upstream.fields())

    def header(self, message: Message, redelivered: bool) -> bytes:
        if not self._here.may_receive(message.header, self._max_hops):
            return b""
        headers = get_headers(message.header)
        prepend(headers, RECEIVED_FROM, self._origin | {"redelivered": _flag(redelivered)})
        return _unsigned(with_headers(message.header, headers), self._trusts_user_id)


@final
class QueueRewriter(Rewriter):
    """A message may go back and forth between queues, so its trail counts visits."""

    def __init__(self, queue: str, trusts_user_id: bool) -> None:
        super().__init__("", queue)
        self.origin: Table = {}  # The upstream's `uri` and `queue`.
        self._trusts_user_id = trusts_user_id

    def header(self, message: Message, redelivered: bool) -> bytes:
        headers = get_headers(message.header)
        trail = as_array(headers.get(RECEIVED_FROM))
        if trail is None:
            headers["x-original-exchange"] = text_field(address_exchange(message.address))
            headers["x-original-routing-key"] = text_field(address_key(message.address))
        if "CC" in headers:
            headers["x-original-cc"] = headers.pop("CC")
        visits = 1
        others: list[bytes] = []
        for item in trail or []:
            hop = as_table(item) or {}
            if self.origin.items() <= hop.items():
                visits += max(min(as_int(hop.get("visit-count")) or 0, 1 << 32), 0)
            else:
                others.append(item)
        visit = {"redelivered": _flag(redelivered), "visit-count": long_field(visits)}
        headers[RECEIVED_FROM] = array_field([table_field(self.origin | visit), *others])
        return _unsigned(with_headers(message.header, headers), self._trusts_user_id)
