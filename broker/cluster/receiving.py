"""Reading from a bare socket, before a transport has it."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from functools import partial
from typing import TypeVar

T = TypeVar("T")


async def when_ready(sock: socket.socket, step: Callable[[], T]) -> T:
    """Try a step that does not block, until the socket lets it through."""
    loop, ready, descriptor = asyncio.get_running_loop(), asyncio.Event(), sock.fileno()
    while True:
        try:
            return step()
        except ssl.SSLWantWriteError:
            loop.add_writer(descriptor, ready.set)
        except (ssl.SSLWantReadError, BlockingIOError):
            loop.add_reader(descriptor, ready.set)
        try:
            await ready.wait()
        finally:
            ready.clear()
            loop.remove_reader(descriptor)
            loop.remove_writer(descriptor)


async def receive(sock: socket.socket, size: int) -> bytes:
    """Exactly so much, since what follows is for someone else. Raises OSError."""
    data = b""
    while len(data) < size:
        if not (more := await when_ready(sock, partial(sock.recv, size - len(data)))):
            raise ConnectionResetError("the other end has hung up")
        data += more
    return data
