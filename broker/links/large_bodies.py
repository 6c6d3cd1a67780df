"""Which links may be receiving a large body. Half of one cannot be evicted, so they take turns."""

from collections.abc import Callable
from typing import final

from leveret.broker.core.clock import SECOND
from leveret.broker.core.context import Context
from leveret.broker.core.timers import Timer

_STANDSTILL = 3 * SECOND


@final
class LargeBodies:
    """One body of any size may always come, and more while they fit in half of the budget.

    A slow broker must not hold up the others, so one more is let in whenever the line stands still.
    """

    def __init__(self, context: Context) -> None:
        self._memory = context.memory
        self._impatience = Timer(context.timers, self._admit_next)
        self._clock = context.clock
        self._coming: dict[object, int] = {}
        self._coming_bytes = 0
        self._waiting: dict[object, tuple[int, Callable[[], None]]] = {}

    def ask(self, receiver: object, size: int, on_turn: Callable[[], None]) -> None:
        self._coming_bytes -= self._coming.pop(receiver, 0)
        self._waiting[receiver] = size, on_turn
        self._admit()

    def has_admitted(self, receiver: object) -> bool:
        return receiver in self._coming

    def keeps_waiting(self, receiver: object) -> bool:
        return receiver in self._waiting

    def leave(self, receiver: object) -> None:
        self._waiting.pop(receiver, None)
        self._coming_bytes -= self._coming.pop(receiver, 0)
        self._admit()

    def _admit(self) -> None:
        while self._waiting:
            size, _ = next(iter(self._waiting.values()))
            if self._coming and self._coming_bytes + size > self._memory.budget // 2:
                self._impatience.fire_by(self._clock.now + _STANDSTILL)
                return
            self._let_in()
        self._impatience.cancel()

    def _admit_next(self) -> None:
        if self._waiting:
            self._let_in()
            self._admit()

    def _let_in(self) -> None:
        receiver = next(iter(self._waiting))
        size, on_turn = self._waiting.pop(receiver)
        self._coming[receiver] = size
        self._coming_bytes += size
        self._impatience.cancel()
        on_turn()
