"""Republishes the messages that die in one virtual host's queues.

They line up here and go out from `flush`, so that no queue is entered while it is busy and chains
of any length take no stack. The original is settled in the same turn as its dead letter is
stored, which puts both in one batch.
"""

import logging
from collections import deque
from functools import partial
from typing import Final, final

from leveret.broker.core.commons import Commons
from leveret.broker.core.message import Message
from leveret.broker.lanes.entry import Entry
from leveret.broker.queues.deaths import history, is_cycle, record_death
from leveret.broker.queues.rules import Rules
from leveret.broker.routing.router import DEAD_LETTER, Route, Router
from leveret.protocol.properties import get_headers
from leveret.protocol.strings import address_key, make_address
from leveret.protocol.tables import Table
from leveret.storage.errors import StorageError
from leveret.storage.records import Record

_STEP_COUNT: Final = 1024
_STEP_BYTES: Final = 2 << 20

log: Final = logging.getLogger("leveret.queues")


class Origin:
    """The queue that a message died in."""

    def __init__(self, name: str) -> None:
        self.name = name

    def settle(self, entry: Entry, consumed: bool) -> None:
        raise NotImplementedError

    def keep(self, message: Message) -> None:
        """Hold on to a dead letter that no queue would take."""
        raise NotImplementedError


@final
class Death:
    def __init__(self, entry: Entry, reason: str, origin: Origin, rules: Rules) -> None:
        self.entry = entry
        self.reason = reason
        self.origin = origin
        self.rules = rules


@final
class DeadLetters:
    def __init__(self, commons: Commons, router: Router) -> None:
        self.pending: list[Death] = []
        self._later: deque[Death] = deque()
        self._stepping = False
        self._gave_up = False  # On one that could not be read.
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
        self._defer([death])

    def _defer(self, deaths: list[Death]) -> None:
        self._later.extend(deaths)
        if not self._stepping:
            self._stepping = True
            self._commons.clock.soon(self._step)

    def is_behind(self) -> bool:
        """Whether a restart now would bring back a message that has died."""
        return bool(self.pending) or bool(self._later) or self._gave_up

    def flush(self) -> None:
        """A dead letter can push others out of their queues. Too long a cascade goes on later."""
        most = 2 * len(self.pending) + _STEP_COUNT
        done = 0
        while done < min(len(self.pending), most):
            self._republish(self.pending[done])
            done += 1
        if done < len(self.pending):
            self._defer(self.pending[done:])
        self.pending = []

    def flush_all_loaded(self) -> None:
        """For a commit, whose rejections must all lie in its batch."""
        self.pending += [death for death in self._later if death.entry.message is not None]
        self._later = deque([death for death in self._later if death.entry.message is None])
        self.flush()

    def _step(self) -> None:
        store = self._commons.store
        if store.is_backlogged():
            self._commons.when_room(self._step)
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
        else:
            self._stepping = False

    def _read(self, hollow: list[Entry], result: list[Record] | StorageError) -> None:
        if isinstance(result, StorageError):
            queue = self._later.popleft().origin.name
            # It stays in the log unsettled, and is back in its queue after a restart.
            self._gave_up = True
            log.error("cannot dead-letter from queue '%s': %s", queue, result)
        else:
            for which in range(len(result)):
                hollow[which].take_back(result[which])
        self._commons.clock.soon(self._step)

    def _republish(self, death: Death) -> None:
        # First, so that a queue that deduplicates lets the message come round again.
        death.origin.settle(death.entry, False)
        now = self._commons.clock.now
        original = death.entry.loaded()
        header, deaths = record_death(original, death.origin.name, death.reason, now)
        message = original.resent(original.address, header, now)
        if not self._send(message, deaths, death.rules):
            death.origin.keep(message)

    def resend(self, kept: Message, rules: Rules) -> bool:
        """Try a kept dead letter again, under its queue's present rules."""
        message = kept.resent(kept.address, kept.header, self._commons.clock.now)
        return self._send(message, history(get_headers(kept.header)), rules)

    def _send(self, message: Message, deaths: list[Table], rules: Rules) -> bool:
        """Returns False if the rules ask that it be tried again."""
        name = rules.dead_letter_exchange
        exchange = None if name is None else self._router.exchanges.get(name)
        if exchange is None:
            return name is None or not rules.at_least_once
        key = rules.dead_letter_key
        address = make_address(exchange.name, address_key(message.address) if key is None else key)
        letter = message.resent(address, message.header, message.stored_at)
        if key is not None:
            letter.copies = None
        route = self._router.route(exchange, letter, False, DEAD_LETTER)
        if rules.at_least_once and not _is_open(route, letter):
            return False
        route.sinks = [sink for sink in route.sinks if not is_cycle(deaths, sink.name)]
        self._router.move(letter, route)
        return True


def _is_open(route: Route, message: Message) -> bool:
    return bool(route.sinks) and not any(sink.refuses(message) for sink in route.sinks)
