"""Connections between nodes. A standby makes one for each client, and one to watch the leader.

    leader    a random challenge (16 bytes)
    standby   its proof (32) | the size of its request u16 | the request, as JSON
    leader    its proof (32), once it is ready

A proof is an HMAC of the challenge and the request, under the secret in the cluster's database.
After that the connection carries the client's bytes as they are, so TLS ends at the leader.
"""

import asyncio
import hmac
import json
import secrets
import socket
from typing import Any, cast

_CHALLENGE_SIZE, _PROOF_SIZE = 16, 32
_PATIENCE_SECONDS = 3

Request = dict[str, Any]


def _proof(secret: bytes, side: bytes, challenge: bytes, request: bytes) -> bytes:
    return hmac.digest(secret, side + challenge + request, "sha256")


async def receive(sock: socket.socket, size: int) -> bytes:
    """Exactly so much, since what follows is for someone else."""
    data = b""
    while len(data) < size:
        more = await asyncio.get_running_loop().sock_recv(sock, size - len(data))
        if not more:
            raise ConnectionResetError("the other node has hung up")
        data += more
    return data


async def dial(address: str, secret: bytes, request: Request) -> socket.socket:
    """Raises OSError. It waits for as long as the leader takes to be ready."""
    loop = asyncio.get_running_loop()
    host, _, port = address.rpartition(":")
    [(family, kind, _, _, target), *_] = await loop.getaddrinfo(
        host.strip("[]"), port, type=socket.SOCK_STREAM
    )
    sock = socket.socket(family, kind)
    try:
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        await asyncio.wait_for(loop.sock_connect(sock, target), _PATIENCE_SECONDS)
        challenge = await receive(sock, _CHALLENGE_SIZE)
        data = json.dumps(request | {"nonce": secrets.token_hex(_CHALLENGE_SIZE)}).encode()
        proof = _proof(secret, b"standby", challenge, data)
        await loop.sock_sendall(sock, proof + len(data).to_bytes(2) + data)
        answer = await receive(sock, _PROOF_SIZE)
        if not hmac.compare_digest(answer, _proof(secret, b"leader", challenge, data)):
            raise PermissionError("what answers there is no node of this cluster")
    except BaseException:
        sock.close()
        raise
    return sock


async def greet(sock: socket.socket, secret: bytes) -> tuple[Request, bytes]:
    """Returns the request, and the proof to send once it can be served. Raises OSError."""
    challenge = secrets.token_bytes(_CHALLENGE_SIZE)
    async with asyncio.timeout(_PATIENCE_SECONDS):
        await asyncio.get_running_loop().sock_sendall(sock, challenge)
        proof = await receive(sock, _PROOF_SIZE)
        data = await receive(sock, int.from_bytes(await receive(sock, 2)))
    if not hmac.compare_digest(proof, _proof(secret, b"standby", challenge, data)):
        raise PermissionError("it is no node of this cluster")
    return json.loads(data), _proof(secret, b"leader", challenge, data)


class _End(asyncio.Protocol):
    """One of a relay's two sockets. It is read only as fast as the other is written."""

    other: "_End"

    def __init__(self, early: bytes) -> None:
        self.transport: asyncio.Transport | None = None
        self.lost = asyncio.Event()
        self.unsent = early  # For the other end, until that is connected.
        self._has_ended = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.other.data_received(b"")
        self.data_received(b"")

    def data_received(self, data: bytes) -> None:
        data, self.unsent = self.unsent + data, b""
        if self.other.transport is None:
            self.unsent = data
        elif data and not self.other.transport.is_closing():
            self.other.transport.write(data)

    def eof_received(self) -> bool:
        self._has_ended = True
        other = self.other.transport
        if other is None or other.is_closing() or self.other._has_ended:
            return False
        other.write_eof()
        return True

    def pause_writing(self) -> None:
        if self.other.transport and not self.other.transport.is_closing():
            self.other.transport.pause_reading()

    def resume_writing(self) -> None:
        if self.other.transport and not self.other.transport.is_closing():
            self.other.transport.resume_reading()

    def connection_lost(self, error: Exception | None) -> None:
        self.lost.set()
        if self.other.transport:
            self.other.transport.close()


async def relay(client: socket.socket, leader: socket.socket, early: bytes) -> None:
    """Until both have ended, or this is cancelled. `early` has been read from the client."""
    loop = asyncio.get_running_loop()
    near, far = _End(early), _End(b"")
    near.other, far.other = far, near
    try:
        await loop.connect_accepted_socket(lambda: far, leader)
        await loop.connect_accepted_socket(lambda: near, client)
        if not far.lost.is_set():
            await near.lost.wait()
        await far.lost.wait()
    finally:
        for end, sock in ((near, client), (far, leader)):
            end.transport.abort() if end.transport else sock.close()
