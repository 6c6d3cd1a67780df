"""Each key's messages in order, how many it has out, and whose turn it is.

A *group* is a row of numbers, 36 bytes with its share of the hash table. Its ready messages are a
chain of cells, in the order of their ranks. A message is *out* while it is unacknowledged or waits
for a retry. Groups that may deliver stand in one line, so no step looks at a blocked one.
"""

import heapq
from typing import Final, final

from librt.vecs import append, vec
from mypy_extensions import i32

from leveret.broker.core.context import Context
from leveret.broker.core.memory import Pinned
from leveret.broker.queues.scheduling.cells import Cells
from leveret.broker.queues.scheduling.keys import HALF_BITS, NO_KEY

# The numbers in a row.
_HIGH: Final = 0  # The digest's halves.
_LOW: Final = 1
_NEIGHBOUR: Final = 2  # The next group in its bucket, or the next spare row.
_HEAD: Final = 3
_TAIL: Final = 4
_READY: Final = 5
_OUT: Final = 6
_BEHIND: Final = 7  # The next group in the line, `_LAST`, or 0 if it is not in the line.
_ROW_BITS: Final = 3
_LAST: Final = -1

# A cell's tag is its group and then one of these.
_IS_READY: Final = 1
_IS_OUT: Final = 2
_IS_GONE: Final = 3  # The message has left from the middle, and the chain still leads through it.
_STATE_BITS: Final = 2
_STATE_MASK: Final = 3

_LOW_MASK: Final = (1 << 31) - 1
_CHUNK_BITS: Final = 13  # Small enough to reuse the memory that evicted messages leave.
_CHUNK_MASK: Final = (1 << _CHUNK_BITS) - 1
_ROW_BYTES: Final = 36
_RETURNED_BYTES: Final = 48
_FEW_ROWS: Final = 1024
_ABOVE_RANKS: Final = 1 << 60


@final
class _Numbers:
    """Grows in chunks, so that it never stops to copy millions."""

    def __init__(self) -> None:
        self.size = 0
        self._chunks = vec[vec[i32]]()

    def get(self, at: int) -> int:
        return int(self._chunks[at >> _CHUNK_BITS][at & _CHUNK_MASK])

    def set(self, at: int, value: int) -> None:
        self._chunks[at >> _CHUNK_BITS][at & _CHUNK_MASK] = value

    def grow(self, count: int) -> None:
        for _ in range(count):
            last = self.size >> _CHUNK_BITS
            if not self.size & _CHUNK_MASK:
                self._chunks = append(
                    self._chunks, vec[i32]([0] * (_CHUNK_MASK + 1 if last else 0))
                )
            if not last:
                self._chunks[0] = append(self._chunks[0], 0)
            self.size += 1


@final
class Groups:
    """A group's number is never 0. It is given to another key once the group is empty.

    Row 0 stays empty, so one may ask about a group that `find` has not found.
    """

    def __init__(self, context: Context, limit: int) -> None:
        self.limit = limit
        self.count = 0  # Groups that have a message.
        self._cells = Cells(context)
        self._pinned = Pinned(context.memory)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._rows = _Numbers()
        self._rows.grow(1 << _ROW_BITS)
        self._buckets = _Numbers()
        self._buckets.grow(1)
        self._bucket_mask = 1
        self._spare = 0
        self._first = self._last = 0
        self._lingering = 0  # Empty groups that have not left the line yet.
        # By group, a heap of the ranks that have come back to the middle of its chain.
        self._returned: dict[int, list[int]] = {}
        self._returned_count = 0
        self._pinned.set(0)

    def clear(self) -> None:
        self.count = 0
        self._cells.clear()
        self._start_afresh()

    def _get(self, group: int, column: int) -> int:
        return self._rows.get(group << _ROW_BITS | column)

    def _set(self, group: int, column: int, value: int) -> None:
        self._rows.set(group << _ROW_BITS | column, value)

    def _change(self, group: int, column: int, by: int) -> None:
        self._set(group, column, self._get(group, column) + by)

    def _pin(self) -> None:
        """Spare rows do not count, or one slow key could keep publishers waiting after a burst."""
        self._pinned.set(_ROW_BYTES * self.count + _RETURNED_BYTES * self._returned_count)

    # What there is to know of a group

    def end(self) -> int:
        """All groups' numbers are lower."""
        return self._rows.size >> _ROW_BITS

    def ready(self, group: int) -> int:
        return self._get(group, _READY)

    def out(self, group: int) -> int:
        return self._get(group, _OUT)

    def digest(self, group: int) -> int:
        return self._get(group, _HIGH) << HALF_BITS | self._get(group, _LOW)

    def is_at_limit(self, group: int) -> bool:
        return self._get(group, _OUT) >= self.limit and self.digest(group) != NO_KEY

    def first_rank(self, group: int) -> int:
        """Of a group that has a ready message."""
        head = self._get(group, _HEAD)
        returned = self._returned.get(group) if self._returned_count else None
        if returned is None:
            return self._cells.rank(head)
        return min(returned[0], self._cells.rank(head)) if head else returned[0]

    def group_of(self, rank: int) -> int:
        """0 for a message that it has not been told of."""
        cell = self._cells.find(rank)
        return self._cells.tag(cell) >> _STATE_BITS if cell else 0

    def deepest(self) -> int:
        """The most messages that one group has."""
        most = 0
        for group in range(1, self.end()):
            most = max(most, self._get(group, _READY) + self._get(group, _OUT))
        return most

    def scores(self, first: int, end: int, by_age: bool, floor: int) -> dict[int, int]:
        """For some groups, by digest: higher if it is deeper, or its next message is older.

        Scores up to `floor` are left out, and an empty group's is 0.
        """
        scores: dict[int, int] = {}
        for group in range(first, min(end, self.end())):
            score = self._get(group, _READY) + self._get(group, _OUT)
            if by_age and self._get(group, _READY):
                score = _ABOVE_RANKS - self.first_rank(group)
            if score > floor:
                scores[self.digest(group)] = score
        return scores

    # The table, which grows by splitting one bucket at a time (linear hashing)

    def _bucket(self, low: int) -> int:
        bucket = low & self._bucket_mask
        return bucket if bucket < self._buckets.size else bucket & self._bucket_mask >> 1

    def find(self, digest: int) -> int:
        """The group of this key, or 0."""
        low, high = digest & _LOW_MASK, digest >> HALF_BITS
        group = self._buckets.get(self._bucket(low))
        while group and not (self._get(group, _LOW) == low and self._get(group, _HIGH) == high):
            group = self._get(group, _NEIGHBOUR)
        return group

    def _enter(self, group: int) -> None:
        bucket = self._bucket(self._get(group, _LOW))
        self._set(group, _NEIGHBOUR, self._buckets.get(bucket))
        self._buckets.set(bucket, group)

    def _split_bucket(self) -> None:
        added = self._buckets.size
        self._buckets.grow(1)
        if added > self._bucket_mask:
            self._bucket_mask = self._bucket_mask << 1 | 1
        old = added & self._bucket_mask >> 1
        group = self._buckets.get(old)
        self._buckets.set(old, 0)
        while group:
            neighbour = self._get(group, _NEIGHBOUR)
            self._enter(group)
            group = neighbour

    def _open(self, digest: int) -> int:
        """The group of this key, for a message that is about to be added."""
        group = self.find(digest)
        if group:
            if self._is_empty(group):
                self._lingering -= 1
                self.count += 1
            return group
        group = self._spare
        if group:
            self._spare = self._get(group, _NEIGHBOUR)
        else:
            group = self.end()
            self._rows.grow(1 << _ROW_BITS)
            self._split_bucket()
        self._set(group, _HIGH, digest >> HALF_BITS)
        self._set(group, _LOW, digest & _LOW_MASK)
        self._enter(group)
        self.count += 1
        self._pin()
        return group

    def _close(self, group: int) -> None:
        bucket, after = self._bucket(self._get(group, _LOW)), self._get(group, _NEIGHBOUR)
        before = self._buckets.get(bucket)
        if before == group:
            self._buckets.set(bucket, after)
        else:
            while self._get(before, _NEIGHBOUR) != group:
                before = self._get(before, _NEIGHBOUR)
            self._set(before, _NEIGHBOUR, after)
        self._set(group, _NEIGHBOUR, self._spare)
        self._spare = group

    def _is_empty(self, group: int) -> bool:
        return not self._get(group, _READY) and not self._get(group, _OUT)

    # The line. A group that may no longer deliver leaves it on reaching the front.

    def _may_deliver(self, group: int) -> bool:
        return self._get(group, _READY) > 0 and not self.is_at_limit(group)

    def _line_up(self, group: int) -> bool:
        """Returns whether the group has joined the line."""
        if self._get(group, _BEHIND) or not self._may_deliver(group):
            return False
        self._set(group, _BEHIND, _LAST)
        if self._first:
            self._set(self._last, _BEHIND, group)
        else:
            self._first = group
        self._last = group
        return True

    def _step_out(self) -> int:
        group = self._first
        self._first = max(self._get(group, _BEHIND), 0)
        self._set(group, _BEHIND, 0)
        if self._is_empty(group):
            self._lingering -= 1
            self._close(group)
        return group

    def next_rank(self) -> int:
        """The message whose turn it is, or -1."""
        while self._first and not self._may_deliver(self._first):
            self._step_out()
        return self.first_rank(self._first) if self._first else -1

    def _tidy_line(self) -> None:
        last, group = self._last, 0
        while group != last:
            group = self._step_out()
            self._line_up(group)

    def set_limit(self, limit: int) -> None:
        is_raised, self.limit = limit > self.limit, limit
        for group in range(1, self.end() if is_raised else 0):
            self._line_up(group)

    # Messages

    def add(self, rank: int, digest: int, count: int) -> int:
        """Ready messages. Several must be in one page of cells, and follow all that it has."""
        group = self._open(digest)
        cell = self._cells.add(rank, group << _STATE_BITS | _IS_READY, count)
        self._chain(group, rank, cell, cell + count - 1)
        self._change(group, _READY, count)
        self._line_up(group)
        return group

    def add_out(self, rank: int, digest: int) -> None:
        group = self._open(digest)
        self._cells.add(rank, group << _STATE_BITS | _IS_OUT, 1)
        self._change(group, _OUT, 1)

    def _chain(self, group: int, rank: int, first: int, last: int) -> None:
        cells, head, tail = self._cells, self._get(group, _HEAD), self._get(group, _TAIL)
        if not head:
            self._set(group, _HEAD, first)
            self._set(group, _TAIL, last)
        elif rank > cells.rank(tail):
            cells.link(tail, first)
            self._set(group, _TAIL, last)
        elif rank < cells.rank(head):
            cells.link(last, head)
            self._set(group, _HEAD, first)
        else:
            heapq.heappush(self._returned.setdefault(group, []), rank)
            self._returned_count += 1
            self._pin()

    def _unchain_first(self, group: int) -> int:
        """Returns the cell, which links to none."""
        cells, head = self._cells, self._get(group, _HEAD)
        returned = self._returned.get(group) if self._returned_count else None
        if returned is not None and not (head and cells.rank(head) < returned[0]):
            cell = cells.find(heapq.heappop(returned))
            if not returned:
                del self._returned[group]
            self._returned_count -= 1
            self._pin()
            return cell
        self._set(group, _HEAD, cells.following(head))
        cells.link(head, 0)
        return head

    def _pass_gone(self, group: int) -> None:
        """Keeps it true that a group's first cell is a ready message's."""
        cells = self._cells
        while True:
            cell = self._get(group, _HEAD)
            if self._returned_count and group in self._returned:
                cell = cells.find(self.first_rank(group))
            if not cell or cells.tag(cell) & _STATE_MASK != _IS_GONE:
                return
            cells.free(self._unchain_first(group))

    def serve(self) -> None:
        """The message that `next_rank` gave goes out, and its group to the back of the line."""
        group = self._step_out()
        self._cells.set_tag(self._unchain_first(group), group << _STATE_BITS | _IS_OUT)
        self._change(group, _READY, -1)
        self._change(group, _OUT, 1)
        self._pass_gone(group)
        self._line_up(group)

    def take_back(self, rank: int) -> bool:
        """A message that was out is ready again. False if it has not been told of that one."""
        cell = self._cells.find(rank)
        if not cell:
            return False
        group = self._cells.tag(cell) >> _STATE_BITS
        self._cells.set_tag(cell, group << _STATE_BITS | _IS_READY)
        self._chain(group, rank, cell, cell)
        self._change(group, _READY, 1)
        self._change(group, _OUT, -1)
        self._line_up(group)
        return True

    def remove(self, rank: int) -> bool:
        """A message has left the queue. Returns whether that has put its group in the line."""
        cell = self._cells.find(rank)
        tag = self._cells.tag(cell) if cell else _IS_GONE
        group = tag >> _STATE_BITS
        if tag & _STATE_MASK == _IS_GONE:
            return False
        if tag & _STATE_MASK == _IS_OUT:
            self._cells.free(cell)
            self._change(group, _OUT, -1)
        else:
            self._cells.set_tag(cell, group << _STATE_BITS | _IS_GONE)
            self._change(group, _READY, -1)
            self._pass_gone(group)
        if not self._is_empty(group):
            return self._line_up(group)
        self.count -= 1
        self._pin()
        if not self.count and self.end() > _FEW_ROWS:
            self._start_afresh()
        elif not self._get(group, _BEHIND):
            self._close(group)
        else:
            self._lingering += 1
            if self._lingering > self.count + _FEW_ROWS:
                self._tidy_line()
        return False
