"""The leader's lease. The event loop asks for each renewal, so it lapses if the loop is stuck."""

import asyncio
import threading
from collections.abc import Callable

from leveret.broker.cluster.database import LEASE_SECONDS, Database, Fault, Fence, Unavailable
from leveret.broker.cluster.work import work
from leveret.broker.state.alarms import Cause
from leveret.storage.worker import Worker

_RENEW_SECONDS = 0.2
# The leader gives up this long before the database would, for clocks that run at different rates.
_MARGIN_SECONDS = 0.3


class Lease:
    """`asked_at` is the time on `clock` just before the lease was asked for."""

    def __init__(
        self,
        database: Database,
        worker: Worker,
        clock: Callable[[], float],
        fence: Fence,
        asked_at: float,
    ) -> None:
        self.fence = fence
        self.resignation: asyncio.Future[None] | None = None
        self._database = database
        self._worker = worker
        self._clock = clock
        self._asked_at = asked_at
        self._failure: Cause | None = None  # Of the latest renewal.

    def is_held(self) -> bool:
        is_fresh = self._clock() - self._asked_at < LEASE_SECONDS - _MARGIN_SECONDS
        return is_fresh and self.resignation is None

    def lapse(self) -> Cause | None:
        """Why the lease has run out, if it has."""
        if self.is_held() or self.resignation is not None:
            return None
        return self._failure or Fault.SLOW.cause("the lease was not renewed in time")

    def _renew(self) -> None:
        asked_at = self._clock()
        try:
            self._database.renew(self.fence)
        except Unavailable as error:
            self._failure = error.cause
        else:
            self._asked_at, self._failure = asked_at, None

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

    def resign(self, heir: str) -> None:
        """The lease is not held from now on, whenever the database hears of that."""
        if self.resignation is None:
            self.resignation = work(self._worker, self._database.resign, self.fence, heir)

    def close(self) -> None:
        self._database.abort()
        self._worker.stop()
