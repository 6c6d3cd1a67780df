"""Tells when consumers have answered what they were sent, and otherwise who is holding what."""

import time
from collections import Counter
from collections.abc import Iterator

from leveret.broker.controls.report import brief
from leveret.broker.controls.scope import Scope
from leveret.broker.lanes.entry import Entry
from leveret.broker.operations.audit import counted
from leveret.broker.sessions.channel import Channel
from leveret.broker.sessions.deliveries import Subscription, subscription_of
from leveret.broker.sessions.session import Session

_MOST_LINES = 20


def _channels(scope: Scope) -> list[tuple[Session, Channel]]:
    return [(each, one) for each in scope.sessions() for one in each.channels.values()]


def _is_behind(channel: Channel) -> bool:
    deliveries = channel.deliveries
    if channel.output.congested and deliveries.subscriptions:
        return True
    return deliveries.pushed > 0 and next(_awaited(channel), None) is not None


def _awaited(channel: Channel) -> Iterator[Entry]:
    """The channel's unanswered deliveries, oldest first.

    What `basic.get` took does not count: it is usually the test itself that holds that. Nor does a
    message whose queue has been deleted or reset, which may be left over from an earlier test.
    """
    tag = 0
    while entries := channel.deliveries.unacked.following(tag):
        tag = entries[-1].tag
        for entry in entries:
            subscription = subscription_of(entry)
            if not subscription.pulled and not subscription.queue.deleted:
                yield entry


class Answers:
    """Watches the consumers of one scope, from one deadline to the next.

    A consumer may publish after its acknowledgement, or acknowledge nothing. The broker cannot see
    such work, so it is given `quiet` seconds after the last delivery or answer.
    """

    def __init__(self, timeout: float, quiet: float) -> None:
        self._timeout = timeout
        self._quiet = quiet
        self._last_tags: dict[Channel, int] = {}
        self._behind = False
        self._active_at = time.monotonic()  # A delivery may have been made just before.
        self.expect()

    def expect(self) -> None:
        """The clock has moved, and the timeout begins again."""
        self._give_up_at = time.monotonic() + self._timeout

    def are_late(self) -> bool:
        """A quiet time that began before the timeout may still run out."""
        return self._active_at > self._give_up_at

    def are_in(self, scope: Scope) -> bool:
        channels = [channel for _, channel in _channels(scope)]
        last_tags = {each: each.deliveries.last_tag for each in channels}
        delivered = any(tag != self._last_tags.get(each, 0) for each, tag in last_tags.items())
        was_behind, self._behind = self._behind, any(map(_is_behind, channels))
        self._last_tags = last_tags
        if delivered or was_behind or self._behind:
            self._active_at = time.monotonic()
        return not self._behind and time.monotonic() - self._active_at >= self._quiet


def holders(scope: Scope) -> list[str]:
    """A line for each consumer that has not answered."""
    lines = []
    for session, channel in _channels(scope):
        if _is_behind(channel):
            where = f"channel {channel.number} of connection {session.label}"
            held = [f"{_holding(*each)}, on {where}" for each in _held(channel)]
            lines += held or [f"{where} is not reading its deliveries"]
    more = len(lines) - _MOST_LINES
    return lines[:_MOST_LINES] + ([f"and {more} more"] if more > 0 else [])


def _held(channel: Channel) -> list[tuple[Subscription, Entry, int]]:
    """Each consumer, its oldest delivery and their number. A cancelled one may hold some too."""
    oldest: dict[Subscription, Entry] = {}
    counts: Counter[Subscription] = Counter()
    for entry in _awaited(channel):
        oldest.setdefault(subscription_of(entry), entry)
        counts[subscription_of(entry)] += 1
    return [(each, entry, counts[each]) for each, entry in oldest.items()]


def _holding(subscription: Subscription, oldest: Entry, count: int) -> str:
    body = f"{oldest.size} bytes" if oldest.message is None else brief(oldest.message.body)
    return (
        f"consumer {subscription.tag!r} holds {counted(count, 'message')} "
        f"of queue {subscription.queue.name!r} (the oldest: {body})"
    )
