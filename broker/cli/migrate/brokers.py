"""The two brokers of a migration, each with its HTTP API and its AMQP connections."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from leveret.broker.cli.ctl.api import Api, path
from leveret.broker.cli.ctl.failure import UNAVAILABLE, Failure
from leveret.broker.cli.migrate.queues import PAUSED, Object, Queue, policies_by_vhost
from leveret.broker.client.channel import Channel
from leveret.broker.client.client import Client
from leveret.broker.client.errors import BrokerError
from leveret.broker.core.context import Context
from leveret.broker.sessions.output import Flusher, Watcher
from leveret.broker.state.node import CLUSTER_ID
from leveret.protocol.tables import long_field
from leveret.protocol.uris import Uri

LAST_IN_LINE = {"x-priority": long_field(-1)}  # The broker's own consumers come first.

_CHANNELS = 250  # On one connection.
_COUNTED_AT_ONCE = 16
_COUNT_SECONDS = 15
_PROMPT_SECONDS = 0.1  # RabbitMQ waits 250 ms for a quorum queue's counts.
_QUEUE_COLUMNS = "vhost,name,type,auto_delete,exclusive,arguments,state"
_SCHEDULE_COLUMNS = "state,groups,messages_retrying"


class OpenChannel(NamedTuple):
    client: Client
    channel: Channel

    async def call(self, name: str, /, **fields: Any) -> Any:
        return await self.client.call(self.channel, name, **fields)

    def close(self) -> None:
        self.client.close_channel(self.channel)


class Counts(NamedTuple):
    ready: int
    consumers: int


class Broker:
    """`role` is `source` or `target`."""

    def __init__(self, role: str, api: Api, uri: Uri, context: Context) -> None:
        self.role = role
        self.api = api
        self.uri = uri
        self.context = context
        self.overview: Object = {}
        self.cluster_id: object = None
        self.queues: dict[tuple[str, str], Queue] = {}  # As of `list_queues`.
        self._flusher = Flusher(context.turns, Watcher(), lambda: True)
        # By vhost, and by whether they carry messages. One that does may be blocked or not read.
        self._clients: dict[tuple[str, bool], list[Client]] = {}
        self._retired: list[Client] = []
        self._idle: dict[str, list[OpenChannel]] = {}  # For counting, by vhost.
        self._dialling = asyncio.Lock()
        self._counting = asyncio.Semaphore(_COUNTED_AT_ONCE)

    @property
    def is_leveret(self) -> bool:
        return "leveret_version" in self.overview

    def __str__(self) -> str:
        product = "Leveret" if self.is_leveret else "RabbitMQ"
        version = self.overview.get(f"{product.lower()}_version")
        return f"{product} {version} at {self.uri.host}:{self.uri.port}"

    def blamed(self, error: BrokerError) -> BrokerError:
        return BrokerError(f"the {self.role}: {error}", error.code)

    @contextlib.asynccontextmanager
    async def blaming(self) -> AsyncIterator[None]:
        """Whatever goes wrong within, over AMQP or HTTP, is a BrokerError that names the broker."""
        try:
            yield
        except BrokerError as error:
            raise self.blamed(error) from None
        except Failure as failure:
            raise BrokerError(" ".join(failure.lines)) from None

    # The HTTP API. These raise Failure.

    async def ask(self, method: str, where: str, body: object = None, **query: object) -> Any:
        return await self._asking(partial(self.api.request, method, where, body, **query))

    async def _asking(self, request: Callable[[], Any]) -> Any:
        try:
            return await asyncio.to_thread(request)
        except Failure as failure:
            reason = " ".join(failure.lines)
            raise Failure(failure.status, f"the {self.role}'s API: {reason}") from None

    async def global_parameters(self) -> Object:
        return {each["name"]: each["value"] for each in await self.ask("GET", "global-parameters")}

    async def set_aside(self) -> list[Object]:
        """The counts of its dropped messages. Only a Leveret from 0.3.0 on keeps any."""
        if not self.is_leveret:
            return []
        return await self._asking(partial(self.api.find, "dropped")) or []

    async def identify(self) -> None:
        self.overview = await self.ask("GET", "overview")
        self.cluster_id = (await self.global_parameters()).get(CLUSTER_ID)

    async def list_queues(self) -> None:
        listed = await self.ask("GET", "queues", columns=_QUEUE_COLUMNS, disable_stats="true")
        policies = policies_by_vhost(await self.ask("GET", "policies"))
        operators = policies_by_vhost(await self.ask("GET", "operator-policies"))
        queues = (
            Queue(each, policies.get(each["vhost"], []), operators.get(each["vhost"], []))
            for each in listed
        )
        self.queues = {queue.key: queue for queue in queues}

    async def holding_back(self, queue: Queue) -> str:
        """Why a queue of the source keeps messages from its consumers, if it does.

        Unlike its neighbours, this raises BrokerError.
        """
        if not self.is_leveret or queue.is_stream:
            return ""
        async with self.blaming():
            listed = await self.ask("GET", path("queues", *queue.key), columns=_SCHEDULE_COLUMNS)
        if listed.get("state") == "paused":
            return PAUSED
        if listed.get("groups") and listed.get("messages_retrying"):
            return "some of its keys wait for a retry on the source"
        return ""

    # AMQP. These raise BrokerError.

    async def channel(self, vhost: str, carries_messages: bool = False) -> OpenChannel:
        async with self._dialling:
            client = await self._client(vhost, carries_messages)
            opened = OpenChannel(client, client.connection.new_channel())
        try:
            await opened.call("channel.open")
        except BaseException:
            opened.close()
            raise
        return opened

    async def _client(self, vhost: str, carries_messages: bool) -> Client:
        clients = self._clients.setdefault((vhost, carries_messages), [])
        clients[:] = [client for client in clients if client.connection.failure is None]
        for client in clients:
            if len(client.connection.channels) < min(_CHANNELS, client.connection.channel_max):
                return client
        uri = replace(self.uri, vhost=vhost)
        client = Client(uri, "leveret migrate", self.context, self._flusher)
        try:
            await client.open()
            self._check_identity(client)
        except BaseException:
            client.abort()
            raise
        clients.append(client)
        return client

    def _check_identity(self, client: Client) -> None:
        """With the AMQP URLs swapped, messages would go the wrong way."""
        told = client.connection.told
        if told("cluster_id") or self.is_leveret:
            is_same = self.is_leveret and told("cluster_id") == self.cluster_id
        else:
            is_same = told("cluster_name") == self.overview.get("cluster_name")
        if not is_same:
            raise Failure(UNAVAILABLE, f"the {self.role}'s two URLs lead to different brokers")

    async def counts(self, queue: Queue, may_consume: bool = False) -> Counts:
        """As they are now, where RabbitMQ's API trails by seconds. Only a stream's count trails.

        `may_consume` is for a queue whose messages are being moved anyway.
        """
        async with self._counting:
            try:
                async with asyncio.timeout(_COUNT_SECONDS):
                    return await self._count(queue, may_consume)
            except TimeoutError:
                raise self.blamed(BrokerError("the queue does not answer")) from None
            except BrokerError as error:
                raise self.blamed(error) from None

    async def _count(self, queue: Queue, may_consume: bool) -> Counts:
        idle = self._idle.setdefault(queue.vhost, [])
        idle[:] = [each for each in idle if each.channel.failure is None]
        opened = idle.pop() if idle else await self.channel(queue.vhost)
        try:
            counts = await _declared_counts(opened, queue)
            # RabbitMQ answers with zeros for a quorum queue that is slow, or has no leader.
            if counts == (0, 0) and queue.kind == "quorum" and not self.is_leveret:
                if may_consume and queue.limit("delivery-limit") != 0:
                    return await _count_as_consumer(opened, queue)
                counts = await self._count_promptly(opened, queue)
            idle.append(opened)
            return counts
        finally:
            if opened not in idle:
                opened.close()

    async def _count_promptly(self, opened: OpenChannel, queue: Queue) -> Counts:
        """An answer that comes before RabbitMQ would give up waiting is the queue's own."""
        if queue.is_down:
            raise BrokerError("the queue does not answer")
        while True:
            began = time.monotonic()
            await opened.call("basic.qos")  # The queue has no part in this round trip.
            asked = time.monotonic()
            counts = await _declared_counts(opened, queue)
            if counts != (0, 0) or time.monotonic() - asked < asked - began + _PROMPT_SECONDS:
                return counts

    def log_in_again(self) -> None:
        """New channels get new connections, since RabbitMQ reads a user's tags at the login."""
        self._retired += [client for clients in self._clients.values() for client in clients]
        self._clients = {}

    async def close(self) -> None:
        self.log_in_again()
        clients, self._retired = self._retired, []
        for client in clients:
            client.close()
        for client in clients:
            await client.closed()


async def _declared_counts(opened: OpenChannel, queue: Queue) -> Counts:
    reply = await opened.call("queue.declare", queue=queue.name, passive=True)
    return Counts(reply.message_count, reply.consumer_count)


async def _count_as_consumer(opened: OpenChannel, queue: Queue) -> Counts:
    """An answer that counts a consumer is surely the queue's own, so this is one for a moment."""
    taken: list[None] = []
    opened.channel.on_delivery = lambda _: taken.append(None)
    await opened.call("basic.qos", prefetch_count=1)
    await opened.call("basic.consume", queue=queue.name, arguments=LAST_IN_LINE)
    while True:
        ready, consumers = await _declared_counts(opened, queue)
        if consumers:
            return Counts(ready + len(taken), consumers - 1)
        await asyncio.sleep(0.25)
