"""Messages from one STOMP client to another, beside RabbitMQ."""

import argparse
import contextlib
import re
import select
import statistics
import time
from functools import partial
from itertools import cycle
from typing import NamedTuple

from leveret.broker.bench.meter import cpu_seconds
from tests.benchmarks import brokers
from tests.benchmarks.loads import require
from tests.support.rabbitmq import free_port
from tests.support.stomp import Stomp, encode

WARM_SECONDS, SECONDS, BURST = 1, 4, 100
_ACK = re.compile(rb"\nack:([^\n]+)")


class Workload(NamedTuple):
    destination: str
    size: int
    is_durable: bool = False  # Persistent, with a receipt and an ACK for each.
    subscribers: int = 1
    ahead: int = 2000  # How many may be on their way.
    keys: int = 0  # So many take turns in place of a `*` in the destination.


WORKLOADS = {
    "A queue, 16 B": Workload("/queue/plain", 16),
    "A queue, 1 KiB, persistent, with receipts and acks": Workload("/queue/kept", 1024, True),
    "A topic with 10,000 keys, 256 B": Workload("/topic/price.*", 256, keys=10_000),
    "A topic with 20 subscribers, 256 B": Workload("/topic/news", 256, subscribers=20, ahead=500),
}


class Counter:
    """Counts the frames that come on one socket. No body here has a NUL."""

    def __init__(self, client, start, end):
        self.socket = client.socket
        self.socket.setblocking(False)
        self.count = 0
        self.unsent = bytearray()
        self._start, self._end = start, end
        self._rest = b""

    def fileno(self):
        return self.socket.fileno()

    def read(self, acks):
        data = self.socket.recv(1 << 20)
        require(data, "the broker has hung up")
        whole, nul, self._rest = (self._rest + data).rpartition(b"\0")
        if nul:
            last = whole[whole.rfind(b"\0") + 1 :].lstrip()
            require(last.startswith(self._start) and last.endswith(self._end), f"got {last[:300]}")
            self.count += whole.count(b"\0") + 1
        if acks and (ids := _ACK.findall(whole)):
            self.unsent += b"ACK\nid:" + b"\n\n\0ACK\nid:".join(ids) + b"\n\n\0"

    def write(self):
        with contextlib.suppress(BlockingIOError):
            del self.unsent[: self.socket.send(self.unsent)]


def measure(port, pid, workload, warm_seconds=WARM_SECONDS, seconds=SECONDS):
    """Deliveries a second, and the broker's microseconds of CPU for each."""
    destination, size, is_durable, subscribers, ahead, keys = workload
    body = b"x" * size
    answers = {"ack": "client-individual", "prefetch_count": 500} if is_durable else {}
    more = {"persistent": "true", "receipt": "r"} if is_durable else {}
    names = [destination.replace("*", str(number)) for number in range(keys or BURST)]
    sends = [encode("SEND", body=body, destination=n, content_length=size, **more) for n in names]
    bursts = cycle(b"".join(sends[at : at + BURST]) for at in range(0, len(sends), BURST))
    with contextlib.ExitStack() as stack:
        first, *others = (
            stack.enter_context(Stomp.over_tcp(port).connect()) for _ in range(1 + subscribers)
        )
        for client in others:
            client.subscribe(destination, **answers)
        sender = Counter(first, b"RECEIPT\n", b"\n\n")
        readers = [Counter(client, b"MESSAGE\n", b"\n\n" + body) for client in others]
        everyone, sent, marks = [sender, *readers], 0, []
        times = [time.monotonic() + warm_seconds, time.monotonic() + warm_seconds + seconds]
        while (done := min(each.count for each in everyone[not is_durable :])) < sent or times:
            if times and (now := time.monotonic()) >= times[0]:
                marks.append((now, sum(each.count for each in readers), cpu_seconds(pid)))
                del times[0]
                continue
            while times and sent - done <= ahead - BURST:
                sender.unsent += next(bursts)
                sent += BURST
            writers = [each for each in everyone if each.unsent]
            readable, writable, _ = select.select(everyone, writers, [], 60)
            require(readable or writable, "nothing has moved for a minute")
            for each in readable:
                each.read(is_durable and each is not sender)
            for each in writable:
                each.write()
        require(all(each.count == sent for each in readers), "more came than was sent")
    seconds, count, cpu = (last - start for start, last in zip(*marks, strict=True))
    return count / seconds, 1e6 * cpu / count


leveret = partial(brokers.leveret_speaking, "stomp")
rabbitmq = partial(brokers.rabbitmq_speaking, "stomp")


def main():
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="the median of so many is given")
    parser.add_argument("--alone", action="store_true", help="leave RabbitMQ out")
    options = parser.parse_args()
    samples = {name: {} for name in WORKLOADS}
    for _ in range(options.rounds):
        for start in [leveret, *[rabbitmq] * (not options.alone)]:
            with start(port := free_port()) as pid:
                brokers.await_port(port)
                for name, workload in WORKLOADS.items():
                    samples[name].setdefault(start, []).append(measure(port, pid, workload))
    print(f"On {brokers.machine()}.\n")
    print("| Deliveries a second, and CPU for each | Leveret | RabbitMQ | Ratio |")
    print("| --- | ---: | ---: | ---: |")
    for name, by_broker in samples.items():
        medians = [
            [statistics.median(each) for each in zip(*runs, strict=True)]
            for runs in by_broker.values()
        ]
        cells = [f"{rate:,.0f}, {cpu:.1f} µs" for rate, cpu in medians]
        cells += [f"{medians[0][0] / rate:.1f}×" for rate, _ in medians[1:]]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
