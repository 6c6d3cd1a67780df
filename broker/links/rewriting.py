"""Where a link sends a message, and what it adds. Unless it is asked to, it changes no byte."""

from typing import final

from leveret.broker.core.clock import SECOND, Clock
from leveret.broker.core.message import Message
from leveret.protocol.properties import get_headers, with_headers, with_property
from leveret.protocol.strings import short_string
from leveret.protocol.tables import (
    Table,
    array_field,
    as_array,
    long_field,
    table_field,
)


def prepend(table: Table, name: str, item: Table) -> None:
    """To a list of tables such as `x-shovelled`, in which the latest is first."""
    table[name] = array_field([table_field(item), *(as_array(table.get(name)) or [])])


class Rewriter:
    """An exchange or a key that is None stays the message's own."""

    def __init__(self, exchange: str | None, key: str | None) -> None:
        self._exchange = b"" if exchange is None else short_string(exchange)
        self._key = b"" if key is None else short_string(key)
        self._fixed = self._exchange + self._key if self._exchange and self._key else b""

    def address(self, message: Message) -> bytes:
        if self._fixed:
            return self._fixed
        own = message.address
        key_at = own[0] + 1
        return (self._exchange or own[:key_at]) + (self._key or own[key_at:])

    def header(self, message: Message, redelivered: bool) -> bytes:
        """Empty for a message that is not to be sent on."""
        raise NotImplementedError


@final
class ShovelRewriter(Rewriter):
    def __init__(
        self,
        exchange: str | None,
        key: str | None,
        properties: dict[int, bytes],
        clock: Clock | None,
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
