"""A prepared statement, since planning takes a third of the time of a small append.

Behind a pooler, each call may reach another session. So the name is a digest of the text, and can
mean nothing else there; and a session that lacks it gets the text.
"""

import hashlib

from psycopg import errors, pq

_MISSING, _EXISTS = b"26000", b"42P05"


def _state(result: pq.abc.PGresult) -> bytes | None:
    return result.error_field(pq.DiagnosticField.SQLSTATE)


class Prepared:
    """Its methods raise what psycopg would."""

    def __init__(self, connection: pq.abc.PGconn, text: bytes) -> None:
        self._connection = connection
        self._text = text
        self._name = b"leveret_" + hashlib.sha256(text).hexdigest()[:32].encode()
        self._prepare()

    def _prepare(self) -> None:
        result = self._connection.prepare(self._name, self._text)
        if result.status != pq.ExecStatus.COMMAND_OK and _state(result) != _EXISTS:
            raise errors.error_from_result(result)

    def run(self, values: list[bytes]) -> int:
        """With values in binary form. Returns how many rows it has written."""
        formats = [pq.Format.BINARY] * len(values)
        result = self._connection.exec_prepared(self._name, values, formats)
        if _state(result) == _MISSING:
            self._prepare()
            result = self._connection.exec_params(self._text, values, None, formats)
        if result.status != pq.ExecStatus.COMMAND_OK:
            raise errors.error_from_result(result)
        return result.command_tuples or 0

    def forget(self) -> None:
        self._connection.exec_(b"deallocate " + self._name)
