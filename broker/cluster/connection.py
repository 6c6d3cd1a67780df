"""One connection to PostgreSQL. Its calls block in libpq, and another thread ends a late one.

A call that waited in Python instead would need the interpreter several times for each batch.
"""

import contextlib
import hashlib
import math
import os
import select
import socket
import time
from typing import Any

import psycopg
from psycopg import pq
from psycopg.adapt import Transformer

from leveret.broker.cluster import statements
from leveret.broker.cluster.database import Fault, Unavailable
from leveret.broker.cluster.urls import Options

Result = pq.abc.PGresult

CANCEL_SECONDS = 1
_MOST_PREPARED = 64
_FAULTS = {"53100": Fault.FULL, "55P03": Fault.LOCKED, "42P01": Fault.MISSING, "57014": Fault.SLOW}
_READ_ONLY = "25006"
_NO_ROOM = ("too many", "connection slots", "no more connections")


class Refusal(Exception):
    """One of our own statements has raised this SQLSTATE."""


def _one_line(text: object) -> str:
    return " ".join(
        (text.decode(errors="replace") if isinstance(text, bytes) else str(text)).split()
    )


def rows_of(result: Result) -> list[tuple[Any, ...]]:
    transformer = Transformer()
    transformer.set_pgresult(result)
    return transformer.load_rows(0, result.ntuples, tuple)


class Connection:
    """Making one, and each call, raises `Unavailable`."""

    def __init__(self, server: Options) -> None:
        try:
            self._connection = psycopg.connect(psycopg.conninfo.make_conninfo(**server))
        except (psycopg.Error, OSError) as error:
            # libpq gives no SQLSTATE for a login that is refused.
            is_crowded = any(words in str(error) for words in _NO_ROOM)
            fault = Fault.CONNECTIONS if is_crowded else Fault.UNREACHABLE
            raise Unavailable(fault, _one_line(error)) from None
        self.server = server
        self.socket = socket.socket(fileno=os.dup(self._connection.fileno()))
        self.deadline = math.inf  # Of the call that is under way, on the monotonic clock.
        self.is_cancelled = False
        self.is_silent = False  # A call has got no answer, even to being cancelled.
        self.is_broken = False
        self._libpq = self._connection.pgconn
        self._libpq.notice_handler = self._notice
        can_cancel = psycopg.capabilities.has_cancel_safe()
        self._canceller = self._libpq.cancel_conn() if can_cancel else None
        self._is_unreplicated = False
        self._is_pooled = True
        self._prepared: dict[bytes, bytes] = {}  # Names, by the statement's text.

    def begin_session(self) -> None:
        [(process, is_read_only)] = rows_of(self.run(statements.SESSION.encode()))
        if is_read_only:
            self.is_broken = True
            raise Unavailable(Fault.UNREACHABLE, f"{self._place()} is read-only, as a standby is")
        # A pooler makes up the number that it gives at login. Behind one, each call may reach
        # another session, which other programs share.
        self._is_pooled = process != self._libpq.backend_pid
        if not self._is_pooled:
            self.run(statements.FOR_THE_SESSION.encode())

    def _place(self) -> str:
        return f"{_one_line(self._libpq.host)}:{_one_line(self._libpq.port)}"

    def _notice(self, notice: Result) -> None:
        # A commit whose wait for the standby is cancelled succeeds, with only this warning.
        if notice.error_field(pq.DiagnosticField.SOURCE_FUNCTION) == b"SyncRepWaitForLSN":
            self._is_unreplicated = True

    def run(self, text: bytes, values: list[bytes] | None = None) -> Result:
        """One transaction. With `values` it is one statement, and all data is in binary form."""
        self._is_unreplicated = False
        try:
            result = self._run_all(text) if values is None else self._run_one(text, values)
        except psycopg.Error as error:
            raise self._lost(error) from None
        if result.status not in (pq.ExecStatus.COMMAND_OK, pq.ExecStatus.TUPLES_OK):
            raise self._failure(result)
        if self._is_unreplicated:
            raise Unavailable(Fault.UNREPLICATED)
        return result

    def _run_all(self, text: bytes) -> Result:
        start = statements.ON_SHARED_SESSION if self._is_pooled else statements.ON_OWN_SESSION
        return self._libpq.exec_(start.encode() + text)

    def _run_one(self, text: bytes, values: list[bytes]) -> Result:
        """Prepared where the session is ours, since planning is a third of a small append."""
        binary = [pq.Format.BINARY] * len(values)
        if self._is_pooled or not values:
            return self._libpq.exec_params(text, values, None, binary, pq.Format.BINARY)
        if text not in self._prepared:
            if len(self._prepared) == _MOST_PREPARED:
                self.run(b"deallocate all")
                self._prepared.clear()
            name = b"leveret_" + hashlib.sha256(text).hexdigest()[:32].encode()
            if (result := self._libpq.prepare(name, text)).status != pq.ExecStatus.COMMAND_OK:
                return result
            self._prepared[text] = name
        return self._libpq.exec_prepared(self._prepared[text], values, binary, pq.Format.BINARY)

    def _failure(self, result: Result) -> Exception:
        state = _one_line(result.error_field(pq.DiagnosticField.SQLSTATE) or b"")
        why = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message
        if self._libpq.status != pq.ConnStatus.OK or state in ("", _READ_ONLY):
            return self._lost(why)
        if state.startswith(statements.OWN_STATES):
            return Refusal(state)
        fault = _FAULTS.get(state, Fault.ERROR)
        self.is_broken = fault is Fault.ERROR  # A new session may do better.
        return Unavailable(fault, "" if fault is Fault.SLOW else _one_line(why))

    def _lost(self, why: object) -> Unavailable:
        self.is_broken = True
        if self.is_silent:
            return Unavailable(Fault.SILENT)
        return Unavailable(Fault.UNREACHABLE, _one_line(why))

    # From any thread

    def cancel(self) -> None:
        """Ask the server to end the call, since a session that waits outlives its socket."""
        canceller, self._canceller = self._canceller, None
        if canceller is None:
            return
        give_up_at = time.monotonic() + CANCEL_SECONDS
        with contextlib.suppress(psycopg.Error):
            canceller.start()
            status: int = pq.PollingStatus.WRITING
            while status in (pq.PollingStatus.READING, pq.PollingStatus.WRITING):
                event = select.POLLIN if status == pq.PollingStatus.READING else select.POLLOUT
                if not _is_ready(canceller.socket, event, give_up_at - time.monotonic()):
                    break
                status = canceller.poll()
        canceller.reset()
        self._canceller = canceller

    def cut(self) -> None:
        self.is_broken = True
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    # While no call is under way

    def has_ended(self) -> bool:
        """An idle session hears from its server only when that ends it."""
        return _is_ready(self.socket.fileno(), select.POLLIN, 0)

    def close(self) -> None:
        self._connection.close()
        self.socket.close()


def _is_ready(descriptor: int, event: int, seconds: float) -> bool:
    poller = select.poll()
    poller.register(descriptor, event)
    return bool(poller.poll(1000 * max(seconds, 0)))
