"""How long consumers have left deliveries unanswered.

A delivery carries no time, since that would cost every message something. Each sample notes each
consumer's oldest delivery instead, and its age counts from the first sample that found it.

A long job looks like a hung one, so a hold is overdue only once it has lasted a minute, and twice
as long as any job that its queue's consumers have finished in the last hour.
"""

from typing import NamedTuple

from leveret.broker.core.clock import SECOND
from leveret.broker.core.pacing import Pace
from leveret.broker.queues.queue import Queue
from leveret.broker.sessions.deliveries import Subscription, subscription_of
from leveret.broker.sessions.sessions import Sessions

_MOST_PER_CHANNEL = 256  # Each `basic.get` counts as a consumer, and a channel may hold millions.
_LEAST_OVERDUE = 60 * SECOND
_JOB_MEMORY = 3600 * SECOND


class Hold(NamedTuple):
    subscription: Subscription
    tag: int
    since: int

    def lasts(self) -> bool:
        return self.subscription.deliveries.unacked.get(self.tag) is not None


class _Job(NamedTuple):
    length: int
    ended_at: int


class Holds:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._clock = sessions.node.clock
        self._by_consumer: dict[Subscription, Hold] = {}
        self._by_queue: dict[Queue, list[Hold]] = {}  # The oldest first.
        self._long_jobs: dict[int, list[_Job]] = {}  # By their queue's `owner`, the longest first.

    def _now(self) -> int:
        """Steady time, and however far a test has moved the clock."""
        return self._clock.steady + self._clock.now - self._clock.real

    def age(self, hold: Hold) -> int:
        """In microseconds. The delivery may be up to one sample older."""
        return self._now() - hold.since

    def is_overdue(self, hold: Hold) -> bool:
        jobs = self._long_jobs.get(hold.subscription.queue.owner)
        return self.age(hold) >= (2 * jobs[0].length if jobs else _LEAST_OVERDUE)

    def of_consumer(self, subscription: Subscription) -> Hold | None:
        hold = self._by_consumer.get(subscription)
        return hold if hold and hold.lasts() else None

    def oldest_of(self, queue: Queue) -> Hold | None:
        holds = self._by_queue.get(queue)
        return next(filter(Hold.lasts, holds), None) if holds else None

    async def sample(self, pace: Pace) -> None:
        await self._note_long_jobs(pace)
        found: dict[Subscription, Hold] = {}
        channels = [
            channel
            async for sessions in pace.chunks(list(self._sessions.all))
            for session in sessions
            for channel in session.channels.values()
            if channel.deliveries.unacked.count
        ]
        async for channel in pace.over(channels):
            for entry in channel.deliveries.unacked.oldest_of_each(_MOST_PER_CHANNEL):
                subscription = subscription_of(entry)
                hold = self._by_consumer.get(subscription)
                if hold is None or hold.tag != entry.tag:
                    hold = Hold(subscription, entry.tag, self._now())
                found[subscription] = hold
        by_queue: dict[Queue, list[Hold]] = {}
        async for hold in pace.over(await pace.sorted([*found.values()], lambda hold: hold.since)):
            by_queue.setdefault(hold.subscription.queue, []).append(hold)
        self._by_consumer, self._by_queue = found, by_queue

    async def _note_long_jobs(self, pace: Pace) -> None:
        now = self._now()
        async for chunk in pace.chunks(list(self._by_consumer.values())):
            for hold in chunk:
                consumer, length = hold.subscription, now - hold.since
                # A consumer that has gone has finished nothing.
                if 2 * length > _LEAST_OVERDUE and not hold.lasts() and _is_subscribed(consumer):
                    key = consumer.queue.owner
                    longer = [job for job in self._long_jobs.get(key, ()) if job.length > length]
                    self._long_jobs[key] = [*longer, _Job(length, now)]
        self._long_jobs = {
            key: recent
            for key, jobs in self._long_jobs.items()
            if (recent := [job for job in jobs if now - job.ended_at < _JOB_MEMORY])
        }


def _is_subscribed(consumer: Subscription) -> bool:
    return consumer.deliveries.subscriptions.get(consumer.tag) is consumer
