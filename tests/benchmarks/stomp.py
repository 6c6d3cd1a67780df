"""STOMP beside RabbitMQ: messages, transactions, connections and subscriptions."""

import contextlib
import re
import select
from collections import deque
from functools import partial
from itertools import count as numbers
from itertools import cycle, islice

from tests.benchmarks import speaking
from tests.benchmarks.loads import require
from tests.support.stomp import encode

_ACK = re.compile(rb"\nack:([^\n]+)")
_SMALL_BYTES = 16 << 10
_BUFFER = bytearray(speaking.BUFFER_BYTES)


class Client(speaking.Line):
    """Counts the frames that come. No body here has a NUL."""

    def __init__(self, target, web=False):
        super().__init__(target, "v12.stomp" if web else None)
        self.count = 0
        self.unsent = deque()
        self._begun, self._begun_size = [], 0
        self.send(encode("CONNECT", accept_version="1.2"))
        self.take_all(b"CONNECTED\n", 1)

    def take(self, start, end=b""):
        """The whole frames that one read brings. The last is checked."""
        whole, nul, rest = self.read().rpartition(b"\0")
        if not nul:
            self._begun.append(rest)
            return b""
        whole, self._begun = b"".join([*self._begun, whole]), [rest]
        last = whole[whole.rfind(b"\0") + 1 :].lstrip()
        require(last.startswith(start) and last.endswith(end), f"got {last[:300]}")
        self.count += whole.count(b"\0") + 1
        return whole

    def count_large(self, size):
        """Count the frames that one read ends, and check only that each has room for its body."""
        at, filled = 0, self.read_into(_BUFFER)
        while (end := _BUFFER.find(0, at, filled)) >= 0:
            require(0 < self._begun_size + end - at - size < 1000, "a frame has another size")
            self.count, self._begun_size, at = self.count + 1, 0, end + 1
        self._begun_size += filled - at

    def take_all(self, start, count):
        while self.count < count:
            self.take(start)
        self.count = 0

    def call(self, *frames):
        """Each frame is a command and its headers."""
        self.send(*[encode(command, receipt="r", **headers) for command, headers in frames])
        self.take_all(b"RECEIPT\n", len(frames))

    def write(self):
        with contextlib.suppress(BlockingIOError):
            size = self.socket.sendmsg(islice(self.unsent, 100))
            while size > 0:
                size -= len(piece := self.unsent.popleft())
            if size:
                self.unsent.appendleft(memoryview(piece)[size:])


def stream(
    target,
    destination,
    size,
    ack="auto",
    commits=False,
    subscribers=1,
    ahead=2000,
    keys=0,
    web=False,
):
    """Yields deliveries. `keys` take turns in place of a `*` in the destination.

    Messages that are acknowledged are persistent. They have a receipt each, or one for a
    transaction of ten if it `commits`.
    """
    body, burst = b"x" * size, 10 if commits else max(ahead // 20, 1)
    more = {} if ack == "auto" else {"persistent": "true"}
    more |= {"transaction": "t"} if commits else {"receipt": "r"} if more else {}
    names = [destination.replace("*", str(number)) for number in range(keys or burst)]
    sends = [encode("SEND", body=body, destination=n, content_length=size, **more) for n in names]
    begin, commit = encode("BEGIN", transaction="t"), encode("COMMIT", transaction="t", receipt="r")
    groups = [sends[at : at + burst] for at in range(0, len(sends), burst)]
    groups = [[begin, *each, commit] for each in groups] if commits else groups
    with contextlib.ExitStack() as stack:
        everyone = [stack.enter_context(Client(target, web)) for _ in range(1 + subscribers)]
        sender, *readers = everyone
        bursts = cycle(b"".join(map(sender.framed, each)) for each in groups)
        wish = {"destination": destination, "id": "s", "ack": ack, "prefetch_count": 500}
        for client in readers:
            client.call(("SUBSCRIBE", wish))
        for client in everyone:
            client.socket.setblocking(False)
        sent = done = delivered = 0
        is_over = False
        while done < sent or not is_over:
            while not is_over and sent - done <= ahead - burst:
                sender.unsent.append(next(bursts))
                sent += burst
            writers = [each for each in everyone if each.unsent]
            readable, writable, _ = select.select(everyone, writers, [], 60)
            require(readable or writable, "nothing has moved for a minute")
            for each in readable:
                if each is sender:
                    each.take(b"RECEIPT\n")
                elif size > _SMALL_BYTES and ack == "auto":
                    each.count_large(size)
                elif (whole := each.take(b"MESSAGE\n", b"\n\n" + body)) and ack != "auto":
                    ids = _ACK.findall(whole)[-1 if ack == "client" else 0 :]
                    acks = [each.framed(b"ACK\nid:%b\n\n\0" % id) for id in ids]
                    each.unsent.append(b"".join(acks))
            for each in writable:
                each.write()
            counts = [each.count for each in readers]
            confirmed = sender.count * (burst if commits else 1) if more else sent
            done, before, delivered = min(*counts, confirmed), delivered, sum(counts)
            is_over = yield delivered - before
        require(delivered == sent * subscribers, "more came than was sent")


def connecting(target, web=False):
    while True:
        with Client(target, web) as client:
            client.call(("DISCONNECT", {}))
        if (yield 1):
            return


def subscribing(target, at_once=20):
    with Client(target) as client:
        for first in numbers(0, at_once):
            ids = range(first, first + at_once)
            client.call(*[("SUBSCRIBE", {"id": n, "destination": f"/topic/a.{n}"}) for n in ids])
            client.call(*[("UNSUBSCRIBE", {"id": n}) for n in ids])
            if (yield at_once):
                return


def _stream(destination, size, **options):
    return partial(stream, destination=destination, size=size, **options)


WORKLOADS = {
    "A queue, 16 B": _stream("/queue/plain", 16),
    "A queue, 256 KiB": _stream("/queue/large", 256 << 10, ahead=8),
    "A queue, 1 KiB, persistent, with receipts and acks": _stream(
        "/queue/kept", 1024, ack="client-individual"
    ),
    "Transactions of ten, with cumulative acks": _stream(
        "/queue/committed", 1024, ack="client", commits=True
    ),
    "A topic with 10,000 keys, 256 B": _stream("/topic/price.*", 256, keys=10_000),
    "A topic with 20 subscribers, 256 B": _stream("/topic/news", 256, subscribers=20, ahead=500),
    "Connect and disconnect": connecting,
    "Subscribe and unsubscribe": subscribing,
    "WebSocket: a queue, 16 B": _stream("/queue/web-plain", 16, web=True),
    "WebSocket: a queue, 256 KiB": _stream("/queue/web-large", 256 << 10, ahead=8, web=True),
    "WebSocket: persistent, with receipts and acks": _stream(
        "/queue/web-kept", 1024, ack="client-individual", web=True
    ),
    "WebSocket: a topic with 20 subscribers": _stream(
        "/topic/web-news", 256, subscribers=20, ahead=500, web=True
    ),
    "WebSocket: connect and disconnect": partial(connecting, web=True),
}


def main():
    options = speaking.parser_for(__spec__.name, __doc__).parse_args()
    contenders = {"Leveret": partial(speaking.leveret, "stomp")}
    if not options.alone:
        contenders["RabbitMQ"] = partial(speaking.rabbitmq, "stomp")
    speaking.compare(contenders, WORKLOADS, options)


if __name__ == "__main__":
    main()
