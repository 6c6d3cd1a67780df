"""The sockets that a broker listens on, and their certificates."""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from leveret.broker.config.places import CONTROL_SOCKET
from leveret.broker.core.settings import Address, Listener, Origin, Settings, Tls
from leveret.broker.management.running import HTTP_KINDS, Kind, Port
from leveret.broker.runtime import listeners
from leveret.broker.runtime.listeners import ListenError, ends_of
from leveret.broker.runtime.proxy_protocol import announced_origin

if TYPE_CHECKING:
    from leveret.broker.runtime.certificates import Renewable

log = logging.getLogger("leveret.startup")


class Caller(NamedTuple):
    """A client that has been accepted, and that nobody serves yet."""

    socket: socket.socket
    kind: Kind
    tls: bool = False
    origin: Origin | None = None  # If a proxy has announced it.

    def ends(self) -> tuple[Address, Address]:
        return self.origin[:2] if self.origin else ends_of(self.socket)

    def __str__(self) -> str:
        return "{} -> {}".format(*self.ends())


def _listeners_in(settings: Settings) -> list[tuple[Kind, list[Address], list[Listener]]]:
    return [
        ("amqp", settings.listeners, settings.tls_listeners),
        *((kind, each.plain, each.secured) for kind, each in settings.plugin_listeners.items()),
        ("management", settings.management_listeners, settings.management_tls_listeners),
        ("metrics", settings.metrics_listeners, settings.metrics_tls_listeners),
    ]


class Ports:
    """Ports are bound first and listen last, so an open port means a ready broker."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.all: list[Port] = []
        self._certificates: dict[Kind, Renewable] = {}  # The listeners of one kind share theirs.

    def bind(self, resources: contextlib.AsyncExitStack) -> None:
        for kind, plain, secured in _listeners_in(self.settings):
            for address, tls in secured:
                self._bind(resources, kind, address, self._watched(resources, kind, tls))
            for address in plain:
                try:
                    self._bind(resources, kind, address, None)
                except ListenError as error:
                    self._do_without(kind, error)

    def _do_without(self, kind: Kind, error: ListenError) -> None:
        if kind != "management" or not self.settings.management_is_optional:
            raise error
        log.warning("%s; going on without the HTTP API: set --management-port", error)

    def _bind(
        self,
        resources: contextlib.AsyncExitStack,
        kind: Kind,
        address: Address,
        secured: "Renewable | None",
    ) -> None:
        for bound in listeners.bind(address):
            resources.enter_context(bound)
            self.all.append(Port(kind, listeners.address_of(bound), bound, secured))

    def _watched(self, resources: contextlib.AsyncExitStack, kind: Kind, tls: Tls) -> "Renewable":
        if kind not in self._certificates:
            from leveret.broker.runtime.certificates import Renewable

            self._certificates[kind] = Renewable(tls)
            resources.callback(asyncio.create_task(self._certificates[kind].watch()).cancel)
        return self._certificates[kind]

    async def read_certificates(self, settings: Settings) -> Callable[[], None]:
        """Raises ListenError. What it returns puts them to use on the ports that are open."""
        from leveret.broker.runtime.certificates import Certificates

        named = {kind: secured[0].tls for kind, _, secured in _listeners_in(settings) if secured}
        fresh = [
            (held, await asyncio.to_thread(Certificates, named.get(kind, held.current.tls)))
            for kind, held in self._certificates.items()
        ]

        def use() -> None:
            for held, certificates in fresh:
                held.current = certificates

        return use

    def serves(self, kind: Kind) -> bool:
        return kind in ("amqp", *HTTP_KINDS) or kind in self.settings.plugin_listeners

    def context(self, kind: Kind) -> ssl.SSLContext | None:
        """For a connection that begins now."""
        return self._certificates[kind].current.context if kind in self._certificates else None

    def handshake_seconds(self, kind: Kind) -> float:
        """For TLS."""
        settings = self.settings
        if kind in HTTP_KINDS:
            return settings.handshake_timeout_ms / 1000
        return settings.tls_handshake_timeout_ms / 1000

    def is_proxied(self, port: Port) -> bool:
        if plugin := self.settings.plugin_listeners.get(port.kind):
            return plugin.proxy_protocol
        return port.kind == "amqp" and self.settings.proxy_protocol

    async def receive(self, port: Port, client: socket.socket) -> Caller | None:
        """None if the client has been sent away."""
        caller = Caller(client, port.kind, port.secured is not None)
        if not self.is_proxied(port):
            return caller
        origin = await announced_origin(client, self.settings.handshake_timeout_ms / 1000)
        return caller._replace(origin=origin) if origin else None

    def listen(self, port: Port) -> bool:
        """Returns False for one that the broker can do without, if it is taken."""
        try:
            listeners.listen(port.socket)
        except ListenError as error:
            self._do_without(port.kind, error)
            self.all.remove(port)
            return False
        if port.kind == "amqp":
            kind = "TLS (SSL)" if port.secured else "TCP"
        else:
            kind = f"{port.kind} TLS" if port.secured else port.kind
        log.info("started %s listener on %s", kind, port.address)
        return True

    def control_socket(self, resources: contextlib.AsyncExitStack) -> socket.socket | None:
        if not self.settings.data_dir:
            return None
        path = self.settings.data_dir.absolute() / CONTROL_SOCKET
        try:
            return resources.enter_context(listeners.private_socket(path))
        except OSError as error:
            # Folders that are shared with a virtual machine often cannot hold a socket.
            log.warning("cannot make %s (%s): 'leveret ctl' needs --url", path, error.strerror)
            return None
