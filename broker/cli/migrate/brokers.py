"""The two brokers of a migration, each with its HTTP API and its AMQP connections."""

import asyncio
from dataclasses import replace
from typing import Any

from leveret.broker.cli.ctl.api import Api
from leveret.broker.cli.ctl.failure import UNAVAILABLE, Failure
from leveret.broker.client.channel import Channel
from leveret.broker.client.client import Client
from leveret.broker.client.errors import BrokerError
from leveret.broker.core.context import Context
from leveret.broker.sessions.output import Flusher, Watcher
from leveret.broker.state.node import CLUSTER_ID
from leveret.protocol.tables import as_bool, as_table
from leveret.protocol.uris import Uri

STATISTICS_SECONDS = 7  # By which RabbitMQ's API, and its count of a stream, may trail.

Object = dict[str, Any]

_CHANNELS = 250  # On one connection.
_QUEUE_COLUMNS = (
    "vhost,name,type,durable,auto_delete,exclusive,arguments,effective_policy_definition,"
    "messages,messages_unacknowledged,messages_dlx,message_bytes"
)


class Broker:
    """`role` is `source` or `target`."""

    def __init__(self, role: str, api: Api, uri: Uri, context: Context) -> None:
        self.role = role
        self.api = api
        self.uri = uri
        self.login = "guest" if uri.user is None else uri.user
        self.overview: Object = {}
        self.cluster_id: object = None
        self.blocked = ""  # Why it takes no publishes, if so.
        self.publishes_into_queues = False
        self._context = context
        self._flusher = Flusher(context.turns, Watcher(), lambda: True)
        self._clients: dict[str, list[Client]] = {}  # By vhost.
        self._owners: dict[Channel, Client] = {}
        self._askers: dict[str, Channel] = {}
        self._dialling = asyncio.Lock()
        self._asking = asyncio.Lock()

    @property
    def product(self) -> str:
        return str(self.overview.get("product_name", "RabbitMQ"))

    def __str__(self) -> str:
        version = self.overview.get("product_version") or self.overview.get("rabbitmq_version")
        return f"{self.product} {version} at {self.uri.host}:{self.uri.port}"

    async def ask(self, method: str, where: str, body: object = None, **query: object) -> Any:
        """Raises Failure."""
        try:
            return await asyncio.to_thread(self.api.request, method, where, body, **query)
        except Failure as failure:
            reason = " ".join(failure.lines)
            raise Failure(failure.status, f"the {self.role}'s API: {reason}") from None

    async def identify(self) -> None:
        self.overview = await self.ask("GET", "overview")
        parameters = {p["name"]: p["value"] for p in await self.ask("GET", "global-parameters")}
        self.cluster_id = parameters.get(CLUSTER_ID)

    async def queues(self) -> list[Object]:
        listed: list[Object] = await self.ask("GET", "queues", columns=_QUEUE_COLUMNS)
        return listed

    async def channel(self, vhost: str) -> Channel:
        client = await self._client(vhost)
        channel = await client.channel()
        self._owners[channel] = client
        return channel

    async def _client(self, vhost: str) -> Client:
        async with self._dialling:
            clients = self._clients[vhost] = [
                client
                for client in self._clients.get(vhost, [])
                if client.connection.failure is None
            ]
            for client in clients:
                if len(client.connection.channels) < min(_CHANNELS, client.connection.channel_max):
                    return client
            client = Client(
                replace(self.uri, vhost=vhost), "leveret migrate", self._context, self._flusher
            )
            try:
                await client.open()
                self._check_identity(client)
            except BaseException:
                client.abort()
                raise
            client.on_change = lambda: self._set_blocked(client.connection.blocked)
            clients.append(client)
            return client

    def owner(self, channel: Channel) -> Client:
        return self._owners[channel]

    def _set_blocked(self, reason: str) -> None:
        self.blocked = reason

    def _check_identity(self, client: Client) -> None:
        """With the AMQP URLs swapped, messages would go the wrong way."""
        pairs = [(client.connection.told("cluster_name"), self.overview.get("cluster_name"))]
        if client.connection.told("product") == "Leveret" or self.product == "Leveret":
            pairs = [(client.connection.told("cluster_id"), self.cluster_id)]
        if any(told != known for told, known in pairs):
            raise Failure(UNAVAILABLE, f"the {self.role}'s two URLs lead to different brokers")
        capabilities = as_table(client.connection.properties.get("capabilities")) or {}
        self.publishes_into_queues = as_bool(capabilities.get("publish_into_queue")) is True

    async def counts(self, vhost: str, queue: str) -> tuple[int, int]:
        """Its ready messages and its consumers. RabbitMQ's API trails by seconds; this does not."""
        async with self._asking:
            channel = self._askers.get(vhost)
            if channel is None or channel.failure is not None:
                channel = self._askers[vhost] = await self.channel(vhost)
            reply = await self.owner(channel).call(
                channel, "queue.declare", queue=queue, passive=True
            )
            return reply.message_count, reply.consumer_count

    async def close(self) -> None:
        clients = [client for clients in self._clients.values() for client in clients]
        self._clients = {}
        for client in clients:
            client.close()
        for client in clients:
            await client.closed()


def blaming(broker: Broker, error: BrokerError) -> BrokerError:
    return BrokerError(f"the {broker.role}: {error}", error.code)
