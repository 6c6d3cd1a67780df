"""Republishes the messages that die in one virtual host's queues.

They line up here and go out from `flush`, so that no queue is entered while it is busy and chains
of any length take no stack. The original is settled in the same turn as its dead letter is
stored, which puts both in one batch.
"""

import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Final, final

from leveret.broker.commons import Commons
from leveret.broker.message import from_record
from leveret.broker.queues.deaths import is_cycle, record_death
from leveret.broker.queues.entry import Entry
from leveret.broker.routing.router import Router
from leveret.protocol.strings import address_key, make_address
from leveret.storage.errors import StorageError
from leveret.storage.records import Record

_STEP_COUNT: Final = 1024
_STEP_BYTES: Final = 2 << 20

log: Final = logging.getLogger("leveret.queues")


@final
class Death:
    def __init__(
        self,
        entry: Entry,
        reason: str,
        queue: str,
        exchange: str,
        key: str | None,
        settle: Callable[[Entry], None],
    ) -> None:
        self.entry = entry
        self.reason = reason
        self.queue = queue
        self.exchange = exchange
        self.key = key
        self.settle = settle


@final
class DeadLetters:
    def __init__(self, commons: Commons, router: Router) -> None:
        self.pending: list[Death] = []
        self._later: deque[Death] = deque()
        self._commons = commons
        self._router = router

    def add(self, death: Death) -> None:
        """For the next `flush`, which comes by itself in the next turn at the latest."""
        if not self.pending:
            self._commons.clock.soon(self.flush)
        self.pending.append(death)

    def add_unhurried(self, death: Death) -> None:
        """For rejections, which come in any number and may have to be read back first."""
        if death.entry.message is not None and not self._later and len(self.pending) < _STEP_COUNT:
            self.add(death)
            return
        if not self._later:
            self._commons.clock.soon(self._step)
        self._later.append(death)

    def is_behind(self) -> bool:
        return bool(self.pending) or bool(self._later)

    def flush(self) -> None:
        done = 0
        while done < len(self.pending):
            self._republish(self.pending[done])
            done += 1
        self.pending = []

    def flush_all_loaded(self) -> None:
        """For a commit, whose rejections must all lie in its batch."""
        self.pending += [death for death in self._later if death.entry.message is not None]
        self._later = deque([death for death in self._later if death.entry.message is None])
        self.flush()

    def _step(self) -> None:
        store = self._commons.store
        if store.is_backlogged():
            store.when_durable(partial(self._commons.clock.soon, self._step))
            return
        while self._later and len(self.pending) < _STEP_COUNT:
            if self._later[0].entry.message is None:
                break
            self.pending.append(self._later.popleft())
        self.flush()
        if self._later and self._later[0].entry.message is None:
            ahead = [
                self._later[which].entry for which in range(min(len(self._later), _STEP_COUNT))
            ]
            hollow = [entry for entry in ahead if entry.message is None]
            store.read(
                [entry.position for entry in hollow], _STEP_BYTES, partial(self._read, hollow)
            )
        elif self._later:
            self._commons.clock.soon(self._step)

    def _read(self, hollow: list[Entry], result: list[Record] | StorageError) -> None:
        if isinstance(result, StorageError):
            # It stays in the log unsettled, and is back in its queue after a restart.
            log.error("cannot dead-letter from queue '%s': %s", self._later.popleft().queue, result)
        else:
            for which in range(len(result)):
                hollow[which].message = from_record(result[which])
        if self._later:
            self._commons.clock.soon(self._step)

    def _republish(self, death: Death) -> None:
        # First, so that a queue that deduplicates lets the message come round again.
        death.settle(death.entry)
        exchange = self._router.exchanges.get(death.exchange)
        if exchange is None:
            return
        now = self._commons.clock.now
        original = death.entry.loaded()
        header, deaths = record_death(original, death.queue, death.reason, now)
        key = address_key(original.address) if death.key is None else death.key
        message = original.resent(make_address(death.exchange, key), header, now)
        if death.key is not None:
            message.copies = None
        route = self._router.route(exchange, message, False)
        route.sinks = [sink for sink in route.sinks if not is_cycle(deaths, sink.name)]
        self._router.send(message, route)
