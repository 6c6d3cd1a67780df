"""Keeps the loop awake for a moment while clients, and the disk, answer quickly.

Waking a sleeping core can take longer than serving a request, most of all in a virtual machine.
A publisher that waits for each confirm would pay for four such wakings, and this spares it three.
On Linux the log's thread moves to the loop's core while the loop polls during a sync, so that
handing over a batch wakes no other core.
"""

from typing import Final, final

from leveret.broker.core.clock import MILLISECOND, SECOND
from leveret.broker.core.turns import Turns
from leveret.broker.sessions.output import Watcher
from leveret.storage.cores import give_way
from leveret.storage.store import Store

# After a larger write the peer or the disk has work to do, and polling would gain nothing.
_SMALL_BYTES: Final = 4096

# Polling starts at half of this many quick answers more than slow ones.
_MOST_CREDIT: Final = 8
_WINDOWS_PER_SYNC: Final = 4
_NOT_WAITING: Final = -SECOND
# With more reads than this for each batch, the loop needs its core, and is awake anyway.
_FEW_READS: Final = 4
# Giving way to a busy program costs a whole time slice, where a sleeper would be woken at once.
# After losing this much, polling rests. Unless a calm follows, each rest is longer than the last.
_CROWDED: Final = MILLISECOND
_CALM: Final = 30 * MILLISECOND


@final
class _Wait:
    """For one kind of answer, which is quick if it comes within `window` microseconds."""

    def __init__(self, window: int) -> None:
        self._window = window
        self._since = _NOT_WAITING
        self._credit = 0

    def begin(self, now: int) -> None:
        self._since = now

    def end(self, now: int) -> None:
        if self._since != _NOT_WAITING:
            quick = now - self._since < self._window
            self._credit = min(self._credit + 1, _MOST_CREDIT) if quick else self._credit >> 1
            self._since = _NOT_WAITING

    def is_worth_polling(self, now: int) -> bool:
        return 2 * self._credit >= _MOST_CREDIT and now - self._since < self._window


@final
class Poller(Watcher):
    """`window` is how long to poll after a write to a client, in microseconds."""

    def __init__(self, turns: Turns, store: Store, window: int) -> None:
        self._clock = turns.clock
        self._loop = turns.loop
        self._store = store
        self._window = window
        self._client = _Wait(window)
        self._sync = _Wait(window * _WINDOWS_PER_SYNC)
        self._polling = False
        self._rest = 0
        self._resting_until = 0
        self._sharing = False  # Whether the log's thread writes its batch on the loop's core.
        self._reads = 0  # Since the last batch.
        if window:
            store.on_writing = self._writing
            store.on_written = self._written

    def heard(self) -> None:
        self._client.end(self._clock.steady)
        self._reads += 1

    def sent(self, size: int) -> None:
        if self._window and size < _SMALL_BYTES:
            self._begin(self._client, True)

    def _writing(self, size: int) -> bool:
        # With no read, it is not a publisher that waits, but perhaps an HTTP request.
        idle = 0 < self._reads <= _FEW_READS
        self._reads = 0
        self._sharing = size < _SMALL_BYTES and self._begin(self._sync, idle)
        return self._sharing

    def _written(self) -> None:
        self._sync.end(self._now())

    def _now(self) -> int:
        self._clock.refresh()
        return self._clock.steady

    def _begin(self, wait: _Wait, may_poll: bool) -> bool:
        """Time a wait, and return whether the loop polls during it."""
        now = self._now()
        wait.begin(now)
        polls = may_poll and wait.is_worth_polling(now) and now >= self._resting_until
        if polls and not self._polling:
            self._polling = True
            self._loop.call_soon(self._poll)
        return polls

    def _poll(self) -> None:
        """With a callback pending, the loop looks at its sockets without waiting."""
        now = self._now()
        if self._store.is_writing():
            # On another core, that thread would only wait for the interpreter while we poll.
            self._polling = self._sharing and self._sync.is_worth_polling(now)
        else:
            self._polling = self._client.is_worth_polling(now)
        if self._polling and not self._store.reader.under_way and self._gave_way_briefly(now):
            self._loop.call_soon(self._poll)
        else:
            self._polling = False

    def _gave_way_briefly(self, now: int) -> bool:
        give_way()
        lost = self._now() - now
        if lost >= _CROWDED:
            again = now - self._resting_until < _CALM
            self._rest = min(4 * max(self._rest if again else 0, lost), SECOND)
            self._resting_until = now + self._rest
        return lost < _CROWDED
