"""Where the copy of a stream begins and ends. Reading removes nothing, so the target keeps a note.

The note names the last message that was copied, with a digest, which shows if the source's stream
has been replaced by another of the same name. The note also numbers the copy. Each copied message
carries that number, so that going back takes only what was published after or beside them.
"""

import asyncio
import contextlib
import time
from typing import NamedTuple

from leveret.broker.cli.ctl.api import path
from leveret.broker.cli.migrate.brokers import Broker
from leveret.broker.cli.migrate.queues import Move, Queue, own_name
from leveret.broker.cli.migrate.rewriting import StreamMessages, digest
from leveret.broker.client.channel import Delivery
from leveret.broker.client.errors import BrokerError
from leveret.broker.client.streams import STATISTICS_SECONDS, STREAM_OFFSET, offset_in
from leveret.broker.links.bookmark import Bookmark
from leveret.protocol.errors import Code
from leveret.protocol.tables import from_python

_LARGEST_CHUNK = 65535


class _Read(NamedTuple):
    offset: int
    digest: str


class _Note(NamedTuple):
    copy: int  # A later one has a higher number.
    last: _Read


_NOTHING = _Read(-1, "")


async def _peek(broker: Broker, stream: Queue, start: int | str, most: int) -> _Read | None:
    """The last message that a new consumer gets at once, if any comes."""
    last, has_come = None, asyncio.Event()

    def keep(delivery: Delivery) -> None:
        nonlocal last
        last = _Read(offset_in(delivery.header) or 0, digest(delivery.body, delivery.header))
        has_come.set()

    with contextlib.closing(await broker.channel(stream.vhost)) as opened:
        opened.channel.on_delivery = keep
        await opened.call("basic.qos", prefetch_count=most)
        arguments = {STREAM_OFFSET: from_python(start)}
        await opened.call("basic.consume", queue=stream.name, arguments=arguments)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(has_come.wait(), STATISTICS_SECONDS)
        # RabbitMQ sends a whole chunk before it answers again.
        reply = await opened.call("queue.declare", queue=stream.name, passive=True)
    if last is None and reply.message_count:
        raise BrokerError("the stream has messages, and delivers none")
    return last


async def offsets(broker: Broker, stream: Queue) -> range:
    """All its messages lie within these. RabbitMQ's count trails, so its stream is read."""
    async with broker.blaming():
        if broker.is_leveret:
            listed = await broker.ask("GET", path("queues", *stream.key))
            return range(listed["next_offset"] - listed["messages"], listed["next_offset"])
        last = await _peek(broker, stream, "last", _LARGEST_CHUNK)
        return range(0 if last is None else last.offset + 1)


def uncopied(move: Move, kept: range) -> int:
    return len(range(max(kept.start, move.next_offset or 0), kept.stop))


def _refusal(why: str) -> BrokerError:
    return BrokerError(f"{why}: delete the target's to copy it anew", Code.PRECONDITION_FAILED)


class StreamCopy:
    """The coroutines raise BrokerError."""

    def __init__(
        self,
        move: Move,
        source: Broker,
        target: Broker,
        rewriter: StreamMessages,
        bookmark: Bookmark,
    ) -> None:
        self._move = move
        self._stream = move.queue
        self._source = source
        self._target = target
        self._rewriter = rewriter
        self._bookmark = bookmark
        self._name = own_name(*move.queue.key)
        self._kept = range(0)  # At the source, when it was last asked.
        self._last = self._noted = _NOTHING

    async def backlog(self, looks_again: bool) -> int:
        """The first call finds out where to begin."""
        if self._bookmark.next is None:
            await self._begin()
        await self.note_progress()
        if looks_again and not uncopied(self._move, self._kept):
            self._kept = await offsets(self._source, self._stream)
        return uncopied(self._move, self._kept)

    async def _begin(self) -> None:
        source, target = self._source, self._target
        self._kept = await offsets(source, self._stream)
        there = await offsets(target, self._stream)
        ours, back = await self._note_at(target, source), await self._note_at(source, target)
        if not there.stop:  # Whatever a note says, that copy is gone.
            note = _Note(time.time_ns() // 1000, _NOTHING)
        elif back is not None and back.copy > (ours.copy if ours else 0):
            await self._check(target, there, back.last)
            note = _Note(back.copy, _NOTHING)
        elif ours is not None:
            await self._check(source, self._kept, ours.last)
            note = ours
        else:
            raise _refusal("the target's stream has messages already")
        self._rewriter.copy, self._last = note
        await self._write_note()
        self._bookmark.move_to(note.last.offset + 1)

    async def _note_at(self, broker: Broker, origin: Broker) -> _Note | None:
        async with broker.blaming():
            note = (await broker.global_parameters()).get(self._name)
        if isinstance(note, dict) and note.get("source") == origin.cluster_id:
            return _Note(note.get("copy", 0), _Read(*note["last"]))
        return None

    async def _check(self, broker: Broker, kept: range, last: _Read) -> None:
        """Whether the broker still has the stream that was read up to this message."""
        found = None
        if last.offset in kept:
            async with broker.blaming():
                found = await _peek(broker, self._stream, last.offset, 1)
        # A later offset than the noted one means that retention has removed that message.
        differs = found and found.offset == last.offset and not found.digest.startswith(last.digest)
        if differs or last.offset >= kept.stop:
            raise _refusal(f"the {broker.role}'s stream is not the one that was copied before")

    async def note_progress(self) -> None:
        following, digests = self._bookmark.offset(), self._rewriter.digests
        if following is None:
            return
        self._move.next_offset = following
        for offset in sorted(each for each in digests if each < following):
            self._last = _Read(offset, digests.pop(offset))
        if self._last != self._noted:
            await self._write_note()

    async def _write_note(self) -> None:
        stream, last = self._stream, self._last
        note = {"vhost": stream.vhost, "stream": stream.name, "source": self._source.cluster_id}
        note |= {"copy": self._rewriter.copy, "last": list(last)}
        async with self._target.blaming():
            await self._target.ask("PUT", path("global-parameters", self._name), {"value": note})
        self._noted = last
