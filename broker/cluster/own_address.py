"""The address at which the other nodes can reach this one, if the settings give none."""

import contextlib
import ipaddress
import logging
import socket

log = logging.getLogger("leveret.cluster")


def _is_public(host: str) -> bool:
    address = ipaddress.ip_address(host)
    return not (address.is_loopback or address.is_unspecified or address.is_link_local)


def reachable_host(towards_database: str | None, listening: list[str]) -> str:
    """`listening` are the addresses of the AMQP listeners. May block, to look up the host's name.

    The way to the database tells nothing if that is a Unix socket, or a pooler on this machine.
    """
    for host in filter(None, [towards_database, *listening]):
        if _is_public(host):
            return host
    if any(ipaddress.ip_address(host).is_unspecified for host in listening):
        with contextlib.suppress(OSError):
            for *_, name in socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM):
                if _is_public(str(name[0])):
                    return str(name[0])
        log.warning("only nodes on this machine can reach this one: set cluster.address")
    return towards_database or "127.0.0.1"
