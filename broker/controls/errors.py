"""The latest errors with which the broker closed a channel or a connection."""

from collections import defaultdict, deque
from itertools import chain, count
from typing import NamedTuple

from leveret.broker.sessions.session import Session
from leveret.protocol.errors import AmqpError

MAX_ERRORS = 100


class ClosedWithError(NamedTuple):
    connection: str
    channel: int  # 0 if the whole connection was closed.
    code: int
    text: str


class Errors:
    """Each vhost has its own `MAX_ERRORS`, so that no test loses one to its neighbours."""

    def __init__(self) -> None:
        # Under None are those of connections that had not opened a vhost.
        self._by_vhost: defaultdict[str | None, deque[tuple[int, ClosedWithError]]]
        self._by_vhost = defaultdict(lambda: deque(maxlen=MAX_ERRORS))
        self._numbers = count()

    def add(self, session: Session, channel: int, error: AmqpError) -> None:
        closed = ClosedWithError(session.name, channel, error.code, str(error))
        self._by_vhost[session.vhost.name if session.vhost else None].append(
            (next(self._numbers), closed)
        )

    def of(self, vhost: str | None) -> list[ClosedWithError]:
        """Oldest first. With no vhost, those of the whole broker."""
        kept = chain(*self._by_vhost.values()) if vhost is None else self._by_vhost.get(vhost, ())
        return [closed for _, closed in sorted(kept)[-MAX_ERRORS:]]

    def clear(self, vhost: str | None) -> None:
        if vhost is None:
            self._by_vhost.clear()
        else:
            self._by_vhost.pop(vhost, None)
