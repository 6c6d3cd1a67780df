"""The console's logins, which the broker can end. The log keeps them through restarts.

A browser holds a session in two halves, and needs both. The cookie is out of any script's reach,
but goes to every port of the host. The key stays with the console's own origin. The broker keeps
only a digest of the two, so its data folder opens no session.
"""

import asyncio
import contextlib
import hashlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field

from leveret.broker.access.principal import STRANGER, Principal
from leveret.broker.core.clock import SECOND
from leveret.broker.management.session_secrets import Secrets, seal, unseal
from leveret.broker.state.node import Node
from leveret.broker.state.records import Definition, Key, SessionRecord, key_of

IDLE_SECONDS = 3600
MOST_PER_USER = 100
# The log learns this seldom that a session is in use, so a restart can shorten its hour by as much.
_NOTE_USE_SECONDS = 300
# A login that rests on another server is repeated this often, so a session ends with its password.
REPEAT_SECONDS = 60


@dataclass
class WebSession:
    record: SessionRecord  # As the log has it.
    user: Principal
    used_at: int
    own_changes: int = 0  # Requests under way that may set the user's password.
    repeat_at: int = 0  # If its record is `sealed`: when `user` must log in again.
    repeating: asyncio.Lock = field(default_factory=asyncio.Lock)


def _halves(cookie: str, key: str) -> str:
    return ascii([cookie, key])


def _digest(text: str) -> str:
    """Looking this up takes the same time however close a guess is."""
    return hashlib.sha256(text.encode()).hexdigest()


class WebSessions:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._open: dict[str, WebSession] = {}  # By digest, the longest idle first.
        with node.turns:
            self._take_up(node.registry.recovered_sessions)
        node.registry.on_user_changed.append(self._check_against)
        node.registry.observers.append(self._notice_deletion)

    def _take_up(self, records: list[SessionRecord]) -> None:
        """The start may have imported other users, or other passwords."""
        for record in sorted(records, key=lambda record: record.used_at):
            if record.sealed and self._node.settings.login_backends():
                self._open[record.digest] = WebSession(record, STRANGER, record.used_at)
            elif not record.sealed and (user := self._node.users.get(record.user)):
                self._open[record.digest] = session = WebSession(record, user, record.used_at)
                self._check(session)
            else:
                self._node.registry.catalog.delete(key_of(record))
        records.clear()

    def open(self, user: Principal, given: Secrets) -> tuple[str, str]:
        """Returns the cookie and the key."""
        for session in [each for each in self._open.values() if not self.is_open(each)]:
            self.close(session)
        is_built_in = user is self._node.users.get(user.name)
        alike = [each for each in self._of(user.name) if is_built_in != bool(each.record.sealed)]
        for session in alike[: 1 - MOST_PER_USER]:
            self.close(session)
        cookie, key, now = secrets.token_urlsafe(), secrets.token_urlsafe(), self._node.clock.now
        halves = _halves(cookie, key)
        credential = _digest(user.credential()) if user.credential() else ""
        sealed = "" if is_built_in else seal(given, halves)
        record = SessionRecord(_digest(halves), user.name, list(user.tags), credential, now, sealed)
        self._open[record.digest] = session = WebSession(record, user, now)
        self._schedule(session)
        self._save(session, record)
        return cookie, key

    def use(self, cookie: str, key: str) -> WebSession | None:
        session = self._open.get(digest := _digest(_halves(cookie, key)))
        if session is None or not self.is_open(session):
            return None
        session.used_at = now = self._node.clock.now
        self._open[digest] = self._open.pop(digest)
        if now - session.record.used_at >= _NOTE_USE_SECONDS * SECOND:
            self._save(session, session.record._replace(used_at=now))
        return session

    def is_due(self, session: WebSession) -> bool:
        """Whether its login must be repeated before it serves a request."""
        node = self._node
        is_stale = node.clock.now >= session.repeat_at or not session.user.is_current(node.users)
        return is_stale and bool(session.record.sealed)

    def secrets_of(self, session: WebSession, cookie: str, key: str) -> Secrets:
        return unseal(session.record.sealed, _halves(cookie, key))

    def keep(self, session: WebSession, renewed: Secrets, cookie: str, key: str) -> None:
        if self.is_open(session):
            self._save(session, session.record._replace(sealed=seal(renewed, _halves(cookie, key))))

    def go_on_as(self, session: WebSession, user: Principal) -> None:
        """After the login has been repeated. It ends the session if a tag is lost."""
        if user.name == session.record.user and set(session.record.tags).issubset(user.tags):
            session.user = user
            self._schedule(session)
        else:
            self.close(session)

    def _schedule(self, session: WebSession) -> None:
        clock = self._node.clock
        left = session.user.expires_at - clock.real
        session.repeat_at = clock.now + min(REPEAT_SECONDS * SECOND, left * 3 // 4)

    def is_open(self, session: WebSession) -> bool:
        return (
            session.record.digest in self._open
            and self._node.clock.now - session.used_at < IDLE_SECONDS * SECOND
        )

    def close(self, session: WebSession) -> None:
        if self._open.pop(session.record.digest, None) and not self._node.context.stopping:
            self._node.registry.catalog.delete(key_of(session.record))

    def _save(self, session: WebSession, record: SessionRecord) -> None:
        session.record = record
        if not self._node.context.stopping:
            self._node.registry.catalog.put(record)

    def _of(self, name: str) -> list[WebSession]:
        return [session for session in self._open.values() if session.record.user == name]

    def _check_against(self, user: Principal) -> None:
        """At once, so that giving the tag or the password back does not revive a session."""
        for session in self._of(user.name):
            if not session.record.sealed:
                self._check(session)
            elif session.record.credential not in ("", _digest(user.credential())):
                self.close(session)

    def _check(self, session: WebSession) -> None:
        before, user = session.record, session.user
        after = before._replace(tags=list(user.tags), credential=_digest(user.credential()))
        knows_password = session.own_changes or before.credential == after.credential
        if not (knows_password and set(before.tags).issubset(after.tags)):
            self.close(session)
        elif after != before:
            self._save(session, after)

    def _notice_deletion(self, key: Key, definition: Definition | None) -> None:
        if definition is None and key[0] == "user":
            for session in self._of(key[1]):
                if session.record.credential or not session.record.sealed:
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
