"""Copies the retained messages that match new subscriptions into their client's queues.

It keeps only a little ahead of the client, so a filter that matches millions costs no memory, and
leaves the queue room for live messages.
"""

import logging
from typing import Final, final

from leveret.broker.core.jobs import Job
from leveret.broker.core.message import Message
from leveret.broker.mqtt.filters import is_bound, options_of
from leveret.broker.mqtt.messages import copy_for
from leveret.broker.queues.queue import Queue
from leveret.broker.routing.exchange import Exchange
from leveret.broker.routing.resources import Binding
from leveret.broker.routing.router import RETAINED, Route
from leveret.broker.state.retained import Search, key_of_row
from leveret.broker.state.vhost import VirtualHost
from leveret.protocol.strings import to_bytes
from leveret.storage.errors import StorageError

_AHEAD: Final = 64
_AHEAD_BYTES: Final = 256 << 10

log: Final = logging.getLogger("leveret.queues")


def _queue_of(binding: Binding) -> Queue:
    assert isinstance(binding.destination, Queue)
    return binding.destination


def _has_room(queue: Queue, size: int) -> bool:
    """An empty queue has, or a limit of 0 would stop the feed for ever."""
    depth = queue.depth
    is_little = depth.count < _AHEAD and depth.size < _AHEAD_BYTES
    return not depth.count or (is_little and not queue.is_full_for(1, size))


@final
class Feed:
    """One subscription after the other."""

    def __init__(self, vhost: VirtualHost) -> None:
        self._vhost = vhost
        self._searches: dict[Binding, Search] = {}
        self._job = Job(vhost.context.turns, self._work, True)
        self._wake = self._job.wake_soon
        self._is_reading = False

    def add(self, binding: Binding, newest: int) -> None:
        """What is retained after the position `newest` reaches the client by the binding itself."""
        self._searches[binding] = Search(to_bytes(binding.key), newest=newest)
        self._job.wake()

    def remove(self, binding: Binding) -> None:
        self._searches.pop(binding, None)

    def _work(self) -> None:
        while self._searches and not self._is_reading and not self._job.yields(0):
            binding = next(iter(self._searches))
            search, queue = self._searches[binding], _queue_of(binding)
            if search.start is None or not is_bound(binding):
                del self._searches[binding]
            elif not _has_room(queue, 0):
                queue.on_room().add(self._wake)
                return
            elif rows := self._vhost.retained.find(search, max(_AHEAD - queue.depth.count, 1)):
                self._read(binding, search, rows)

    def _read(self, binding: Binding, search: Search, rows: list[bytes]) -> None:
        def done(result: list[tuple[bytes, Message]] | StorageError) -> None:
            self._is_reading = False
            if isinstance(result, StorageError):
                log.error("a retained message is not sent: %s", result)
                search.go_past(key_of_row(rows[0]))
            elif not self._send(binding, search, result):
                _queue_of(binding).on_room().add(self._wake)
                return
            self._job.wake()

        self._is_reading = True
        self._vhost.retained.read(rows, done)

    def _send(self, binding: Binding, search: Search, found: list[tuple[bytes, Message]]) -> bool:
        """Returns whether the queue had room for all."""
        vhost, queue, options = self._vhost, _queue_of(binding), options_of(binding)
        assert isinstance(binding.source, Exchange)
        route = Route(binding.source, RETAINED)
        route.sinks.append(queue)
        is_wanted = self._searches.get(binding) is search and is_bound(binding)
        for row, message in found if is_wanted else []:
            if not _has_room(queue, len(message.body)):
                search.start = key_of_row(row)
                return False
            # If it has been replaced meanwhile, the client has had the newer one.
            if vhost.retained.is_current(row):
                vhost.router.send(copy_for(message, options, vhost.context.clock.now), route)
            search.go_past(key_of_row(row))
        return True
