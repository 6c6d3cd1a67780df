"""The HTTP listeners. They listen at once, and load the HTTP libraries for the first client."""

import asyncio
import importlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, cast

from leveret.broker.config.plugins import WEB_AMQP
from leveret.broker.core.settings import Origin, Settings
from leveret.broker.management.heads import Heads
from leveret.broker.management.rates import Rates
from leveret.broker.management.running import HTTP_KINDS, Kind, Running, Standby
from leveret.broker.management.watchers import Watchers
from leveret.broker.management.web_sessions import WebSessions

MAX_CLIENTS = 256  # Of each kind.
# A client has the handshake's timeout for its first request. It has this many times as long for
# each later one, for sending a body, and for going on reading an answer.
PATIENCE = 6
_LAST_ANSWER_SECONDS = 1

log = logging.getLogger("leveret.http")


class Application(Protocol):
    """The part that `asgi.py` has, which is loaded late."""

    requests: set[asyncio.Task[None]]

    def protocol(self, client: "Client") -> asyncio.Protocol: ...


class Listeners(ABC):
    """The clients of one application."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.application: Application | None = None
        self.clients: dict[Kind, dict[Client, None]] = {}
        self._loading: asyncio.Task[None] | None = None
        self._chores: list[asyncio.Task[None]] = []

    @abstractmethod
    def _make_application(self) -> Application:
        """In another thread, since the imports take long."""

    def protocol_factory(self, kind: Kind, origin: Origin | None) -> Callable[[], asyncio.Protocol]:
        """The kinds `metrics` and `control` ask for no login, and `control` has every right."""
        assert kind in HTTP_KINDS
        return partial(Client, self, kind, origin)

    def amqp_factory(self, client: "Client") -> Callable[[], asyncio.Protocol] | None:
        """For a client that asks for a WebSocket, if it may have one."""
        return None

    def load(self) -> None:
        self._loading = self._loading or asyncio.create_task(self._load())

    async def _load(self) -> None:
        try:
            self.application = await asyncio.to_thread(self._make_application)
        except Exception:
            log.exception("cannot load the HTTP API")
            self._loading = None
        for client in self._all_clients():
            if self.application:
                client.attach(self.application)
            else:
                client.transport.abort()

    def _all_clients(self) -> list["Client"]:
        return [client for clients in self.clients.values() for client in clients]

    async def close(self) -> None:
        """Requests under way get a moment to finish."""
        if self._loading:
            await self._loading
        requests = self.application.requests if self.application else set()
        if requests:
            await asyncio.wait(requests, timeout=_LAST_ANSWER_SECONDS)
        for client in self._all_clients():
            client.transport.abort()
        tasks = [*requests, *self._chores]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class Web(Listeners):
    """`more_endpoints` gives those that a higher layer adds under /api, once the API is loaded."""

    def __init__(self, service: Running, more_endpoints: Callable[[], list[Any]] = list) -> None:
        super().__init__(service.settings)
        self.more_endpoints = more_endpoints
        self.service = service
        self._attach()
        service.on_recovered.append(self._attach)
        self._chores.append(asyncio.create_task(self._sample_forever()))

    def _make_application(self) -> Application:
        return cast(Application, _imported("app").Application(self))

    def amqp_factory(self, client: "Client") -> Callable[[], asyncio.Protocol] | None:
        cluster = self.service.cluster
        is_drained = cluster is not None and cluster.is_drained and client.origin is None
        if client.kind != "management" or WEB_AMQP not in self.settings.plugin_listeners:
            return None
        return None if is_drained else partial(self.service.protocol_for, WEB_AMQP, client.origin)

    def _attach(self) -> None:
        self.rates = Rates(self.service.sessions)
        self.heads = Heads(self.service.node.context)
        self.sessions = WebSessions(self.service.node)
        self.watchers = Watchers(self.service.node)

    async def _sample_forever(self) -> None:
        while True:
            await asyncio.sleep(self.rates.seconds_to_next_tick())
            try:
                await self.rates.sample()
            except Exception:
                log.exception("sampling the rates hit a bug")


class StandbyWeb(Listeners):
    """For the requests that a cluster's standby answers itself."""

    def __init__(self, standby: Standby) -> None:
        super().__init__(standby.settings)
        self._standby = standby

    def _make_application(self) -> Application:
        return cast(Application, _imported("standby").StandbyApplication(self._standby))


def _imported(module: str) -> Any:
    return importlib.import_module(f"{__package__}.{module}")


class Client(asyncio.Protocol):
    """Stands before uvicorn's protocol, which would wait for ever on a slow or silent peer."""

    transport: asyncio.Transport

    def __init__(self, web: Listeners, kind: Kind, origin: Origin | None) -> None:
        self.kind = kind
        self.origin = origin
        self.busy = False  # With a request that has logged in.
        self.patience_seconds = PATIENCE * web.settings.handshake_timeout_ms / 1000
        self.amqp_factory = web.amqp_factory(self)
        self._web = web
        self._peers = web.clients.setdefault(kind, {})
        self._http: asyncio.Protocol | None = None
        self._early = b""
        self._reads = True  # Whether the client keeps up with what we send.
        self._deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._peers[self] = None
        if len(self._peers) > MAX_CLIENTS:
            # Silent connections must not shut the operator out. If all are busy, this one goes.
            idlest = next(client for client in self._peers if not client.busy)
            del self._peers[idlest]
            idlest.transport.abort()
            if idlest is self:
                return
        self._give_up_in(self.patience_seconds / PATIENCE)
        if self._web.application:
            self.attach(self._web.application)
        else:
            self._web.load()

    def attach(self, application: Application) -> None:
        if self._http is None and not self.transport.is_closing():
            self._http = application.protocol(self)
            self._http.connection_made(self.transport)
            early, self._early = self._early, b""
            if early:
                self.transport.resume_reading()
                self._http.data_received(early)

    def set_busy(self, busy: bool) -> None:
        self.busy = busy
        if self in self._peers:
            self._peers[self] = self._peers.pop(self)
            self._give_up_in(None if busy and self._reads else self.patience_seconds)

    def _give_up_in(self, seconds: float | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        abort = self.transport.abort
        loop = asyncio.get_running_loop()
        self._deadline = None if seconds is None else loop.call_later(seconds, abort)

    def data_received(self, data: bytes) -> None:
        if self._http:
            self._http.data_received(data)
        else:
            self._early += data
            self.transport.pause_reading()

    def pause_writing(self) -> None:
        self._reads = False
        self._give_up_in(self.patience_seconds)
        if self._http:
            self._http.pause_writing()

    def resume_writing(self) -> None:
        self._reads = True
        self.set_busy(self.busy)
        if self._http:
            self._http.resume_writing()

    def upgrade(self, **_: object) -> asyncio.Protocol:
        """uvicorn hands the socket and the request to what this returns."""
        assert self.amqp_factory is not None
        self._leave()
        return self.amqp_factory()

    def _leave(self) -> None:
        self._peers.pop(self, None)
        if self._deadline:
            self._deadline.cancel()

    def connection_lost(self, error: Exception | None) -> None:
        self._leave()
        if self._http:
            self._http.connection_lost(error)
