"""A body that comes in parts. They draw on the memory budget, and beyond it they wait in the log.

So no number of slow publishers can raise the memory alarm, which would stop their last parts.
"""

from io import BytesIO
from typing import Final, final

from leveret.broker.core.context import Context
from leveret.broker.core.memory import Holder
from leveret.broker.core.turns import Waiters
from leveret.broker.lanes.numbers import EVICTED_LANE
from leveret.protocol.buffer import Piece
from leveret.protocol.errors import AmqpError, Code
from leveret.storage.errors import StorageError
from leveret.storage.records import NEVER, Record

# Smaller parts are joined as they come, or their objects would outweigh them.
_PART_BYTES: Final = 4096
_RECORD_BYTES: Final = 512 << 10
_READ_BYTES: Final = 4 << 20


@final
class HalfSent(Holder):
    """The owner must call `drop` in the end."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.size = 0
        self._context = context
        self._memory = context.memory
        self._parts: list[bytes] = []  # These follow the parts in the log.
        self._positions: list[int] = []
        self._sizes: list[int] = []
        self._unfinished = 0
        self._reserved = 0  # For reading it back.
        self._on_read: Waiters | None = None  # Set once it is to be read back.
        self._body: BytesIO | None = None
        self._damage: StorageError | None = None
        self._is_dropped = False

    def add(self, part: bytes) -> bool:
        """Returns whether it has added to the log."""
        memory, parts = self._memory, self._parts
        self.size += len(part)
        if self._context.settings.data_dir is None:
            # The log is in memory too, so only a refusal can keep the alarm away.
            self._unfinished += len(part)
            memory.hold_unfinished(len(part), NEVER)
        else:
            memory.check_unfinished(self.size)
        if parts and len(parts[-1]) < _PART_BYTES:
            parts[-1] += part
        else:
            parts.append(part)
        memory.charge(self, len(part))
        return memory.used >= memory.budget and self._store_some()

    def evict(self) -> bool:
        return not self._context.store.is_backlogged() and self._store_some()

    def _store_some(self) -> bool:
        parts = self._parts
        if self.resident < _PART_BYTES or self._body is not None:
            return False
        count = size = 0
        while count < len(parts) and size < _RECORD_BYTES:
            size += len(parts[count])
            count += 1
        data = b"".join(parts[:count])
        del parts[:count]
        self._positions.append(self._context.store.append(EVICTED_LANE, b"", data, 0, NEVER, False))
        self._sizes.append(size)
        self._memory.release(self, size)
        self._context.turns.spend(3, size)
        return True

    def is_read_back(self) -> bool:
        """A body that is read back cannot be evicted, so nothing may keep its last part waiting."""
        return self._on_read is not None

    def read_back(self, size: int) -> Waiters | None:
        """Call it before `finish`, with the whole body's size, and wait for what it returns."""
        if not self._positions or self._on_read is not None:
            return None
        self._on_read = Waiters(self._context.turns)
        self._memory.before_read(self._memory.half_sent_reads, size, lambda: self._admitted(size))
        return self._on_read

    def _admitted(self, size: int) -> None:
        self._reserved = size
        # The bodies that were read back before may still be on their way to the disk.
        self._context.store.when_durable(lambda: self._context.turns.soon(self._read_on))

    def _read_on(self) -> None:
        if self._is_dropped:
            self.drop()
        elif self._positions and self._damage is None:
            # A BytesIO fills the bytes that it is given in place, and gives them back uncopied.
            self._body = self._body or BytesIO(bytes(self._reserved))
            self._context.store.reader.read(self._positions[:1024], _READ_BYTES, self._read)
        elif self._on_read is not None:
            self._on_read.wake()

    def _read(self, result: list[Record] | StorageError) -> None:
        if isinstance(result, StorageError):
            self._damage = result
        elif self._body is not None:
            for record in result:
                self._body.write(record.body)
            self._settle(len(result))
        self._read_on()

    def _settle(self, count: int) -> None:
        for at in range(count):
            self._context.store.settle(self._positions[at], 1, self._sizes[at])
        del self._positions[:count]
        del self._sizes[:count]

    def finish(self, last: Piece) -> bytes:
        """The whole body. Raises AmqpError."""
        if self._damage is not None:
            raise AmqpError(Code.INTERNAL_ERROR, str(self._damage))
        if self._body is None:
            return b"".join([*self._parts, last])
        self._body.writelines([*self._parts, last])
        return self._body.getvalue()

    def drop(self) -> None:
        memory = self._memory
        self._is_dropped = True
        self._settle(len(self._positions))
        self._parts, self._body = [], None
        memory.release(self, self.resident)
        memory.unfinished -= self._unfinished
        if self._reserved:
            memory.after_read(memory.half_sent_reads, self._reserved)
        self._unfinished = self._reserved = 0
        if self._on_read is not None:
            self._on_read.wake()
