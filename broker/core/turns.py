"""A turn: the scope in which the broker's state changes, between two looks at the sockets.

Entering one reads the clock and starts a budget. A turn has steps, such as one frame from a client.
What a step puts off with `defer` is done before the next step, so that no queue is entered while
it is busy. Work that outlasts the budget goes on in a later turn, through `soon`.

All that a turn adds to the log lies in one batch. If a bug leaves a turn half done, the broker
stops before that batch is written.
"""

import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import Any, Final, final

from mypy_extensions import i64

from leveret.broker.core.clock import Clock
from leveret.storage.errors import StorageError
from leveret.storage.store import Store
from leveret.storage.worker import Cancellable, Loop

# The budget, in units of about a quarter of a microsecond: a frame read, a copy of a message made,
# or 128 bytes moved. Nothing new is begun past `SHARE`, and what was begun stops at twice that.
SHARE: Final = 12_000
BYTES_PER_UNIT_SHIFT: Final = 7
_CHORE_UNITS: Final = 10
# Work that is put off cannot be stopped, so past a few chores it is paid for in advance.
_FEW_CHORES: Final = 16
_PUT_OFF_UNITS: Final = 40
_UNITS_PER_MICROSECOND: Final = 3
_UNITS_BETWEEN_LOOKS: Final = 1000

Chore = Callable[[], None]

log: Final = logging.getLogger("leveret.startup")


class Halted(StorageError):
    """The log takes nothing more, since a bug has left a turn half done."""


@final
class Turns:
    """`with turns:` is a turn. It also stands in for the loop, and makes each callback one."""

    def __init__(self, loop: Loop, clock: Clock) -> None:
        self.loop = loop
        self.clock = clock
        self.spent: i64 = 0
        self.store: Store | None = None
        self.sleepers: list[Chore] = []  # Each is called once, as the next turn begins.
        self._look_at: i64 = 0  # Once `spent` passes this, `is_spent` reads the clock.
        self._depth = 0
        self._deferred: list[Chore] = []
        self._closing: list[Chore] = []
        self._chores: deque[Chore] = deque()
        self._scheduled = False
        self._stopped = False
        self._changes: i64 = 0  # `store.changes` as the step began.

    def __enter__(self) -> None:
        if not self._depth:
            self.clock.refresh()
            self.spent = 0
            self._look_at = _UNITS_BETWEEN_LOOKS
            self._begin_step()
            while self.sleepers:
                self.sleepers.pop()()
        self._depth += 1

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if isinstance(error, Exception):
            self._halt(error)
        elif error is None and self._depth == 1:
            self.end_step()
            while self._closing:
                self._do(self._closing.pop())
                self.end_step()
        self._depth -= 1

    def is_spent(self) -> bool:
        # Work that is spread over thousands of queues takes far longer than its units say.
        if self.spent > self._look_at:
            self._look_at = self.spent + _UNITS_BETWEEN_LOOKS
            self.spent = max(self.spent, self.clock.elapsed() * _UNITS_PER_MICROSECOND)
        return self.spent > 2 * SHARE

    def is_busy(self) -> bool:
        """Whether work that adds to the log should pause now, and go on through `when_room`."""
        return self.is_spent() or (self.store is not None and self.store.is_backlogged())

    def spend(self, units: i64, size: i64) -> None:
        self.spent += units + (size >> BYTES_PER_UNIT_SHIFT)

    # Within the turn

    def defer(self, chore: Chore) -> None:
        """Do the chore at the end of this step."""
        if self._depth:
            self._put_off(chore, self._deferred)
        else:
            self.soon(chore)

    def at_end(self, chore: Chore) -> None:
        """Do the chore at the end of this turn, and so still in its batch."""
        if self._depth:
            self._put_off(chore, self._closing)
        else:
            chore()

    def _put_off(self, chore: Chore, chores: list[Chore]) -> None:
        chores.append(chore)
        if len(chores) > _FEW_CHORES:
            self.spent += _PUT_OFF_UNITS

    def end_step(self) -> None:
        while self._deferred:
            deferred, self._deferred = self._deferred, []
            for chore in deferred:
                self._do(chore)
        self._begin_step()

    def _begin_step(self) -> None:
        if self.store is not None:
            self._changes = self.store.changes

    def _do(self, chore: Chore) -> None:
        try:
            chore()
        except Exception as bug:
            self._halt(bug)

    # In a later turn

    def soon(self, chore: Chore) -> None:
        """Chores take turns with each other, and together with the sockets."""
        self._chores.append(chore)
        self._schedule()

    def when_room(self, chore: Chore) -> None:
        """As `soon`, but not while the log is backlogged."""
        if self.store is not None and self.store.is_backlogged():
            self.store.when_room(partial(self.soon, chore))
        else:
            self.soon(chore)

    def has_chores(self) -> bool:
        return bool(self._chores)

    def _schedule(self) -> None:
        if not self._scheduled and not self._stopped:
            self._scheduled = True
            self.loop.call_soon(self._do_chores)

    def _do_chores(self) -> None:
        with self:
            for _ in range(len(self._chores)):
                if self.is_spent() or self.spent > SHARE or self._stopped:
                    break
                self.spent += _CHORE_UNITS
                self._do(self._chores.popleft())
                self.end_step()
        self._scheduled = False
        if self._chores:
            self._schedule()

    def call_soon(self, callback: Callable[..., object], /, *args: Any) -> Cancellable:
        return self.loop.call_soon(self._call, callback, args)

    def call_soon_threadsafe(self, callback: Callable[..., object], /, *args: Any) -> Cancellable:
        return self.loop.call_soon_threadsafe(self._call, callback, args)

    def call_later(
        self, delay: float, callback: Callable[..., object], /, *args: Any
    ) -> Cancellable:
        return self.loop.call_later(delay, self._call, callback, args)

    def routine_later(self, delay: float, chore: Chore) -> Cancellable:
        """As `call_later`, for a regular look around, whose turn wakes none of the `sleepers`."""
        return self.loop.call_later(delay, self._call_routine, chore)

    def _call_routine(self, chore: Chore) -> None:
        sleepers, self.sleepers = self.sleepers, []
        self._call(chore, ())
        self.sleepers += sleepers

    def _call(self, callback: Callable[..., object], args: tuple[Any, ...]) -> None:
        with self:
            try:
                callback(*args)
            except Exception as bug:
                self._halt(bug)

    # The end

    def caught(self, bug: Exception) -> None:
        """A client's request hit a bug. Unless that left the log half changed, the rest go on."""
        if self.store is not None and self.store.changes != self._changes:
            self._halt(bug)

    def _halt(self, bug: Exception) -> None:
        self.stop()
        log.critical("stopping at a bug, before half a change is written", exc_info=bug)
        if self.store is not None:
            self.store.fail(Halted(f"a bug in Leveret stopped the broker: {bug!r}"))

    def stop(self) -> None:
        """No more chores are done."""
        self._stopped = True


@final
class Waiters:
    """Callbacks for one kind of event. Each is called once, after the step that brings it."""

    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self._callbacks: dict[Chore, None] = {}

    def add(self, callback: Chore) -> None:
        self._callbacks[callback] = None

    def discard(self, callback: Chore) -> None:
        self._callbacks.pop(callback, None)

    def wake(self) -> None:
        if self._callbacks:
            callbacks, self._callbacks = self._callbacks, {}
            for callback in callbacks:
                self._turns.defer(callback)
