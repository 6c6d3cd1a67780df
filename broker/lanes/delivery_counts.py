"""How often each message of a queue has been requeued, kept in a lane of its own.

A record is a position (u64), and then a count (u64) for it and for each position after it.
"""

from typing import Final, final

from librt.strings import BytesWriter, read_i64_be, write_i64_be

from leveret.broker.core.context import Context
from leveret.broker.lanes.packed_map import PackedMap
from leveret.broker.lanes.recovered import Recovered
from leveret.storage.records import NEVER

# Neighbours share a record, since they are mostly requeued together.
_GROUP_SIZE: Final = 32
_NO_GROUP: Final = bytes(_GROUP_SIZE + 8)
_LARGE: Final = 255


def _key(position: int) -> bytes:
    return (position // _GROUP_SIZE).to_bytes(8, "big")


def _record_of(group: bytes) -> int:
    return int(read_i64_be(group, _GROUP_SIZE))


@final
class DeliveryCounts:
    """By the message's position.

    In memory a group is a byte for each count, and then the position of its record.
    """

    def __init__(self, context: Context, lane: int) -> None:
        self._groups = PackedMap(context.memory, 8, len(_NO_GROUP))
        self._large: dict[int, int] = {}  # The counts that do not fit a byte.
        self._context = context
        self._lane = lane
        # The first position of each group that is still to be written.
        self._changed: dict[int, None] = {}

    def is_empty(self) -> bool:
        return not self._groups.count

    def recover(self, recovered: Recovered) -> None:
        store = self._context.store
        for record in recovered.records(self._lane):
            data = record.envelope
            first = int(read_i64_be(data, 0))
            is_second = self._groups.get(_key(first)) is not None
            for at in range(1, len(data) // 8):
                if store.is_live(first + at - 1):
                    self._put(first + at - 1, int(read_i64_be(data, 8 * at)))
            self._set_record(first, record.position)
            if is_second:
                self._changed[first - first % _GROUP_SIZE] = None
        self._write()

    def get(self, position: int) -> int:
        group = self._groups.get(_key(position)) if self._groups.count else None
        count = 0 if group is None else group[position % _GROUP_SIZE]
        return self._large[position] if count == _LARGE else count

    def set(self, position: int, count: int) -> None:
        self._put(position, count)
        is_first = not self._changed
        self._changed[position - position % _GROUP_SIZE] = None
        if is_first:
            self._context.turns.at_end(self._write)

    def forget(self, position: int) -> None:
        """The record may keep its count, which means nothing once the message is settled."""
        if self.get(position):
            self._put(position, 0)

    def _put(self, position: int, count: int) -> None:
        self._context.turns.spent += 4
        key, at = _key(position), position % _GROUP_SIZE
        group = self._groups.pop(key) or _NO_GROUP
        group = group[:at] + bytes([min(count, _LARGE)]) + group[at + 1 :]
        self._large.pop(position, None)
        if count >= _LARGE:
            self._large[position] = count
        if count or group[:_GROUP_SIZE] != _NO_GROUP[:_GROUP_SIZE]:
            self._groups.add(key, group)
        else:
            self._context.store.settle(_record_of(group), 1, 0)

    def _set_record(self, position: int, record: int) -> None:
        group = self._groups.pop(_key(position))
        if group is not None:
            self._groups.add(_key(position), group[:_GROUP_SIZE] + record.to_bytes(8, "big"))
        self._context.store.settle(record if group is None else _record_of(group), 1, 0)

    def _write(self) -> None:
        changed, self._changed = self._changed, {}
        for first in changed:
            counts = (self._groups.get(_key(first)) or _NO_GROUP)[:_GROUP_SIZE].rstrip(b"\0")
            if counts:
                out = BytesWriter()
                start = len(counts) - len(counts.lstrip(b"\0"))
                write_i64_be(out, first + start)
                for at in range(start, len(counts)):
                    write_i64_be(out, self._large.get(first + at, counts[at]))
                record = self._context.store.append(self._lane, out.getvalue(), b"", 0, NEVER, True)
                self._set_record(first, record)
