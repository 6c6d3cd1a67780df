"""The sockets under the tests' own clients."""

import contextlib
import fcntl
import functools
import os
import random
import socket
import tempfile
from pathlib import Path

# Above a broker's usual ports, and below those that the system gives to clients and for port 0.
_PORTS = range(16_000, 32_000)
# In any order, since tests in a container share the ports but may not see the others' claims.
_unused_ports = iter(random.Random().sample(_PORTS, len(_PORTS)))


class _Dialled(socket.socket):
    def __del__(self):
        """A client whose broker is killed during its handshake never gets to its `with`."""
        self.close()


def dial(port, timeout=15, host="127.0.0.1"):
    """A TCP connection that sends at once, and hangs up when nothing refers to it any more."""
    dialled = _Dialled(fileno=socket.create_connection((host, port), timeout).detach())
    dialled.settimeout(timeout)
    dialled.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return dialled


@functools.cache
def _claims():
    """All test processes lock a byte of this file for each of their ports, until they end."""
    path = Path(tempfile.gettempdir(), f"leveret-test-ports-{os.getuid()}")
    return os.open(path, os.O_CREAT | os.O_WRONLY, 0o600)


def free_port():
    """One that stays free while its server is down, which a port that the system chose does not."""
    for port in _unused_ports:
        with contextlib.suppress(OSError), socket.socket() as probe:
            fcntl.lockf(_claims(), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError(f"The tests have used up the ports of {_PORTS}.")
