"""Connections, channels and consumers. Users see their own connections, and monitors all."""

from operator import attrgetter

from leveret.broker.management import breakdowns
from leveret.broker.management.answers import done, missing, unauthorised
from leveret.broker.management.calls import Call, Endpoints, found
from leveret.broker.management.guard import Role
from leveret.broker.management.listing import listing, one
from leveret.broker.management.responses import Response
from leveret.broker.management.views import channel_name, channel_row, connection_row, consumer_row
from leveret.broker.queues.queue import Queue
from leveret.broker.sessions.channel import Channel
from leveret.broker.sessions.deliveries import Subscription
from leveret.broker.sessions.session import Session, forced
from leveret.protocol.strings import clip

ENDPOINTS = Endpoints()
_SESSIONS_AT_ONCE = 16


def open_sessions(call: Call) -> list[Session]:
    return [session for session in call.service.sessions.all if session.operations]


def visible_sessions(call: Call, anywhere: Role = Role.ADMINISTRATOR) -> list[Session]:
    sessions = open_sessions(call)
    if "vhost" in call.path:
        vhost = call.vhost(anywhere)
        sessions = [session for session in sessions if session.vhost is vhost]
    if call.has(Role.MONITORING):
        return sessions
    return [session for session in sessions if call.principal.is_same_user(session.principal)]


def _session(call: Call, name: str, unless: Role) -> Session:
    named = (each for each in call.service.sessions.all if each.name == name)
    session = found(next((each for each in named if each.operations), None))
    if not call.principal.is_same_user(session.principal) and not call.has(unless):
        raise unauthorised("User not authorised to access object")
    return session


def _sessions_of_user(call: Call, unless: Role) -> list[Session]:
    name = call.path["user"]
    if call.principal.name != name and not call.has(unless):
        raise unauthorised("User not authorised to access object")
    named = [each for each in open_sessions(call) if each.principal and each.principal.name == name]
    # Another login back end may have another user of this name.
    return [
        each for each in named if call.has(unless) or call.principal.is_same_user(each.principal)
    ]


def _close(call: Call, sessions: list[Session]) -> Response:
    # Header values arrive as Latin-1.
    given = call.request.headers.get("x-reason", "").encode("latin-1").decode(errors="replace")
    reason = f", saying {given!r}" if given else ""
    for session in sessions:
        owner = session.principal and session.principal.name
        call.actor.did(f"closed connection {session.label} of user {owner!r}{reason}")
        session.close(forced(given or "Closed via management plugin"))
    return done()


async def _connections(call: Call, sessions: list[Session]) -> Response:
    return await listing(call, sessions, lambda s: connection_row(call, s), attrgetter("name"))


@ENDPOINTS.on("GET", "/connections", "/vhosts/{vhost}/connections")
async def list_connections(call: Call) -> Response:
    return await _connections(call, visible_sessions(call))


@ENDPOINTS.on("GET", "/connections/username/{user}")
async def list_connections_of_user(call: Call) -> Response:
    return await _connections(call, _sessions_of_user(call, Role.MONITORING))


@ENDPOINTS.on("DELETE", "/connections/username/{user}")
async def close_connections_of_user(call: Call) -> Response:
    return _close(call, _sessions_of_user(call, Role.ADMINISTRATOR))


@ENDPOINTS.on("GET", "/connections/{connection}")
async def show_connection(call: Call) -> Response:
    return one(call, connection_row(call, _session(call, call.path["connection"], Role.MONITORING)))


@ENDPOINTS.on("DELETE", "/connections/{connection}")
async def close_connection(call: Call) -> Response:
    return _close(call, [_session(call, call.path["connection"], Role.ADMINISTRATOR)])


def _labels(session: Session, channel: Channel) -> list[str]:
    """The channel and its user as the console shows them, cut to what a filter can search."""
    client = session.connection_name or session.name.partition(" -> ")[0]
    user = session.principal
    return [clip(f"{client} ({channel.number})"), clip(user.name if user else "")]


async def _channels(call: Call, sessions: list[Session]) -> Response:
    owners = {
        channel: session
        async for some in call.pace.chunks(sessions, _SESSIONS_AT_ONCE)
        for session in some
        for channel in session.channels.values()
    }
    return await listing(
        call,
        list(owners),
        lambda channel: channel_row(call, owners[channel], channel),
        lambda channel: channel_name(owners[channel], channel.number),
        labels_of=lambda channel: _labels(owners[channel], channel),
    )


@ENDPOINTS.on("GET", "/channels", "/vhosts/{vhost}/channels")
async def list_channels(call: Call) -> Response:
    return await _channels(call, visible_sessions(call))


@ENDPOINTS.on("GET", "/connections/{connection}/channels")
async def list_channels_of_connection(call: Call) -> Response:
    return await _channels(call, [_session(call, call.path["connection"], Role.MONITORING)])


@ENDPOINTS.on("GET", "/channels/{channel}")
async def show_channel(call: Call) -> Response:
    name = call.path["channel"]
    session = _session(call, name.rpartition(" (")[0], Role.MONITORING)
    for channel in session.channels.values():
        if channel_name(session, channel.number) == name:
            subscriptions = channel.deliveries.subscriptions.values()
            consumers = [consumer_row(call, session, channel, each) for each in subscriptions]
            row = channel_row(call, session, channel) | {"consumer_details": consumers}
            return one(call, row | await breakdowns.of_channel(call, channel))
    raise missing()


def consumers_of(queue: Queue) -> list[tuple[Session, Channel, Subscription]]:
    """Those of clients, and not of links."""
    return [
        (session, channel, each)
        for each in queue.consumers.all
        if isinstance(each, Subscription)
        and isinstance(channel := each.deliveries.encoder, Channel)
        and isinstance(session := channel.sender.connection, Session)
    ]


@ENDPOINTS.on("GET", "/consumers", "/consumers/{vhost}")
async def list_consumers(call: Call) -> Response:
    sessions = visible_sessions(call, Role.MONITORING)
    consumers = [
        (session, channel, subscription)
        async for some in call.pace.chunks(sessions, _SESSIONS_AT_ONCE)
        for session in some
        for channel in session.channels.values()
        for subscription in channel.deliveries.subscriptions.values()
    ]
    return await listing(call, consumers, lambda c: consumer_row(call, *c), lambda c: c[2].tag)
