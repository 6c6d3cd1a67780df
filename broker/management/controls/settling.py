"""Lets a broker finish what it has been given, so that a control acts on a known state."""

import asyncio
import contextlib
import fcntl
import socket
import sys
import termios
import time

from leveret.broker.amqp import pauses
from leveret.broker.amqp.connection import Connection
from leveret.broker.amqp.server import Server
from leveret.broker.amqp.session import State
from leveret.broker.core.clock import SECOND
from leveret.broker.core.settings import MIB
from leveret.broker.state.node import Node

# More than the buffers at both ends of a socket hold, so the rest was written after the call.
_MOST_UNREAD_BYTES = 16 * MIB
_MOST_READING_SECONDS = 5
_MOST_WORKING_SECONDS = 60
# Work on the loop is over within a few turns. Longer waits are for a disk.
_EAGER_TURNS = 50
_DISK_POLL_SECONDS = 0.0005
# In one advance, of a dead letter that is retried every second.
_MOST_RETRIES = 1000


def _has_input(connection: Connection) -> bool:
    if connection.session.state is not State.RUNNING or connection.transport.is_closing():
        return False
    if connection.pauses:
        return not connection.pauses & (pauses.BLOCKED | pauses.NOT_READING)
    peer = connection.transport.get_extra_info("socket")
    with contextlib.suppress(OSError):
        if sys.platform == "linux":
            # A client without TCP_NODELAY holds small writes back until it has our ACK.
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, True)
        return any(fcntl.ioctl(peer.fileno(), termios.FIONREAD, bytes(4)))
    return False


async def take_in(server: Server) -> None:
    """Serve what clients have already written. One that never stops is not waited for."""
    give_up_at = time.monotonic() + _MOST_READING_SECONDS
    limits = {
        session.connection: session.connection.received_bytes + _MOST_UNREAD_BYTES
        for session in server.sessions
    }
    while limits and time.monotonic() < give_up_at:
        limits = {
            connection: limit
            for connection, limit in limits.items()
            if connection.received_bytes < limit and _has_input(connection)
        }
        await asyncio.sleep(0)


async def finish_due_work(node: Node) -> None:
    """Raises TimeoutError if the broker never comes to rest."""
    give_up_at = time.monotonic() + _MOST_WORKING_SECONDS
    node.clock.shift(0)
    turns = 0
    # Work that was put off until a write has ended shows only as that write.
    while not node.is_idle() or node.store.durable < node.store.batch - 1:
        if time.monotonic() > give_up_at:
            raise TimeoutError(f"the broker was still busy after {_MOST_WORKING_SECONDS} s")
        turns = 0 if node.clock.chores else turns + 1
        await asyncio.sleep(0 if turns < _EAGER_TURNS else _DISK_POLL_SECONDS)


async def advance(node: Node, microseconds: int) -> None:
    """Stop at every timer on the way, so that each link of a chain starts at its own time."""
    clock = node.clock
    between_retries = microseconds // _MOST_RETRIES
    try:
        while microseconds:
            clock.refresh()
            step = min(max(clock.next_due() - clock.now, 0), microseconds)
            microseconds -= step
            clock.retry_after = max(min(between_retries, microseconds), SECOND)
            clock.shift(step)
            await finish_due_work(node)
    finally:
        clock.retry_after = SECOND
