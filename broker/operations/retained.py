"""Browsing and deleting retained messages, with the rights of a subscriber and of a publisher."""

from collections.abc import AsyncIterator
from functools import partial

from leveret.broker.access.principal import Right, decided
from leveret.broker.core.coroutines import called_back
from leveret.broker.core.message import Message
from leveret.broker.core.pacing import Pace
from leveret.broker.core.turns import Chore
from leveret.broker.operations.audit import counted
from leveret.broker.operations.operations import Operations
from leveret.broker.state.retained import Search, key_of_row
from leveret.protocol.errors import AmqpError, Code
from leveret.protocol.strings import to_text
from leveret.storage.errors import StorageError

_ROWS_AT_ONCE = 64


class RetainedMessages:
    """Those whose topics the user has no right to are passed over."""

    def __init__(self, operations: Operations, right: Right) -> None:
        self._operations = operations
        self._right = right
        self._retained = operations.vhost.retained
        self._exchange = operations.vhost.context.settings.mqtt_exchange
        self._pace = Pace(operations.vhost.context.turns)
        operations.check(right, "exchange", self._exchange)

    async def _allows(self, row: bytes) -> bool:
        # As for an MQTT client, the rules see a topic's dots as dots.
        keys = [to_text(key_of_row(row)).replace("/", ".")]
        may_use = self._operations.may_use_topics
        return await decided(lambda: may_use(self._right, self._exchange, keys))

    async def _rows(self, search: Search) -> AsyncIterator[bytes]:
        while search.start is not None:
            for row in self._retained.find(search, _ROWS_AT_ONCE):
                if await self._allows(row):
                    yield row
            if self._pace.is_due():
                await self._pace.pause()

    async def _read(self, key: bytes) -> Message | None:
        if (row := self._retained.row_of(key)) is None:
            return None
        found: list[list[tuple[bytes, Message]] | StorageError] = []

        def take(done: Chore, result: list[tuple[bytes, Message]] | StorageError) -> None:
            found.append(result)
            done()

        await called_back(lambda done: self._retained.read([row], partial(take, done)))
        if isinstance(found[0], StorageError):
            raise AmqpError(Code.INTERNAL_ERROR, str(found[0]))
        return found[0][0][1] if found[0] else await self._read(key)  # It has just been replaced.

    async def browse(self, search: Search) -> AsyncIterator[Message]:
        async for row in self._rows(search):
            if (message := await self._read(key_of_row(row))) is not None:
                yield message

    async def delete(self, search: Search, shown_filter: str) -> int:
        count, vhost = 0, self._operations.vhost
        try:
            async for row in self._rows(search):
                count += self._retained.delete(key_of_row(row))
        finally:
            what = f"{counted(count, 'retained message')} that match {shown_filter!r}"
            self._operations.actor.did(f"deleted {what} in vhost {vhost.name!r}")
        return count
