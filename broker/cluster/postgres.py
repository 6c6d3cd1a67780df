"""The cluster's `Database` on PostgreSQL."""

import contextlib
import json
import secrets
import socket
import threading
from typing import Any

from psycopg import sql

from leveret.broker.cluster import statements
from leveret.broker.cluster.connection import Refusal, Result, rows_of
from leveret.broker.cluster.database import (
    LEASE_SECONDS,
    SILENT_SECONDS,
    ClusterError,
    Fault,
    Fence,
    Leader,
    NameTaken,
    NodeStatus,
    Position,
    StoredFile,
    Term,
    Unavailable,
    View,
)
from leveret.broker.cluster.pool import ANSWER_SECONDS, Borrower, Pool
from leveret.storage.errors import Deposed
from leveret.storage.segments import segment_number

_LOOKS = 20
_MOST_APPENDS = 64
_SLOWEST_BYTES_PER_SECOND = 512 << 10
_MOST_PATIENCE = 16
_PAGE_BYTES = 8192
_FSYNC_ADVICE = (
    "a power cut there would lose confirmed messages. Turn it on, or set cluster.allow_fsync_off "
    "if the database is only for tests"
)
_REMEDIES = {
    Fault.FULL: statements.DROP_RESERVE,
    Fault.LOCKED: statements.END_STALLED,
    # Behind a pooler an append has no lock_timeout, so one that waits for a lock is only late.
    Fault.SLOW: statements.END_STALLED,
}


class _Patience(threading.local):
    """Deadlines double while a thread's calls are late, so that even a slow database gets on."""

    factor = 1


class Postgres:
    def __init__(self, pool: Pool, cluster: str, needs_fsync: bool) -> None:
        self._pool = pool
        self._cluster = cluster
        self._needs_fsync = needs_fsync
        self._borrower = Borrower()
        self._patience = _Patience()
        self._id = 0
        self._last: View | None = None
        self._appends: dict[int, bytes] = {}  # The statement for each slot.

    def abort(self) -> None:
        self._pool.abort(self._borrower)

    # Calls

    def _send(self, text: bytes, values: list[bytes] | None = None, size: int = 0) -> Result:
        """`size` is about how many bytes the call moves."""
        patience = self._patience
        seconds = patience.factor * (ANSWER_SECONDS + size / _SLOWEST_BYTES_PER_SECOND)
        connection = self._pool.borrow(self._borrower, seconds, latest=bool(values))
        try:
            return connection.run(text, values)
        finally:
            is_late = connection.is_cancelled
            patience.factor = min(2 * patience.factor, _MOST_PATIENCE) if is_late else 1
            self._pool.give_back(connection)

    def _call(self, text: bytes, values: list[bytes] | None = None, size: int = 0) -> Result:
        """As `_send`. A failure that this node can do something about is made less likely."""
        try:
            return self._send(text, values, size)
        except Unavailable as error:
            if error.fault in _REMEDIES and self._id:
                factor = self._patience.factor
                with contextlib.suppress(Unavailable):
                    self._send(self._text(_REMEDIES[error.fault]))
                self._patience.factor = factor  # A quick remedy says nothing of the call itself.
            raise

    def _sql(self, text: str, **parts: object) -> sql.Composed:
        if "{id}" in text:
            parts["id"] = self._cluster_id()
        return sql.SQL(text).format(name=self._cluster, lease=LEASE_SECONDS, **parts)

    def _text(self, text: str, **parts: object) -> bytes:
        return self._sql(text, **parts).as_bytes()

    def _rows(self, text: str, **parts: object) -> list[tuple[Any, ...]]:
        return rows_of(self._call(self._text(text, **parts)))

    def _run(self, text: str, **parts: object) -> None:
        self._call(self._text(text, **parts))

    def _block(self, text: str, **parts: object) -> bool:
        """Runs PL/pgSQL. Returns False if that has declined."""
        try:
            self._run("do {body}", body=self._sql(text, **parts).as_string())
        except Refusal as refusal:
            if refusal.args[0] == statements.AT_THE_FENCE:
                raise Deposed from None
            return False
        return True

    def _cluster_id(self) -> int:
        if not self._id:
            if not (rows := self._rows("select id from leveret_clusters where name = {name}")):
                raise Unavailable(Fault.MISSING, f"there is no cluster '{self._cluster}'")
            self._id = rows[0][0]
        return self._id

    def _slot(self, number: int) -> sql.Identifier:
        return sql.Identifier(f"leveret_shelf_{self._cluster_id()}_{number}")

    def _fence(self, fence: Fence) -> sql.Composed:
        return self._sql(statements.FENCE, **fence._asdict())

    def _check_fsync(self, setting: str) -> None:
        """A reload or a failover can turn it off at any time."""
        if self._needs_fsync and setting != "on":
            raise Unavailable(Fault.UNSAFE, _FSYNC_ADVICE)

    # For any node

    def set_up(self) -> list[str]:
        [(fsync, standbys, has_tables)] = self._rows(statements.SURVEY)
        if self._needs_fsync and fsync != "on":
            raise ClusterError(str(Fault.UNSAFE.cause(_FSYNC_ADVICE)))
        if not has_tables:
            self._run(statements.TABLES)
        warnings = []
        if fsync != "on":
            warnings.append("fsync is off in the database, so a power cut there loses messages")
        if not standbys:
            warnings.append(
                "the database has no synchronous standby, so messages are only as safe as its disk"
            )
        return warnings

    def own_host(self) -> str | None:
        connection = self._pool.borrow(self._borrower, ANSWER_SECONDS, latest=False)
        try:
            is_local = connection.socket.family == socket.AF_UNIX
            return None if is_local else str(connection.socket.getsockname()[0])
        finally:
            self._pool.give_back(connection)

    def create(self, history: str, secret: bytes, is_seeded: bool) -> None:
        parts = {"history": history, "secret": secret, "is_seeded": is_seeded}
        self._run(statements.CREATE, layout=statements.LAYOUT, **parts)

    def look(self, own: NodeStatus | None) -> View | None:
        # The name of the tail's table comes from the first statement, so it takes a second one.
        for _ in range(_LOOKS):
            view = None
            try:
                if (view := self._cluster_row()) is None:
                    return None
                changes, position = self._check_in(view, own)
            except Unavailable as error:
                if error.fault is not Fault.MISSING:
                    raise
                if view is None:
                    return None
            else:
                if changes == view.changes:
                    self._last = view = view._replace(position=position)
                    return view
        raise Unavailable(Fault.MISSING, "the table of the log's last segment cannot be found")

    def _cluster_row(self) -> View | None:
        last = self._last
        known = (-1, 0) if last is None else (last.changes, last.leader.term.token)
        rows = self._rows(statements.CLUSTER, known_changes=known[0], known_token=known[1])
        if not rows:
            return None
        self._id, layout, history, secret, is_seeded, halted, epoch, token = rows[0][:8]
        name, address, heir, changes, silent, slots, nodes, fsync = rows[0][8:]
        if layout != statements.LAYOUT:
            raise ClusterError("a newer release has changed the cluster's tables: upgrade Leveret")
        self._check_fsync(fsync)
        if slots is None and last is not None:
            files, free = last.files, last.free_slots
        else:
            files = sorted(
                StoredFile(file, slot, bytes.fromhex(mark), size)
                for file, slot, mark, size in slots
                if file
            )
            free = [slot for file, slot, _, _ in slots if not file]
        leader = Leader(Term(epoch, token), name, address)
        head = history, secret, is_seeded, halted, leader, silent, heir, changes
        return View(*head, files, free, Position(0, 0), [NodeStatus(*each) for each in nodes])

    def _check_in(self, view: View, own: NodeStatus | None) -> tuple[int, Position]:
        tail = next((file for file in view.files if file.size is None), None)
        size = tail and self._sql(statements.TAIL_SIZE, slot=self._slot(tail.slot), mark=tail.mark)
        status = own or NodeStatus("", 0, None, {})
        rows = self._rows(
            statements.CHECK_IN,
            node=status.name,
            process=status.process,
            running=status.silent_seconds is not None,
            report=json.dumps(status.report, ensure_ascii=False),
            silent=SILENT_SECONDS,
            tail_size=size or 0,
        )
        changes, size_now, is_noted = rows[0] if rows else (-1, 0, True)
        if own is not None and not is_noted:
            raise NameTaken(own.name)
        return changes, Position(segment_number(tail.name) if tail else 0, size_now or 0)

    def end_of(self, term: Term) -> Position | None:
        rows = self._rows(statements.END_OF, **term._asdict())
        return Position(*rows[0]) if rows else None

    def read(self, file: StoredFile, start: int, end: int) -> bytes:
        slot = self._slot(file.slot)
        query = self._sql(statements.READ, slot=slot, mark=file.mark, start=start, end=end)
        try:
            result = self._call(query.as_bytes(), [], end - start)
        except Unavailable as error:
            if error.fault is not Fault.MISSING:
                raise
            return b""
        return b"".join([result.get_value(row, 0) or b"" for row in range(result.ntuples)])

    def acquire(self, last: Term, new: Leader, early: bool) -> bool:
        terms = {"last_epoch": last.epoch, "last_token": last.token, **new.term._asdict()}
        who = {"leader": new.name, "address": new.address}
        return self._block(statements.ACQUIRE, early=early, **terms, **who)

    def halt(self, reason: str) -> None:
        self._run(statements.HALT, reason=reason)

    def forget(self, node: str) -> None:
        self._run(statements.FORGET, node=node)

    # For the leader

    def grow_reserve(self, size: int) -> bool:
        text = self._text(statements.GROW_RESERVE, size=size, page=_PAGE_BYTES)
        return not self._call(text).command_tuples

    def renew(self, fence: Fence) -> None:
        if not (rows := self._rows(statements.RENEW, fence=self._fence(fence))):
            raise Deposed
        self._check_fsync(rows[0][0])

    def resign(self, fence: Fence, heir: str) -> None:
        self._run(statements.RESIGN, fence=self._fence(fence), heir=heir)

    def append(self, fence: Fence, file: StoredFile, offset: int, data: bytes) -> None:
        token, changes, start, end = (n.to_bytes(8) for n in (*fence, offset, offset + len(data)))
        text = self._appends.get(file.slot) or self._append_to(file.slot)
        values = [token, changes, file.mark, start, end, data]
        if not self._call(text, values, len(data)).command_tuples:
            raise Deposed

    def _append_to(self, slot: int) -> bytes:
        token, changes = sql.SQL("$1::bigint"), sql.SQL("$2::bigint")
        fence = self._sql(statements.FENCE, token=token, changes=changes)
        text = self._sql(statements.APPEND, fence=fence, slot=self._slot(slot)).as_bytes()
        if len(self._appends) > _MOST_APPENDS:
            self._appends.clear()
        self._appends[slot] = text
        return text

    def attach(self, fence: Fence, file: StoredFile, offset: int, staged: bytes, size: int) -> None:
        parts = {"mark": file.mark, "offset": offset, "staged": staged, "size": size}
        self._block(
            statements.ATTACH, fence=self._fence(fence), slot=self._slot(file.slot), **parts
        )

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
        self._block(statements.CHANGE, fence=self._fence(fence), **parts)

    def clear(self, fence: Fence, slot: int, keep: bool) -> bool:
        parts = {"slot": self._slot(slot), "number": slot, "keep": keep}
        return self._block(statements.CLEAR, fence=self._fence(fence), **parts)

    # For a person

    def resume(self) -> None:
        self._run(statements.RESUME, word=secrets.token_hex(4))

    def drop(self, view: View) -> None:
        """One table at a time, since a transaction may lock only so many."""
        self._run("update leveret_clusters set halted = 'it is being dropped' where id = {id}")
        for slot in [*view.free_slots, *(file.slot for file in view.files)]:
            self._run(statements.DROP_SLOT, slot=self._slot(slot), number=slot)
        self._run(statements.DROP_RESERVE)
        self._run(statements.DROP)
