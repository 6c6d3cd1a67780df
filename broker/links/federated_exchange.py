"""A federated exchange's link: collects upstream what the bindings here want, and brings it.

Upstream it has a queue, fed by an internal exchange that has a copy of each binding. The names are
RabbitMQ's, so either broker can stand at either end. The link cannot list what it bound before, so
on each connection it builds a second such exchange and then deletes the first.
"""

import asyncio
from collections import Counter, deque
from typing import Any

from leveret.broker.client.errors import BrokerError
from leveret.broker.core.coroutines import called_back
from leveret.broker.core.settings import Settings
from leveret.broker.links.ends import End
from leveret.broker.links.federation import FederationLink
from leveret.broker.links.link import fitted
from leveret.broker.links.pump import Destination, Source
from leveret.broker.links.rewriting import ExchangeRewriter, prepend
from leveret.broker.links.runner import Runner, log
from leveret.broker.routing.exchange import Exchange
from leveret.broker.routing.hops import FEDERATION_UPSTREAM, Stop
from leveret.broker.routing.resources import Binding
from leveret.broker.state.shovels import PURPOSE
from leveret.broker.state.upstreams import Upstream
from leveret.broker.state.vhost import VirtualHost
from leveret.protocol.errors import Code
from leveret.protocol.strings import SHORT_STRING_MAX
from leveret.protocol.tables import Table, as_array, as_int, as_table, table_from_python, text_field

_BOUND_FROM = "x-bound-from"
_BINDINGS_AT_ONCE = 100
_BINDING_UNITS = 150
# RabbitMQ's answers to an exchange type that it lacks, in 3.x and in 4.x.
_UNKNOWN_TYPE = (Code.COMMAND_INVALID, Code.PRECONDITION_FAILED)


class ExchangeLink(FederationLink):
    def __init__(
        self, runner: Runner, vhost: VirtualHost, exchange: Exchange, upstream: Upstream
    ) -> None:
        self._here = Stop(runner.node.cluster_name, runner.node.cluster_id, vhost.name)
        self._rewriter = ExchangeRewriter(
            exchange.name, upstream.trusts_user_id, self._here, upstream.max_hops
        )
        super().__init__(runner, vhost, exchange, upstream, self._rewriter)
        self.outlasts_restart = exchange.durable
        self._exchange = exchange
        self._has_plugin = True  # Until the upstream refuses federation's exchange type.
        self._suffix = ""  # Of the internal exchange that is being kept up to date.
        # The bindings that have come or gone since, and how many share each copy.
        self._changes: deque[tuple[Binding, bool]] = deque()
        self._copies: Counter[tuple[str, bytes]] = Counter()
        vhost.binding_watchers.setdefault(exchange, []).append(self._binding_changed)

    def queue_name(self, upstream_vhost: str) -> str:
        here, exchange = self._here, self._exchange.name
        name = here.cluster_name
        if name == Settings.cluster_name:
            # Two brokers that were given no name must not share a queue.
            name += f"-{here.cluster_id[-8:]}"
        if upstream_vhost != here.vhost:
            name += f":{here.vhost}:{exchange}"
        elif exchange != self.upstream_name:
            name += f":{exchange}"
        return fitted(f"federation: {self.upstream_name} -> {name}", SHORT_STRING_MAX - 2)

    async def open_destination(self, end: End) -> Destination:
        # With some binding left, a message that fits none was for one that has been removed since.
        # Keeping it would stop all the others.
        return await self.downstream(end, lambda: not self._exchange.bindings)

    async def open_source(self, end: End) -> Source:
        queue = self.queue_name(end.uri.vhost)
        self._suffix = ""
        self._rewriter.set_origin(str(end.uri), self.upstream_name, end.stop)
        await self._declare_queue(end, queue)
        if not await _has_exchange(end, self.upstream_name):
            own = self._exchange
            await _declare_exchange(
                end,
                self.upstream_name,
                own.kind,
                own.durable,
                own.auto_delete,
                False,
                own.arguments,
            )
        if await _has_exchange(end, f"{queue} B"):
            # A switch that was cut short leaves both, and then either may be the complete one.
            has_both = await _has_exchange(end, f"{queue} A")
            await self._switch(end, queue, "A", "B")
            if has_both:
                await self._switch(end, queue, "B", "A")
        else:
            await self._switch(end, queue, "B", "A")
        return await end.source(self.pump, queue, fitted(self.consumer_tag), {})

    async def _declare_queue(self, end: End, name: str) -> None:
        upstream = self.upstream
        given = {"x-expires": upstream.expires, "x-message-ttl": upstream.message_ttl}
        values: dict[str, object] = {PURPOSE: "federation", "x-queue-type": upstream.queue_type}
        arguments = table_from_python(values | {k: v for k, v in given.items() if v is not None})
        try:
            await end.declare_queue(queue=name, durable=True, arguments=arguments)
        except BrokerError as error:
            if error.code != Code.PRECONDITION_FAILED:
                raise
            # The upstream's terms have changed, which is no reason to lose what has gathered.
            if (await end.ensure_queue(name, durable=True, arguments=arguments)).ready:
                log.warning("%r keeps its queue's old terms until it restarts empty", self.label)
                return
            await end.ask("queue.delete", queue=name)
            await end.declare_queue(queue=name, durable=True, arguments=arguments)

    async def _switch(self, end: End, queue: str, fresh: str, stale: str) -> None:
        await self._declare_internal(end, f"{queue} {fresh}")
        await end.ask("queue.bind", queue=queue, exchange=f"{queue} {fresh}")
        self._suffix = fresh
        self._copies.clear()
        self._changes = deque((each, True) for each in self._exchange.bindings.values())
        await self.tend_source(end)
        await end.ask("exchange.delete", exchange=f"{queue} {stale}")

    async def _declare_internal(self, end: End, name: str) -> None:
        if await _has_exchange(end, name):
            return
        here = self._here
        values: dict[str, object] = {PURPOSE: "federation"}
        if self._has_plugin:
            hops = values | {
                "x-max-hops": self.upstream.max_hops,
                "x-downstream-name": here.cluster_name,
                "x-downstream-id": here.cluster_id,
                "x-downstream-vhost": here.vhost,
            }
            try:
                await _declare_exchange(
                    end, name, FEDERATION_UPSTREAM, True, True, True, table_from_python(hops)
                )
                return
            except BrokerError as error:
                if error.code not in _UNKNOWN_TYPE:
                    raise
                self._has_plugin = False  # Then what has come too far is stopped here.
        await _declare_exchange(end, name, "fanout", True, True, True, table_from_python(values))

    # Bindings

    def _binding_changed(self, binding: Binding, added: bool) -> None:
        end = self.source.end
        if self._suffix and end is not None and end.failure is None:
            self._changes.append((binding, added))
            self.source.woken.set()
        if added and self.pump.refusal:
            self.pump.retry()

    async def tend_source(self, end: End) -> None:
        changes, context = self._changes, self.context
        internal = f"{self.queue_name(end.uri.vhost)} {self._suffix}"
        while changes:
            if context.turns.is_spent():
                await called_back(context.turns.soon)
            adding = changes[0][1]
            requests: list[dict[str, Any]] = []
            for _ in range(_BINDINGS_AT_ONCE):
                if not changes or changes[0][1] != adding:
                    break
                context.turns.spent += _BINDING_UNITS
                binding = changes.popleft()[0]
                if self._counts(binding, adding) and (arguments := self._arguments(end, binding)):
                    ends = {"source": self.upstream_name, "destination": internal}
                    requests.append({**ends, "routing_key": binding.key, "arguments": arguments})
            await end.ask_each("exchange.bind" if adding else "exchange.unbind", requests)

    def _counts(self, binding: Binding, added: bool) -> bool:
        """Whether it is the first of its kind to come, or the last to go."""
        kind = binding.key, binding.packed_arguments
        self._copies[kind] += 1 if added else -1
        if not self._copies[kind]:
            del self._copies[kind]
        return self._copies[kind] == added

    def _arguments(self, end: End, binding: Binding) -> Table | None:
        """None for the copy of a binding further downstream that is to go no further up."""
        hops = self.upstream.max_hops
        if trail := as_array(binding.arguments.get(_BOUND_FROM)):
            hops = min(hops, (as_int((as_table(trail[0]) or {}).get("hops")) or 0) - 1)
            if hops <= 0 or end.stop.is_among(trail):
                return None
        whose = text_field(f"{self.vhost.name}:{self._exchange.name} {self._suffix}")
        arguments = dict(binding.arguments)
        hop = self._here.fields() | {"exchange": whose, "hops": b"s" + hops.to_bytes(2)}
        prepend(arguments, _BOUND_FROM, hop)
        return arguments

    # The end

    def stop(self, seconds: float, for_good: bool) -> asyncio.Task[None]:
        watchers = self.vhost.binding_watchers
        watchers[self._exchange].remove(self._binding_changed)
        if not watchers[self._exchange]:
            del watchers[self._exchange]
        return super().stop(seconds, for_good)

    def warn_if_moved(self, successor: Upstream | None) -> None:
        """The new address may be the same broker's, so deleting the queue could lose messages."""
        old = self.source.uri
        if successor is not None and str(old) not in map(str, successor.uris):
            queue = self.queue_name(old.vhost)
            log.warning("%r has a new URI, and leaves queue %r at %s", self.label, queue, old)

    async def tidy(self) -> None:
        """The internal exchanges go with their queue."""
        if not self.upstream.cleans_up:
            return
        end = None
        try:
            end = await self.reach(self.source)
            await end.ask("queue.delete", queue=self.queue_name(end.uri.vhost))
        except BrokerError as error:
            queue = self.queue_name(self.source.uri.vhost)
            log.warning("%r may have left queue %r upstream: %r", self.label, queue, str(error))
        finally:
            if end is not None:
                end.close()
        if end is not None:
            await end.closed()


async def _has_exchange(end: End, name: str) -> bool:
    try:
        await end.ask("exchange.declare", exchange=name, passive=True)
    except BrokerError as error:
        if error.code != Code.NOT_FOUND:
            raise
        return False
    return True


async def _declare_exchange(
    end: End,
    name: str,
    kind: str,
    durable: bool,
    auto_delete: bool,
    internal: bool,
    arguments: Table,
) -> None:
    flags = {"durable": durable, "auto_delete": auto_delete, "internal": internal}
    await end.ask(
        "exchange.declare", exchange=name, exchange_type=kind, arguments=arguments, **flags
    )
