"""Copies a stream. Reading removes nothing, so the target keeps a note of how far the copy is.

The note names the last message that was copied, with a digest. The next run begins at that one, and
so finds out if the source's stream has been replaced by another of the same name.
"""

import asyncio
import contextlib
import hashlib
from collections import OrderedDict
from typing import Any, NamedTuple

from leveret.broker.cli.ctl.api import path
from leveret.broker.cli.ctl.failure import Failure
from leveret.broker.cli.migrate.brokers import STATISTICS_SECONDS
from leveret.broker.cli.migrate.moving import Carrier
from leveret.broker.client.channel import Delivery
from leveret.broker.client.errors import BrokerError
from leveret.broker.client.streams import STREAM_OFFSET, offset_in
from leveret.protocol.errors import Code
from leveret.protocol.properties import HEADERS, get_headers, with_headers, with_property
from leveret.protocol.tables import Table, long_field


class _Copied(NamedTuple):
    offset: int
    digest: str


def _replaced() -> BrokerError:
    return BrokerError(
        "the source's stream is not the one that was copied before: delete the target's to copy "
        "it anew",
        Code.PRECONDITION_FAILED,
    )


class StreamCarrier(Carrier):
    async def open(self) -> None:
        await super().open()
        task, target = self.task, self._target
        self._under_way: OrderedDict[int, _Copied] = OrderedDict()  # By tag.
        self._arrived: set[int] = set()  # Those of them that wait only for earlier ones.
        self._last = self._noted = _Copied(-1, "")
        notes = {p["name"]: p["value"] for p in await self._ask("GET", "global-parameters")}
        note = notes.get(task.own_name)
        self.found = (await target.counts(task.vhost, task.name))[0]  # Messages on the target.
        has_copied = isinstance(note, dict) and _Copied(*note["last"]).digest
        for _ in range(STATISTICS_SECONDS if has_copied and target.product != "Leveret" else 0):
            if not self.found:
                await asyncio.sleep(1)
                self.found = (await target.counts(task.vhost, task.name))[0]
        if not self.found:  # Whatever a note says, that copy is gone.
            await self._note()
        elif isinstance(note, dict) and note.get("source") == self._source.cluster_id:
            self._last = self._noted = _Copied(*note["last"])
        else:
            raise BrokerError("the target's stream has messages already", Code.PRECONDITION_FAILED)
        self._awaited = self._last if self._last.digest else None

    async def _ask(self, method: str, where: str, body: object = None) -> Any:
        """A target that is away holds up this stream, and must not end the whole migration."""
        try:
            return await self._target.ask(method, where, body)
        except Failure as failure:
            raise BrokerError(" ".join(failure.lines)) from None

    def start(self) -> Table:
        return {STREAM_OFFSET: long_field(self._last.offset + (self._awaited is None))}

    @property
    def is_checking(self) -> bool:
        """The source has messages, and has not yet shown that they go on from the note."""
        return self._awaited is not None and self.task.ready > 0

    def check_end(self) -> None:
        """The source has fallen silent."""
        if self.is_checking:
            raise _replaced()

    def _delivered(self, delivery: Delivery) -> None:
        offset = offset_in(delivery.header) or 0
        copied = _Copied(offset, hashlib.sha256(delivery.body).hexdigest()[:16])
        awaited, self._awaited = self._awaited, None
        # A later offset than the noted one means that retention has removed that message.
        if awaited is None or offset > awaited.offset:
            self._under_way[delivery.tag] = copied
            super()._delivered(delivery)
        elif copied == awaited:
            self.ack(delivery.tag)
        else:
            self._fail(_replaced())

    def header_for(self, delivery: Delivery) -> bytes:
        headers = get_headers(delivery.header)
        headers.pop(STREAM_OFFSET, None)
        if headers:
            return with_headers(delivery.header, headers)
        return with_property(delivery.header, HEADERS, b"")

    def arrived(self, tag: int) -> None:
        super().arrived(tag)
        self._arrived.add(tag)
        while (first := next(iter(self._under_way), 0)) in self._arrived:
            self._arrived.remove(first)
            self._last = self._under_way.pop(first)

    async def note_progress(self) -> None:
        if self._last != self._noted:
            await self._note()

    async def _note(self) -> None:
        task, last = self.task, self._last
        note = {"vhost": task.vhost, "stream": task.name, "source": self._source.cluster_id}
        where = path("global-parameters", task.own_name)
        await self._ask("PUT", where, {"value": note | {"last": list(last)}})
        self._noted = last

    async def close(self, patience: float) -> None:
        await super().close(patience)
        if self.received:
            with contextlib.suppress(BrokerError):  # The next try repeats what is not noted.
                await self.note_progress()
