"""What all connections together hold: input that is not served yet, and output that has not left.

No eviction can reach these bytes, so each connection is given less as the total grows:

    past this share of the memory limit
    input     1/16    sockets are read in small pieces
    output    1/16    a connection is congested as soon as its socket takes no more
    output    1/4     bodies that are not small wait in their queues, and unread replies pile up no
                      further

Until the last limit is reached, a message of any size can be sent. Small reads need uvloop. TLS
keeps buffers of its own for each connection, and those are not counted.
"""

import logging
from collections import deque
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.core.clock import SECOND
from leveret.broker.core.jobs import Job
from leveret.broker.core.turns import Chore, Turns, Waiters
from leveret.broker.core.waits import Wait, Waits
from leveret.storage.records import NEVER

# From this size on, a body is counted once, however many sockets wait to send it.
LARGE_BYTES: Final = 256 << 10
# A smaller body is sent however much waits for other sockets.
SMALL_BYTES: Final = 16 << 10
FULL_READ_BYTES: Final = 256_000
NARROW_BYTES: Final = 8 << 10
# As RabbitMQ's send_timeout, but it applies only while others need the memory.
STALL: Final = 30 * SECOND

# Gathering more than this before a write would only leave the peer idle meanwhile.
_WRITE_BYTES: Final = 128 << 10
# Large bodies gather in no time, and waking the peer for each would cost more than sending it.
_UNCOPIED_WRITE_BYTES: Final = 768 << 10
_WINDOW_BYTES: Final = 512 << 10

log: Final = logging.getLogger("leveret.alarms")


@final
class Buffers:
    def __init__(self, turns: Turns, waits: Waits) -> None:
        self.unread = 0
        self.unsent = 0  # Apart from the large bodies.
        self.reads_little = False
        self._input = self.read_into = memoryview(bytearray(FULL_READ_BYTES))  # For all sockets.
        self.is_full = False
        # For each connection: what may wait for its socket, and what gathers before a write.
        self.window = _WINDOW_BYTES
        self.write_bytes: i64 = _WRITE_BYTES
        self.uncopied_write_bytes: i64 = _UNCOPIED_WRITE_BYTES
        self._limit = NEVER
        self._holders: dict[int, int] = {}  # How many sockets wait to send a body, by its id.
        self._body_bytes = 0
        self._on_room = Waiters(turns)
        self._wait = Wait(waits, "consumers", self._report)
        self._is_reported = False
        self._line: deque[Chore] = deque()
        self._next_in_line = Job(turns, self._serve_line, True)

    def total(self) -> int:
        return self.unread + self.unsent + self._body_bytes

    def set_limit(self, limit: int) -> None:
        self._limit = limit
        self.count_unread(0)
        self.count_unsent(0)

    # Input

    def last_read(self, size: int) -> bytes:
        return self._input[:size].tobytes()

    def count_unread(self, change: int) -> None:
        self.unread += change
        if self.reads_little != (self.unread > self._limit >> 4):
            self.reads_little = not self.reads_little
            self.read_into = self._input[:NARROW_BYTES] if self.reads_little else self._input

    def line_up(self, resume: Chore) -> None:
        """For a publisher that has found the log backlogged.

        If all went on at once, each would add a message to one batch before it was paused again.
        """
        self._line.append(resume)
        self._next_in_line.wake_soon()

    def _serve_line(self) -> None:
        while self._line and not self._next_in_line.yields(0):
            self._line.popleft()()

    # Output

    def count_unsent(self, change: int) -> None:
        self.unsent += change
        if self.unsent > self._limit >> 4:
            self.window = self.write_bytes = self.uncopied_write_bytes = NARROW_BYTES
        else:
            self.window, self.write_bytes = _WINDOW_BYTES, _WRITE_BYTES
            self.uncopied_write_bytes = _UNCOPIED_WRITE_BYTES
        was_full, self.is_full = self.is_full, self.unsent + self._body_bytes > self._limit >> 2
        if was_full and not self.is_full:
            self._wait.end()
            self._on_room.wake()

    def count_body(self, body: bytes, change: int) -> None:
        """Count a socket that begins (1) or ceases (-1) to hold a body that it must send."""
        before = self._holders.pop(id(body), 0)
        if before + change:
            self._holders[id(body)] = before + change
        if not before or not before + change:
            self._body_bytes += change * len(body)
            self.count_unsent(0)

    def takes(self, body: bytes) -> bool:
        """Whether a body that is not small may be sent now."""
        return not self.is_full or id(body) in self._holders

    def when_room(self, callback: Chore) -> None:
        """Call it only while `is_full`."""
        self._on_room.add(callback)
        self._wait.begin("clients to read what has been sent to them")

    def is_awaited(self) -> bool:
        return bool(self._wait.cause)

    def _report(self) -> None:
        if self._wait.is_overdue and not self._is_reported:
            log.warning(
                "clients have not read %d MiB, a quarter of vm_memory_high_watermark: messages of "
                "over %d KiB are not delivered until they do",
                (self.unsent + self._body_bytes) >> 20,
                SMALL_BYTES >> 10,
            )
        self._is_reported = self._wait.is_overdue
