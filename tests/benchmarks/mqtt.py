"""MQTT beside RabbitMQ and Mosquitto: messages, connections, sessions and retained topics.

Mosquitto is the one that MOSQUITTO names, or else Debian's.
"""

import contextlib
import os
import select
import statistics
import subprocess
import threading
import time
from functools import partial
from itertools import count as numbers
from pathlib import Path

from leveret.broker.bench.meter import resident_mib
from tests.benchmarks import brokers, speaking
from tests.benchmarks.loads import require
from tests.benchmarks.speaking import BUFFER_BYTES
from tests.support.mqtt import KINDS, Mqtt, Packets, packet
from tests.support.sockets import free_port

AHEAD = 200  # Of the slowest subscriber, since every broker drops for one that is far behind.
WINDOW = 20  # A publisher's messages that await their PUBACK.
IDLE_CLIENTS = 10_000


def _bounds(data, at=0):
    """Where the fields of the packet at `at` begin and end. The end may lie beyond the data."""
    size = 0
    for place, byte in enumerate(data[at + 1 : at + 5]):
        size |= (byte & 127) << 7 * place
        if byte < 128:
            return at + place + 2, at + place + 2 + size
    return 0, len(data) + 1


def _id_at(data, start):
    return start + 2 + int.from_bytes(data[start : start + 2])


class Client(speaking.Line, Packets):
    def __init__(self, target, name, version=4, web=False, **options):
        speaking.Line.__init__(self, target, "mqtt" if web else None)
        Packets.__init__(self, version)
        self.count = 0
        self._data = self._buffer = b""
        self.send(self.connect_packet(name, **options))
        require(self.take("CONNACK")[0][1] == 0, "the login is refused")

    def take(self, kind, most=1):
        """The fields of the next packets, of which there is at least one."""
        while _bounds(self._data)[1] > len(self._data):
            self._data += self.read()
        data, at, found, head = self._data, 0, [], KINDS.index(kind)
        while len(found) < most and (bounds := _bounds(data, at))[1] <= len(data):
            require(data[at] >> 4 == head, f"got {data[at : at + 20]} in place of {kind}")
            found.append(data[bounds[0] : bounds[1]])
            at = bounds[1]
        self._data = data[at:]
        return found

    def take_all(self, kind, count):
        found = []
        while len(found) < count:
            found += self.take(kind, count - len(found))
        return found

    def subscribe(self, text, qos=0):
        self.send(self.subscribe_packet((text, qos)))
        require(self.take("SUBACK")[0][-1] == qos, "the subscription is refused")

    def leave(self):
        self.send(packet("DISCONNECT"))
        while self.socket.recv(100) and not self.is_web:
            pass

    def count_alike(self, head):
        """Count and acknowledge what one read brings. All packets must be as long as the first."""
        if not self._buffer:
            self._buffer, self._end = bytearray(self._data).ljust(BUFFER_BYTES), len(self._data)
        data = self._buffer
        filled = self.read_into(data, self._end)
        start, size = _bounds(data[: min(filled, 5)])
        count = filled // size
        end = count * size
        require(data[:end:size].count(head) == count, "a packet has another type or size")
        self.count += count
        if head == 0x32 and count:
            ack, at = self.framed(packet("PUBACK", b"id")), _id_at(data, start)
            acks, step = bytearray(ack * count), len(ack)
            acks[step - 2 :: step], acks[step - 1 :: step] = (
                data[at:end:size],
                data[at + 1 : end : size],
            )
            self.socket.sendall(acks)
        self._end = filled - end
        if 0 < end < filled:
            memoryview(data)[: self._end] = memoryview(data)[end:filled]


class Source:
    def __init__(self, client, topic, size, qos, ahead):
        self.count, self.client = 0, client
        # Enough packet ids that none is used again while it is in flight.
        self._period = 2 * WINDOW if qos or client.version == 5 else 1
        packets = [
            client.publish_packet(
                topic,
                b"x" * size,
                qos,
                id=number + 1,
                content_type="application/json",
                response_topic="replies/7",
                correlation=b"request-%04d" % number,
                pairs=[("trace", f"{number:032}"), ("unit", "kPa")],
            )
            for number in range(self._period)
        ]
        self._size = len(client.framed(packets[0]))
        self._stream = memoryview(
            b"".join(map(client.framed, packets)) * (2 + ahead // self._period)
        )

    def send(self, count):
        first, size = self.count % self._period, self._size
        self.client.socket.sendall(self._stream[first * size : (first + count) * size])
        self.count += count


def stream(target, size=16, qos=0, publishers=1, subscribers=1, group="", ahead=AHEAD, **how):
    """Yields deliveries. In version 5 each message has properties that differ from the last's."""
    with contextlib.ExitStack() as stack:
        clients = [
            stack.enter_context(Client(target, f"load{number}", **how))
            for number in range(publishers + subscribers)
        ]
        sources = [Source(clients[n], f"load/{n:03}", size, qos, ahead) for n in range(publishers)]
        readers, poll = clients[publishers:], select.poll()
        for client in readers:
            client.subscribe(f"{group}load/+", qos)
        by_number = {each.fileno(): (each, 0x40) for each in clients[:publishers]}
        by_number |= {each.fileno(): (each, 0x30 | qos << 1) for each in readers}
        for number in by_number:
            poll.register(number, select.POLLIN)
        sent = turn = done = delivered = 0
        is_over = False
        while done < sent or not is_over:
            room = 0 if is_over else ahead - (sent - done)
            for left in range(min(publishers, room), 0, -1):
                source, turn = sources[turn], (turn + 1) % publishers
                most = WINDOW - (source.count - source.client.count) if qos else ahead
                if count := min(room // left, most):
                    source.send(count)
                    sent, room = sent + count, room - count
            require(ready := poll.poll(60_000), "nothing has moved for a minute")
            for number, _ in ready:
                Client.count_alike(*by_number[number])
            counts = [each.count for each in readers]
            done, before, delivered = sum(counts) if group else min(counts), delivered, sum(counts)
            is_over = yield delivered - before
        require(delivered == sent * (1 if group else subscribers), "more came than was sent")


def exactly_once(target, window=10):
    """Both ends have sessions that last."""
    with (
        Client(target, "twice-from", clean=False) as sender,
        Client(target, "twice-to", clean=False) as receiver,
    ):
        receiver.subscribe("twice", 2)
        messages = [sender.publish_packet("twice", bytes(256), 2) for _ in range(window)]
        while True:
            sender.send(*messages)
            sender.send(*[packet("PUBREL", id) for id in sender.take_all("PUBREC", window)])
            got = receiver.take_all("PUBLISH", window)
            receiver.send(*[packet("PUBREC", each[7:9]) for each in got])
            receiver.send(*[packet("PUBCOMP", id) for id in receiver.take_all("PUBREL", window)])
            sender.take_all("PUBCOMP", window)
            if (yield window):
                return


def backlog(target, count=1000):
    """Mosquitto keeps no more for a session."""
    with Client(target, "away", clean=False) as away, Client(target, "filler") as filler:
        away.subscribe("backlog", 1)
        away.leave()
        messages = [filler.publish_packet("backlog", bytes(256), 1) for _ in range(WINDOW)]
        while True:
            for _ in range(count // WINDOW):
                filler.send(*messages)
                filler.take_all("PUBACK", WINDOW)
            with Client(target, "away", clean=False) as back:
                while back.count < count:
                    got = back.take("PUBLISH", count)
                    back.send(*[packet("PUBACK", each[9:11]) for each in got])
                    back.count += len(got)
                back.leave()
            if (yield count):
                return


def connecting(target, **how):
    for number in numbers():
        with Client(target, f"visitor{number}", **how) as client:
            client.leave()
        if (yield 1):
            return


def subscribing(target, at_once=20):
    with Client(target, "fickle") as client:
        for first in numbers(0, at_once):
            filters = [f"site/{first + n}/+/state" for n in range(at_once)]
            client.send(*map(client.subscribe_packet, filters))
            client.take_all("SUBACK", at_once)
            client.send(*map(client.unsubscribe_packet, filters))
            client.take_all("UNSUBACK", at_once)
            if (yield at_once):
                return


def retaining(target, topics=1000):
    with Client(target, "sensor") as client:
        messages = [client.publish_packet(f"kept/{n}", bytes(64), 0, True) for n in range(topics)]
        while True:
            client.send(*messages, packet("PINGREQ"))
            client.take("PINGRESP")
            if (yield topics):
                return


WORKLOADS = {
    "QoS 0, 16 B": stream,
    "QoS 1, 256 B": partial(stream, size=256, qos=1),
    "QoS 2, 256 B, lasting sessions": exactly_once,
    "QoS 0, 256 KiB": partial(stream, size=256 << 10, ahead=4),
    "Version 5 with properties": partial(stream, size=256, version=5),
    "Fan-out to 100": partial(stream, subscribers=100),
    "Fan-in from 100": partial(stream, publishers=100),
    "Shared by 10": partial(stream, size=256, subscribers=10, group="$share/workers/"),
    "Retaining a message": retaining,
    "A session's backlog, in and out": backlog,
    "Connect and disconnect": connecting,
    "Subscribe and unsubscribe": subscribing,
    "WebSocket: QoS 0, 16 B": partial(stream, web=True),
    "WebSocket: QoS 1, 256 B": partial(stream, size=256, qos=1, web=True),
    "WebSocket: QoS 0, 256 KiB": partial(stream, size=256 << 10, ahead=4, web=True),
    "WebSocket: fan-out to 100": partial(stream, subscribers=100, web=True),
    "WebSocket: connect and disconnect": partial(connecting, web=True),
}


def lacks(broker, name, target):
    if broker == "RabbitMQ":
        return name.startswith(("QoS 2", "Shared"))
    return name.startswith("WebSocket") and target.web_port is None


@contextlib.contextmanager
def mosquitto():
    """Not every build of it has WebSockets."""
    with brokers.scratch() as folder:
        config, port = Path(folder, "mosquitto.conf"), free_port()
        # The other two send without delay by default.
        config.write_text(
            f"listener {port} 127.0.0.1\nallow_anonymous true\nset_tcp_nodelay true\n"
        )
        command = [os.environ.get("MOSQUITTO", "/usr/sbin/mosquitto"), "-c", config]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            try:
                yield speaking.listening(process.pid, port, None)
            finally:
                process.kill()


def idle_kib(target, count):
    """For each client with one subscription. The first few load what all of them share."""
    with contextlib.ExitStack() as stack:
        for number in range(-100, count):
            if not number:
                before = resident_mib(target.pid)
            stack.enter_context(Client(target, f"idle-client-{number}")).subscribe(f"idle/{number}")
        return 1024 * (resident_mib(target.pid) - before) / count


def retained(target, count):
    """Fill the store, and let a wildcard take it all while a bystander pings."""
    with Client(target, "reader") as client, Mqtt(target.port).connect() as bystander:
        before, waits, is_over = resident_mib(target.pid), [], threading.Event()
        for first in range(0, count, 1000):
            topics = (f"site/{n % 100:02}/device/{n:08}" for n in range(first, first + 1000))
            client.send(*(client.publish_packet(each, bytes(16), 0, True) for each in topics))
        client.send(client.publish_packet("end", qos=1))
        client.take("PUBACK")
        each_bytes = 2**20 * (resident_mib(target.pid) - before) / count

        def ping():
            while not is_over.wait(0.002):
                asked = time.monotonic()
                bystander.ping()
                waits.append(time.monotonic() - asked)

        pinger, began = threading.Thread(target=ping), time.monotonic()
        pinger.start()
        try:
            client.subscribe("site/+/device/#")
            while client.count < count:
                client.count_alike(0x31)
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
    parser = speaking.parser_for(__spec__.name, __doc__)
    parser.add_argument("--idle", type=int, default=IDLE_CLIENTS, help="how many idle clients")
    parser.add_argument("--retained", type=int, default=1_000_000, help="how many retained topics")
    options = parser.parse_args()
    brokers.allow_many_files()
    contenders = {"Leveret": partial(speaking.leveret, "mqtt")}
    if not options.alone:
        contenders |= {"RabbitMQ": partial(speaking.rabbitmq, "mqtt"), "Mosquitto": mosquitto}
    speaking.compare(contenders, WORKLOADS, options, lacks)
    if options.idle and not options.only:
        cells = []
        for start in contenders.values():
            with start() as target:
                cells.append(f"{idle_kib(target, options.idle):.1f} KiB")
        print(f"| An idle client with a subscription | {' | '.join(cells)} | |", flush=True)
    if options.retained and not options.only:
        with speaking.leveret("mqtt") as target:
            retained(target, options.retained)


if __name__ == "__main__":
    main()
