"""The per-message loop: publishers and consumers on non-blocking sockets, in one thread.

A body is the message's number in eight bytes, then filler. Consumers check the numbers, so a
message that is lost, doubled, misrouted or out of order fails the run.
"""

import select
import socket
import ssl
import time
from abc import abstractmethod
from typing import Final, final

from librt.strings import BytesWriter, read_i64_be, write_i64_be, write_u32_be

from leveret.broker.bench.errors import BenchError, unexpected
from leveret.protocol.frames import (
    BASIC_ACK,
    BASIC_DELIVER,
    BASIC_GET_EMPTY,
    BASIC_GET_OK,
    BODY,
    FRAME_END,
    HEADER,
    METHOD,
    TX_COMMIT_OK,
    Framer,
)

NUMBER_BYTES: Final = 8
FILLER: Final = 0x78
UNLIMITED: Final = 1 << 60

_BATCH_BYTES: Final = 64 * 1024
_READ_BYTES: Final = 256 * 1024
# A basic.ack frame on channel 1, before and after its delivery tag.
_ACK_HEAD: Final = b"\x01\x00\x01\x00\x00\x00\x0d\x00\x3c\x00\x50"
_REJECT_HEAD: Final = _ACK_HEAD[:-1] + b"\x5a"
_ACK_TAIL: Final = b"\x00\xce"
_NOT_NOW: Final = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_READABLE: Final[int] = select.POLLIN
_WRITABLE: Final[int] = select.POLLOUT


@final
class Template:
    """A message's header and body frames, cut where they differ from one message to the next.

    With no `before_trace` the header never changes and lies whole in `before_number`.
    """

    def __init__(
        self, before_trace: bytes, before_id: bytes, before_number: bytes, rest: bytes
    ) -> None:
        self.before_trace = before_trace
        self.before_id = before_id
        self.before_number = before_number
        self.rest = rest

    def write_start(self, out: BytesWriter, number: int) -> None:
        """All but `rest`."""
        if self.before_trace:
            message_id = ("id-" + str(number)).encode()
            size = len(self.before_trace) + 8 + len(self.before_id) + 1 + len(message_id)
            out.write(b"\x02\x00\x01")
            write_u32_be(out, size)
            out.write(self.before_trace)
            write_i64_be(out, number)
            out.write(self.before_id)
            out.append(len(message_id))
            out.write(message_id)
            out.append(FRAME_END)
        out.write(self.before_number)
        write_i64_be(out, number)


@final
class Stream:
    """One publisher's messages, numbered from 0. Each should be delivered `copies` times."""

    def __init__(self, size: int, limit: int) -> None:
        self.size = size
        self.limit = limit
        self.copies = 0
        self.published = 0
        self.delivered = 0
        # With a rate, message n is due at `started + n / rate`. Its latency counts from then, so
        # a stall is charged to every message that it held up.
        self.rate = 0.0
        self.started = 0.0
        self.latencies: list[float] = []

    def missing(self) -> int:
        return self.published * self.copies - self.delivered


@final
class Order:
    """What one queue owes. Message n is in lane `n % lanes`, and order holds within a lane."""

    def __init__(self, queue: str, lanes: int, own: list[int], shared: bool) -> None:
        self.queue = queue
        self._lanes = lanes
        self._due = [lane if lane in own else UNLIMITED for lane in range(lanes)]
        # Several consumers' sockets are read in any order, so each is only checked to ascend.
        self.shared = shared
        self._early: set[int] = set()

    def check(self, number: int) -> None:
        lane = number % self._lanes
        due = self._due[lane]
        if number == due:
            due += self._lanes
            while self.shared and due in self._early:
                self._early.remove(due)
                due += self._lanes
            self._due[lane] = due
        elif due == UNLIMITED:
            raise BenchError(f"message {number} was misrouted to {self.queue}")
        elif number < due or number in self._early:
            raise BenchError(f"{self.queue} delivered message {number} twice")
        elif self.shared:
            self._early.add(number)
        else:
            raise self.disorder(number, due)

    def disorder(self, early: int, late: int) -> BenchError:
        return BenchError(
            f"{self.queue} delivered message {early} before {late}, which is lost or out of order"
        )


class Link:
    """A connection whose channel 1 is open."""

    def __init__(self, sock: socket.socket, framer: Framer, read_bytes: int) -> None:
        self.sock = sock
        self.framer = framer
        self.out = BytesWriter()
        self.unsent = b""
        self.watched = 0
        self._read_bytes = read_bytes

    @abstractmethod
    def take_frames(self) -> None: ...

    def read(self) -> None:
        try:
            data = self.sock.recv(self._read_bytes)
        except _NOT_NOW:
            return
        if not data:
            raise BenchError("the broker hung up")
        self.framer.feed(data)
        self.take_frames()

    def flush(self) -> None:
        if not self.unsent:
            if not len(self.out):
                return
            self.unsent = self.out.getvalue()
            self.out.truncate(0)
        try:
            self.unsent = self.unsent[self.sock.send(self.unsent) :]
        except _NOT_NOW:
            return

    def has_output(self) -> bool:
        return len(self.unsent) > 0 or len(self.out) > 0


@final
class Publisher(Link):
    """Message n takes the nth of `methods` and of `templates`, each going round and round.

    At most `ahead` are undelivered, and `window` unconfirmed; with no window, none is confirmed.
    """

    def __init__(
        self,
        sock: socket.socket,
        framer: Framer,
        stream: Stream,
        methods: list[bytes],
        templates: list[Template],
        ahead: int,
        window: int,
    ) -> None:
        super().__init__(sock, framer, _READ_BYTES)
        self.stream = stream
        self.confirmed = 0
        self.commit = b""  # If set, this frame follows each window, and its answer confirms that.
        self._methods = methods
        self._templates = templates
        self._ahead = ahead
        self._window = window
        self._confirmed_up_to = 0
        self._confirmed_early: set[int] = set()

    def unconfirmed(self) -> int:
        return self.stream.published - self.confirmed if self._window else 0

    def publish(self, now: float) -> float:
        """Send a batch. Returns the seconds until the next can go, unless the broker must act."""
        stream = self.stream
        allowed = stream.limit
        if stream.copies:
            allowed = min(allowed, stream.delivered // stream.copies + self._ahead)
        if self._window:
            allowed = min(allowed, self.confirmed + self._window)
        if self.unsent or stream.published >= allowed:
            return 1.0
        if self.commit and allowed - stream.published < self._window:
            return 1.0
        end = allowed
        if stream.rate:
            end = min(end, int((now - stream.started) * stream.rate) + 1)
        number = stream.published
        out = self.out
        while number < end and (self.commit or len(out) < _BATCH_BYTES):
            out.write(self._methods[number % len(self._methods)])
            template = self._templates[number % len(self._templates)]
            template.write_start(out, number)
            number += 1
            if len(template.rest) >= _BATCH_BYTES and not isinstance(self.sock, ssl.SSLSocket):
                self._send_uncopied(template.rest)
                break
            out.write(template.rest)
        out.write(self.commit)
        stream.published = number
        self.flush()
        if self.unsent or number == allowed:
            return 1.0
        return max(stream.started + number / stream.rate - now, 0.0) if stream.rate else 0.0

    def _send_uncopied(self, rest: bytes) -> None:
        start = self.out.getvalue()
        self.out.truncate(0)
        try:
            sent = self.sock.sendmsg([start, rest])
        except BlockingIOError:
            sent = 0
        self.unsent = start[sent:] + rest[max(sent - len(start), 0) :]

    def take_frames(self) -> None:
        framer = self.framer
        while framer.advance():
            if framer.method == BASIC_ACK:
                self._confirm(framer.delivery_tag(), framer.bits() & 1 == 1)
            elif framer.method == TX_COMMIT_OK:
                self.confirmed = self.stream.published
            elif framer.kind == METHOD:
                raise unexpected(framer.payload())

    def _confirm(self, tag: int, multiple: bool) -> None:
        early = self._confirmed_early
        if tag > self.stream.published:
            raise BenchError(f"the broker confirmed publish {tag}, which was never made")
        if tag <= self._confirmed_up_to or (not multiple and tag in early):
            raise BenchError(f"the broker confirmed publish {tag} twice")
        if multiple or tag == self._confirmed_up_to + 1:
            if multiple and len(early):
                early.difference_update(range(self._confirmed_up_to, tag + 1))
            while tag + 1 in early:
                tag += 1
                early.remove(tag)
            self._confirmed_up_to = tag
        else:
            early.add(tag)
        self.confirmed = self._confirmed_up_to + len(early)


@final
class Consumer(Link):
    """Checks each delivery, and with `acks` answers each with a frame of its own."""

    def __init__(
        self, sock: socket.socket, framer: Framer, stream: Stream, order: Order, acks: bool
    ) -> None:
        super().__init__(sock, framer, max(_READ_BYTES, 4 * stream.size))
        self.stream = stream
        self._order = order
        self._acks = acks
        self._tag = 0
        self._number = -1
        self._body_left = 0
        self.rejects_first = False  # Only a message that has come back counts.
        self._rejected = 0
        self._is_first = False
        self._get = b""
        self.most_gets = self._gets = 0

    def pull(self, get: bytes, most: int) -> None:
        """With this frame, in place of a subscription."""
        self._get, self.most_gets = get, most

    def ask(self) -> None:
        while self._gets < self.most_gets and self._gets < self.stream.missing():
            self.out.write(self._get)
            self._gets += 1

    def take_frames(self) -> None:
        framer = self.framer
        stream = self.stream
        now = time.monotonic() if stream.rate else 0.0
        while framer.advance():
            if framer.kind == BODY:
                self._take_body(now)
            elif framer.kind == HEADER:
                size = int(read_i64_be(framer.data, framer.start + 4))
                if size != stream.size or self._body_left:
                    raise self._damage()
                self._body_left = size
            elif framer.method == BASIC_DELIVER:
                after_consumer_tag = framer.start + 5 + framer.data[framer.start + 4]
                self._tag = int(read_i64_be(framer.data, after_consumer_tag))
            elif framer.method == BASIC_GET_OK:
                self._tag = int(read_i64_be(framer.data, framer.start + 4))
            elif framer.method == BASIC_GET_EMPTY:
                self._gets -= 1
            elif framer.kind == METHOD:
                raise unexpected(framer.payload())

    def _take_body(self, now: float) -> None:
        framer = self.framer
        stream = self.stream
        length = framer.end - framer.start
        if length > self._body_left:
            raise self._damage()
        if self._body_left == stream.size:
            number = int(read_i64_be(framer.data, framer.start))
            if length < NUMBER_BYTES or not 0 <= number < stream.published:
                raise self._damage()
            self._is_first = self.rejects_first and number == self._rejected
            if not self._is_first:
                self._order.check(number)
                if self._order.shared and number < self._number:
                    raise self._order.disorder(self._number, number)
                self._number = number
        self._body_left -= length
        if self._body_left:
            return
        if framer.data[framer.end - 1] != FILLER:
            raise self._damage()
        if self._is_first:
            self._rejected += 1
            self._answer(_REJECT_HEAD)
            return
        stream.delivered += 1
        if self._get:
            self._gets -= 1
        if stream.rate:
            stream.latencies.append(now - stream.started - self._number / stream.rate)
        if self._acks:
            self._answer(_ACK_HEAD)

    def _answer(self, head: bytes) -> None:
        self.out.write(head)
        write_i64_be(self.out, self._tag)
        self.out.write(_ACK_TAIL)

    def _damage(self) -> BenchError:
        return BenchError(f"{self._order.queue} delivered a damaged message")


@final
class Traffic:
    """Runs links until their streams reach their limits, and all is confirmed and delivered."""

    def __init__(self, publishers: list[Publisher], consumers: list[Consumer]) -> None:
        # Once glibc has freed a block this big, it keeps smaller ones for reuse. Until then it maps
        # fresh pages for every read, which costs more than the read.
        bytes(16 << 20)
        self.publishers = publishers
        self._pullers = [link for link in consumers if link.most_gets]
        self.streams = list(
            {*(link.stream for link in publishers), *(link.stream for link in consumers)}
        )
        self._paced = any(stream.rate for stream in self.streams)
        self._poll = select.poll()
        self._links: dict[int, Link] = {}
        links: list[Link] = [*publishers, *consumers]
        for link in links:
            link.sock.setblocking(False)
            self._links[link.sock.fileno()] = link
            # Deliveries may have come in the same read as basic.consume-ok.
            link.take_frames()
            self._watch(link)

    def stop_publishing(self) -> None:
        for stream in self.streams:
            stream.limit = stream.published

    def run_until(self, deadline: float) -> bool:
        """Returns whether all is done."""
        while not self._is_done():
            now = time.monotonic()
            if now >= deadline:
                return False
            pause = deadline - now
            for publisher in self.publishers:
                pause = min(pause, publisher.publish(now))
                self._watch(publisher)
            for puller in self._pullers:
                puller.ask()
                self._watch(puller)
            for descriptor, events in self._wait(pause):
                link = self._links[descriptor]
                if events != _WRITABLE:
                    link.read()
                link.flush()
                self._watch(link)
        return True

    def _wait(self, seconds: float) -> list[tuple[int, int]]:
        if self._paced and seconds:
            # poll counts in milliseconds, which would show as latency.
            writers = [fd for fd, link in self._links.items() if link.has_output()]
            select.select(list(self._links), writers, [], seconds)
            seconds = 0.0
        return self._poll.poll(seconds * 1000)

    def _watch(self, link: Link) -> None:
        wanted = _READABLE | _WRITABLE if link.has_output() else _READABLE
        if wanted != link.watched:
            link.watched = wanted
            self._poll.register(link.sock, wanted)

    def _is_done(self) -> bool:
        for stream in self.streams:
            if stream.published < stream.limit or stream.missing():
                return False
        if any(publisher.unconfirmed() for publisher in self.publishers):
            return False
        return not any(link.has_output() for link in self._links.values())
