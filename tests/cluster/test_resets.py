"""A relay on the broker's own event loop, when one of its ends resets its connection."""

import asyncio
import contextlib
import socket
import struct

import pytest
import uvloop

from leveret.broker.cluster.relay import Relays
from tests.support.sockets import dial


def connection(stack):
    """The far end, and the relay's."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ends = dial(listener.getsockname()[1]), listener.accept()[0]
    for end in ends:
        stack.enter_context(end).setblocking(False)
    return ends


async def read_to_the_end(sock):
    data = b""
    while more := await asyncio.get_running_loop().sock_recv(sock, 1 << 16):
        data += more
    return data


@pytest.mark.parametrize("other_hangs_up", [False, True])
@pytest.mark.parametrize("size", [1, 16 << 10, 40_000])
@pytest.mark.parametrize("who_resets", ["leader", "client"])
def test_last_words_and_the_end_reach_the_other_side(who_resets, size, other_hangs_up):
    relays, errors = Relays(), []

    async def play(stack):
        asyncio.get_running_loop().set_exception_handler(lambda _, error: errors.append(error))
        (client, from_client), (leader, to_leader) = connection(stack), connection(stack)
        resets, other = (leader, client) if who_resets == "leader" else (client, leader)
        resets.sendall(bytes(size))
        resets.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        resets.close()
        async with asyncio.timeout(15):
            relaying = asyncio.create_task(relays.relay(from_client, to_leader))
            first = await asyncio.get_running_loop().sock_recv(other, 1)
            if other_hangs_up:
                other.shutdown(socket.SHUT_WR)
            assert first + await read_to_the_end(other) == bytes(size)
            other.close()
            await relaying

    with contextlib.ExitStack() as stack:
        uvloop.run(play(stack))
    assert (errors, relays.held_bytes) == ([], 0)
