"""Verifying a token. What is said here of a token never includes the token itself."""

import math
import time
from collections.abc import Mapping
from typing import NamedTuple

import jwt

from leveret.broker.access.backend import Refused
from leveret.broker.access.oauth.claims import Claims, words
from leveret.broker.access.oauth.keys import SigningKey
from leveret.broker.access.oauth.provider import json_object
from leveret.broker.core.clock import SECOND
from leveret.broker.core.oauth_settings import ResourceServer
from leveret.storage.records import NEVER

# A provider whose clock is a little ahead issues tokens that would not be valid yet.
_EARLY_SECONDS = 5
_LAST_SECOND = 253_402_300_799  # Of the year 9999.


class Token(NamedTuple):
    """Nothing in it can be trusted before `check_signature`."""

    key_id: str | None
    algorithm: object
    claims: Claims


def read(secret: bytes) -> Token:
    try:
        parts = jwt.PyJWS().decode_complete(secret, options={"verify_signature": False})
    except (jwt.PyJWTError, ValueError, RecursionError):
        raise Refused("the password is not a JSON Web Token") from None
    return Token(
        parts["header"].get("kid"), parts["header"].get("alg"), json_object(parts["payload"])
    )


def addressee(token: Token, servers: Mapping[str, ResourceServer]) -> ResourceServer:
    audience = words(token.claims.get("aud"))
    named = [server for server in servers.values() if server.id in audience]
    if len(named) > 1:
        raise Refused(f"the token's audience {audience!r:.200} names several resource servers")
    found = named or [server for server in servers.values() if not server.verifies_audience]
    if len(found) != 1:
        wanted = " or ".join(map(repr, servers))
        raise Refused(f"the token's audience is {audience!r:.200}, and must include {wanted}")
    return found[0]


def check_signature(secret: bytes, token: Token, key: SigningKey, listed: tuple[str, ...]) -> None:
    allowed = [name for name in key.algorithms if name in listed or not listed]
    if token.algorithm not in allowed:
        raise Refused(f"the token's algorithm is {token.algorithm!r:.20}; its key allows {allowed}")
    try:
        jwt.PyJWS().decode_complete(secret, key.material, allowed)
    except jwt.PyJWTError:
        raise Refused("the token's signature is wrong") from None


def _moment(claims: Claims, name: str) -> int | None:
    if name not in claims:
        return None
    seconds = claims[name]
    if type(seconds) not in (int, float) or (type(seconds) is float and not math.isfinite(seconds)):
        raise Refused(f"the token's '{name}' is not a number")
    return int(min(max(seconds, 0), _LAST_SECOND) * SECOND)


def _shown(moment: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(moment // SECOND))


def valid_until(token: Token, server: ResourceServer, now: int) -> int:
    """Raises Refused unless it is valid now."""
    start, end = _moment(token.claims, "nbf"), _moment(token.claims, "exp")
    if end is None and server.requires_expiry:
        raise Refused("the token has no 'exp', so it would never expire; see require_exp")
    if end is not None and end <= now:
        raise Refused(f"the token expired at {_shown(end)}, and it is {_shown(now)}")
    if start is not None and start > now + _EARLY_SECONDS * SECOND:
        raise Refused(f"the token is not valid before {_shown(start)}, and it is {_shown(now)}")
    return NEVER if end is None else end
