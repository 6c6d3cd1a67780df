"""Binding sockets, and accepting on them."""

import asyncio
import contextlib
import errno
import logging
import os
import socket
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path

from leveret.broker.config.places import LONGEST_SOCKET_PATH
from leveret.broker.core.settings import Address

BACKLOG = 4096
_PICKS = 5
_RETRY_SECONDS = 1
_REQUEST_SECONDS = 10
_REQUEST_LINE_BYTES = 256

log = logging.getLogger("leveret.connection")


class ListenError(Exception):
    pass


def bind(address: Address) -> list[socket.socket]:
    """One socket for each of the host's addresses, all on the same port."""
    # The port that the system picks for the first address may be taken on the next.
    for _ in range(0 if address.port else _PICKS):
        with contextlib.suppress(ListenError):
            return _bind_once(address)
    return _bind_once(address)


def _bind_once(address: Address) -> list[socket.socket]:
    sockets: list[socket.socket] = []
    try:
        for family, host in _hosts(address.host):
            port = sockets[0].getsockname()[1] if sockets else address.port
            try:
                sockets.append(_bound(family, host, port))
            except OSError as error:
                no_ipv6 = error.errno in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)
                if not (sockets and no_ipv6):
                    raise
    except OSError as error:
        for each in sockets:
            each.close()
        raise ListenError(f"cannot listen on {address}: {error.strerror}") from error
    return sockets


def listen(listener: socket.socket) -> None:
    """Two sockets can be bound to one port. The second `listen` fails, which uvloop would hide."""
    try:
        listener.listen(BACKLOG)
    except OSError as error:
        raise ListenError(f"cannot listen on {address_of(listener)}: {error.strerror}") from error


def _hosts(host: str) -> list[tuple[int, str]]:
    if host in ("localhost", "::"):
        both = ("127.0.0.1", "::1") if host == "localhost" else ("0.0.0.0", "::")
        return list(zip((socket.AF_INET, socket.AF_INET6), both, strict=True))
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise OSError(errno.EINVAL, "not a host name") from None
    return sorted({(family, str(name[0])) for family, _, _, _, name in found})


def _bound(family: int, host: str, port: int) -> socket.socket:
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        # Accepted sockets inherit it. A client without heartbeats may vanish, holding messages.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        if family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, True)
        listener.bind((host, port))
    except OSError:
        listener.close()
        raise
    return listener


def address_of(listener: socket.socket) -> Address:
    return Address(*listener.getsockname()[:2])


@contextlib.contextmanager
def short_path(path: Path) -> Iterator[str]:
    """A name for `path` that fits in a Unix socket's address, to bind or connect to."""
    if len(os.fsencode(path)) <= LONGEST_SOCKET_PATH:
        yield str(path)
        return
    import tempfile

    # Not TMPDIR, which may be too long itself.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.symlink(path.absolute().parent, f"{folder}/data")
        yield f"{folder}/data/{path.name}"


@contextlib.contextmanager
def private_socket(path: Path) -> Iterator[socket.socket]:
    """A Unix socket for its owner alone. The caller's lock on the folder proves an old one dead."""
    with socket.socket(socket.AF_UNIX) as listener:
        path.unlink(missing_ok=True)
        with short_path(path) as name:
            listener.bind(name)
        try:
            path.chmod(0o600)  # Nobody can connect before it listens.
            yield listener
        finally:
            with contextlib.suppress(OSError):
                path.unlink()


class Acceptor:
    """Gives each client's socket to a task, and ends those that still run when it is closed.

    asyncio's server keeps one TLS context for ever, and neither reports nor ends a handshake.
    """

    def __init__(
        self, listener: socket.socket, serve: Callable[[socket.socket], Coroutine[None, None, None]]
    ) -> None:
        self._listener = listener
        self._serve = serve
        self._loop = asyncio.get_running_loop()
        self._tasks: dict[asyncio.Task[None], socket.socket] = {}
        self._retry: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        self._watch()

    def _watch(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            client, _ = self._listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:
            log.warning("cannot accept on %s: %s", self._listener.getsockname(), error.strerror)
            self._loop.remove_reader(self._listener.fileno())
            self._retry = self._loop.call_later(_RETRY_SECONDS, self._watch)
            return
        client.setblocking(False)
        task = self._loop.create_task(self._serve(client))
        self._tasks[task] = client
        task.add_done_callback(self._tasks.pop)

    def stop_accepting(self) -> None:
        if self._retry:
            self._retry.cancel()
        if self._listener.fileno() >= 0:
            self._loop.remove_reader(self._listener.fileno())
            self._listener.close()

    async def close(self) -> None:
        self.stop_accepting()
        unfinished = dict(self._tasks)
        for task in unfinished:
            task.cancel()
        if unfinished:
            await asyncio.wait(unfinished)
        for task, client in unfinished.items():
            if task.cancelled():
                client.close()


async def first_request(client: socket.socket) -> tuple[str, ...]:
    """The method and the path of an HTTP client's request, which stays unread. Empty if none."""
    with contextlib.suppress(OSError):
        async with asyncio.timeout(_REQUEST_SECONDS):
            while True:
                with contextlib.suppress(BlockingIOError):
                    start = client.recv(_REQUEST_LINE_BYTES, socket.MSG_PEEK)
                    if b"\n" in start or len(start) in (0, _REQUEST_LINE_BYTES):
                        return tuple(start.decode("latin-1").split()[:2])
                await asyncio.sleep(0.005)
    return ()


def ends_of(client: socket.socket) -> tuple[Address, Address]:
    """The client's address and ours."""
    if client.family == socket.AF_UNIX:
        return Address("", 0), Address("", 0)
    try:
        return Address(*client.getpeername()[:2]), address_of(client)
    except OSError:  # The client has gone already.
        return Address("unknown", 0), address_of(client)
