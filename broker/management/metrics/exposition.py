"""Samples as Prometheus' text."""

from collections.abc import Iterable
from typing import Any, cast

from prometheus_client.exposition import generate_latest
from prometheus_client.metrics_core import Metric

Labels = dict[str, str]
Samples = Iterable[tuple[Labels, float]]

# RabbitMQ's names for the types of queue. Direct replies count as coming from a volatile one.
QUEUE_TYPES = {kind: f"rabbit_{kind}_queue" for kind in ("classic", "quorum", "stream", "volatile")}


def _label(name: str) -> str:
    """Two names that differ only in bytes that are not UTF-8 must not become one series."""
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()


class Collected(list[Metric]):
    """All that the library asks of a registry."""

    def collect(self) -> Iterable[Metric]:
        return self

    def add(self, name: str, text: str, samples: Samples) -> "Collected":
        kind = "counter" if name.endswith("_total") else "gauge"
        metric = Metric(name.removesuffix("_total"), text, kind)
        for labels, value in samples:
            metric.add_sample(name, {key: _label(each) for key, each in labels.items()}, value)
        self.append(metric)
        return self

    def text(self) -> bytes:
        return generate_latest(cast(Any, self))
