"""The password or token that a session rests on: when it expires, and what may replace it."""

from leveret.broker.access.backend import Credentials
from leveret.broker.access.login import Login
from leveret.broker.access.principal import Principal
from leveret.broker.core.clock import MILLISECOND, SECOND
from leveret.broker.core.settings import INTERNAL
from leveret.broker.core.turns import Chore
from leveret.broker.state.node import Node
from leveret.storage.records import NEVER
from leveret.storage.worker import Cancellable

_LONGEST_TIMER_SECONDS = 30  # The wall clock may jump.


class Proof:
    """It keeps no secret. Its owner must call `end`."""

    __slots__ = ("_node", "_on_expiry", "_password_hash", "_principal", "_timer", "_variables")

    def __init__(
        self, node: Node, principal: Principal, credentials: Credentials, on_expiry: Chore
    ) -> None:
        self._node = node
        self._principal = principal
        self._variables = credentials.variables
        self._on_expiry = on_expiry
        self._password_hash: str | None = None  # The built-in one that the password has fitted.
        self._timer: Cancellable | None = None
        self._rest_on(credentials.password)

    def with_secret(self, secret: bytes) -> Credentials:
        return Credentials(self._principal.name, secret, self._variables)

    def renew(self, new: Principal, secret: bytes) -> bool:
        """False if the secret is another user's. The session keeps its principal, which changes."""
        old = self._principal
        if new.backend != old.backend or not new.is_same_user(old):
            return False
        if isinstance(old, Login) and isinstance(new, Login):
            if new.admission.subject != old.admission.subject:
                return False
            old.replace(new.admission)
            self._node.logins.chain.make_channels_check()
        self._rest_on(secret)
        return True

    def _rest_on(self, password: bytes | None) -> None:
        user = self._node.users.get(self._principal.name)
        if user is not None and password is not None and self._principal.backend == INTERNAL:
            self._password_hash = user.password_hash
            if user.old_password:
                self._password_hash = user.hash_of(password, self._node.clock.now) or ""
        self._watch_expiry()

    def is_old_password(self) -> bool:
        """Whether the user's password has been set anew since."""
        user = self._node.users.get(self._principal.name)
        return user is not None and self._password_hash not in (None, user.password_hash)

    def _watch_expiry(self) -> None:
        self.end()
        if self._principal.expires_at == NEVER:
            return
        if (left := self._principal.expires_at - self._node.clock.real) > 0:
            seconds = min(max(left, MILLISECOND) / SECOND, _LONGEST_TIMER_SECONDS)
            self._timer = self._node.turns.call_later(seconds, self._watch_expiry)
        else:
            self._timer = self._node.turns.call_soon(self._on_expiry)

    def end(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = None
