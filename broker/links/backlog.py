"""How many messages wait at a link's source. Another broker is asked only when somebody looks."""

import asyncio

from leveret.broker.links.ends import End
from leveret.broker.links.runner import Runner


class Backlog:
    def __init__(self, runner: Runner) -> None:
        self.count: int | None = None  # None until the latest look has its answer.
        self._runner = runner
        self._looking: asyncio.Task[None] | None = None

    def look(self, source: End | None) -> asyncio.Task[None]:
        """Those who look at the same time share one question."""
        if self._looking is None or self._looking.done():
            self.count = None
            self._looking = self._runner.spawn(self._ask(source), lambda: None)
        return self._looking

    async def _ask(self, source: End | None) -> None:
        if source is not None and source.failure is None:
            self.count = await source.backlog()
