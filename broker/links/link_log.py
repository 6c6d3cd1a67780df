"""A link's lines in the log: each new cause, each recovery, and no flood from one that flaps."""

from leveret.broker.core.clock import SECOND
from leveret.broker.core.context import Context
from leveret.broker.core.timers import Timer
from leveret.broker.links.runner import log

# A link that keeps failing and recovering logs one recovery in this time, and the failure after it.
_INTERVAL = 60 * SECOND


def _is_alike(reason: str, other: str) -> bool:
    """A refusal can name another routing key each time."""
    return reason.partition("'")[0] == other.partition("'")[0]


class LinkLog:
    def __init__(self, context: Context, subject: str) -> None:
        self._context = context
        self._subject = subject
        self._is_running = False
        self._logged = ("", 0)  # The last reason that was logged, and when.
        self._owes_good_news = False
        self._good_news_from = 0  # No recovery is logged before this time.
        self._dropped_at: int | None = None
        self._timer = Timer(context.timers, self._tell_recovery)

    def note(self, state: str, reason: str, is_running: bool) -> None:
        now, (last, at) = self._context.clock.steady, self._logged
        self._is_running = is_running
        is_news = not self._owes_good_news or now - at > _INTERVAL or not _is_alike(reason, last)
        if reason and is_news:
            self._logged, self._owes_good_news = (reason, now), True
            log.warning("%s is %s: %r", self._subject, state, reason)
        else:
            self._tell_recovery()

    def _tell_recovery(self) -> None:
        now, (last, at) = self._context.clock.steady, self._logged
        if not self._is_running or (at and not self._owes_good_news):
            return
        if now < self._good_news_from:
            self._timer.fire_by(self._context.clock.now + self._good_news_from - now)
            return
        self._good_news_from = now + _INTERVAL if self._owes_good_news else 0
        self._logged, self._owes_good_news = (last, at or now or 1), False
        log.info("%s is running", self._subject)

    def note_unroutable(self, count: int) -> None:
        """`count` is of all that the link has dropped."""
        now = self._context.clock.steady
        if self._dropped_at is None or now - self._dropped_at > _INTERVAL:
            self._dropped_at = now
            log.warning("%s drops messages that fit no binding: %d so far", self._subject, count)

    def close(self) -> None:
        self._is_running = False
        self._timer.cancel()
