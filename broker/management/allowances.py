"""What HTTP requests hold in memory, counted with the buffers of all other connections."""

import asyncio

from leveret.broker.core.buffers import Buffers
from leveret.broker.core.settings import MIB

# A request with a smaller body never waits.
SMALL_BODY_BYTES = 64 * 1024
_MOST_BYTES = 256 * MIB


class Uploads:
    """The large request bodies. Each takes about four times its size while it is parsed."""

    def __init__(self) -> None:
        self._total = 0
        self._freed = asyncio.Event()

    async def admit(self, size: int, memory_limit: int) -> None:
        """One is always let in, whatever its size."""
        while self._total and self._total + size > min(memory_limit // 16, _MOST_BYTES):
            self._freed.clear()
            await self._freed.wait()
        self._total += size

    def release(self, size: int) -> None:
        self._total -= size
        self._freed.set()


class Allowance:
    """One request's. Whoever makes it must call `release` once the answer has been sent."""

    def __init__(self, uploads: Uploads, buffers: Buffers) -> None:
        self.upload_bytes = 0
        self._uploads = uploads
        self._buffers = buffers
        self._kept: list[bytes] = []

    async def admit_upload(self, size: int, memory_limit: int) -> None:
        await self._uploads.admit(size, memory_limit)
        self.upload_bytes = size

    def keep(self, data: bytes) -> None:
        """Count part of the answer."""
        self._kept.append(data)
        self._buffers.count_body(data, 1)

    def is_used_up(self) -> bool:
        """If so, the answer must be sent as it is: more would wait for what it holds itself."""
        return bool(self._kept) and self._buffers.is_full

    def release(self) -> None:
        if self.upload_bytes:
            self._uploads.release(self.upload_bytes)
        while self._kept:
            self._buffers.count_body(self._kept.pop(), -1)
