"""The authorization code flow with PKCE (RFC 7636), by which the console's users get tokens.

The broker redeems the code, so the tokens and the client's secret never reach a browser.
"""

import base64
import hashlib
import secrets
from typing import Any, NamedTuple
from urllib.parse import urlencode, urlsplit

from leveret.broker.access.backend import Refused
from leveret.broker.access.oauth.provider import Download, Provider
from leveret.broker.access.server import Unavailable
from leveret.broker.core.oauth_settings import SignOn

# RabbitMQ's, so that what is registered with a provider need not change.
CALLBACK = "js/oidc-oauth/login-callback.html"


class Attempt(NamedTuple):
    """The browser keeps this while it is at the provider. The broker keeps nothing."""

    url: str
    state: str
    verifier: str
    logout_url: str


class Tokens(NamedTuple):
    access: str
    refresh: str  # Empty if the provider gives none.

    def __repr__(self) -> str:
        return "Tokens(hidden)"


def _with_query(url: str, query: dict[str, str]) -> str:
    return f"{url}{'&' if '?' in url else '?'}{urlencode(query)}"


def _is_token_or_refusal(status: int, document: dict[str, Any]) -> bool:
    if status == 200:
        return isinstance(token := document.get("access_token"), str) and token.isascii()
    return status in (400, 401, 403) and "error" in document and "access_token" not in document


class CodeFlow:
    """`home` is always the console's address as the browser sees it, behind whatever proxy."""

    def __init__(self, settings: SignOn, provider: Provider) -> None:
        self._settings = settings
        self._provider = provider
        self._own = Download(provider.caller, "the provider's description", "token_endpoint")

    async def _endpoint(self, name: str, for_browser: bool = False) -> str:
        url = self._settings.discovery_url
        found = await (self._own.current(url) if url else self._provider.discovered())
        endpoint = str(self._provider.settings.endpoints.get(name) or found.get(name) or "")
        # In a container, the broker may know the provider by a name that browsers do not.
        issuer = str(found.get("issuer") or "").rstrip("/")
        if for_browser and not url and issuer and endpoint.startswith(f"{issuer}/"):
            own_name = self._provider.settings.issuers[0].rstrip("/")
            if self._settings.provider_url.rstrip("/") != own_name:
                endpoint = self._settings.provider_url.rstrip("/") + endpoint.removeprefix(issuer)
        return endpoint if endpoint.startswith(("https://", "http://")) else ""

    async def begin(self, home: str) -> Attempt:
        settings = self._settings
        if not (endpoint := await self._endpoint("authorization_endpoint", for_browser=True)):
            raise Unavailable("the provider names no authorization_endpoint")
        state, verifier = secrets.token_urlsafe(), secrets.token_urlsafe(48)
        challenge = base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest())
        query = settings.authorization_parameters | {
            "response_type": "code",
            "client_id": settings.client_id,
            "redirect_uri": home + CALLBACK,
            "scope": settings.scopes,
            "state": state,
            "code_challenge": challenge.decode().rstrip("="),
            "code_challenge_method": "S256",
        }
        logout = await self._endpoint("end_session_endpoint", for_browser=True)
        leaving = {"client_id": settings.client_id, "post_logout_redirect_uri": home}
        logout = logout and _with_query(logout, leaving)
        return Attempt(_with_query(endpoint, query), state, verifier, logout)

    async def redeem(self, home: str, code: str, verifier: str) -> Tokens:
        form = {"code": code, "code_verifier": verifier, "redirect_uri": home + CALLBACK}
        return await self._ask(home, "authorization_code", form)

    async def refresh(self, home: str, refresh_token: str) -> Tokens:
        tokens = await self._ask(home, "refresh_token", {"refresh_token": refresh_token})
        return Tokens(tokens.access, tokens.refresh or refresh_token)

    async def _ask(self, home: str, grant_type: str, given: dict[str, str]) -> Tokens:
        settings, headers = self._settings, {}
        if not (endpoint := await self._endpoint("token_endpoint")):
            raise Unavailable("the provider names no token_endpoint")
        form = settings.token_parameters | given
        form |= {"grant_type": grant_type, "client_id": settings.client_id}
        if settings.client_secret:
            form["client_secret"] = settings.client_secret
        else:
            # Entra gives the tokens of a single-page application only to a request with this.
            headers["Origin"] = "{}://{}".format(*urlsplit(home))
        answer = await self._provider.caller.ask(endpoint, _is_token_or_refusal, form, headers)
        if not isinstance(access := answer.get("access_token"), str):
            # Some providers repeat a bad token in `error_description`, so that is left out.
            raise Refused(f"the provider gives no token: {answer['error']!r:.40}")
        return Tokens(access, str(answer.get("refresh_token") or ""))
