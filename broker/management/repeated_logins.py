"""Repeats the login of a session whose user comes from another server, and renews its token."""

import logging
from typing import TYPE_CHECKING, cast

from leveret.broker.access.backend import Credentials, Refused
from leveret.broker.access.logins import LoginRefused
from leveret.broker.access.server import Unavailable
from leveret.broker.management.answers import unavailable
from leveret.broker.management.web_sessions import WebSession, WebSessions
from leveret.broker.state.node import Node
from leveret.protocol.strings import to_bytes

if TYPE_CHECKING:
    from leveret.broker.access.oauth.backend import OAuthBackend
    from leveret.broker.access.oauth.sign_on import CodeFlow

log = logging.getLogger("leveret.http")


def code_flow(node: Node, resource_server: str) -> "CodeFlow | None":
    backend = node.logins.chain.backend("oauth2")
    return cast("OAuthBackend", backend).code_flows.get(resource_server) if backend else None


async def repeat_login(
    node: Node, sessions: WebSessions, session: WebSession, halves: tuple[str, str], peer: str
) -> None:
    """A refusal ends the session. While its server is down, it stays open and serves nothing."""
    # A provider may take a refresh token only once, and a page sends several requests at a time.
    async with session.repeating:
        if not (sessions.is_open(session) and sessions.is_due(session)):
            return
        kept, is_down = sessions.secrets_of(session, *halves), False
        try:
            if kept.refresh_token and (flow := code_flow(node, kept.sign_on)):
                try:
                    access, refresh = await flow.refresh(kept.home, kept.refresh_token)
                    kept = kept._replace(password=access, refresh_token=refresh)
                    sessions.keep(session, kept, *halves)
                except Unavailable:
                    is_down = True  # The token that it has may be good for a while yet.
            credentials = Credentials(kept.name, to_bytes(kept.password))
            sessions.go_on_as(session, await node.logins.log_in(credentials, peer, over_http=True))
        except (Refused, LoginRefused) as refusal:
            if is_down or (isinstance(refusal, LoginRefused) and refusal.is_outage):
                raise unavailable("the server that checks this login does not answer") from None
            log.info("a console session of user %r has ended: %s", session.record.user, refusal)
            sessions.close(session)
