"""An answer, whole or made piece by piece, and the head that goes before it."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from http import HTTPStatus
from typing import Final, Protocol

JSON: Final = "application/json"
CHUNK_BYTES: Final = 64 * 1024
_STATUS_LINES: Final = {each.value: f"HTTP/1.1 {each.value} {each.phrase}" for each in HTTPStatus}
_GUARDS: Final = (
    "content-security-policy: "
    "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'\r\n"
    "x-content-type-options: nosniff\r\n"
    "cross-origin-resource-policy: same-origin\r\n"
)


class Recipient(Protocol):
    async def send(self, response: "Response", data: bytes, is_end: bool) -> None:
        """The head leaves with the first data. Raises ClientGone."""

    async def wait_until_taken(self) -> None:
        """Until the client's system has all that was sent. Raises ClientGone."""


class Response:
    def __init__(
        self,
        body: bytes = b"",
        status: int = 200,
        headers: Mapping[str, str] | None = None,
        media_type: str = "",
    ) -> None:
        self.body = body
        self.status = status
        self.headers = dict(headers) if headers else {}
        self.media_type = media_type

    def head(self, framing: str) -> bytes:
        """`framing` has the lines that say where the body and the connection end."""
        lines = f"content-type: {self.media_type}\r\n" if self.media_type else ""
        if "cache-control" not in self.headers:
            lines += "cache-control: no-store\r\n"
        for name, value in self.headers.items():
            if "\r" in value or "\n" in value:
                raise ValueError(f"the header {name} has a line break in it")
            lines += f"{name}: {value}\r\n"
        return f"{_STATUS_LINES[self.status]}\r\n{framing}{lines}{_GUARDS}\r\n".encode("latin-1")

    async def send(self, client: Recipient) -> None:
        await client.send(self, self.body, True)


class Streamed(Response):
    """Made as the client reads it, so that a long answer takes little memory."""

    def __init__(self, pieces: AsyncIterator[bytes], media_type: str = JSON) -> None:
        super().__init__(media_type=media_type)
        self._pieces = pieces

    async def send(self, client: Recipient) -> None:
        await client.send(self, await self._send_most(client), True)

    async def _send_most(self, client: Recipient) -> bytes:
        """Returns the rest."""
        pieces, size = [], 0
        async for piece in self._pieces:
            pieces.append(piece)
            size += len(piece)
            if size >= CHUNK_BYTES:
                await client.send(self, b"".join(pieces), False)
                pieces, size = [], 0
        return b"".join(pieces)


class Handover(Streamed):
    """Calls `taken` once the client's system has all of the pieces, and then sends `end`."""

    def __init__(
        self, pieces: AsyncIterator[bytes], taken: Callable[[], Awaitable[None]], end: bytes
    ) -> None:
        super().__init__(pieces)
        self._taken = taken
        self._end = end

    async def send(self, client: Recipient) -> None:
        await client.send(self, await self._send_most(client), False)
        await client.wait_until_taken()
        await self._taken()
        await client.send(self, self._end, True)
