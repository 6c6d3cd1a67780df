"""Every wait has an age: the one place that knows what the broker waits for, and since when.

Whoever waits for somebody else, such as a disk, a database or another broker, keeps a `Wait`.
Statuses, health checks and deadlines are read from it, so none can say that all is well while
nothing moves. Ages go by real time, whatever a test does to the clock.
"""

from typing import Final, final

from leveret.broker.core.clock import SECOND
from leveret.broker.core.jobs import Job
from leveret.broker.core.turns import Chore, Turns

# From this age on, a wait is reported. An operator should know of it within ten seconds.
PATIENCE: Final = 5 * SECOND
_LOOK_SECONDS: Final = 0.25


@final
class Waits:
    """One broker's waits. Its timer runs only while something waits."""

    def __init__(self, turns: Turns) -> None:
        self.clock = turns.clock
        self._open: dict[Wait, None] = {}
        self._unvisited: list[Wait] = []
        self._job = Job(turns, self._look)

    def oldest(self) -> dict[str, int]:
        """The age of the oldest wait of each kind."""
        ages: dict[str, int] = {}
        for wait in self._open:
            ages[wait.kind] = max(ages.get(wait.kind, 0), wait.age())
        return ages

    def add(self, wait: "Wait") -> None:
        self._open[wait] = None
        self._job.wake_after(_LOOK_SECONDS)

    def remove(self, wait: "Wait") -> None:
        del self._open[wait]

    def _look(self) -> None:
        self._unvisited = self._unvisited or list(self._open)
        while self._unvisited:
            if self._job.yields(4):
                return
            self._unvisited.pop().look()
        if self._open:
            self._job.wake_after(_LOOK_SECONDS)


@final
class Wait:
    """`on_overdue` is called a few times a second while it `is_overdue`, and once more after that.

    The owner reports the wait from there, and can give up at a later `age`.
    """

    def __init__(
        self, waits: Waits, kind: str, on_overdue: Chore, patience: int = PATIENCE
    ) -> None:
        self.kind = kind
        self.cause = ""  # What it waits for, in words for an operator. Empty while it does not.
        self.is_overdue = False
        self._waits = waits
        self._on_overdue = on_overdue
        self._patience = patience
        self._since = 0

    def age(self) -> int:
        """The microseconds since it began or last advanced, or 0."""
        return self._waits.clock.steady - self._since if self.cause else 0

    def begin(self, cause: str) -> None:
        """If it waits already, only the cause changes."""
        if not self.cause:
            self._since = self._waits.clock.steady
            self._waits.add(self)
        self.cause = cause

    def advance(self) -> None:
        """Part of what it waits for has come, so its age starts again."""
        self._since = self._waits.clock.steady
        self._recover()

    def end(self) -> None:
        if self.cause:
            self.cause = ""
            self._waits.remove(self)
            self._recover()

    def _recover(self) -> None:
        if self.is_overdue:
            self.is_overdue = False
            self._on_overdue()

    def look(self) -> None:
        if self.cause and self.age() >= self._patience:
            self.is_overdue = True
            self._on_overdue()
