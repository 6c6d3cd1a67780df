"""The console's logins, which the broker can end. They live in memory, and end with the node.

A browser holds a session in two halves, and needs both. The cookie is out of any script's reach,
but goes to every port of the host. The key stays with the console's own origin.
"""

import contextlib
import hashlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass

from leveret.broker.access.principal import Principal
from leveret.broker.core.clock import SECOND
from leveret.broker.state.node import Node

IDLE_SECONDS = 3600
MOST_PER_USER = 100


@dataclass
class WebSession:
    digest: bytes
    user: Principal
    credential: str
    tags: set[str]
    used_at: int
    own_changes: int = 0  # Requests under way that may set the user's password.


def _digest(cookie: str, key: str) -> bytes:
    """Looking this up takes the same time however close a guess is."""
    return hashlib.sha256(f"{cookie} {key}".encode(errors="replace")).digest()


class WebSessions:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._open: dict[bytes, WebSession] = {}  # The longest idle first.
        node.registry.on_user_changed.append(self._check_against)

    def open(self, user: Principal) -> tuple[str, str]:
        """Returns the cookie and the key."""
        self._open = {digest: each for digest, each in self._open.items() if self.is_open(each)}
        for session in self._of(user)[: 1 - MOST_PER_USER]:
            self.close(session)
        cookie, key = secrets.token_urlsafe(), secrets.token_urlsafe()
        digest, now = _digest(cookie, key), self._node.clock.now
        self._open[digest] = WebSession(digest, user, user.credential(), set(user.tags), now)
        return cookie, key

    def use(self, cookie: str, key: str) -> WebSession | None:
        session = self._open.get(_digest(cookie, key))
        if session is None or not self.is_open(session):
            return None
        session.used_at = self._node.clock.now
        self._open[session.digest] = self._open.pop(session.digest)
        return session

    def is_open(self, session: WebSession) -> bool:
        return (
            session.digest in self._open
            and session.user.is_current(self._node.users)
            and self._node.clock.now - session.used_at < IDLE_SECONDS * SECOND
        )

    def close(self, session: WebSession) -> None:
        self._open.pop(session.digest, None)

    def _of(self, user: Principal) -> list[WebSession]:
        return [session for session in self._open.values() if user.is_same_user(session.user)]

    def _check_against(self, user: Principal) -> None:
        """At once, so that giving the tag or the password back does not revive a session."""
        for session in self._of(user):
            knows_password = session.own_changes or session.credential == user.credential()
            if knows_password and session.tags.issubset(user.tags):
                session.credential, session.tags = user.credential(), set(user.tags)
            else:
                self.close(session)


@contextlib.contextmanager
def surviving_a_new_password(session: WebSession | None) -> Iterator[None]:
    """For a request that may change its own user's password."""
    if session is not None:
        session.own_changes += 1
    try:
        yield
    finally:
        if session is not None:
            session.own_changes -= 1
