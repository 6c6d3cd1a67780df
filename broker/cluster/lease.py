"""The leader's lease. The event loop asks for each renewal, so it lapses if the loop is stuck."""

import asyncio
import contextlib
import threading
from collections.abc import Callable

from leveret.broker.cluster.database import LEASE_SECONDS, Database, Fence, Unavailable
from leveret.broker.cluster.work import work
from leveret.storage.worker import Worker

_RENEW_SECONDS = 0.2
# The leader gives up this long before the database would, for clocks that run at different rates.
_MARGIN_SECONDS = 0.3


class Lease:
    """`asked_at` is the time on `clock` just before it was asked for."""

    def __init__(
        self,
        database: Database,
        worker: Worker,
        clock: Callable[[], float],
        fence: Fence,
        asked_at: float,
    ) -> None:
        self.fence = fence
        self._database = database
        self._worker = worker
        self._clock = clock
        self._asked_at = asked_at

    def is_held(self) -> bool:
        return self._clock() - self._asked_at < LEASE_SECONDS - _MARGIN_SECONDS

    def _renew(self) -> None:
        asked_at = self._clock()
        with contextlib.suppress(Unavailable):
            self._database.renew(self.fence)
            self._asked_at = asked_at

    async def keep(self) -> None:
        """Ends only with `Deposed`."""
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            await work(self._worker, self._renew)

    def keep_through_this_step(self) -> None:
        """For a start, which holds the loop for as long as the definitions take."""
        over = threading.Event()
        asyncio.get_running_loop().call_soon(over.set)

        def keep() -> None:
            while not over.wait(_RENEW_SECONDS):
                self._renew()

        self._worker.submit(keep, lambda _: None)
