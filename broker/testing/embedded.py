"""`leveret.Broker`, and `leveret.Vhost` for one of its virtual hosts."""

import contextlib
import logging
import os
from collections.abc import Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

from leveret.broker.config.plugins import PLUGIN_KINDS, WEB_AMQP, usual_websockets
from leveret.broker.controls.controls import Controls
from leveret.broker.controls.vhosts import amqp_url
from leveret.broker.core.settings import Address, Listeners, Settings
from leveret.broker.runtime.service import Service
from leveret.broker.testing.controlled import Action, Controlled, T
from leveret.broker.testing.thread import LoopThread

_HOST = "127.0.0.1"

# Without any handler, Python prints warnings to stderr.
logging.getLogger("leveret").addHandler(logging.NullHandler())


class Broker(Controlled):
    """The real broker on a free loopback port, for `with` or `async with`.

    It always runs on a thread of its own, so a blocking client or call cannot deadlock with it.

    Args:
        data_dir: Keeps durable state in this folder, not in memory.
        definitions: A RabbitMQ definitions file or its contents, to load at the start.
        management: Also serves the HTTP API and the console, at `management_url`.
        events: Whether it has RabbitMQ's event exchange, `amq.rabbitmq.event`.
        protocols: More to serve, such as `stomp` or `web_mqtt`, each at its `port_of`.
        port: The AMQP port, if not any free one.
        username: With `password`, the administrator that is created and that `url` names.
    """

    def __init__(
        self,
        *,
        data_dir: str | os.PathLike[str] | None = None,
        definitions: str | os.PathLike[str] | dict[str, Any] | None = None,
        management: bool = False,
        events: bool = False,
        protocols: Iterable[str] = (),
        port: int = 0,
        username: str = "guest",
        password: str = "guest",
    ) -> None:
        if not 0 <= port <= 65535:
            raise ValueError(f"the port must be from 0 to 65535, not {port}")
        super().__init__(None)
        self._settings = Settings(
            listeners=[Address(_HOST, port)],
            management_listeners=[Address(_HOST, 0)] if management else [],
            data_dir=None if data_dir is None else Path(data_dir),
            default_user=username,
            default_pass=password,
            keep_default_user=True,
            event_exchange=events,
        )
        for kind in [protocols] if isinstance(protocols, str) else protocols:
            self._serve_too(kind)
        if definitions:
            document = definitions if isinstance(definitions, dict) else Path(definitions)
            self._settings.definitions = [document]
        self._thread: LoopThread | None = None
        self._service: Service | None = None

    def _serve_too(self, kind: str) -> None:
        if kind not in (known := (*PLUGIN_KINDS, WEB_AMQP)):
            raise ValueError(f"the protocols are {', '.join(known)}, not {kind!r}")
        addresses = [Address(_HOST, 0)]
        if kind == WEB_AMQP:
            self._settings.management_listeners, addresses = addresses, []
        listeners = Listeners(addresses, websockets=usual_websockets(kind))
        self._settings.plugin_listeners[kind] = listeners

    # Starting and stopping

    def start(self) -> Self:
        if self._thread is not None:
            raise RuntimeError("the broker is already running")
        thread = LoopThread()
        try:
            thread.submit(self._start()).result()
        except BaseException:
            thread.close()
            raise
        self._thread = thread
        return self

    async def _start(self) -> None:
        service = Service(self._settings)
        self._controls = Controls(service)
        await service.start()
        self._service = service

    def stop(self) -> None:
        """Close the clients' connections and free everything. It does nothing if not running."""
        thread = self._thread
        if thread is not None:
            stopped = thread.submit(self._controls.stop())
            self._thread = None
            try:
                stopped.result()
            finally:
                thread.close()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    # Both take milliseconds and need nothing of the caller's loop. Having no await, they cannot be
    # cancelled halfway.

    async def __aenter__(self) -> Self:
        return self.start()

    async def __aexit__(self, *_: object) -> None:
        self.stop()

    def _submit(self, action: Action[T]) -> Future[T]:
        thread = self._thread
        if thread is None:
            raise RuntimeError("the broker is not running; use it inside 'with Broker() as broker'")
        return thread.submit(action(self._controls))

    # Where it is

    def _started(self) -> Service:
        if self._service is None:
            raise RuntimeError("the broker has no address until it has been started")
        return self._service

    @property
    def host(self) -> str:
        return _HOST

    @property
    def port(self) -> int:
        return self._started().addresses[0].port

    def port_of(self, protocol: str) -> int:
        """For one of its `protocols`. A WebSocket is at the path `/ws`."""
        if protocol not in self._settings.plugin_listeners:
            raise RuntimeError(
                f"{protocol} is off; turn it on with Broker(protocols=[{protocol!r}])"
            )
        kind = "management" if protocol == WEB_AMQP else protocol
        return self._started().addresses_of(kind)[0].port

    @property
    def url(self) -> str:
        return self._url_of("/")

    def _url_of(self, vhost: str) -> str:
        login = self._settings.default_user, self._settings.default_pass
        return amqp_url("amqp", login, Address(_HOST, self.port), vhost)

    @property
    def management_url(self) -> str:
        if not self._settings.management_listeners:
            raise RuntimeError("the HTTP API is off; turn it on with Broker(management=True)")
        return f"http://{self._started().management_addresses[0]}"

    # Beside the controls that it shares with a vhost

    def restart(self) -> None:
        """Close all connections, and come back on the same port with only what is durable."""
        self._call(Controls.restart)

    def fresh_vhost(self, like: str | None = None) -> "Vhost":
        """A new virtual host with the loaded definitions. Leaving its `with` block deletes it.

        Args:
            like: The vhost in the definitions to copy. By default it is the one that they fill,
                or "/" if they fill several.
        """
        user = self._settings.default_user
        return Vhost(self, self._call(lambda controls: controls.add_vhost(like, user)))

    def vhost(self, name: str) -> "Vhost":
        """The controls of a virtual host that exists."""
        self._call(lambda controls: controls.now(name))  # For its LookupError.
        return Vhost(self, name)


class Vhost(Controlled):
    """One virtual host of a `Broker`. Its controls leave the others alone."""

    def __init__(self, broker: Broker, name: str) -> None:
        super().__init__(name)
        self.name = name
        self.url = broker._url_of(name)
        self._broker = broker

    def _submit(self, action: Action[T]) -> Future[T]:
        return self._broker._submit(action)

    def delete(self) -> None:
        """With its connections, its history and its errors. It does nothing if it is gone."""
        with contextlib.suppress(LookupError):
            self._call(lambda controls: controls.delete_vhost(self.name))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.delete()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.delete()
