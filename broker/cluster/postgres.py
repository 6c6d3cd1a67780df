"""The cluster's database on PostgreSQL. Only this and `prepared.py` need psycopg."""

import contextlib
import json
import os
import socket
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict

from leveret.broker.cluster import statements
from leveret.broker.cluster.database import (
    LEASE_SECONDS,
    ClusterError,
    Deposed,
    Fence,
    Leader,
    NodeStatus,
    Position,
    StoredFile,
    Term,
    Unavailable,
    View,
)
from leveret.broker.cluster.prepared import Prepared
from leveret.storage.segments import segment_number

# The URL can set each of them otherwise. Together they notice a silent network in a few seconds.
_DEFAULTS = {
    "application_name": "leveret",
    "connect_timeout": "3",
    "target_session_attrs": "read-write",
    "tcp_user_timeout": "4000",
    "keepalives_idle": "2",
    "keepalives_interval": "1",
    "keepalives_count": "3",
}
_AT_THE_FENCE, _REFUSED, _LOCKED, _NO_TABLE, _NO_RIGHT = "LV001", "LV002", "55P03", "42P01", "42501"
_LOOKS = 20

T = TypeVar("T")


class _Declined(Exception):
    """The statement has done nothing, for a reason that its caller expects."""


def connection_options(url: str) -> dict[str, Any]:
    """Raises ClusterError, which does not repeat the URL, since that may have a password."""
    with contextlib.suppress(psycopg.Error, ValueError):
        options = conninfo_to_dict(url)
        # What follows a stray @ or / in a password would be shown as the host or the port.
        ports = str(options.get("port", "")).replace(",", "")
        stray = "@" in f"{options.get('host')}{options.get('dbname')}"
        if not stray and (ports.isdecimal() or not ports):
            return _DEFAULTS | options
    raise ClusterError(
        "the cluster's URL is not of the form postgresql://user:password@host:port/database; "
        "write @, / and % in a password as %40, %2F and %25"
    )


class Postgres:
    """It connects when it is first used, and again after a failure."""

    def __init__(self, url: str, cluster: str) -> None:
        self._options = connection_options(url)
        self._cluster = cluster
        self._id = 0
        self._connection: psycopg.Connection[Any] | None = None
        self._socket: socket.socket | None = None  # The connection's, for `abort`.
        self._lock = threading.Lock()
        self._aborted = False
        self._warning = ""
        self._last: View | None = None
        self._append: tuple[int, Prepared] | None = None  # With its slot.

    # The connection

    def _connect(self) -> psycopg.Connection[Any]:
        if self._aborted:
            raise Unavailable("the connection is closed")
        if self._connection is None:
            # The names of psycopg's own prepared statements could clash behind a pooler.
            connection = psycopg.connect(autocommit=True, prepare_threshold=None, **self._options)
            connection.add_notice_handler(self._notice)
            with self._lock:
                self._connection = connection
                self._socket = socket.socket(fileno=os.dup(connection.fileno()))
                self._last = self._append = None
        return self._connection

    def _notice(self, notice: psycopg.errors.Diagnostic) -> None:
        # A commit whose wait for the standby is cancelled succeeds, with only this warning.
        if notice.source_function == "SyncRepWaitForLSN":
            self._warning = notice.message_primary or "the wait for its standby was cancelled"

    def _disconnect(self) -> None:
        with self._lock:
            if self._connection is not None and self._socket is not None:
                self._socket.close()
                self._connection.close()
            self._connection = self._socket = None

    def abort(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._aborted = True
            if self._socket is not None:
                self._socket.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        if hasattr(self, "_lock"):
            self._disconnect()

    def _run(self, query: sql.Composed, binary: bool = False) -> psycopg.Cursor[Any]:
        return self._call(lambda connection: connection.execute(query, binary=binary))

    def _call(self, action: Callable[[psycopg.Connection[Any]], T]) -> T:
        self._warning = ""
        try:
            outcome = action(self._connect())
        except (psycopg.Error, OSError) as error:
            state = getattr(error, "sqlstate", None)
            # The server's own errors go on to quote the statement.
            why = " ".join((str(error).partition("\n")[0] if state else str(error)).split())
            if state == _AT_THE_FENCE:
                raise Deposed("this node no longer leads") from None
            if state in (_REFUSED, _LOCKED, _NO_TABLE):
                raise _Declined(why) from None
            if state == _NO_RIGHT:
                raise ClusterError(f"the cluster's database refuses this user: {why}") from None
            self._disconnect()
            raise Unavailable(why) from None
        if self._warning:
            raise Unavailable(self._warning)
        return outcome

    def _sql(self, text: str, **parts: object) -> sql.Composed:
        if "{id}" in text and not self._id:
            self._look_up_id()
        given = {"id": self._id, "name": self._cluster, "lease": LEASE_SECONDS} | parts
        return sql.SQL(text).format(synchronous=sql.SQL(statements.SYNCHRONOUS), **given)

    def _look_up_id(self) -> None:
        row = self._must("select id from leveret_clusters where name = {name}").fetchone()
        if row is None:
            raise Deposed(f"the database has no cluster '{self._cluster}'")
        self._id = row[0]

    def _must(self, text: str, **parts: object) -> psycopg.Cursor[Any]:
        try:
            return self._run(self._sql(text, **parts))
        except _Declined as why:
            raise Unavailable(str(why)) from None

    def _block(self, text: str, **parts: object) -> bool:
        """Returns False if it has declined."""
        body = self._sql(text, **parts).as_string()
        start = "set transaction isolation level read committed; select {synchronous}; do {body}"
        try:
            self._run(self._sql(start, body=body))
        except _Declined:
            return False
        return True

    def _slot(self, number: int) -> sql.Identifier:
        if not self._id:
            self._look_up_id()
        return sql.Identifier(f"leveret_shelf_{self._id}_{number}")

    def _fence(self, fence: Fence) -> sql.Composed:
        return self._sql(statements.FENCE, **fence._asdict())

    # For any node

    def set_up(self) -> list[str]:
        [(fsync, standbys, has_tables)] = self._must(statements.SETTINGS)
        if not has_tables:
            self._must(statements.TABLES)
        warnings = []
        if fsync != "on":
            warnings.append("fsync is off in the database, so a power cut there loses messages")
        if not standbys:
            warnings.append(
                "the database has no synchronous standby, so messages are only as safe as its disk"
            )
        return warnings

    def own_host(self) -> str:
        self._must("select")
        assert self._socket is not None
        is_local = self._socket.family == socket.AF_UNIX
        return "127.0.0.1" if is_local else str(self._socket.getsockname()[0])

    def create(self, history: str, secret: bytes, is_seeded: bool) -> None:
        parts = {"history": history, "secret": secret, "is_seeded": is_seeded}
        self._must(statements.CREATE, layout=statements.LAYOUT, **parts)

    def look(self, own: NodeStatus | None) -> View | None:
        # The name of the tail's table comes from the first statement, so it takes a second one.
        for _ in range(_LOOKS):
            try:
                view = self._cluster_row()
            except _Declined:
                return None
            if view is None:
                return None
            with contextlib.suppress(_Declined):
                changes, position = self._check_in(view, own or NodeStatus("", 0, None, {}))
                if changes == view.changes:
                    self._last = view._replace(position=position)
                    return self._last
        raise Unavailable("the cluster's files keep changing")

    def _cluster_row(self) -> View | None:
        last = self._last if self._connection is not None else None
        known = (-1, 0) if last is None else (last.changes, last.leader.term.token)
        query = self._sql(statements.CLUSTER, known_changes=known[0], known_token=known[1])
        row = self._run(query).fetchone()
        if row is None:
            return None
        self._id, layout, history, secret, is_seeded, halted, epoch, token = row[:8]
        name, address, heir, changes, silent, slots, nodes = row[8:]
        if layout != statements.LAYOUT:
            raise ClusterError("a newer release has changed the cluster's tables: upgrade Leveret")
        if slots is None and last is not None:
            files, free = last.files, last.free_slots
        else:
            files = sorted(
                StoredFile(file, slot, bytes.fromhex(mark), size)
                for file, slot, mark, size in slots
                if file
            )
            free = [slot for file, slot, _, _ in slots if not file]
        leader, nodes = (
            Leader(Term(epoch, token), name, address),
            [NodeStatus(*each) for each in nodes],
        )
        head = history, secret, is_seeded, halted, leader, silent, heir, changes
        return View(*head, files, free, Position(0, 0), nodes)

    def _check_in(self, view: View, own: NodeStatus) -> tuple[int, Position]:
        tail = next((file for file in view.files if file.size is None), None)
        size = tail and self._sql(statements.TAIL_SIZE, slot=self._slot(tail.slot), mark=tail.mark)
        query = self._sql(
            statements.CHECK_IN,
            node=own.name,
            process=own.process,
            running=own.silent_seconds is not None,
            report=json.dumps(own.report),
            tail_size=size or 0,
        )
        changes, size_now = self._run(query).fetchone() or (-1, 0)
        return changes, Position(segment_number(tail.name) if tail else 0, size_now or 0)

    def end_of(self, term: Term) -> Position | None:
        row = self._must(statements.END_OF, **term._asdict()).fetchone()
        return None if row is None else Position(*row)

    def read(self, file: StoredFile, start: int, end: int) -> bytes:
        slot = self._slot(file.slot)
        query = self._sql(statements.READ, slot=slot, mark=file.mark, start=start, end=end)
        try:
            return b"".join([data for (data,) in self._run(query, binary=True)])
        except _Declined:
            return b""

    def acquire(self, last: Term, new: Leader, early: bool) -> bool:
        terms = {"last_epoch": last.epoch, "last_token": last.token, **new.term._asdict()}
        who = {"leader": new.name, "address": new.address}
        acquired = self._block(statements.ACQUIRE, early=early, **terms, **who)
        if not acquired:
            self._must(statements.END_STALLED)
        return acquired

    def halt(self, reason: str) -> None:
        self._must(statements.HALT, reason=reason)

    def forget(self, node: str) -> None:
        self._must(statements.FORGET, node=node)

    # For the leader

    def renew(self, fence: Fence) -> None:
        if not self._must(statements.RENEW, fence=self._fence(fence)).rowcount:
            raise Deposed("this node no longer leads")

    def resign(self, fence: Fence, heir: str) -> None:
        self._must(statements.RESIGN, fence=self._fence(fence), heir=heir)

    def append(self, fence: Fence, file: StoredFile, offset: int, data: bytes) -> None:
        token, changes, start, end = (n.to_bytes(8) for n in (*fence, offset, offset + len(data)))
        if not self._id:
            self._look_up_id()

        def insert(connection: psycopg.Connection[Any]) -> int:
            if self._append is None or self._append[0] != file.slot:
                if self._append is not None:
                    self._append[1].forget()
                self._append = file.slot, Prepared(connection.pgconn, self._append_to(file.slot))
            return self._append[1].run([token, changes, file.mark, start, end, data])

        with contextlib.suppress(_Declined):
            if self._call(insert):
                return
        raise Deposed("this node no longer leads")

    def _append_to(self, slot: int) -> bytes:
        token, changes = sql.SQL("$1::bigint"), sql.SQL("$2::bigint")
        fence = self._sql(statements.FENCE, token=token, changes=changes)
        return self._sql(statements.APPEND, fence=fence, slot=self._slot(slot)).as_bytes()

    def change(
        self, fence: Fence, number: int, put: list[StoredFile], removed: list[str], is_seeded: bool
    ) -> None:
        puts = sql.Composed(
            [
                self._sql(
                    statements.PUT,
                    slot=self._slot(file.slot),
                    number=file.slot,
                    file=file.name,
                    mark=file.mark,
                    size=file.size,
                )
                for file in put
            ]
        )
        names = removed + [file.name for file in put]
        parts = {"number": number, "names": names, "puts": puts, "is_seeded": is_seeded}
        if not self._block(statements.CHANGE, fence=self._fence(fence), **parts):
            raise Unavailable("a table of the cluster is locked or missing")

    def clear(self, fence: Fence, slot: int, keep: bool) -> bool:
        parts = {"slot": self._slot(slot), "number": slot, "keep": keep}
        return self._block(statements.CLEAR, fence=self._fence(fence), **parts)

    # For a person

    def resume(self) -> None:
        self._must(statements.RESUME)

    def drop(self, view: View) -> None:
        """One table at a time, since a transaction may lock only so many."""
        self._must("update leveret_clusters set halted = 'it is being dropped' where id = {id}")
        for slot in [*view.free_slots, *(file.slot for file in view.files)]:
            self._must(statements.DROP_SLOT, slot=self._slot(slot), number=slot)
        self._must(statements.DROP)
