"""How often each message of a queue has been requeued, kept in a lane of its own.

A record is a position (u64), and then a count (u64) for it and for each position after it.
"""

from typing import Final, final

from librt.strings import BytesWriter, read_i64_be, write_i64_be

from leveret.broker.core.context import Context
from leveret.broker.lanes.recovered import Recovered
from leveret.storage.records import NEVER

# Neighbours share a record, since they are mostly requeued together.
_GROUP_SIZE: Final = 32


@final
class _Group:
    def __init__(self) -> None:
        self.counts = [0] * _GROUP_SIZE
        self.record = 0


@final
class DeliveryCounts:
    """By the message's position."""

    def __init__(self, context: Context, lane: int) -> None:
        self.groups: dict[int, _Group] = {}
        self._context = context
        self._lane = lane
        self._changed: dict[int, None] = {}

    def recover(self, recovered: Recovered) -> None:
        store = self._context.store
        for record in recovered.records(self._lane):
            data = record.envelope
            first = int(read_i64_be(data, 0))
            group = self._group(first // _GROUP_SIZE)
            for at in range(1, len(data) // 8):
                if store.is_live(first + at - 1):
                    group.counts[first % _GROUP_SIZE + at - 1] = int(read_i64_be(data, 8 * at))
            if group.record:
                self._changed[first // _GROUP_SIZE] = None
                store.settle(group.record, 1, 0)
            group.record = record.position
        self._write()
        for number in list(self.groups):
            self._drop_if_empty(number)

    def _group(self, number: int) -> _Group:
        if number not in self.groups:
            self.groups[number] = _Group()
        return self.groups[number]

    def get(self, position: int) -> int:
        group = self.groups.get(position // _GROUP_SIZE)
        return 0 if group is None else group.counts[position % _GROUP_SIZE]

    def set(self, position: int, count: int) -> None:
        self._group(position // _GROUP_SIZE).counts[position % _GROUP_SIZE] = count
        is_first = not self._changed
        self._changed[position // _GROUP_SIZE] = None
        if is_first:
            self._context.turns.at_end(self._write)

    def forget(self, position: int) -> None:
        """The record may keep its count, which means nothing once the message is settled."""
        if self.get(position):
            self.groups[position // _GROUP_SIZE].counts[position % _GROUP_SIZE] = 0
            self._drop_if_empty(position // _GROUP_SIZE)

    def _drop_if_empty(self, number: int) -> None:
        if self.groups[number].counts.count(0) == _GROUP_SIZE:
            self._context.store.settle(self.groups.pop(number).record, 1, 0)

    def _write(self) -> None:
        store = self._context.store
        changed, self._changed = self._changed, {}
        for number in changed:
            group = self.groups.get(number)
            used = [] if group is None else [at for at, n in enumerate(group.counts) if n]
            if group is not None and used:
                out = BytesWriter()
                write_i64_be(out, number * _GROUP_SIZE + used[0])
                for count in group.counts[used[0] : used[-1] + 1]:
                    write_i64_be(out, count)
                store.settle(group.record, 1, 0)
                group.record = store.append(self._lane, out.getvalue(), b"", 0, NEVER, True)
