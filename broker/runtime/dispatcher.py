"""Where a cluster's node takes its clients: to its own broker, or through to the leader's."""

import asyncio
import contextlib
import json
import logging
import socket
from collections.abc import Coroutine
from typing import Literal

from leveret.broker.cluster import relay
from leveret.broker.cluster.database import Leader, Term
from leveret.broker.cluster.member import Member
from leveret.broker.core.settings import Address, Origin
from leveret.broker.management.running import Kind
from leveret.broker.runtime.listeners import ends_of
from leveret.broker.runtime.ports import Ports
from leveret.broker.runtime.term import TermService

# How long a new client is held while nobody leads.
_HOLD_SECONDS = 60
_RETRY_SECONDS = 0.1
_MOST_NEWS_BYTES = 4096

log = logging.getLogger("leveret.cluster")


class Dispatcher:
    def __init__(self, member: Member, ports: Ports) -> None:
        self._member = member
        self._ports = ports
        self._leader: Leader | None = None
        self._changed = asyncio.Event()
        self._of_term: set[asyncio.Task[object]] = set()  # They end when the leader changes.

    def follow_member(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
        if self._leader != self._member.leader:
            self._leader = leader = self._member.leader
            for task in self._of_term:
                task.cancel()
            if leader is not None and leader.name != self._member.name:
                self._start(self._watch(leader))

    def _start(self, job: Coroutine[None, None, object]) -> asyncio.Task[object]:
        self._of_term.add(task := asyncio.create_task(job))
        task.add_done_callback(self._of_term.discard)
        return task

    async def _within_term(self, job: Coroutine[None, None, object]) -> object:
        """Returns None if the leader changes first. Raises what the job does."""
        task = self._start(job)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        return None if task.cancelled() else task.result()

    async def close(self) -> None:
        for task in self._of_term:
            task.cancel()
        await asyncio.gather(*self._of_term, return_exceptions=True)

    @property
    def service(self) -> TermService | None:
        """While it takes clients."""
        service = self._member.broker
        if isinstance(service, TermService) and not service.stop_requested.is_set():
            return service
        return None

    def _secret(self) -> bytes:
        assert self._member.view is not None
        return self._member.view.secret

    # Clients

    async def take_client(
        self, kind: Kind | Literal["control"], tls: bool, client: socket.socket, early: bytes = b""
    ) -> None:
        """`early` is what has been read from it."""
        peer, local = ends_of(client)
        request = {"kind": kind, "tls": tls, "peer": peer, "local": local}
        try:
            async with asyncio.timeout(_HOLD_SECONDS):
                way = await self._find_leader(request, bool(early))
        except TimeoutError:
            log.warning("closed connection %s -> %s: no leader can be reached", peer, local)
            client.close()
            return
        with contextlib.suppress(OSError):
            if isinstance(way, TermService):
                await way.serve(client, kind, tls, None)
            else:
                await self._within_term(relay.relay(client, way, early))

    async def _find_leader(
        self, request: relay.Request, must_relay: bool
    ) -> TermService | socket.socket:
        while must_relay or (service := self.service) is None:
            leader = self._leader
            if leader is None or (leader.name == self._member.name and self.service is None):
                await self._changed.wait()
                continue
            with contextlib.suppress(OSError):
                sock = await self._within_term(self._dial(leader, request))
                if isinstance(sock, socket.socket) and leader == self._leader:
                    return sock
            await asyncio.sleep(_RETRY_SECONDS)
        return service

    async def _dial(self, leader: Leader, request: relay.Request) -> socket.socket:
        about = {"token": leader.term.token, "standby": self._member.name}
        return await relay.dial(leader.address, self._secret(), request | about)

    # Watching the leader

    async def _watch(self, leader: Leader) -> None:
        """Its machine closes this connection if it dies, which is quicker than its lease."""
        loop, had_contact, complained = asyncio.get_running_loop(), False, False
        while True:
            try:
                sock = await self._dial(leader, {"kind": "watch"})
            except OSError as error:
                if had_contact:
                    self._member.leader_hung_up(
                        leader.term, isinstance(error, ConnectionRefusedError)
                    )
                elif not complained:
                    complained = True
                    log.warning(
                        "cannot reach the leader at %s (%s); if that lasts, set its "
                        "cluster.address and cluster.port",
                        *(leader.address, error),
                    )
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            self._member.leader_answers()
            with sock, contextlib.suppress(OSError):
                try:
                    await loop.sock_recv(sock, 1)
                except asyncio.CancelledError:
                    # It may be cut off from the database, and should not keep its clients waiting.
                    if self._leader is not None:
                        with contextlib.suppress(OSError):
                            sock.send(json.dumps(self._leader).encode())
                    raise
            had_contact = True
            self._member.leader_hung_up(leader.term, False)

    # Other nodes

    async def take_node(self, sock: socket.socket) -> None:
        address = ends_of(sock)[0]
        try:
            request, proof = await relay.greet(sock, self._secret())
            if await self._within_term(self._serve_node(sock, request, proof)):
                return
        except PermissionError as error:
            log.warning("closed connection %s to the cluster's port: %s", address, error)
        except OSError as error:
            log.debug("closed connection %s to the cluster's port: %s", address, error)
        sock.close()

    async def _serve_node(self, sock: socket.socket, request: relay.Request, proof: bytes) -> bool:
        """Returns whether the broker has taken the socket."""
        loop, leader, kind = asyncio.get_running_loop(), self._leader, request["kind"]
        if not leader or leader.name != self._member.name or leader.term.token != request["token"]:
            return False
        if kind == "watch":
            await loop.sock_sendall(sock, proof)
            with contextlib.suppress(ValueError):
                term, name, address = json.loads(await loop.sock_recv(sock, _MOST_NEWS_BYTES))
                loop.call_soon(self._member.hear_of, Leader(Term(*term), name, address))
            return False
        while (service := self.service) is None:
            await self._changed.wait()
        await loop.sock_sendall(sock, proof)
        if request["tls"] and self._ports.context(kind) is None:
            log.warning(
                "node '%s' takes %s with TLS, and this one does not", request["standby"], kind
            )
            return False
        origin = Origin(Address(*request["peer"]), Address(*request["local"]), request["standby"])
        await service.serve(sock, kind, request["tls"], origin)
        return True
