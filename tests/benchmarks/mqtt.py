"""Messages between MQTT clients beside RabbitMQ and Mosquitto, idle clients, and retained topics.

Mosquitto is the one that MOSQUITTO names, or else Debian's.
"""

import argparse
import contextlib
import os
import select
import statistics
import subprocess
import threading
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

from leveret.broker.bench.meter import cpu_seconds, resident_mib
from tests.benchmarks import brokers
from tests.benchmarks.loads import require
from tests.support.mqtt import Mqtt
from tests.support.rabbitmq import free_port

WARM_SECONDS, SECONDS = 1, 4
AHEAD = 200  # Of the slowest subscriber, since every broker drops for one that is far behind.
WINDOW = 20  # A publisher's messages that await their PUBACK.
IDLE_CLIENTS = 10_000


class Workload(NamedTuple):
    size: int = 16
    qos: int = 0
    publishers: int = 1
    subscribers: int = 1


WORKLOADS = {
    "QoS 0, 16 B": Workload(),
    "QoS 1, 256 B": Workload(256, qos=1),
    "Fan-out to 100": Workload(subscribers=100),
    "Fan-in from 100": Workload(publishers=100),
}


class Counter:
    """Counts the packets that come on one socket, which must all be as long as the `sample`."""

    def __init__(self, client, sample, id_at=0):
        self.count = 0
        self._socket = client.socket
        self._socket.settimeout(None)
        self._size, self._head, self._id_at = len(sample), sample[0], id_at
        self._rest = b""

    def read(self):
        data, size = self._rest + self._socket.recv(1 << 18), self._size
        require(len(data) > len(self._rest), "the broker has hung up")
        count = len(data) // size
        self._rest, end = data[count * size :], count * size
        require(data[:end:size].count(self._head) == count, "a packet has another type or size")
        self.count += count
        if self._id_at:
            acks = bytearray(b"\x40\x02\0\0" * count)
            acks[2::4], acks[3::4] = (data[self._id_at + at : end : size] for at in (0, 1))
            self._socket.sendall(acks)


class Source:
    def __init__(self, client, topic, workload):
        self.count = 0
        self._socket = client.socket
        # Enough packet ids that none is used again while it is in flight.
        self._period = 2 * WINDOW if workload.qos else 1
        packets = [
            client.publish_packet(topic, b"x" * workload.size, workload.qos, id=number + 1)
            for number in range(self._period)
        ]
        self.sample, self._stream = packets[0], b"".join(packets) * (1 + AHEAD // self._period)
        self.acks = Counter(client, b"\x40\x02\0\0")

    def send(self, count):
        first, size = self.count % self._period, len(self.sample)
        self._socket.sendall(self._stream[first * size : (first + count) * size])
        self.count += count


def measure(port, pid, workload, warm_seconds=WARM_SECONDS, seconds=SECONDS):
    """Deliveries a second, and the broker's microseconds of CPU for each."""
    size, qos, publishers, subscribers = workload
    with contextlib.ExitStack() as stack:
        clients = [
            stack.enter_context(Mqtt(port)).connect(f"load{number}")
            for number in range(publishers + subscribers)
        ]
        sources = [Source(clients[n], f"load/{n:03}", workload) for n in range(publishers)]
        sample, counters = sources[0].sample, {}
        for client in clients[publishers:]:
            require(client.subscribe(("load/+", qos)) == [qos], "the subscription is refused")
            counters[client.socket.fileno()] = Counter(
                client, sample, qos * (len(sample) - size - 2)
            )
        readers, poll = list(counters.values()), select.poll()
        counters |= {
            client.socket.fileno(): s.acks for client, s in zip(clients, sources, strict=False)
        }
        for number in counters:
            poll.register(number, select.POLLIN)
        times = [time.monotonic() + warm_seconds, time.monotonic() + warm_seconds + seconds]
        sent, turn, marks = 0, 0, []
        while (done := min(each.count for each in readers)) < sent or times:
            if times and (now := time.monotonic()) >= times[0]:
                marks.append((now, sum(each.count for each in readers), cpu_seconds(pid)))
                del times[0]
                continue
            room = AHEAD - (sent - done) if times else 0
            for left in range(min(publishers, room), 0, -1):
                source, turn = sources[turn], (turn + 1) % publishers
                most = WINDOW - (source.count - source.acks.count) if qos else AHEAD
                if count := min(room // left, most):
                    source.send(count)
                    sent, room = sent + count, room - count
            require(ready := poll.poll(60_000), "nothing has moved for a minute")
            for number, _ in ready:
                counters[number].read()
        require(all(each.count == sent for each in readers), "more came than was sent")
    seconds, count, cpu = (last - start for start, last in zip(*marks, strict=True))
    return count / seconds, 1e6 * cpu / count


def idle_kib(port, pid, count, qos):
    """For each client with one subscription. The first few load what all of them share."""
    with contextlib.ExitStack() as stack:
        for number in range(-100, count):
            if not number:
                before = resident_mib(pid)
            client = stack.enter_context(Mqtt(port)).connect(f"idle-client-{number}")
            client.subscribe((f"idle/{number}", qos))
        return 1024 * (resident_mib(pid) - before) / count


leveret = partial(brokers.leveret_speaking, "mqtt")
rabbitmq = partial(brokers.rabbitmq_speaking, "mqtt")


@contextlib.contextmanager
def mosquitto(port):
    with brokers.scratch() as folder:
        config = Path(folder, "mosquitto.conf")
        # The other two send without delay by default.
        config.write_text(
            f"listener {port} 127.0.0.1\nallow_anonymous true\nset_tcp_nodelay true\n"
        )
        command = [os.environ.get("MOSQUITTO", "/usr/sbin/mosquitto"), "-c", config]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            try:
                yield process.pid
            finally:
                process.kill()


@contextlib.contextmanager
def started(broker):
    with broker(port := free_port()) as pid:
        brokers.await_port(port)
        yield port, pid


def retained(count):
    """Fill the store, and let a wildcard take it all while a bystander pings."""
    with started(leveret) as (port, pid), Mqtt(port) as client, Mqtt(port) as bystander:
        client.connect()
        bystander.connect()
        before, waits, is_over = resident_mib(pid), [], threading.Event()
        for first in range(0, count, 1000):
            topics = (f"site/{n % 100:02}/device/{n:08}" for n in range(first, first + 1000))
            client.socket.sendall(
                b"".join(client.publish_packet(t, bytes(16), 0, True) for t in topics)
            )
        client.publish("end")
        each_bytes = 2**20 * (resident_mib(pid) - before) / count

        def ping():
            while not is_over.wait(0.002):
                asked = time.monotonic()
                bystander.ping()
                waits.append(time.monotonic() - asked)

        sample = client.publish_packet("site/00/device/00000000", bytes(16), 0, True)
        counter, pinger, began = (
            Counter(client, sample),
            threading.Thread(target=ping),
            time.monotonic(),
        )
        pinger.start()
        try:
            client.socket.sendall(client.subscribe_packet("site/+/device/#"))
            require(client.socket.recv(5)[0] == 0x90, "no SUBACK")
            while counter.count < count:
                counter.read()
        finally:
            is_over.set()
        seconds = time.monotonic() - began
        pinger.join()
    print(
        f"\n{count:,} retained topics take {each_bytes:.0f} B each. A wildcard gets them in "
        f"{seconds:.1f} s, while another client's ping takes {1000 * statistics.median(waits):.1f} "
        f"ms, and {1000 * max(waits):.0f} ms at most."
    )


def main():
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="the median of so many is given")
    parser.add_argument("--alone", action="store_true", help="leave the other brokers out")
    parser.add_argument("--idle", type=int, default=IDLE_CLIENTS, help="how many idle clients")
    parser.add_argument("--retained", type=int, default=1_000_000, help="how many retained topics")
    options = parser.parse_args()
    brokers.allow_many_files()
    contenders = [leveret] if options.alone else [leveret, rabbitmq, mosquitto]
    samples = {name: {each: [] for each in contenders} for name in WORKLOADS}
    for _ in range(options.rounds):
        for broker in contenders:
            with started(broker) as running:
                for name, workload in WORKLOADS.items():
                    samples[name][broker].append(measure(*running, workload))
    print(f"On {brokers.machine()}.\n")
    print("| Deliveries a second, and CPU for each | Leveret | RabbitMQ | Mosquitto |")
    print("| --- | ---: | ---: | ---: |")
    for name, by_broker in samples.items():
        medians = [map(statistics.median, zip(*runs, strict=True)) for runs in by_broker.values()]
        print(f"| {name} | {' | '.join(f'{rate:,.0f}, {cpu:.2f} µs' for rate, cpu in medians)} |")
    for qos in (0, 1) if options.idle else ():
        cells = []
        for broker in contenders:
            with started(broker) as running:
                cells.append(f"{idle_kib(*running, options.idle, qos):.1f} KiB")
        print(f"| An idle client, subscribed with QoS {qos} | {' | '.join(cells)} |", flush=True)
    if options.retained:
        retained(options.retained)


if __name__ == "__main__":
    main()
