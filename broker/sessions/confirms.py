"""Publisher confirms for one channel. They go out in order, each once its batch is durable."""

from typing import final

from mypy_extensions import mypyc_attr

from leveret.broker.core.counters import Traffic
from leveret.broker.sessions.output import Output
from leveret.storage.store import Store


@final
@mypyc_attr(acyclic=True)
class _Verdict:
    """For all publishes since the verdict before, up to `tag`."""

    def __init__(self, tag: int, batch: int, accepted: bool) -> None:
        self.tag = tag
        self.batch = batch
        self.accepted = accepted


@final
class Confirms:
    def __init__(
        self, channel: int, output: Output, store: Store, traffic: Traffic, totals: Traffic
    ) -> None:
        self.published = 0
        self.answered = 0
        self._channel = channel
        self._output = output
        self._store = store
        self._traffic = traffic
        self._totals = totals
        self._verdicts: list[_Verdict] = []

    def add(self, batch: int, accepted: bool) -> None:
        """`batch` is 0 for a publish that waits for no sync."""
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
            self._output.write_later(self._send)

    def _send(self) -> None:
        sent = 0
        for verdict in self._verdicts:
            if verdict.batch > self._store.durable:
                break
            count = verdict.tag - self.answered
            self._output.writer.confirm(self._channel, verdict.tag, verdict.accepted, count > 1)
            self._traffic.confirm += count
            self._totals.confirm += count
            self.answered = verdict.tag
            sent += 1
        if sent:
            del self._verdicts[:sent]
            self._output.flush()

    def close(self) -> None:
        """Send what is ready. Nothing may follow once the channel has closed."""
        self._send()
        self._verdicts = []
