"""Who may log in, and from where. Every protocol asks here."""

import ipaddress
from collections import OrderedDict
from collections.abc import Callable

from leveret.broker.access.backend import Credentials, Refused
from leveret.broker.access.chain import Admission, Chain, Denial
from leveret.broker.access.login import Login
from leveret.broker.access.passwords import hash_password
from leveret.broker.access.principal import Principal
from leveret.broker.access.users import User
from leveret.broker.core.clock import SECOND
from leveret.broker.core.context import Context
from leveret.broker.core.settings import BUILT_IN, INTERNAL, ChainStep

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
        self.is_outage = False  # A back end that might have accepted it has failed.


def is_loopback(host: str) -> bool:
    if host in ("127.0.0.1", "::1"):  # Parsing costs as much as the rest of a login.
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def name_for_log(name: str) -> str:
    """Some clients give a JSON Web Token for their name as well as for their password."""
    return "(a token)" if name.startswith("eyJ") and "." in name else name[:255]


class Logins:
    def __init__(self, context: Context, users: dict[str, User]) -> None:
        self.chain = Chain(context, self._identify)
        self._settings = context.settings
        self._turns = context.turns
        self._users = users
        # An unknown name is checked against this, so that it takes as long as a known one.
        self._nobody = User("", hash_password(b"", "sha256"), "sha256", [])
        # The last built-in user's, which that user's next logins share.
        self._admission = Admission("", INTERNAL, self._nobody, True)
        self._failures: OrderedDict[tuple[str, str], tuple[float, int]] = OrderedDict()

    def _steps(self, over_http: bool) -> list[ChainStep]:
        return (over_http and self._settings.http_auth_backends) or self._settings.auth_backends

    def _identify(self, credentials: Credentials) -> User:
        user = self._users.get(credentials.name, self._nobody)
        if credentials.password is None:
            if user is self._nobody:
                raise Refused("no such user")
        elif (
            user.hash_of(credentials.password, self._turns.clock.now) is None
            or user is self._nobody
        ):
            raise Refused("invalid credentials")
        return user

    def at_once(
        self, credentials: Credentials, host: str, over_http: bool = False
    ) -> Principal | None:
        """None unless the built-in users alone decide. Raises LoginRefused."""
        steps = self._steps(over_http)
        if steps[0] != BUILT_IN:
            return None
        try:
            user = self._identify(credentials)
        except Refused as refusal:
            if len(steps) > 1:
                return None
            raise self._refusal(credentials.name, host, [Denial(INTERNAL, str(refusal))]) from None
        if self._admission.user is not user:
            self._admission = Admission(user.name, INTERNAL, user, True)
        return self._principal(self._admission, credentials, host)

    async def log_in(
        self,
        credentials: Credentials,
        host: str,
        over_http: bool = False,
        denials: list[Denial] | None = None,
    ) -> Principal:
        """Raises LoginRefused. `denials` gets why each back end that did not accept it refused."""
        denials = [] if denials is None else denials
        admission = await self.chain.admit(self._steps(over_http), credentials, denials)
        if admission is None:
            raise self._refusal(credentials.name, host, denials)
        if admission.user is not None and not admission.user.is_current(self._users):
            raise self._refusal(credentials.name, host, [Denial(INTERNAL, "no such user")])
        return self._principal(admission, credentials, host)

    def when_checked(
        self,
        credentials: Credentials,
        host: str,
        then: Callable[[Principal | LoginRefused], None],
    ) -> None:
        """As `log_in`. `then` is called in a later turn."""

        async def check() -> None:
            try:
                self._turns.call_soon(then, await self.log_in(credentials, host))
            except LoginRefused as refusal:
                self._turns.call_soon(then, refusal)

        self.chain.tasks.spawn(check())

    def _principal(self, admission: Admission, credentials: Credentials, host: str) -> Principal:
        user = admission.user
        is_plain = admission.backend == INTERNAL and not (
            admission.sources or credentials.variables
        )
        principal: Principal
        if user is not None and is_plain:
            principal = user
        else:
            # For a client behind an HTTP proxy, `host` is a description and no address.
            address = "unknown" if " " in host else host
            principal = Login(self.chain, admission, credentials.variables, address)
        self.check_host(principal, host)
        return principal

    def check_host(self, user: Principal, host: str) -> None:
        if user.name in self._settings.loopback_users and not is_loopback(host):
            hint = (
                f"user '{user.name}' can only connect via localhost; to open it, name it in "
                f"RABBITMQ_DEFAULT_USER or set loopback_users.{user.name} = false"
            )
            raise LoginRefused(user.name, hint, _FIRST_DELAY_SECONDS, hint)

    def _refusal(self, name: str, host: str, denials: list[Denial]) -> LoginRefused:
        """Each failure in a row waits twice as long, and holds up nobody else."""
        key = (host, name_for_log(name))
        now = self._turns.clock.real
        delay, at = self._failures.pop(key, (0.0, 0))
        in_a_row = now - at < _REMEMBERED_SECONDS * SECOND
        delay = min(2 * delay, _LONGEST_DELAY_SECONDS) if in_a_row else _FIRST_DELAY_SECONDS
        self._failures[key] = (delay, now)
        if len(self._failures) > _REMEMBERED_LOGINS:
            self._failures.popitem(last=False)
        problems = "; ".join(f"{each.backend}: {each.reason}" for each in denials)
        if [each.backend for each in denials] == [INTERNAL]:
            problems = denials[0].reason
        refusal = LoginRefused(key[1], f"user '{key[1]}' - {problems}", delay)
        refusal.is_outage = any(each.is_outage for each in denials)
        return refusal
