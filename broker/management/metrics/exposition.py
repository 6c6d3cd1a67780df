"""Samples as Prometheus' text. Its own library is too slow for thousands of queues."""

import functools
from collections.abc import Iterable, Sequence

Labels = dict[str, str]
Samples = Iterable[tuple[Labels, float]]

# RabbitMQ's names for the types of queue. Direct replies count as coming from a volatile one.
QUEUE_TYPES = {kind: f"rabbit_{kind}_queue" for kind in ("classic", "quorum", "stream", "volatile")}


def _escaped(value: str) -> str:
    if not value.isascii():
        # Two names that differ only in bytes that are not UTF-8 must not become one series.
        value = value.encode(errors="backslashreplace").decode()
    return value.replace("\\", "\\\\").replace("\n", "\\n").replace('"', '\\"')


def label(name: str, value: str) -> str:
    return f'{name}="{_escaped(value)}"'


def label_each(name: str, values: list[str]) -> list[str]:
    if _escaped(joined := "".join(values)) != joined:
        values = [*map(_escaped, values)]
    return [f'{name}="{value}"' for value in values]


def heading(name: str, text: str, kind: str = "") -> str:
    kind = kind or ("counter" if name.endswith("_total") else "gauge")
    return f"# HELP {name} {text}\n# TYPE {name} {kind}\n"


def lines(name: str, labels: list[str], values: Sequence[float | None], more: str = "") -> str:
    """Each value has its labels as text, and all have `more`. None makes no line.

    The plus sign makes a number of a truth value.
    """
    start, first = f"{name}{{", values[0] if values else None
    if values.count(first) < len(values):
        pairs = zip(labels, values, strict=True)
        return "".join([f"{start}{text}{more}}} {+n}\n" for text, n in pairs if n is not None])
    if first is None:
        return ""
    end = f"{more}}} {+first}\n"
    return start + (end + start).join(labels) + end


def labelled_lines(name: str, samples: Samples) -> str:
    return "".join([f"{name}{_in_braces(*labels.items())} {+value}\n" for labels, value in samples])


@functools.lru_cache(maxsize=1024)
def _in_braces(*labels: tuple[str, str]) -> str:
    return "{" + ",".join(label(*each) for each in labels) + "}" if labels else ""


class Collected(list[str]):
    def add(self, name: str, text: str, samples: Samples) -> "Collected":
        self.append(heading(name, text) + labelled_lines(name, samples))
        return self

    def text(self) -> bytes:
        return "".join(self).encode()
