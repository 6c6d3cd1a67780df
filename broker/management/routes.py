"""Finds the endpoint for a method and a path."""

import functools
from collections.abc import Iterable
from operator import itemgetter
from urllib.parse import unquote

from leveret.broker.management.answers import HttpError, missing
from leveret.broker.management.calls import Endpoint

_LONGEST_REMEMBERED = 1024


@functools.lru_cache(maxsize=64)
def _decoded(segment: str) -> str:
    return unquote(segment, errors="surrogateescape")


class _Route:
    def __init__(self, segments: list[str]) -> None:
        self._words_in = itemgetter(*(at for at, each in enumerate(segments) if each[:1] != "{"))
        self._words = self._words_in(segments)
        self.names = [(at, each[1:-1]) for at, each in enumerate(segments) if each[:1] == "{"]
        self.endpoints: dict[str, Endpoint] = {}

    def fits(self, segments: list[str]) -> bool:
        return bool(self._words_in(segments) == self._words)

    def named_in(self, segments: list[str]) -> dict[str, str]:
        return {name: _decoded(segments[at]) for at, name in self.names}


def _group(segments: list[str]) -> tuple[object, ...]:
    """Every path begins with two fixed words, or has fewer."""
    return len(segments), *segments[:2]


class Routes:
    """A `{name}` in a path stands for one segment. The first endpoint that fits is taken."""

    def __init__(self, endpoints: Iterable[Endpoint]) -> None:
        # Whoever polls asks for the same few paths again and again.
        self._find_again = functools.lru_cache(maxsize=256)(self._find)
        self._groups: dict[tuple[object, ...], dict[str, _Route]] = {}
        for endpoint in endpoints:
            segments = endpoint.path[1:].split("/")
            assert "{" not in "".join(segments[:2]), endpoint.path
            group = self._groups.setdefault(_group(segments), {})
            route = group.setdefault(endpoint.path, _Route(segments))
            route.endpoints[endpoint.method] = endpoint

    def find(self, method: str, path: str) -> tuple[Endpoint, dict[str, str]]:
        """With what the path names. Raises HttpError."""
        find = self._find_again if len(path) <= _LONGEST_REMEMBERED else self._find
        endpoint, names = find(method, path)
        return endpoint, names.copy()

    def _find(self, method: str, path: str) -> tuple[Endpoint, dict[str, str]]:
        segments = path[1:].split("/")
        group = {} if "" in segments else self._groups.get(_group(segments), {})
        allowed: list[str] = []
        for route in group.values():
            if not route.fits(segments):
                continue
            if endpoint := route.endpoints.get("GET" if method == "HEAD" else method):
                return endpoint, route.named_in(segments)
            allowed += [*route.endpoints, *["HEAD"] * ("GET" in route.endpoints)]
        if allowed:
            raise HttpError(405, "bad_request", "Method Not Allowed", {"allow": ", ".join(allowed)})
        raise missing()
