"""Who may log in, and from where. AMQP and HTTP both ask here."""

import ipaddress
from collections import OrderedDict

from leveret.broker.access.passwords import hash_password, is_password
from leveret.broker.access.principal import Principal
from leveret.broker.access.users import User
from leveret.broker.core.clock import SECOND, Clock
from leveret.broker.core.settings import Settings

_FIRST_DELAY_SECONDS = 0.05
_LONGEST_DELAY_SECONDS = 3.0
_REMEMBERED_SECONDS = 10
_REMEMBERED_LOGINS = 10_000


class LoginRefused(Exception):
    """The text is for the log. The client gets only `hint`, and only after `delay_seconds`."""

    def __init__(self, user: str, reason: str, delay_seconds: float, hint: str = "") -> None:
        super().__init__(reason)
        self.user = user
        self.delay_seconds = delay_seconds
        self.hint = hint


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class Logins:
    def __init__(self, settings: Settings, clock: Clock, users: dict[str, User]) -> None:
        self._settings = settings
        self._clock = clock
        self._users = users
        # An unknown name is checked against this, so that it takes as long as a known one.
        self._nobody = User("", hash_password(b"", "sha256"), "sha256", [])
        self._failures: OrderedDict[tuple[str, str], tuple[float, int]] = OrderedDict()

    def with_password(self, name: str, password: bytes, host: str) -> Principal:
        user = self._users.get(name, self._nobody)
        if not is_password(password, user.password_hash, user.algorithm) or user is self._nobody:
            raise self._refusal(name, host, "invalid credentials")
        self.check_host(user, host)
        return user

    def with_certificate(self, name: str, host: str) -> Principal:
        if name not in self._users:
            raise self._refusal(name, host, "no such user")
        self.check_host(self._users[name], host)
        return self._users[name]

    def check_host(self, user: Principal, host: str) -> None:
        if user.name in self._settings.loopback_users and not is_loopback(host):
            hint = (
                f"user '{user.name}' can only connect via localhost; to open it, name it in "
                f"RABBITMQ_DEFAULT_USER or set loopback_users.{user.name} = false"
            )
            raise LoginRefused(user.name, hint, _FIRST_DELAY_SECONDS, hint)

    def _refusal(self, name: str, host: str, problem: str) -> LoginRefused:
        """Each failure in a row waits twice as long, and holds up nobody else."""
        key = (host, name[:255])
        now = self._clock.real
        delay, at = self._failures.pop(key, (0.0, 0))
        in_a_row = now - at < _REMEMBERED_SECONDS * SECOND
        delay = min(2 * delay, _LONGEST_DELAY_SECONDS) if in_a_row else _FIRST_DELAY_SECONDS
        self._failures[key] = (delay, now)
        if len(self._failures) > _REMEMBERED_LOGINS:
            self._failures.popitem(last=False)
        return LoginRefused(key[1], f"user '{key[1]}' - {problem}", delay)
