"""Reaches the local broker through the control socket in its data folder."""

import os
import socket

from leveret.broker.cli.ctl.failure import TIMED_OUT, UNAVAILABLE, Failure
from leveret.broker.config.places import CONTROL_SOCKET, LONGEST_SOCKET_PATH

READY_PATH = "health/checks/ready-to-serve-clients"
NOT_READY = "The broker is running, but does not accept clients"


class NoBroker(Failure):
    """Nothing listens, as opposed to a broker that is there but cannot be reached."""


def connect(folder: str, timeout: float) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    sock.settimeout(timeout)
    path = os.path.join(folder, CONTROL_SOCKET)
    try:
        if len(os.fsencode(path)) <= LONGEST_SOCKET_PATH:
            sock.connect(path)
        else:
            _connect_from_inside(sock, folder)
    except OSError as error:
        sock.close()
        raise _unreachable(folder, error) from None
    return sock


def _connect_from_inside(sock: socket.socket, folder: str) -> None:
    before = os.open(".", getattr(os, "O_PATH", os.O_RDONLY))
    try:
        os.chdir(folder)
        sock.connect(CONTROL_SOCKET)
    finally:
        os.fchdir(before)
        os.close(before)


def _unreachable(folder: str, error: OSError) -> Failure:
    if isinstance(error, FileNotFoundError | ConnectionRefusedError):
        return NoBroker(
            UNAVAILABLE,
            f"No broker is running in {folder}, or it is still starting.",
            "Name another with --data-dir, or with --url if it runs in memory or elsewhere.",
        )
    advice = ["Run this as the broker's own user."] if isinstance(error, PermissionError) else []
    return Failure(UNAVAILABLE, f"Cannot reach the broker in {folder}: {error}", *advice)


def broken_off(error: Exception, timeout: float) -> Failure:
    if isinstance(error, TimeoutError):
        return Failure(TIMED_OUT, f"The broker did not answer within {timeout:g} s")
    return Failure(UNAVAILABLE, f"Lost the connection to the broker: {error}")


def ping(folder: str, timeout: float) -> None:
    """Loading `http.client` would cost more than all the rest of this command."""
    with connect(folder, timeout) as sock, sock.makefile("rb") as answer:
        try:
            sock.sendall(f"GET /api/{READY_PATH} HTTP/1.0\r\nHost: localhost\r\n\r\n".encode())
            status = answer.read().split()[1:2]
        except OSError as error:
            raise broken_off(error, timeout) from None
    if status != [b"200"]:
        raise Failure(UNAVAILABLE, NOT_READY)
