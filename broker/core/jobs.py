"""Work that is done in the background: woken any number of times, and sliced into turns."""

from collections.abc import Iterator
from typing import Final, final

from leveret.broker.core.turns import Chore, Turns

# What a step counts for unless it counts for itself. The turn also reads the clock every few
# steps, so a slow step ends it in time without a figure of its own.
_STEP_UNITS: Final = 100


@final
class Job:
    """Calls `work` once, however often it is woken before that. The first waking sets the time.

    Waking it while it works makes it run again. Long work asks `yields` between its steps. A job
    that `writes` to the log also gives way while the log is backlogged.
    """

    def __init__(self, turns: Turns, work: Chore, writes: bool = False) -> None:
        self.is_due = False
        self._is_running = False
        self._turns = turns
        self._work = work
        self._writes = writes

    def is_active(self) -> bool:
        """Whether it is due or at work."""
        return self.is_due or self._is_running

    def wake(self) -> None:
        """Run at the end of this step, and so never inside a queue's own work."""
        if not self.is_due:
            self.is_due = True
            self._turns.defer(self._run)

    def wake_at_end(self) -> None:
        """Run at the end of this turn, and so still in its batch."""
        if not self.is_due:
            self.is_due = True
            self._turns.at_end(self._run)

    def wake_soon(self) -> None:
        """Run in a later turn, after the sockets have been served."""
        if not self.is_due:
            self.is_due = True
            if self._writes:
                self._turns.when_room(self._run)
            else:
                self._turns.soon(self._run)

    def wake_after(self, seconds: float) -> None:
        if not self.is_due:
            self.is_due = True
            self._turns.call_later(seconds, self._turns.soon, self._run)

    def yields(self, units: int = _STEP_UNITS) -> bool:
        """Whether the work must stop before its next step. If so, the job runs again later."""
        turns = self._turns
        if turns.is_busy() if self._writes else turns.is_spent():
            self.wake_soon()
            return True
        turns.spent += units
        return False

    def _run(self) -> None:
        self.is_due = False
        self._is_running = True
        self._work()
        self._is_running = False


@final
class Steps:
    """A job that runs an iterator to its end. Each item is one step, and may write to the log."""

    def __init__(self, turns: Turns, steps: Iterator[object], done: Chore | None = None) -> None:
        self._job = Job(turns, self.run, True)
        self._steps = steps
        self._done = done

    def run(self) -> None:
        """Do as much as this turn allows, and the rest in later ones."""
        for _ in self._steps:
            if self._job.yields():
                return
        if self._done is not None:
            self._done()
