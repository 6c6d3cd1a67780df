"""A client of the live trace."""

import json

from tests.support.api import Api


class Trace:
    """It has started by the time that this returns."""

    def __init__(self, api: Api, **query):
        self._response = api.request("GET", "trace/V", params=query, stream=True, timeout=30)
        assert self._response.status_code == 200, self._response.text
        self._lines = (json.loads(line) for line in self._response.iter_lines(None) if line)
        assert self.next()["event"] == "started"

    def next(self):
        return next(self._lines)

    def take(self, count):
        return [self.next() for _ in range(count)]

    def until(self, **fields):
        """The lines before the first that has these fields."""
        lines = []
        while not fields.items() <= (line := self.next()).items():
            lines.append(line)
        return lines

    def story(self, count):
        return story(self.take(count))

    def close(self):
        self._response.close()


def story(lines):
    """Each line as its message's number, its event, and its queue and reason if it has them."""
    fields = ("message", "event", "queue", "reason")
    return [" ".join(str(line[name]) for name in fields if name in line) for line in lines]
