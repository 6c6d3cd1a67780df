"""The connections to the servers of `auth_ldap.servers`, which are kept for the next request."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from leveret.broker.access.dialling import explained, tls_context
from leveret.broker.access.ldap.connection import Connection
from leveret.broker.access.server import Server, Unavailable
from leveret.broker.core.login_settings import LdapLogins
from leveret.broker.core.settings import Address

T = TypeVar("T")
Work = Callable[[Connection], Awaitable[T]]


class Pool:
    def __init__(self, server: Server, settings: LdapLogins) -> None:
        self._server = server
        self._settings = settings
        server.at_once = settings.pool_size
        self._seconds = settings.timeout_ms / 1000
        is_secured = settings.use_ssl or settings.use_starttls
        self._tls = tls_context(settings.tls) if is_secured else None
        self._hosts = list(settings.servers)  # One that fails goes to the end.
        self._idle: list[tuple[Connection, str, float]] = []  # With its host, and since when.
        server.spawn(self._tidy())

    async def run(self, work: Work[T]) -> T:
        """`work` may be done again on another connection. Raises Unavailable."""
        return await self._server.call(partial(self._run, work), self._seconds)

    async def _run(self, work: Work[T]) -> T:
        hosts, problems = list(self._hosts), []
        # Each server has its share of the deadline, so that a silent one does not use it all up.
        share = self._seconds / len(hosts) if len(hosts) > 1 else None
        while hosts:
            connection, host, _ = self._idle.pop() if self._idle else (None, hosts[0], 0)
            try:
                async with asyncio.timeout(share):
                    return await self._use(connection or await self._open(host), host, work)
            except (OSError, Unavailable) as error:
                if connection is not None and isinstance(error, ConnectionError):
                    continue  # The server has closed it while it was idle.
                is_named = isinstance(error, Unavailable)
                address = Address(host, self._settings.port)
                problems.append(str(error) if is_named else f"{address}: {explained(error)}")
                self._close_idle(time.monotonic())
                hosts = [each for each in hosts if each != host]
                self._hosts.sort(key=host.__eq__)
        raise Unavailable("; ".join(problems))

    async def _use(self, connection: Connection, host: str, work: Work[T]) -> T:
        try:
            result = await work(connection)
        except BaseException as error:
            connection.transport.abort()
            if isinstance(error, asyncio.CancelledError):
                self._close_idle(time.monotonic())  # The others are likely to be as silent.
            raise
        self._idle.append((connection, host, time.monotonic()))
        if self._settings.idle_timeout_ms == 0:
            self._close_idle(time.monotonic())
        return result

    async def _open(self, host: str) -> Connection:
        settings, name = self._settings, self._settings.tls.server_name or host
        _, connection = await asyncio.get_running_loop().create_connection(
            partial(Connection, str(Address(host, settings.port))),
            host,
            settings.port,
            ssl=self._tls if settings.use_ssl else None,
            server_hostname=name if settings.use_ssl else None,
        )
        if self._tls is not None and not settings.use_ssl:
            try:
                await connection.start_tls(self._tls, name)
            except BaseException:
                connection.transport.abort()
                raise
        return connection

    def _close_idle(self, since: float) -> None:
        while self._idle and self._idle[0][2] <= since:
            self._idle.pop(0)[0].transport.abort()

    async def _tidy(self) -> None:
        seconds = (self._settings.idle_timeout_ms or float("inf")) / 1000
        try:
            while True:
                await asyncio.sleep(min(max(seconds / 4, 0.1), 3600))
                self._close_idle(time.monotonic() - seconds)
        finally:
            self._close_idle(time.monotonic())
