"""Who is asking, and whether a web page may have put the operator's browser up to it."""

import asyncio
import binascii
import contextlib
import enum
import functools
import ipaddress
import logging
import re
import socket
import struct
from urllib.parse import unquote_to_bytes

from leveret.broker.access.backend import Credentials
from leveret.broker.access.logins import LoginRefused, is_loopback
from leveret.broker.access.principal import OPERATOR, Principal
from leveret.broker.access.users import User
from leveret.broker.management.answers import HttpError, unauthorised
from leveret.broker.management.http_requests import Request
from leveret.broker.management.repeated_logins import repeat_login
from leveret.broker.management.session_secrets import Secrets
from leveret.broker.management.web_sessions import WebSession, WebSessions
from leveret.broker.state.node import Node
from leveret.protocol.strings import to_bytes, to_text

FROM_PROVIDER = "/api/login"  # An identity provider's page posts a token here, from its own site.
_FORM_TYPES = ("application/x-www-form-urlencoded", "multipart/form-data", "text/plain")
_PORT = re.compile(r":\d*$")
_LONGEST_HEADER = 200
_SESSION_KEY = "x-session-key"
_USER_NAME = "x-user-name"  # Says where a name ends that has a colon in it.
_HEADERS_OF_LOGIN = ("authorization", "host", "x-forwarded-for", _SESSION_KEY, _USER_NAME)

log = logging.getLogger("leveret.http")


class Role(enum.Enum):
    """The tags that give a role, and RabbitMQ's words for a user who has none of them."""

    NONE = (), ""  # For a load balancer's probes, which take no login.
    MANAGEMENT = (
        ("management", "policymaker", "monitoring", "administrator"),
        "Not management user",
    )
    POLICYMAKER = ("policymaker", "administrator"), "User not authorised to access object"
    MONITORING = ("monitoring", "administrator"), "Not monitor user"
    ADMINISTRATOR = ("administrator",), "Not administrator user"

    def __init__(self, tags: tuple[str, ...], refusal: str) -> None:
        self._tags = frozenset(tags)
        self._refusal = refusal

    def is_held_by(self, principal: Principal) -> bool:
        return not self._tags.isdisjoint(principal.tags)

    def check(self, principal: Principal) -> None:
        if self._tags and self._tags.isdisjoint(principal.tags):
            lacking = self if Role.MANAGEMENT.is_held_by(principal) else Role.MANAGEMENT
            raise unauthorised(lacking._refusal)


@functools.lru_cache(maxsize=16)
def host_name(authority: str) -> str:
    return _PORT.sub("", authority).strip("[]").removesuffix(".").lower()


def _is_named(node: Node, name: str) -> bool:
    return any(name == host_name(host) for host in node.settings.management_hosts)


def _is_own_host(node: Node, name: str) -> bool:
    """Whether the name is ours, so that DNS rebinding cannot have led a browser here."""
    if name == "localhost" or is_loopback(name):
        return True
    try:
        ipaddress.ip_address(name)
    except ValueError:
        own = name in ("", socket.gethostname().lower())
        return own or name.endswith(".localhost") or _is_named(node, name)
    return True


def check_same_site(node: Node, request: Request) -> None:
    """A browser sends the login it has kept along with any page's request."""
    if request.method in ("GET", "HEAD") or request.path == FROM_PROVIDER:
        return
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        own = site in ("same-origin", "none")
    elif origin := headers.get("origin"):
        authority = origin.partition("://")[2]
        # No page can add the second header to a request for another site.
        own = authority in (headers.get("host"), headers.get("x-forwarded-host"))
        own = own or _is_named(node, host_name(authority))
    else:
        # Old browsers post forms with neither header. `curl -d` uses a form's type too.
        is_form = headers.get("content-type", "").lower().startswith(_FORM_TYPES)
        if is_form and headers.get("user-agent", "").startswith("Mozilla/"):
            raise HttpError(415, "unsupported_media_type", "send Content-Type: application/json")
        own = True
    if not own:
        raise HttpError(403, "forbidden", "a page of another site may not make changes here")


def presented(node: Node, request: Request) -> Secrets:
    """What `Authorization` has. A token comes with no name."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and node.settings.oauth is not None:
        return Secrets("", token.strip())
    if node.settings.api_takes_only_tokens:
        raise login_failure("this broker's HTTP API takes only Bearer tokens")
    try:
        pair = binascii.a2b_base64(token)
    except ValueError:
        raise login_failure() from None
    given = request.headers.get(_USER_NAME)
    name = unquote_to_bytes(given) if given else pair.partition(b":")[0]
    if scheme.lower() != "basic" or not pair.startswith(name + b":"):
        raise login_failure()
    return Secrets(to_text(name), to_text(pair[len(name) + 1 :]))


def login_failure(hint: str = "") -> HttpError:
    return HttpError(401, "not_authorized", hint or "Not_Authorized")


async def check_password(
    node: Node, name: str, password: bytes, host: str, over_http: bool = True
) -> Principal:
    logins, given = node.logins, Credentials(name, password)
    try:
        return logins.at_once(given, host, over_http) or await logins.log_in(given, host, over_http)
    except LoginRefused as refusal:
        log.warning("HTTP login from %s refused: %s", host, refusal)
        await asyncio.sleep(refusal.delay_seconds)
        raise login_failure(refusal.hint) from None


def cookie_name(request: Request) -> str:
    """A host's ports share their cookies, and another port may be another broker's."""
    port = re.search(r":([0-9]{1,5})$", request.headers.get("host", ""))
    return f"leveret_{port[1]}" if port else "leveret"


def peer_of(request: Request) -> str:
    peer = request.peer.address.host if request.peer.address else "unknown"
    if "x-forwarded-for" not in request.headers:
        return peer
    # A proxy on this machine must not make its clients local. The header never grants that.
    forwarded = request.headers["x-forwarded-for"].replace(",", " ").split()
    is_relayed = is_loopback(peer) and not all(map(is_loopback, forwarded))
    return f"a proxy at {peer}" if is_relayed else peer


def _check_name_of_host(node: Node, request: Request, user: Principal) -> None:
    if user.name not in node.settings.loopback_users:
        return
    if not _is_own_host(node, host := host_name(request.headers.get("host", ""))):
        reason = (
            f"user '{user.name}' can only connect via localhost, not under the name '{host}'; "
            "use another user, or add the name to management.allowed_hosts"
        )
        log.warning("HTTP login from %s refused: %s", peer_of(request), reason)
        raise login_failure(reason)


async def log_in_as(node: Node, request: Request, given: Secrets) -> Principal:
    user = await check_password(node, given.name, to_bytes(given.password), peer_of(request))
    _check_name_of_host(node, request, user)
    return user


async def _resume(node: Node, sessions: WebSessions, request: Request) -> WebSession:
    halves = request.cookie(cookie_name(request)), request.headers[_SESSION_KEY]
    session, peer = sessions.use(*halves), peer_of(request)
    if session is not None and sessions.is_due(session):
        await repeat_login(node, sessions, session, halves, peer)
    if session is None or not sessions.is_open(session):
        raise login_failure("the session has ended")
    try:
        node.logins.check_host(session.user, peer)
    except LoginRefused as refusal:
        raise login_failure(refusal.hint) from None
    _check_name_of_host(node, request, session.user)
    return session


async def log_in(
    node: Node, sessions: WebSessions, request: Request
) -> tuple[Principal, WebSession | None]:
    if known := _logged_in_before(node, request):
        return known, None
    # A session never falls back on a Basic login, which a browser may add unasked.
    if _SESSION_KEY in request.headers:
        session = await _resume(node, sessions, request)
        return session.user, session
    user = await log_in_as(node, request, presented(node, request))
    if type(user) is User and not user.old_password and not node.settings.login_backends():
        request.peer.last_login = _basis_of_login(request, user), user
    return user, None


def _basis_of_login(request: Request, user: User) -> tuple[object, ...]:
    """All that a built-in user's login has been checked against."""
    return user.password_hash, user.algorithm, *map(request.headers.get, _HEADERS_OF_LOGIN)


def _logged_in_before(node: Node, request: Request) -> User | None:
    """The user whom the same headers have let in on this connection, if they still would."""
    if request.peer.last_login is None:
        return None
    basis, user = request.peer.last_login
    return user if basis == _basis_of_login(request, user) and user.is_current(node.users) else None


def who(request: Request, user: Principal) -> str:
    """For the log. Anyone can write the header that names a proxy's client."""
    if user is OPERATOR:
        if origin := request.peer.origin:
            return f"the operator at the control socket of node {origin.standby!r}"
        return _at_control_socket(request.peer.transport)
    peer = request.peer.address or "unknown"
    forwarded = request.headers.get("x-forwarded-for", "")[-_LONGEST_HEADER:]
    claim = f" (forwarded for {forwarded!r})" if forwarded else ""
    return f"user {user.name!r} at {peer}{claim} over HTTP"


def _at_control_socket(transport: asyncio.Transport) -> str:
    # Only Linux says who is at the other end, and only while the socket is open.
    with contextlib.suppress(AttributeError, OSError):
        sock = transport.get_extra_info("socket")
        pid, uid, _ = struct.unpack(
            "iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )
        return f"uid {uid} (pid {pid}) at the control socket"
    return "the operator at the control socket"
