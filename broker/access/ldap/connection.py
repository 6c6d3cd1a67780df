"""One connection to an LDAP server, on which one request is made at a time."""

import asyncio
import ssl
from typing import cast

import sansldap
from sansldap import LDAPResultCode

from leveret.broker.access.server import Unavailable
from leveret.broker.core.login_settings import Account
from leveret.broker.core.settings import MIB
from leveret.protocol.strings import to_bytes

_MOST_BYTES = 4 * MIB  # Of one answer.
_NO_ATTRIBUTES = "1.1"
_SCOPES = {
    "base": sansldap.SearchScope.BASE,
    "one_level": sansldap.SearchScope.ONE_LEVEL,
    "subtree": sansldap.SearchScope.SUBTREE,
}
_NOT_THERE = (LDAPResultCode.NO_SUCH_OBJECT, LDAPResultCode.INVALID_DN_SYNTAX)
# Directories say these of an account that is unknown, locked or disabled.
_NOT_ACCEPTED = (
    *_NOT_THERE,
    LDAPResultCode.INVALID_CREDENTIALS,
    LDAPResultCode.INAPPROPRIATE_AUTHENTICATION,
    LDAPResultCode.CONSTRAINT_VIOLATION,
    LDAPResultCode.UNWILLING_TO_PERFORM,
)


class Connection(asyncio.Protocol):
    """Its coroutines raise OSError or Unavailable."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.bound_as: Account | None = None
        self._client = sansldap.LDAPClient()
        self._entries: list[sansldap.SearchResultEntry] = []
        self._received = 0
        self._result: asyncio.Future[sansldap.LDAPResult | Exception] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        if self._received > _MOST_BYTES:
            self._fail(Unavailable(f"{self.address}: an answer is over {_MOST_BYTES} bytes long"))
            return
        try:
            messages = self._client.receive(data)
        except Exception:  # The library lets more than its own errors through.
            self._fail(ConnectionResetError("it has ended the session, or does not speak LDAP"))
            return
        for message in messages:
            if isinstance(message, sansldap.SearchResultEntry):
                self._entries.append(message)
            elif result := getattr(message, "result", None):
                self._settle(result)

    def connection_lost(self, error: Exception | None) -> None:
        self._settle(ConnectionResetError("it has closed the connection"))

    def _fail(self, error: Exception) -> None:
        self._settle(error)
        self.transport.abort()

    def _settle(self, outcome: sansldap.LDAPResult | Exception) -> None:
        if self._result is not None and not self._result.done():
            self._result.set_result(outcome)

    async def _answer(self, what: str, *expected: LDAPResultCode) -> bool:
        """Send the request that was just made. Returns False for an `expected` failure."""
        if self.transport.is_closing():
            raise ConnectionResetError("it has closed the connection")
        self._entries, self._received = [], 0
        self._result = asyncio.get_running_loop().create_future()
        self.transport.write(self._client.data_to_send())
        result = await self._result
        if isinstance(result, Exception):
            raise result
        if (code := result.result_code) not in (LDAPResultCode.SUCCESS, *expected):
            words = code.name.lower().replace("_", " ")
            raise Unavailable(f"{self.address}: it answered {what} with '{words}'")
        return code is LDAPResultCode.SUCCESS

    async def start_tls(self, context: ssl.SSLContext, name: str) -> None:
        self._client.extended_request(sansldap.ExtendedOperations.LDAP_START_TLS.value)
        await self._answer("StartTLS")
        loop = asyncio.get_running_loop()
        secured = await loop.start_tls(self.transport, self, context, server_hostname=name)
        self.transport = cast(asyncio.Transport, secured)
        self._client = sansldap.LDAPClient()  # Whatever came in the clear is forgotten.

    async def bind(self, account: Account) -> bool:
        """Whether the server accepts it."""
        self.bound_as = None
        self._client.bind_simple(account.dn, account.password)
        if accepted := await self._answer("a bind", *_NOT_ACCEPTED):
            self.bound_as = account
        return accepted

    async def search(
        self, base: str, scope: str, where: tuple[str, str] | None = None, attribute: str = ""
    ) -> list[sansldap.SearchResultEntry] | None:
        """The entries `where` an attribute has a value, or None if there is no such base.

        The filter goes out as a structure and never as text, so a value needs no escaping.
        """
        try:
            self._client.search_request(
                base,
                _SCOPES[scope],
                filter=where and sansldap.FilterEquality(where[0], to_bytes(where[1])),
                attributes=[attribute or _NO_ATTRIBUTES],
            )
        except UnicodeError:  # A client may name a queue with any bytes, but no entry is so named.
            return None
        return self._entries if await self._answer("a search", *_NOT_THERE) else None
