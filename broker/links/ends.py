"""The broker at one end of a link: this one, or one that is dialled.

Both take AMQP's methods and raise BrokerError, so a link sets either up in the same way.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from leveret.broker.client.channel import Channel
from leveret.broker.client.client import Client, call, call_each
from leveret.broker.client.errors import BrokerError
from leveret.broker.core.coroutines import called_back
from leveret.broker.links.destinations import LocalDestination, RemoteDestination
from leveret.broker.links.pump import Destination, Pump, Source
from leveret.broker.links.sources import LocalSource, RemoteSource
from leveret.broker.operations.link_rights import LinkRights
from leveret.broker.operations.operations import Operations
from leveret.broker.queues.arguments import check_consumer_arguments
from leveret.broker.routing.hops import Stop
from leveret.broker.state.node import Node
from leveret.protocol.errors import AmqpError, Code, access_refused
from leveret.protocol.methods import encode_method
from leveret.protocol.tables import Table
from leveret.protocol.uris import Uri

# Requests sent ahead of their replies.
_PIPELINE = 100
_REQUEST_UNITS = 300


class Declared(NamedTuple):
    queue: str
    ready: int


class End:
    def __init__(self, uri: Uri, cluster_name: str, cluster_id: str) -> None:
        self.uri = uri
        self.stop = Stop(cluster_name, cluster_id, uri.vhost)
        self.failure: BrokerError | None = None
        self.on_lost: Callable[[BrokerError], None] = lambda _: None

    def fail(self, failure: BrokerError) -> None:
        if self.failure is None:
            self.failure = failure
            self.on_lost(failure)
            self._hang_up()

    def close(self) -> None:
        self.fail(BrokerError("it was closed"))

    def _hang_up(self) -> None:
        pass

    async def closed(self) -> None:
        pass

    def check_rights(self) -> None:
        """Someone may have lost one."""

    def reads(self, vhost: str, queue: str) -> bool:
        """Whether it is a consumer of this broker's queue."""
        return False

    async def ask_each(self, name: str, requests: list[dict[str, Any]]) -> None:
        raise NotImplementedError

    async def ask(self, name: str, /, **fields: Any) -> None:
        await self.ask_each(name, [fields])

    async def declare_queue(self, **fields: Any) -> Declared:
        raise NotImplementedError

    async def ensure_queue(self, name: str, **fields: Any) -> Declared:
        """One that exists is taken as it is."""
        try:
            return await self.declare_queue(queue=name, passive=True)
        except BrokerError as error:
            if error.code != Code.NOT_FOUND:
                raise
        return await self.declare_queue(queue=name, **fields)

    async def source(self, pump: Pump, queue: str, tag: str, arguments: Table) -> Source:
        raise NotImplementedError

    async def destination(
        self, pump: Pump, confirms: bool, on_unroutable: Callable[[], bool]
    ) -> Destination:
        raise NotImplementedError


class RemoteEnd(End):
    def __init__(self, client: Client) -> None:
        super().__init__(client.uri, client.told("cluster_name"), client.told("cluster_id"))
        self.client = client
        self._commands: Channel | None = None
        client.on_lost = self.fail

    def _hang_up(self) -> None:
        self.client.close()

    async def closed(self) -> None:
        await self.client.closed()

    async def _for_commands(self) -> Channel:
        """A refusal closes it, so messages have another."""
        if self._commands is None or self._commands.failure is not None:
            self._commands = await self.client.channel()
        return self._commands

    async def ask_each(self, name: str, requests: list[dict[str, Any]]) -> None:
        for first in range(0, len(requests), _PIPELINE):
            some = [encode_method(name, **each) for each in requests[first : first + _PIPELINE]]
            await call_each(await self._for_commands(), some)

    async def declare_queue(self, **fields: Any) -> Declared:
        reply = await call(await self._for_commands(), "queue.declare", **fields)
        return Declared(reply.queue, reply.message_count)

    async def _for_messages(self) -> Channel:
        channel = await self.client.channel()
        if channel.failure is not None:
            raise channel.failure
        channel.on_closed = self.fail
        return channel

    async def source(self, pump: Pump, queue: str, tag: str, arguments: Table) -> Source:
        channel = await self._for_messages()
        return RemoteSource(pump, self.client.dialled, channel, queue, tag, arguments)

    async def destination(
        self, pump: Pump, confirms: bool, on_unroutable: Callable[[], bool]
    ) -> Destination:
        channel = await self._for_messages()
        if confirms:
            await call(channel, "confirm.select")
        return RemoteDestination(pump, self.client, channel, confirms, on_unroutable)


def _as_peer_error(error: AmqpError) -> BrokerError:
    return BrokerError(str(error), error.code)


class LocalEnd(End):
    """It has the rights that the link's `maker` has at each moment. None is the operator."""

    def __init__(self, node: Node, uri: Uri, maker: str | None) -> None:
        super().__init__(uri, node.cluster_name, node.cluster_id)
        self._node = node
        self._maker = maker
        self._reads: str | None = None
        try:
            self.operations = self._enter()
        except AmqpError as error:
            raise BrokerError(error.reason.strip().rpartition("\n")[2], error.code) from None

    def _enter(self) -> Operations:
        principal = LinkRights(self._node, self._maker).within(self.uri)
        return Operations(self._node, self.uri.vhost, principal)

    def check_rights(self) -> None:
        try:
            now, before = self._enter(), self.operations
            if now.principal is not before.principal or now.vhost is not before.vhost:
                raise access_refused("its user or its vhost has been replaced")
            if self._reads is not None:
                now.check("read", "queue", self._reads)
        except AmqpError as error:
            self.fail(BrokerError(error.reason, error.code))

    def reads(self, vhost: str, queue: str) -> bool:
        return self.failure is None and (self.uri.vhost, self._reads) == (vhost, queue)

    async def ask_each(self, name: str, requests: list[dict[str, Any]]) -> None:
        context = self._node.context
        for fields in requests:
            if context.turns.is_busy():
                await called_back(context.turns.when_room)
            if self.failure is not None:
                raise self.failure
            context.turns.spent += _REQUEST_UNITS
            try:
                self._do(name, fields)
            except AmqpError as error:
                raise _as_peer_error(error) from None

    def _do(self, name: str, fields: dict[str, Any]) -> None:
        operations, arguments = self.operations, fields.get("arguments", {})
        key = fields.get("routing_key", "")
        match name:
            case "queue.bind":
                operations.bind(fields["exchange"], "queue", fields["queue"], key, arguments)
            case "queue.delete":
                operations.delete_queue(fields["queue"])
            case "exchange.bind":
                operations.bind(fields["source"], "exchange", fields["destination"], key, arguments)
            case "exchange.unbind":
                operations.unbind(
                    fields["source"], "exchange", fields["destination"], key, arguments
                )
            case "exchange.delete":
                operations.delete_exchange(fields["exchange"])
            case "exchange.declare" if fields.get("passive"):
                operations.passive_exchange(fields["exchange"])
            case "exchange.declare":
                flags = fields["durable"], fields["auto_delete"], fields["internal"]
                operations.declare_exchange(
                    fields["exchange"], fields["exchange_type"], *flags, arguments
                )
            case _:
                raise NotImplementedError(name)

    async def declare_queue(self, **fields: Any) -> Declared:
        try:
            if fields.get("passive"):
                queue = self.operations.passive_queue(fields["queue"])
            else:
                flags = fields["durable"], False, fields.get("auto_delete", False)
                queue = self.operations.declare_queue(fields["queue"], *flags, fields["arguments"])
        except AmqpError as error:
            raise _as_peer_error(error) from None
        return Declared(queue.name, queue.depth.count)

    async def source(self, pump: Pump, queue: str, tag: str, arguments: Table) -> Source:
        subject = self.operations.subject("queue", queue)
        try:
            found = self.operations.readable_queue(queue)
            check_consumer_arguments(arguments, found.kind, subject)
        except AmqpError as error:
            raise _as_peer_error(error) from None
        self._reads = queue
        return LocalSource(pump, found, arguments, lambda why: self.fail(BrokerError(why)))

    async def destination(
        self, pump: Pump, confirms: bool, on_unroutable: Callable[[], bool]
    ) -> LocalDestination:
        return LocalDestination(pump, self.operations, self._node.alarms, confirms, on_unroutable)
