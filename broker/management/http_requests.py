"""A client's bytes as HTTP requests. httptools does the parsing, and this sets its limits."""

import asyncio
import re
from collections import deque
from collections.abc import Callable
from typing import Final
from urllib.parse import parse_qsl

import httptools

from leveret.broker.access.users import User
from leveret.broker.core.settings import Address, Origin

MAX_HEAD_BYTES: Final = 64 * 1024
# This much is parsed at a time, so that a flood of pipelined requests waits as bytes.
_SLICE_BYTES: Final = 8 * 1024
_BODY_AHEAD_BYTES: Final = 64 * 1024
_SLASH: Final = ord("/")
_ABSOLUTE: Final = re.compile(rb"https?://([^/?]*)/?(.*)", re.IGNORECASE)

# By their names in lower case. The values are read as Latin-1, and those of one name are joined.
Headers = dict[str, str]


class Malformed(Exception):
    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Peer:
    """What the requests of one connection share. `origin` is of one that a standby relays."""

    def __init__(self, transport: asyncio.Transport, origin: Origin | None) -> None:
        name = origin[0] if origin else transport.get_extra_info("peername")
        self.transport = transport
        self.origin = origin
        self.address = Address(*name[:2]) if isinstance(name, tuple) else None
        self.uses_tls = transport.get_extra_info("sslcontext") is not None
        # What last let a built-in user in, and that user.
        self.last_login: tuple[tuple[object, ...], User] | None = None


class Request:
    """A request whose head has come."""

    is_endless = False  # Its answer goes on until the client closes its half of the connection.
    must_end = False  # To cut its answer now would lose messages.
    check_right: Callable[[], None] | None = None  # Raises once its messages may not be read.

    def __init__(
        self, peer: Peer, parser: httptools.HttpRequestParser, target: bytes, headers: Headers
    ) -> None:
        self.peer = peer
        self.method = parser.get_method().decode()
        if target[0] != _SLASH and (absolute := _ABSOLUTE.match(target)):
            headers["host"], target = absolute[1].decode("latin-1"), b"/" + absolute[2]
        # The path stays percent-encoded, since a name may hold a slash.
        self.path, _, query = target.decode("latin-1").partition("?")
        self._pairs = parse_qsl(query, keep_blank_values=True) if query else []
        self.query = dict(self._pairs)
        self.headers = headers
        self.is_http_1_0 = parser.get_http_version() != "1.1"
        self.keeps_alive = parser.should_keep_alive() and not self.is_http_1_0
        self.is_complete = False
        self.is_answered = False  # The rest of its body is then thrown away.
        self.body = b""  # What has come and has not been taken.
        self.at_end: list[Callable[[], None]] = []  # Called once it is answered, or never will be.

    def query_values(self, name: str) -> list[str]:
        """`query` has only the last of each name."""
        return [value for each, value in self._pairs if each == name]

    def cookie(self, name: str) -> str:
        """The first of that name, since a browser begins with the most specific path."""
        pairs = (each.partition("=") for each in self.headers.get("cookie", "").split(";"))
        return next((value.strip() for key, _, value in pairs if key.strip() == name), "")


class Requests:
    """The `on_` methods are for the parser to call."""

    def __init__(self, peer: Peer, offers_websockets: bool) -> None:
        self.waiting: deque[Request] = deque()  # The first is the one being served.
        self.unparsed = b""
        self.for_websocket = b""  # A request for one, and all that came after it.
        self.peer = peer
        self._offers_websockets = offers_websockets
        self._parser = httptools.HttpRequestParser(self)
        self._latest: Request | None = None  # Until its body is complete.
        self._target = b""
        self._headers: Headers = {}
        self._head_bytes = 0  # Since the last head or piece of a body, so trailers count too.

    def parse(self) -> None:
        """As much of `unparsed` as is wanted now. Raises Malformed."""
        taken = 0
        while taken < len(self.unparsed) and self._wants_more():
            piece = self.unparsed[taken : taken + _SLICE_BYTES]
            taken += len(piece)
            self._head_bytes += len(piece)
            self._feed(piece)
            if self.for_websocket:
                self.for_websocket += self.unparsed[taken:]
                taken = len(self.unparsed)
            if self._head_bytes > MAX_HEAD_BYTES:
                raise Malformed(431, f"the request's head is over {MAX_HEAD_BYTES // 1024} KiB")
        self.unparsed = self.unparsed[taken:]

    def _wants_more(self) -> bool:
        waiting = self.waiting
        return not waiting or (len(waiting) == 1 and len(waiting[0].body) < _BODY_AHEAD_BYTES)

    def _feed(self, piece: bytes) -> None:
        while piece:
            try:
                self._parser.feed_data(piece)
                return
            except httptools.HttpParserUpgrade as upgrade:
                piece = self._after_upgrade(piece[upgrade.args[0] :])
            except httptools.HttpParserError as error:
                raise Malformed(400, f"the request is not valid HTTP: {error}") from None

    def _after_upgrade(self, rest: bytes) -> bytes:
        """Returns what is to be parsed next."""
        if self._parser.get_method() == b"CONNECT":
            raise Malformed(400, "this is not a proxy")
        wanted = self._headers.get("upgrade", "").lower()
        if wanted == "websocket" and self._offers_websockets and not self.waiting:
            self.for_websocket = self._head(self._headers) + rest
            return b""
        # Java's client offers HTTP/2 in each request, and the parser then skips the body.
        head = self._head({name: text for name, text in self._headers.items() if name != "upgrade"})
        self._parser = httptools.HttpRequestParser(self)
        return head + rest

    def _head(self, headers: Headers) -> bytes:
        method, version = self._parser.get_method(), self._parser.get_http_version().encode()
        lines = "".join(f"{name}: {text}\r\n" for name, text in headers.items()).encode("latin-1")
        return b"%s %s HTTP/%s\r\n%s\r\n" % (method, self._target, version, lines)

    def on_message_begin(self) -> None:
        self._target, self._headers = b"", {}

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._latest is None:  # Or it is a trailer, which must not pass for a header.
            key, text = name.decode("latin-1").lower(), value.decode("latin-1").rstrip(" \t")
            if key in self._headers:
                text = self._headers[key] + ("; " if key == "cookie" else ", ") + text
            self._headers[key] = text

    def on_headers_complete(self) -> None:
        if not self._parser.should_upgrade():
            self._latest = Request(self.peer, self._parser, self._target, self._headers)
            self.waiting.append(self._latest)
            self._head_bytes = 0

    def on_body(self, part: bytes) -> None:
        self._head_bytes = 0
        if self._latest is not None and not self._latest.is_answered:
            self._latest.body += part

    def on_message_complete(self) -> None:
        if self._latest is not None:
            self._latest.is_complete, self._latest = True, None
