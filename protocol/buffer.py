"""Gathers what a connection sends, in any protocol, for one write."""

from typing import Final

from librt.strings import BytesWriter
from mypy_extensions import i64

Piece = bytes | memoryview

# From this size, handing a body to the socket as a piece of its own beats copying it twice.
COPY_LIMIT: Final = 16 << 10


class Buffer:
    """A subclass writes its protocol's frames to `out`, and gives bodies to `body` or `lend`."""

    def __init__(self) -> None:
        self.out = BytesWriter()
        self._pieces: list[Piece] = []
        self._pieces_size: i64 = 0

    def size(self) -> i64:
        return self._pieces_size + len(self.out)

    def copied(self) -> i64:
        """How much was written since the last body that is a piece of its own."""
        return len(self.out)

    def body(self, body: bytes) -> None:
        if len(body) < COPY_LIMIT:
            self.out.write(body)
        else:
            self.lend(memoryview(body))

    def lend(self, part: memoryview) -> None:
        """Add a body without copying it."""
        self.cut()
        self._pieces.append(part)
        self._pieces_size += len(part)

    def cut(self) -> None:
        """End a piece here, and with it a WebSocket's message."""
        self._pieces.append(self.out.getvalue())
        self._pieces_size += len(self.out)
        self.out.truncate(0)

    def take(self, more_follows: bool = False) -> list[Piece]:
        """All that was written since the last call.

        The buffer is kept only if `more_follows`, so that an idle connection holds no memory.
        """
        pieces = self._pieces
        pieces.append(self.out.getvalue())
        if more_follows:
            self.out.truncate(0)
        else:
            self.out = BytesWriter()
        self._pieces = []
        self._pieces_size = 0
        return pieces
