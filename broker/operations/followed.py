"""What a watcher remembers of the messages that it has seen, to know each one again.

It holds no message and marks none, so it works as well for those that wait on disk. In a queue a
message is known by its place. Between two queues it is known by its content.
"""

from typing import Final, final

from leveret.broker.core.message import Message
from leveret.broker.core.party import NOBODY, Party
from leveret.broker.lanes.entry import place
from leveret.broker.lanes.stretch import Stretch
from leveret.broker.routing.resources import Resource
from leveret.protocol.properties import MESSAGE_ID, get_property
from leveret.storage.runs import slots_in

# A watcher remembers between one and two times this many copies, and forgets the oldest first.
GENERATION: Final = 10_000
_COMPARED_BYTES: Final = 256


def fingerprint(message: Message) -> int:
    """Of what stays the same when a message is dead-lettered, delayed or moved."""
    body = message.body
    return hash((len(body), body[:_COMPARED_BYTES], get_property(message.header, MESSAGE_ID)))


@final
class Seen:
    """`number` counts the messages of one watcher, from 1."""

    def __init__(self, number: int, message: Message) -> None:
        self.number = number
        self.address = message.address
        self.size = len(message.body)
        self.fingerprint = fingerprint(message)


@final
class Copy:
    """A message in one queue."""

    def __init__(self, seen: Seen) -> None:
        self.seen = seen
        self.is_out = False  # Delivered, and not yet answered.
        self.holder: Party = NOBODY
        self.tag = ""


@final
class Followed:
    def __init__(self) -> None:
        self._recent: dict[Resource, dict[int, Copy]] = {}  # By queue and place.
        self._older: dict[Resource, dict[int, Copy]] = {}
        self._in_recent = 0
        self._under_way: dict[tuple[str, int], list[Seen]] = {}  # By origin and fingerprint.
        self._count_under_way = 0

    def put(self, queue: Resource, at: int, copy: Copy) -> None:
        if self._in_recent >= GENERATION:
            self._older, self._recent, self._in_recent = self._recent, {}, 0
        copies = self._recent.get(queue)
        if copies is None:
            copies = self._recent[queue] = {}
        copies[at] = copy
        self._in_recent += 1

    def take(self, queue: Resource, at: int) -> Copy | None:
        copy = _take(self._recent, queue, at)
        if copy is None:
            return _take(self._older, queue, at)
        self._in_recent -= 1
        return copy

    def take_stretches(self, queue: Resource, stretches: list[Stretch]) -> list[Copy]:
        """More than one stretch is a purge, which may be of millions and takes all that wait."""
        if queue not in self._recent and queue not in self._older:
            return []
        if len(stretches) == 1:
            places = [place(stretches[0].level, order) for order in _orders(stretches[0])]
        else:
            known = {**self._older.get(queue, {}), **self._recent.get(queue, {})}
            places = [at for at, copy in known.items() if not copy.is_out]
        taken = [self.take(queue, at) for at in places]
        return [copy for copy in taken if copy is not None]

    def set_out(self, origin: str, seen: Seen) -> None:
        if self._count_under_way >= GENERATION:
            self._under_way, self._count_under_way = {}, 0
        self._under_way.setdefault((origin, seen.fingerprint), []).append(seen)
        self._count_under_way += 1

    def arrive(self, origin: str, message: Message) -> Seen | None:
        """Of several that look alike, the one that set out first."""
        if not self._under_way:
            return None
        key = origin, fingerprint(message)
        alike = self._under_way.get(key)
        if alike is None:
            return None
        if len(alike) == 1:
            del self._under_way[key]
        self._count_under_way -= 1
        return alike.pop(0)


def _take(among: dict[Resource, dict[int, Copy]], queue: Resource, at: int) -> Copy | None:
    copies = among.get(queue)
    if copies is None:
        return None
    copy = copies.pop(at, None)
    if not copies:
        del among[queue]
    return copy


def _orders(stretch: Stretch) -> list[int]:
    if stretch.entries is None:
        return [stretch.first_order + slot for slot in slots_in(stretch.slots)]
    return [entry.order for entry in stretch.entries]
