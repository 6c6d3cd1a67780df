"""One status for each queue, from the age of what waits in it and of what its consumers hold.

The lists, a queue's page, the overview, the metrics and the log all read it here.
"""

import logging
from typing import NamedTuple

from leveret.broker.core.clock import SECOND
from leveret.broker.core.pacing import Pace
from leveret.broker.core.waits import PATIENCE
from leveret.broker.management.heads import Head, Heads
from leveret.broker.management.holds import Hold, Holds
from leveret.broker.management.rates import Rates
from leveret.broker.queues.queue import Queue
from leveret.storage.records import NEVER

LONG_WAIT = 10 * SECOND
# A kept dead letter is first seen up to one sample late. The next sample must find it old, even if
# that comes a little early, so that it is known within `LONG_WAIT` too.
_LONG_KEPT = PATIENCE - SECOND // 2
_MANY_REDELIVERIES = 10  # Between two samples.
_LINES_PER_SAMPLE = 10
_SILENCE = 600 * SECOND  # Between two lines about one queue.

log = logging.getLogger("leveret.queues")


class Status(NamedTuple):
    name: str
    cause: str = ""  # Why it is stuck, if it is.


IDLE = Status("idle")
FLOWING = Status("flowing")
RECEIVING = Status("receiving")
WAITING = Status("waiting")
WORKING = Status("working")
BEHIND = Status("behind")
EXPIRING = Status("expiring")
RETRYING = Status("retrying")
PAUSED = Status("paused")
LONG_PAUSED = Status("paused", "messages wait, and it is paused")
NO_CONSUMERS = Status("no_consumers", "messages wait, and it has no consumer")
BLOCKED = Status("blocked", "messages wait, and its consumers take none")
UNACKNOWLEDGED = Status("unacknowledged", "a consumer holds a message and does not answer")
REDELIVERING = Status("redelivering", "messages come back again and again, and none is done")
DEAD_LETTERS_KEPT = Status("dead_letters_kept", "no queue takes its dead letters")


class Statuses:
    """Queues are known by their `owner`, so that nothing here keeps a deleted one alive."""

    def __init__(self, rates: Rates, heads: Heads) -> None:
        self.holds = Holds(rates.connections)
        self._rates = rates
        self._heads = heads
        self._node = rates.connections.node
        self._keeping_since: dict[int, int] = {}
        self._logged_at: dict[int, int] = {}
        self._settled: set[int] = set()  # Those whose status stays until they are used again.

    def of(self, queue: Queue) -> Status:
        return self.given(queue, self._heads.of(queue), self.holds.oldest_of(queue))

    def given(self, queue: Queue, head: Head | None, hold: Hold | None) -> Status:
        """For a caller that has the queue's head and its oldest hold already."""
        if hold and self.holds.is_overdue(hold):
            return UNACKNOWLEDGED
        if self._keeping_since and self._has_long_kept(queue):
            return DEAD_LETTERS_KEPT
        # A stream's messages wait for nobody.
        is_waiting = queue.depth.count > 0 and not queue.is_replayable()
        is_late = is_waiting and head and queue.context.clock.now - head.stored_at >= LONG_WAIT
        if (schedule := queue.schedule) is not None and schedule.paused_at:
            return LONG_PAUSED if is_late else PAUSED
        published, delivered, redelivered, acked = self._rates.lately(queue)
        if redelivered == delivered >= _MANY_REDELIVERIES and not acked and queue.total():
            return REDELIVERING
        if is_late and not (delivered or acked):
            return WORKING if hold and not queue.front().damage else _standing_still(queue)
        if schedule is not None and schedule.waiting_count() and not acked:
            return RETRYING
        if delivered or acked:
            return BEHIND if is_late else FLOWING
        if hold:
            return WORKING
        if published:
            return RECEIVING
        if queue.unacked and not queue.active:
            return BLOCKED  # A link holds these, or they would have a hold.
        return WAITING if is_waiting or queue.unacked else IDLE

    def _has_long_kept(self, queue: Queue) -> bool:
        since = self._keeping_since.get(queue.owner, NEVER)
        return self._node.clock.steady - since >= _LONG_KEPT and queue.removals.kept_count() > 0

    async def sample(self) -> None:
        pace, now = Pace(self._node.turns), self._node.clock.steady
        await self.holds.sample(pace)
        queues = [
            queue
            async for vhost in pace.over(list(self._node.vhosts.values()))
            async for chunk in pace.chunks(list(vhost.queues.values()))
            for queue in chunk
            if queue.total()
        ]
        keeping_since, settled, news = {}, set(), []
        self._logged_at = {key: at for key, at in self._logged_at.items() if now - at < _SILENCE}
        async for chunk in pace.chunks(queues, 64):
            for queue in chunk:
                key = queue.owner
                if queue.removals.kept_count():
                    keeping_since[key] = self._keeping_since.get(key, now)
                if key in self._settled and not queue.active:
                    settled.add(key)
                elif key not in self._logged_at and not queue.deleted:
                    status = self.of(queue)
                    if status.cause:
                        self._logged_at[key] = now
                        news.append((queue, status))
                    if status.cause or status is EXPIRING:
                        settled.add(key)
        self._keeping_since, self._settled = keeping_since, settled
        _report(news)


def _standing_still(queue: Queue) -> Status:
    if queue.front().damage:
        return BLOCKED
    schedule = queue.schedule
    if schedule is not None and queue.consumers.room() > 0:
        if not schedule.is_open():
            return BEHIND  # Its rate is too slow to show between two samples.
        if schedule.waiting_count() and not schedule.has_turn():
            return RETRYING
    if queue.consumers.all:
        return BLOCKED
    # Many applications delay messages in a queue that nobody reads.
    is_a_delay = queue.rules.dead_letters and queue.front().stretches[0].due != NEVER
    return EXPIRING if is_a_delay else NO_CONSUMERS


def _report(news: list[tuple[Queue, Status]]) -> None:
    """These are no warnings, since the broker is not at fault and a job may just be long."""
    for queue, status in news[:_LINES_PER_SAMPLE]:
        log.info("queue %r in vhost %r is stuck: %s", queue.name, queue.vhost, status.cause)
    if len(news) > _LINES_PER_SAMPLE:
        log.info("%d more queues are stuck", len(news) - _LINES_PER_SAMPLE)
