"""Copies a stream. Reading removes nothing, so the target keeps a note of how far the copy is."""

import contextlib
from collections import OrderedDict
from typing import Any

from leveret.broker.cli.ctl.api import path
from leveret.broker.cli.ctl.failure import Failure
from leveret.broker.cli.migrate.moving import Carrier
from leveret.broker.client.channel import Delivery
from leveret.broker.client.errors import PeerError
from leveret.protocol.errors import Code
from leveret.protocol.properties import HEADERS, get_headers, with_headers, with_property
from leveret.protocol.tables import Table, as_int, long_field

_OFFSET = "x-stream-offset"


class StreamCarrier(Carrier):
    async def open(self) -> None:
        await super().open()
        task, target = self.task, self._target
        self._offsets: OrderedDict[int, int] = OrderedDict()  # Of those under way, by tag.
        self._after_last = 0
        notes = {p["name"]: p["value"] for p in await self._ask("GET", "global-parameters")}
        note = notes.get(task.own_name)
        self.found = (await target.counts(task.vhost, task.name))[0]  # Messages on the target.
        if isinstance(note, dict) and note.get("source") == self._source.cluster_id:
            self._noted = self._after_last = int(note["next"])
        elif self.found:
            raise PeerError("the target's stream has messages already", Code.PRECONDITION_FAILED)
        else:
            self._noted = -1
            await self.note_progress()

    async def _ask(self, method: str, where: str, body: object = None) -> Any:
        """A target that is away holds up this stream, and must not end the whole migration."""
        try:
            return await self._target.ask(method, where, body)
        except Failure as failure:
            raise PeerError(" ".join(failure.lines)) from None

    def start(self) -> Table:
        return {_OFFSET: long_field(self._after_last)}

    def header_for(self, delivery: Delivery) -> bytes:
        headers = get_headers(delivery.header)
        offset = self._offsets[delivery.tag] = as_int(headers.pop(_OFFSET, None)) or 0
        self._after_last = offset + 1
        if headers:
            return with_headers(delivery.header, headers)
        return with_property(delivery.header, HEADERS, b"")

    def arrived(self, tag: int) -> None:
        super().arrived(tag)
        del self._offsets[tag]

    async def note_progress(self) -> None:
        following = next(iter(self._offsets.values()), self._after_last)
        if following != self._noted:
            task = self.task
            note = {"vhost": task.vhost, "stream": task.name, "source": self._source.cluster_id}
            where = path("global-parameters", task.own_name)
            await self._ask("PUT", where, {"value": note | {"next": following}})
            self._noted = following

    async def close(self, patience: float) -> None:
        await super().close(patience)
        if self.received:
            with contextlib.suppress(PeerError):  # The next try repeats what is not noted.
                await self.note_progress()
