"""A shovel: a link from a queue or an exchange to another, which may end by itself."""

import asyncio
from functools import partial

from leveret.broker.client.errors import BrokerError
from leveret.broker.client.streams import STREAM_OFFSET
from leveret.broker.core.clock import SECOND
from leveret.broker.links.destinations import LocalDestination
from leveret.broker.links.ends import Declared, End, LocalEnd
from leveret.broker.links.link import Link, Side, fitted
from leveret.broker.links.pump import Destination, Source
from leveret.broker.links.rewriting import ShovelRewriter
from leveret.broker.links.runner import Runner, log
from leveret.broker.operations.audit import counted
from leveret.broker.queues.arguments import STREAM
from leveret.broker.queues.queue import Queue
from leveret.broker.state.parameter_keys import ON_CONFIRM
from leveret.broker.state.records import ParameterRecord
from leveret.broker.state.shovels import PURPOSE, QUEUE_LENGTH, SHOVEL, ShovelEnd, read_shovel
from leveret.broker.state.vhost import VirtualHost
from leveret.protocol.tables import (
    Table,
    as_text,
    long_field,
    table_from_python,
    text_field,
    timestamp_field,
)
from leveret.storage.records import NEVER

_RETRY_SECONDS = 5  # For refusals, if it is not to reconnect.


class Shovel(Link):
    event_prefix = "shovel.worker"
    down_status = "terminated"

    def __init__(self, runner: Runner, vhost: VirtualHost, record: ParameterRecord) -> None:
        self.record = record
        self.settings = terms = read_shovel(record.value)
        to = terms.destination
        address = (to.exchange, to.key) if to.queue is None else ("", to.queue)
        clock = vhost.context.clock if terms.timestamp_header else None
        self._rewriter = ShovelRewriter(*address, terms.properties, clock)
        super().__init__(
            runner,
            vhost,
            f"Shovel {record.name}",
            record.user,
            (Side("source", terms.source.uris), Side("destination", to.uris)),
            self._rewriter,
            terms.prefetch,
            terms.reconnect_delay or _RETRY_SECONDS,
        )
        self.reconnects = terms.reconnect_delay > 0
        # The queue through which it reads an exchange of this broker.
        self.private_queue = fitted(f"shovel: {record.name} ({vhost.name})")
        self._has_begun = False
        self._began_at = record.began_at
        self._counted = terms.delete_after != QUEUE_LENGTH
        if isinstance(terms.delete_after, int):
            self.pump.remaining = terms.delete_after

    def take_up(self) -> None:
        """After a restart, the count and the offset go on from where its predecessor was."""
        now = self.vhost.parameters.get((SHOVEL, self.record.name))
        if now is not None and now.value is self.record.value and not self._has_begun:
            self.record = now
            self.pump.bookmark.move_to(now.offset)
            self._began_at = now.began_at
            if now.remaining is not None:
                self.pump.remaining = min(self.pump.remaining, now.remaining)
        self._has_begun = True

    def labels(self) -> dict[str, str]:
        return {"type": SHOVEL, "name": self.record.name}

    async def _queue_at(self, end: End, terms: ShovelEnd, name: str) -> Declared:
        if terms.predeclared:
            return await end.declare_queue(queue=name, passive=True)
        return await end.ensure_queue(name, durable=True, arguments=terms.queue_arguments)

    async def open_source(self, end: End) -> Source:
        terms = self.settings.source
        if terms.queue is not None:
            declared = await self._queue_at(end, terms, terms.queue)
        else:
            declared = await self._tap(end, terms)
        arguments = self._consumer_arguments(end, declared.queue)
        source = await end.source(self.pump, declared.queue, fitted(self.label), arguments)
        if not self._counted:
            # After a crash, a few more may have gone than the log knows of.
            self.pump.remaining = min(self.pump.remaining, declared.ready)
            self._counted = True
        self._write_trail()
        return source

    def _consumer_arguments(self, end: End, queue: str) -> Table:
        """In a stream it goes on where it has left off."""
        arguments, bookmark = self.settings.consumer_arguments, self.pump.bookmark
        is_local = isinstance(end, LocalEnd) and end.operations.vhost.queues[queue].kind == STREAM
        if not is_local and STREAM_OFFSET not in arguments:
            return arguments
        start = as_text(arguments.get(STREAM_OFFSET))
        if self.settings.delete_after == QUEUE_LENGTH and start != "first":
            raise BrokerError(f"in a stream, {QUEUE_LENGTH} needs the {STREAM_OFFSET} 'first'")
        if (offset := bookmark.offset()) is not None:
            bookmark.move_to(offset)  # What the last source had not settled comes again.
            return arguments | {STREAM_OFFSET: long_field(offset)}
        if self._began_at is None:
            self._began_at = self.context.clock.now // SECOND
        elif start == "next":  # Another broker tells an offset only with a message.
            return arguments | {STREAM_OFFSET: timestamp_field(self._began_at)}
        return arguments

    async def _tap(self, end: End, terms: ShovelEnd) -> Declared:
        """Here the queue is durable. At another broker it would be left to grow if we vanished."""
        key = terms.key or ""
        await end.ask("exchange.declare", exchange=terms.exchange, passive=True)
        if not isinstance(end, LocalEnd):
            declared = await end.declare_queue(exclusive=True)
        else:
            purpose = {PURPOSE: text_field(SHOVEL)}
            declared = await end.ensure_queue(self.private_queue, durable=True, arguments=purpose)
            vhost = end.operations.vhost
            queue = vhost.queues[declared.queue]
            if not _is_private(queue):
                raise BrokerError(f"it needs the name of queue '{queue.name}' for its own")
            # From before the shovel was changed.
            wanted = terms.exchange, key
            vhost.unbind([each for each in queue.inbound if (each.source.name, each.key) != wanted])
        await end.ask("queue.bind", queue=declared.queue, exchange=terms.exchange, routing_key=key)
        return declared

    async def open_destination(self, end: End) -> Destination:
        terms = self.settings.destination
        if terms.queue is not None:
            await self._queue_at(end, terms, terms.queue)
        elif terms.exchange:
            await end.ask("exchange.declare", exchange=terms.exchange, passive=True)

        def on_unroutable() -> bool:
            if terms.queue is not None:  # Opening the end again declares it again.
                end.fail(BrokerError(f"queue '{terms.queue}' is gone"))
            return True

        confirms = self.settings.ack_mode == ON_CONFIRM
        destination = await end.destination(self.pump, confirms, on_unroutable)
        if isinstance(destination, LocalDestination):
            destination.to_one_queue = terms.queue is not None
        self._write_trail()
        return destination

    def _write_trail(self) -> None:
        if self.settings.forward_headers:
            trail: dict[str, object] = {
                "shovelled-by": self.runner.node.cluster_name,
                "shovel-type": "dynamic",
                "shovel-name": self.record.name,
                "shovel-vhost": self.vhost.name,
                "src-uri": str(self.source.uri),
                "dest-uri": str(self.destination.uri),
            }
            for side, end in (("src", self.settings.source), ("dest", self.settings.destination)):
                trail |= {f"{side}-{key}": name for key, name in end.named().items()}
            self._rewriter.trail = table_from_python(trail)

    def changed(self) -> None:
        super().changed()
        remaining = None if self.pump.remaining == NEVER else self.pump.remaining
        offset = self.pump.bookmark.offset()
        record = self.record._replace(remaining=remaining, offset=offset, began_at=self._began_at)
        if record == self.record or not (self._has_begun and self.is_current()):
            return
        if remaining != 0:
            # In the batch that settles the messages, so that a crash makes it begin nothing anew.
            self.record = self.vhost.parameters[SHOVEL, record.name] = record
            self.runner.node.registry.catalog.put(self.record)
        else:
            self.vhost.delete_parameter(SHOVEL, record.name)
            moved = counted(self.pump.forwarded)
            log.info("%r in vhost %r is done, after %s", self.label, self.vhost.name, moved)

    def is_current(self) -> bool:
        return self.vhost.parameters.get((SHOVEL, self.record.name)) is self.record

    def tapped_vhosts(self) -> set[str]:
        """Those of this broker in which it may have its private queue."""
        source = self.settings.source
        return {uri.vhost for uri in source.uris if not uri.host and source.queue is None}

    def retire(self, seconds: float, successor: "Shovel | None") -> asyncio.Task[None]:
        """Its private queue takes nothing more, and goes unless messages are left in it."""
        stopped = self.stop(seconds, False)
        if successor is None:
            self._announce("removed")
        for name in self.tapped_vhosts() - (successor.tapped_vhosts() if successor else set()):
            vhost = self.runner.node.vhosts.get(name)
            queue = vhost and vhost.queues.get(self.private_queue)
            if vhost and queue and _is_private(queue):
                vhost.unbind(list(queue.inbound))
                if queue.total():
                    stopped.add_done_callback(partial(self._leave_later, vhost, queue))
                else:
                    vhost.delete_queue(queue)
        return stopped

    def _leave_later(self, vhost: VirtualHost, queue: Queue, _: object) -> None:
        self.context.turns.soon(partial(self._leave, vhost, queue))

    def _leave(self, vhost: VirtualHost, queue: Queue) -> None:
        if queue.deleted or queue.inbound or queue.consumers.all or self.context.stopping:
            return  # A new shovel of this name may have taken it over.
        if left := queue.total():
            log.warning("%r has left %s in queue %r", self.label, counted(left), queue.name)
        else:
            vhost.delete_queue(queue)


def _is_private(queue: Queue) -> bool:
    return as_text(queue.arguments.get(PURPOSE)) == SHOVEL
