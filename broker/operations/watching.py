"""Follows live messages for one watcher, as lines that say what became of each.

A line only notes what is at hand; whoever reads it decodes it. When the reader is behind, lines
are counted in place of being kept. New messages give way first, so that those which the watcher
has seen can still be followed to their end.
"""

from collections import deque
from typing import Final, final

from leveret.broker.core.context import Context
from leveret.broker.core.counters import DUPLICATE, REFUSED
from leveret.broker.core.message import Message
from leveret.broker.core.party import NOBODY, Party
from leveret.broker.lanes.entry import Entry, place
from leveret.broker.lanes.stretch import Stretch
from leveret.broker.operations.followed import Copy, Followed, Seen
from leveret.broker.operations.watch_filter import BARRED, MATCHES, READABLE, WatchFilter
from leveret.broker.queues.delays import Delays
from leveret.broker.queues.queue import Queue
from leveret.broker.routing.resources import Resource, Sink
from leveret.broker.routing.router import DEAD_LETTER, DELAY, MOVE, PUBLISH
from leveret.broker.routing.tap import ACKNOWLEDGED, DEAD_LETTERED, DROPPED, KEPT, MOVED, Observer

# The events that are not among the tap's fates.
ROUTED: Final = "routed"
DELIVERED: Final = "delivered"
REQUEUED: Final = "requeued"
POSTPONED: Final = "postponed"

# How much may wait for the reader. With half of either used, no new message is followed.
MOST_LINES: Final = 8000
MOST_BYTES: Final = 8 << 20
MOST_NAMED_QUEUES: Final = 100


@final
class Line:
    """With no `seen`, it is about `count` messages that left without being read from the disk."""

    def __init__(self, at: int, event: str, seen: Seen | None, queue: str | None) -> None:
        self.at = at
        self.event = event
        self.seen = seen
        self.queue = queue
        self.count = 1
        self.reason = ""
        self.party: Party = NOBODY
        self.tag = ""
        self.redelivered = False
        self.no_ack = False
        # Where the watcher first meets a message, and wherever it is routed:
        self.header = b""
        self.payload = b""
        # Where it is routed:
        self.cause = ""
        self.queues: list[str] = []
        self.other_queues = 0
        self.delayed = False
        # Where it begins to wait for a retry:
        self.due = 0
        self.failures = 0


@final
class _Routing:
    """A message between `sending` and `sent`."""

    def __init__(self, line: Line, seen: Seen, sinks: list[Sink], places: dict[Sink, int]) -> None:
        self.line = line
        self.seen = seen
        self.sinks = sinks
        self.places = places  # In the queues that it is followed into.


def _origin(message: Message, cause: str) -> str:
    """What a message that the broker sends on has set out from."""
    death = message.death
    return f"{cause} {death.queue}" if cause == DEAD_LETTER and death is not None else cause


@final
class Watch(Observer):
    """A watch keeps the first `payload_bytes` of each body."""

    def __init__(self, context: Context, wanted: WatchFilter, payload_bytes: int) -> None:
        self.filter = wanted
        self.lost = 0
        self._clock = context.clock
        self._payload_bytes = payload_bytes
        self._lines: deque[Line] = deque()
        self._bytes = 0
        self._last_number = 0
        self._followed = Followed()
        self._routings: dict[Message, _Routing] = {}
        self._unrouted: Seen | None = None  # The last publish, if it had no route.

    def take(self, most: int) -> list[Line]:
        lines = [self._lines.popleft() for _ in range(min(most, len(self._lines)))]
        self._bytes -= sum([len(line.header) + len(line.payload) for line in lines])
        return lines

    def forget(self) -> None:
        """The user's rights have changed, and all that it knows was allowed under the old ones."""
        self.filter.forget()
        self._followed = Followed()

    # Lines

    def _has_room(self, is_new: bool) -> bool:
        """If there is no room, the line counts as lost."""
        share = 2 if is_new else 1
        if len(self._lines) * share < MOST_LINES and self._bytes * share < MOST_BYTES:
            return True
        self.lost += 1
        return False

    def _add(self, event: str, seen: Seen | None, queue: str | None, reason: str) -> Line:
        line = Line(self._clock.now, event, seen, queue)
        line.reason = reason
        self._lines.append(line)
        return line

    def _show(self, line: Line, header: bytes, body: bytes) -> None:
        line.header, line.payload = header, body[: self._payload_bytes]
        self._bytes += len(header) + len(line.payload)

    def _meet(self, message: Message, earlier: Seen | None) -> Seen:
        if earlier is not None:
            return Seen(earlier.number, message)
        self._last_number += 1
        return Seen(self._last_number, message)

    # On the way to the queues

    def _follows_on(self, message: Message, flags: int, cause: str) -> bool:
        """Whether it is wanted wherever it goes, and not only in the watched queue."""
        queue, death = self.filter.queue, message.death
        died_there = cause == DEAD_LETTER and death is not None and death.queue == queue
        return flags & MATCHES != 0 and (queue is None or died_there)

    def sending(self, message: Message, cause: str, sinks: list[Sink], sender: Party) -> None:
        earlier: Seen | None = None
        if cause == PUBLISH:
            self._unrouted = None
        elif not sinks:
            return  # `stranded` has told of it.
        else:
            earlier = self._followed.arrive(_origin(message, cause), message)
        wanted = self.filter
        flags = wanted.judge(message)
        if flags & BARRED or (earlier is None and not flags & MATCHES):
            return
        anywhere = earlier is not None or self._follows_on(message, flags, cause)
        if not (anywhere and flags & READABLE) and not self._wants_any(sinks, anywhere):
            return
        if not self._has_room(earlier is None):
            return
        seen = self._meet(message, earlier)
        line = self._add(ROUTED, seen, None, "")
        line.cause, line.party = cause, sender
        self._show(line, message.header, message.body)
        places = {sink: sink.next_place(message) for sink in sinks if self._wants(sink, anywhere)}
        for sink, at in places.items():
            if at >= 0:
                self._followed.put(sink, at, Copy(seen))
        self._routings[message] = _Routing(line, seen, sinks, places)
        if not sinks:
            self._unrouted = seen

    def _wants(self, sink: Sink, anywhere: bool) -> bool:
        if not anywhere and sink.name != self.filter.queue:
            return False
        return not isinstance(sink, Delays) and self.filter.may_read(sink.name)

    def _wants_any(self, sinks: list[Sink], anywhere: bool) -> bool:
        for sink in sinks:  # noqa: SIM110
            if self._wants(sink, anywhere):
                return True
        return False

    def sent(self, message: Message, declined: list[Sink] | None, duplicate: bool) -> None:
        routing = self._routings.pop(message, None) if self._routings else None
        if routing is None:
            return
        line, seen = routing.line, routing.seen
        refusing = set(declined or [])
        for sink in routing.sinks:
            if sink in refusing:
                self._declined(sink, message, routing)
            elif isinstance(sink, Delays):
                line.delayed = True
                self._followed.set_out(DELAY, seen)
            elif len(line.queues) < MOST_NAMED_QUEUES and self.filter.may_read(sink.name):
                line.queues.append(sink.name)
            else:
                line.other_queues += 1
        if duplicate and self._has_room(False):
            self._add(DROPPED, seen, None, DUPLICATE)

    def _declined(self, sink: Sink, message: Message, routing: _Routing) -> None:
        at = routing.places.get(sink)
        # If its copy is gone, the queue has dead-lettered it, and there is a line for that.
        if at is None or (at >= 0 and self._followed.take(sink, at) is None):
            return
        if self._has_room(False):
            is_duplicate = sink.foresee(message) == DUPLICATE
            self._add(DROPPED, routing.seen, sink.name, DUPLICATE if is_duplicate else REFUSED)

    def stranded(self, message: Message, cause: str, fate: str, reason: str) -> None:
        origin = _origin(message, cause)
        seen = self._unrouted if cause == PUBLISH else self._followed.arrive(origin, message)
        flags = self.filter.judge(message)
        death = message.death if cause == DEAD_LETTER else None
        # A queue still answers for its dead letters, so its readers may know of them.
        queue = death.queue if death is not None and self.filter.may_read(death.queue) else None
        if flags & BARRED or (queue is None and not flags & READABLE):
            return
        if seen is None and not self._follows_on(message, flags, cause):
            return
        if self._has_room(seen is None):
            line = self._add(fate, self._meet(message, seen), queue, reason)
            line.cause = cause
            if seen is None:
                self._show(line, message.header, message.body)
            if fate == KEPT and line.seen is not None:
                self._followed.set_out(origin, line.seen)

    # In a queue

    def _wants_stranger(self, queue: Resource, message: Message | None) -> bool:
        """A stranger is a message routed before the watch began, or whose line was lost."""
        wanted = self.filter
        if wanted.queue is not None and queue.name != wanted.queue:
            return False
        if message is None:
            return wanted.takes_unread and wanted.may_read(queue.name)
        return wanted.judge(message) & (MATCHES | BARRED) == MATCHES and wanted.may_read(queue.name)

    def _note(
        self, event: str, queue: Resource, entry: Entry, copy: Copy | None, reason: str
    ) -> Line | None:
        """None if the line is not wanted, or is lost."""
        message = entry.message
        if copy is not None:
            if not self._has_room(False):
                return None
            line = self._add(event, copy.seen, queue.name, reason)
            if copy.is_out:
                line.party, line.tag = copy.holder, copy.tag
            return line
        if not self._wants_stranger(queue, message) or not self._has_room(True):
            return None
        if message is None:
            return self._add(event, None, queue.name, reason)
        line = self._add(event, self._meet(message, None), queue.name, reason)
        self._show(line, message.header, message.body)
        return line

    def delivered(
        self, queue: Sink, entry: Entry, header: bytes, to: Party, tag: str, no_ack: bool
    ) -> None:
        at = place(entry.level, entry.order)
        copy = self._followed.take(queue, at)
        if copy is None and self._routings:  # A direct reply has no place.
            routing = self._routings.get(entry.loaded())
            copy = Copy(routing.seen) if routing is not None and queue in routing.places else None
        line = self._note(DELIVERED, queue, entry, copy, "")
        if line is not None:
            line.party, line.tag = to, tag
            line.redelivered, line.no_ack = entry.redelivered, no_ack
            copy = _or_new(copy, line)
        if copy is not None and not no_ack:
            # A stream keeps its message for other readers, whatever this one answers.
            copy.is_out = not (isinstance(queue, Queue) and queue.is_replayable())
            copy.holder, copy.tag = to, tag
            self._followed.put(queue, at, copy)

    def requeued(self, queue: Resource, entry: Entry, old_order: int, nacked: bool) -> None:
        copy = self._followed.take(queue, place(entry.level, old_order))
        line = self._note(REQUEUED, queue, entry, copy, "nacked" if nacked else "channel_closed")
        self._waits_again(queue, entry, _or_new(copy, line))

    def postponed(self, queue: Resource, entry: Entry, due: int, failures: int) -> None:
        copy = self._followed.take(queue, place(entry.level, entry.order))
        line = self._note(POSTPONED, queue, entry, copy, "")
        if line is not None:
            line.due, line.failures = due, failures
        self._waits_again(queue, entry, _or_new(copy, line))

    def _waits_again(self, queue: Resource, entry: Entry, copy: Copy | None) -> None:
        if copy is not None:
            copy.is_out = False
            self._followed.put(queue, place(entry.level, entry.order), copy)

    def left(self, queue: Resource, entry: Entry, fate: str, reason: str) -> None:
        copy = self._followed.take(queue, place(entry.level, entry.order))
        line = self._note(fate, queue, entry, copy, reason)
        if fate != ACKNOWLEDGED:
            self._send_off(queue, _or_new(copy, line), fate)

    def left_together(
        self, queue: Resource, stretches: list[Stretch], fate: str, reason: str
    ) -> None:
        entries = stretches[0].entries if len(stretches) == 1 else None
        if entries is not None:
            for entry in entries:
                self.left(queue, entry, fate, reason)
            return
        copies = self._followed.take_stretches(queue, stretches)
        for copy in copies:
            if self._has_room(False):
                self._add(fate, copy.seen, queue.name, reason)
            self._send_off(queue, copy, fate)
        rest = sum([stretch.count for stretch in stretches]) - len(copies)
        if rest > 0 and self._wants_stranger(queue, None) and self._has_room(False):
            self._add(fate, None, queue.name, reason).count = rest

    def _send_off(self, queue: Resource, copy: Copy | None, fate: str) -> None:
        if copy is not None and fate == DEAD_LETTERED:
            self._followed.set_out(f"{DEAD_LETTER} {queue.name}", copy.seen)
        elif copy is not None and fate == MOVED:
            self._followed.set_out(MOVE, copy.seen)


def _or_new(copy: Copy | None, line: Line | None) -> Copy | None:
    """A stranger is followed from its first line on."""
    if copy is None and line is not None and line.seen is not None:
        return Copy(line.seen)
    return copy
