"""Confirms for one publisher. They go out in order, each once its batch is durable."""

from collections.abc import Callable
from typing import final

from mypy_extensions import i64, mypyc_attr

from leveret.broker.core.counters import Traffic
from leveret.broker.core.turns import Chore
from leveret.broker.routing.router import AWAITS_SYNC, NACKED
from leveret.storage.store import Store

# Gets the last number that is answered, whether it is accepted, and how many that answers.
Answered = Callable[[int, bool, int], None]


@final
@mypyc_attr(acyclic=True)
class _Verdict:
    """For all publishes since the verdict before, up to `tag`."""

    def __init__(self, tag: int, batch: int, accepted: bool) -> None:
        self.tag: i64 = tag
        self.batch = batch
        self.accepted = accepted


@final
class Confirms:
    """`later` does a chore later in this turn, when more confirms may have added up."""

    def __init__(
        self,
        store: Store,
        traffic: Traffic,
        totals: Traffic,
        later: Callable[[Chore], None],
        on_answered: Answered,
    ) -> None:
        self.published: i64 = 0
        self.answered: i64 = 0
        self._store = store
        self._traffic = traffic
        self._totals = totals
        self._later = later
        self._on_answered = on_answered
        self._verdicts: list[_Verdict] = []

    def add(self, outcome: int) -> None:
        """`outcome` has the router's flags."""
        batch = self._store.latest_batch() if outcome & AWAITS_SYNC else 0
        accepted = not outcome & NACKED
        self.published += 1
        self._traffic.publish_confirm += 1
        self._totals.publish_confirm += 1
        last = self._verdicts[-1] if self._verdicts else None
        if last is not None and last.batch >= batch and last.accepted and accepted:
            last.tag = self.published
            return
        self._verdicts.append(_Verdict(self.published, batch, accepted))
        if batch > self._store.durable:
            self._store.after_batch(batch, self._send)
        elif last is None:
            self._later(self._send)

    def _send(self) -> None:
        while self._verdicts and self._verdicts[0].batch <= self._store.durable:
            verdict = self._verdicts.pop(0)
            count = verdict.tag - self.answered
            self._traffic.confirm += count
            self._totals.confirm += count
            self.answered = verdict.tag
            self._on_answered(verdict.tag, verdict.accepted, count)

    def is_ready(self) -> bool:
        """Whether another answer follows at once."""
        return bool(self._verdicts) and self._verdicts[0].batch <= self._store.durable

    def close(self) -> None:
        """Send what is ready. Nothing may follow once the channel has closed."""
        self._send()
        self._verdicts = []
