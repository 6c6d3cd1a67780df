"""What the back ends have answered lately, so that a crowd of clients makes few calls."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

from leveret.broker.access.server import Tasks
from leveret.broker.core.clock import SECOND, Clock

T = TypeVar("T")

# A question that has been asked this often within a second keeps its answer until that second ends.
CALLS_PER_SECOND = 10
_MOST_ANSWERS = 100_000

log = logging.getLogger("leveret.connection")


class Answer(NamedTuple, Generic[T]):
    value: T
    until: int
    calls: int  # In the second that `second_ends`.
    second_ends: int


class Answers(Generic[T]):
    """`lifetime` says how long a value may be cached. `on_bug` stands in for a call that raises."""

    def __init__(self, clock: Clock, tasks: Tasks, lifetime: Callable[[T], int], on_bug: T) -> None:
        self._clock = clock
        self._tasks = tasks
        self._lifetime = lifetime
        self._on_bug = on_bug
        self._known: OrderedDict[Hashable, Answer[T]] = OrderedDict()  # The oldest first.
        self._under_way: dict[Hashable, asyncio.Task[Answer[T]]] = {}

    def known(self, key: Hashable) -> Answer[T] | None:
        answer = self._known.get(key)
        return answer if answer is not None and self._clock.steady < answer.until else None

    def clear(self) -> None:
        self._known.clear()

    async def get(self, key: Hashable, call: Callable[[], Awaitable[T]], caches: bool) -> Answer[T]:
        """All who ask the same while a call is under way share that call."""
        if answer := self.known(key):
            return answer
        if key not in self._under_way:
            self._under_way[key] = self._tasks.spawn(self._call(key, call, caches))
        return await asyncio.shield(self._under_way[key])

    async def _call(
        self, key: Hashable, call: Callable[[], Awaitable[T]], caches: bool
    ) -> Answer[T]:
        try:
            value = await call()
        except Exception:
            log.exception("a login back end hit a bug in Leveret")
            value = self._on_bug
        finally:
            del self._under_way[key]
        now, known = self._clock.steady, self._known
        last = known.pop(key, None)
        calls, second_ends = 1, now + SECOND
        if last is not None and now < last.second_ends:
            calls, second_ends = last.calls + 1, last.second_ends
        until = now + (self._lifetime(value) if caches else 0)
        if calls >= CALLS_PER_SECOND:
            until = max(until, second_ends)
        answer = known[key] = Answer(value, until, calls, second_ends)
        while len(known) > _MOST_ANSWERS or next(iter(known.values())).until + SECOND < now:
            known.popitem(last=False)
        return answer
