"""One budget for the messages in memory, whatever holds them.

Past three quarters of it, those that hold the most evict their messages to the log, until half is
left. At the budget itself, new messages wait in the log alone, and reads wait for the eviction.

The budget is `message_memory`, or a quarter of the memory alarm's limit if that is less. A quarter
of that is left for the buffers around the log. What cannot be evicted comes off too: what is
*pinned*, the log's bookkeeping, and the connections' buffers. The log's buffers shrink with what is
left. While the alarm is raised the budget is nearly nothing.
"""

import logging
from abc import abstractmethod
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.core.buffers import Buffers
from leveret.broker.core.clock import MILLISECOND
from leveret.broker.core.jobs import Job
from leveret.broker.core.turns import Turns, Waiters
from leveret.protocol.errors import AmqpError, Code
from leveret.storage.records import NEVER
from leveret.storage.store import Store

_SMALL_BYTES: Final = 1 << 20
_MOST_SHARES: Final = 1024
_PIN_STEP_BITS: Final = 12
_RETRY_SECONDS: Final = 0.025
# What has just been read stays for this long, or it might be evicted before its reader's turn.
GRACE: Final = 50 * MILLISECOND

log: Final = logging.getLogger("leveret.alarms")


class Holder:
    """Something that keeps messages in memory."""

    def __init__(self) -> None:
        self.resident: i64 = 0

    @abstractmethod
    def evict(self) -> bool:
        """Give up some of them. Returns False if none can go now."""

    def abandon(self) -> None:
        """The broker has stopped. Let go of whatever the garbage collector could not free."""


@final
class Reads:
    """The reads that wait for room, with their sizes, and how many bytes are being read."""

    def __init__(self) -> None:
        self.waiting: deque[tuple[int, Callable[[], None]]] = deque()
        self.under_way = 0

    def admit(self, most: int) -> None:
        while self.waiting and not (self.under_way and self.under_way + self.waiting[0][0] > most):
            size, start = self.waiting.popleft()
            self.under_way += size
            start()


@final
class Memory:
    def __init__(self, turns: Turns, store: Store, buffers: Buffers, budget: int) -> None:
        self.buffers = buffers
        self.budget: i64 = budget
        self.used: i64 = 0
        self.short = False  # The memory alarm is raised.
        self.unfinished = 0  # What open transactions hold, which cannot be evicted.
        self.pinned = 0
        self.remembered = 0  # The part of `pinned` that is ids of messages that have gone.
        self._bookkeeping = self._buffered = 0  # As of the last look at the alarm.
        self.packed = 0  # The part of `used` that is packed deliveries, which cannot shrink.
        self.has_many_packed = False
        self.on_fewer_packed = Waiters(turns)
        self.has_many_runs = False  # If so, lanes gather their short ones.
        self._most = budget
        self._alarm_limit = NEVER
        self._on_unpinned = Waiters(turns)
        self._has_warned = False
        self._turns = turns
        self._store = store
        self._holders: OrderedDict[Holder, None] = OrderedDict()
        self._eviction = Job(turns, self._evict)
        self._passed_over = 0  # Holders in a row that gave up nothing.
        self._next_try = Job(turns, self._retry)
        self._admission = Job(turns, self._admit_reads)
        self._reads_wait_for: i64 = 0  # Waiting reads can start once `used` is below this.
        self._read_at = 0  # When the last read ended.
        # What the last eviction left, unless it was sparing what had just been read.
        self._unevictable = 0
        # Apart, so that small messages never wait behind a long line of large ones.
        self.small_reads = Reads()
        self.large_reads = Reads()
        self.half_sent_reads = Reads()
        self.gathering_reads = Reads()

    def holders(self) -> list[Holder]:
        return list(self._holders)

    def follow_alarm(self, limit: int, raised: bool) -> None:
        self._alarm_limit = limit
        self.short = raised
        self._bookkeeping = self._store.bookkeeping_bytes()
        self._buffered = self.buffers.total()
        # A limit of next to nothing is an operator's way to block publishers, and consumers go on.
        if limit > _SMALL_BYTES:
            self.buffers.set_limit(limit)
            self.has_many_runs = self._bookkeeping > min(self._most, limit >> 2) >> 3
        self.has_many_packed = _SMALL_BYTES < limit < self.packed << 3
        if not self.has_many_packed:
            self.on_fewer_packed.wake()
        self.pin(0)

    def pin(self, size: int) -> None:
        self.pinned += size
        most = min(self._most, self._alarm_limit >> 2)
        left = most - (most >> 2) - self.pinned - self._bookkeeping - self._buffered
        left = max(left, most >> 2)
        self.budget = most >> 4 if self.short else left
        self._store.limit_backlog(left >> 3)
        self._check()
        if not self.is_overpinned():
            self._on_unpinned.wake()

    def is_overpinned(self) -> bool:
        return self.pinned > self._alarm_limit >> 2

    def has_room_to_pin(self, size: int) -> bool:
        """For what stays until a client deletes it, and so is refused rather than waited for."""
        return self.pinned - self.remembered + size <= self._alarm_limit >> 3

    def wait_for_unpinning(self) -> Waiters:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "deduplication ids take a quarter of vm_memory_high_watermark, together with group "
                "keys and retries: publishers to queues that have any of these wait meanwhile"
            )
        return self._on_unpinned

    def remember(self, size: int) -> None:
        self.remembered += size
        self.pin(size)

    def remembers_too_much(self) -> bool:
        return self.remembered > self._alarm_limit >> 3

    def needs_buffers(self) -> bool:
        """Whether what clients have not read is holding up others."""
        return self.buffers.is_full and (self.short or self.buffers.is_awaited())

    def charge(self, holder: Holder, cost: i64) -> None:
        if cost and not holder.resident:
            self._holders[holder] = None
        holder.resident += cost
        self.used += cost
        self._check()

    def _check(self) -> None:
        if self.used > self.budget - (self.budget >> 2) and not self._eviction.is_active():
            self._passed_over = 0
            self._eviction.wake_soon()

    def release(self, holder: Holder, cost: i64) -> None:
        holder.resident -= cost
        self.used -= cost
        if cost and not holder.resident:
            del self._holders[holder]
        if self.used < self._reads_wait_for:
            self._reads_wait_for = 0
            self._admission.wake()

    def abandon(self) -> None:
        for holder in self._holders:
            holder.abandon()

    def is_ample(self) -> bool:
        return self.used <= self.budget >> 1

    def has_ample_room(self, cost: int) -> bool:
        return self.used + cost <= self.budget >> 1

    def share(self) -> int:
        """What each holder may read ahead, so that together they leave the others room."""
        sharers = len(self._holders) + len(self.small_reads.waiting)
        # Past a point, reading some messages twice is cheaper than reading fewer at a time.
        return self.budget // min(max(64, 4 * sharers), _MOST_SHARES)

    def _evict(self) -> None:
        holders = self._holders
        # The first round spares small holders, since those are the queues whose consumers keep up.
        while not self.is_ample() and self._passed_over < 2 * len(holders):
            if self._eviction.yields(2):
                return
            holder = next(iter(holders))
            holders.move_to_end(holder)
            small = 2 * holder.resident * len(holders) < self.used
            if (not small or self._passed_over >= len(holders)) and holder.evict():
                self._passed_over = 0
            else:
                self._passed_over += 1
        if self.used < self._unevictable or self._turns.clock.steady - self._read_at > GRACE:
            self._unevictable = self.used
        if not self.is_ample():
            self._next_try.wake_after(_RETRY_SECONDS)
        self._admit_reads()

    def _retry(self) -> None:
        self._check()
        self._admit_reads()

    # Reads

    def before_read(self, reads: Reads, size: int, start: Callable[[], None]) -> None:
        """Call `start` when there is room for a read, which must end with `after_read`."""
        reads.waiting.append((size, start))
        self._admit_reads()

    def after_read(self, reads: Reads, size: int) -> None:
        reads.under_way -= size
        self._read_at = self._turns.clock.steady
        if reads.waiting:
            self._admission.wake()

    def _admit_reads(self) -> None:
        most = max(self.budget, self._unevictable + (self.budget >> 2) + _SMALL_BYTES)
        self._reads_wait_for = 0
        # Large reads leave room for small ones, and are of no use while they could not be sent.
        if not self.buffers.is_full:
            self._admit(self.large_reads, most - (self.budget >> 2))
        elif self.large_reads.waiting:
            self.buffers.when_room(self._admit_reads)
        self._admit(self.half_sent_reads, most)
        self._admit(self.gathering_reads, most)
        self._admit(self.small_reads, most)

    def _admit(self, reads: Reads, most: int) -> None:
        if self.used <= most:
            reads.admit(self.budget >> 3)
        elif reads.waiting:
            self._reads_wait_for = most

    # What an alarm would keep from being finished, and so must never be enough to raise it

    def has_room_for_unfinished(self, size: int) -> bool:
        return self.unfinished + size <= self._alarm_limit >> 3

    def hold_unfinished(self, size: int, own: int) -> None:
        """Count more of something that has `own` bytes in all. Raises AmqpError."""
        self.unfinished += size
        if own > _SMALL_BYTES:
            self.check_unfinished(0)

    def check_unfinished(self, more: int) -> None:
        if self.unfinished + more > max(self._alarm_limit >> 1, _SMALL_BYTES):
            raise AmqpError(
                Code.RESOURCE_ERROR,
                f"half-sent messages and open transactions take more than {self._alarm_limit >> 1} "
                "bytes, half of vm_memory_high_watermark",
            )


@final
class Pinned:
    """The size of something that cannot be evicted and changes often. It counts in whole pages."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._counted = 0

    def set(self, size: int) -> None:
        size = size >> _PIN_STEP_BITS << _PIN_STEP_BITS
        if size != self._counted:
            self._memory.pin(size - self._counted)
            self._counted = size
