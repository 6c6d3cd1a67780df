"""How long consumers have left deliveries unanswered.

A delivery carries no time, since that would cost every message something. Each sample notes each
consumer's oldest delivery instead, and its age counts from the first sample that found it.
"""

from typing import NamedTuple

from leveret.broker.core.pacing import Pace
from leveret.broker.queues.queue import Queue
from leveret.broker.sessions.deliveries import Subscription, subscription_of
from leveret.broker.sessions.sessions import Sessions

_MOST_PER_CHANNEL = 256  # Each `basic.get` counts as a consumer, and a channel may hold millions.


class Hold(NamedTuple):
    subscription: Subscription
    tag: int
    since: int

    def lasts(self) -> bool:
        return self.subscription.deliveries.unacked.get(self.tag) is not None


class Holds:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._clock = sessions.node.clock
        self._by_consumer: dict[Subscription, Hold] = {}
        self._by_queue: dict[Queue, list[Hold]] = {}  # The oldest first.

    def age(self, hold: Hold) -> int:
        """In microseconds. The delivery may be up to one sample older."""
        return self._clock.steady - hold.since

    def of_consumer(self, subscription: Subscription) -> Hold | None:
        hold = self._by_consumer.get(subscription)
        return hold if hold and hold.lasts() else None

    def oldest_of(self, queue: Queue) -> Hold | None:
        holds = self._by_queue.get(queue)
        return next(filter(Hold.lasts, holds), None) if holds else None

    async def sample(self, pace: Pace) -> None:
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
                    hold = Hold(subscription, entry.tag, self._clock.steady)
                found[subscription] = hold
        by_queue: dict[Queue, list[Hold]] = {}
        async for hold in pace.over(await pace.sorted([*found.values()], lambda hold: hold.since)):
            by_queue.setdefault(hold.subscription.queue, []).append(hold)
        self._by_consumer, self._by_queue = found, by_queue
