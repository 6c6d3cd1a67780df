"""One request as an endpoint sees it: who asks, what the path names, and what the body says."""

import json
import re
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

from leveret.broker.access.principal import Principal, those_allowed
from leveret.broker.core.pacing import Pace
from leveret.broker.definitions.strict_json import parse_json
from leveret.broker.management.answers import bad_request, missing, unauthorised
from leveret.broker.management.guard import Role, who
from leveret.broker.management.history import Span
from leveret.broker.management.http_requests import Request
from leveret.broker.management.responses import Response
from leveret.broker.management.web import Web
from leveret.broker.management.web_sessions import WebSession
from leveret.broker.operations.administration import Administration
from leveret.broker.operations.audit import Actor
from leveret.broker.operations.operations import Operations
from leveret.broker.queues.queue import Queue
from leveret.broker.routing.exchange import Exchange
from leveret.broker.state.vhost import VirtualHost
from leveret.protocol.tables import Table, table_from_python

T = TypeVar("T")
Handler = Callable[["Call"], Awaitable[Response]]

_REQUIRED: Any = object()
_TYPE_NAMES = {str: "a string", int: "an integer", bool: "true or false", dict: "an object"}


class Endpoint(NamedTuple):
    method: str
    path: str
    role: Role
    handler: Handler


class Endpoints(list[Endpoint]):
    def on(
        self, method: str, *paths: str, role: Role = Role.MANAGEMENT
    ) -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            self.extend(Endpoint(method, path, role, handler) for path in paths)
            return handler

        return register


def found(value: T | None) -> T:
    if value is None:
        raise missing()
    return value


def parse_object(data: bytes | str) -> dict[str, Any]:
    try:
        value = parse_json(data) if data and not data.isspace() else {}
    except ValueError as error:
        raise bad_request(f"the body is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise bad_request("the body must be a JSON object")
    return value


def _converted(name: str, value: object, kind: type[T]) -> T:
    """Tools send numbers and booleans as strings, and an empty object as an empty list."""
    if kind is bool and isinstance(value, str):
        value = {"true": True, "false": False}.get(value.lower(), value)
    elif kind is int and isinstance(value, str) and len(value) < 20:
        value = int(value) if value.removeprefix("-").isdecimal() else value
    elif kind is dict and value == []:
        value = {}
    if type(value) is not kind:
        raise bad_request(f"'{name}' must be {_TYPE_NAMES.get(kind, 'a list')}")
    return value


class Call:
    """At the control socket, `principal` is the `OPERATOR`."""

    def __init__(
        self,
        web: Web,
        request: Request,
        principal: Principal,
        web_session: WebSession | None,
        path: dict[str, str],
        data: bytes,
    ) -> None:
        self.web = web
        self.service = web.service
        self.node = web.service.node
        self._actor: Actor | None = None
        self._admin: Administration | None = None
        self.rates = web.rates
        self.pace = Pace(self.node.turns)
        self.request = request
        self.principal = principal
        self.web_session = web_session
        self.data = data
        self.path = path  # What its `{names}` stand for.
        self._body: dict[str, Any] | None = None
        self._query = request.query
        self._spans: dict[str, Span | None] = {}

    @property
    def actor(self) -> Actor:
        if self._actor is None:
            user = self.principal
            self._actor = Actor(who(self.request, user), False, user.name or "rmq-cli", "HTTP")
        return self._actor

    @property
    def admin(self) -> Administration:
        if self._admin is None:
            self._admin = Administration(self.node, self.actor)
        return self._admin

    # The body and the query

    @property
    def body(self) -> dict[str, Any]:
        if self._body is None:
            self._body = parse_object(self.data)
        return self._body

    def parse_and_drop_data(self) -> None:
        """For a body that may be large, and would otherwise be in memory three times over."""
        if self._body is None:
            try:
                text = self.data.decode(json.detect_encoding(self.data), "surrogatepass")
            except ValueError as error:
                raise bad_request(f"the body is not JSON: {error}") from None
            self.data = b""
            self._body = parse_object(text)

    def field(self, name: str, kind: type[T], default: T = _REQUIRED) -> T:
        value = self.optional(name, kind)
        if value is None and default is _REQUIRED:
            raise bad_request(f"the body lacks '{name}'")
        return default if value is None else value

    def optional(self, name: str, kind: type[T]) -> T | None:
        value = self.body.get(name)
        return None if value is None else _converted(name, value, kind)

    def table(self, name: str) -> Table:
        try:
            return table_from_python(self.field(name, dict, {}))
        except ValueError as error:
            raise bad_request(f"'{name}' is invalid: {error}") from None

    def query(self, name: str, kind: type[T], default: T) -> T:
        value = self._query.get(name)
        return _converted(name, value, kind) if value else default

    def span(self, group: str) -> Span | None:
        """How much history is asked for, as in `lengths_age=600&lengths_incr=5`."""
        if not self._query:
            return None
        if group not in self._spans:
            texts = [self._query.get(f"{group}_{n}", "") for n in ("age", "incr")]
            given = all(re.fullmatch("-?[0-9]{1,12}", text) for text in texts)
            span = Span(*map(int, texts)) if given else None
            if span and span.step <= 0:
                raise bad_request(f"Invalid range parameters: age {span.age}, incr {span.step}")
            self._spans[group] = span
        return self._spans[group]

    # What the user may see

    def has(self, role: Role) -> bool:
        return role.is_held_by(self.principal)

    def may_enter(self, vhost: str, unless: Role) -> bool:
        return self.has(unless) or self.principal.may_enter(vhost)

    def vhost(self, unless: Role = Role.ADMINISTRATOR) -> VirtualHost:
        """The path's. It takes permissions there, `unless` the user has that role."""
        vhost = found(self.node.vhosts.get(self.path["vhost"]))
        if not self.may_enter(vhost.name, unless):
            raise unauthorised("User not authorised to access virtual host")
        return vhost

    def vhosts(self, unless: Role = Role.ADMINISTRATOR) -> list[VirtualHost]:
        """The path's, or else all that the user may see, by name."""
        if "vhost" in self.path:
            return [self.vhost(unless)]
        everywhere = (vhost for _, vhost in sorted(self.node.vhosts.items()))
        return those_allowed(everywhere, lambda vhost: self.may_enter(vhost.name, unless))

    def operations(self) -> Operations:
        return Operations(self.node, self.vhost().name, self.principal, actor=self.actor)

    def queue(self) -> Queue:
        return found(self.vhost().queues.get(self.path["queue"]))

    def exchange_name(self, parameter: str = "exchange") -> str:
        return "" if self.path[parameter] == "amq.default" else self.path[parameter]

    def exchange(self) -> Exchange:
        return found(self.vhost().exchanges.get(self.exchange_name()))
