"""What the benchmarks of MQTT and STOMP share: sockets, timing and the table."""

import argparse
import contextlib
import socket
import statistics
import struct
import sys
import time
from typing import NamedTuple

from leveret.broker.bench.meter import cpu_seconds
from tests.benchmarks import brokers
from tests.benchmarks.loads import require
from tests.support.sockets import free_port

WARM_SECONDS, SECONDS = 0.3, 1.0
BUFFER_BYTES = 1 << 20
_UPGRADE = (
    "GET /ws HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    "Sec-WebSocket-Key: MDEyMzQ1Njc4OWFiY2RlZg==\r\nSec-WebSocket-Version: 13\r\n"
    "Sec-WebSocket-Protocol: {}\r\n\r\n"
)


class Target(NamedTuple):
    pid: int
    port: int
    web_port: int | None


class Line:
    """A TCP socket, or a WebSocket if it has a `subprotocol`."""

    def __init__(self, target, subprotocol=None):
        self.is_web = subprotocol is not None
        port = target.web_port if self.is_web else target.port
        self.socket = socket.create_connection(("127.0.0.1", port), 60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._rest, self._left = b"", 0
        if self.is_web:
            self.socket.sendall(_UPGRADE.format(subprotocol).encode())
            answer = b""
            while not answer.endswith(b"\r\n\r\n"):
                answer += self._receive()
            require(answer.startswith(b"HTTP/1.1 101"), f"the upgrade is refused: {answer}")

    def framed(self, packet):
        """As browsers do, in a frame of its own. Its mask of zeros saves a broker no work."""
        if not self.is_web:
            return packet
        if (size := len(packet)) < 126:
            return struct.pack(">BB4x", 0x82, 0x80 | size) + packet
        layout, mark = (">BBH4x", 0xFE) if size < 1 << 16 else (">BBQ4x", 0xFF)
        return struct.pack(layout, 0x82, mark, size) + packet

    def send(self, *packets):
        self.socket.sendall(b"".join(map(self.framed, packets)))

    def _receive(self):
        require(data := self.socket.recv(1 << 18), "the broker has hung up")
        return data

    def read(self):
        """What one read brings, without a WebSocket's framing."""
        if not self.is_web:
            return self._receive()
        data, at = self._rest + self._receive(), self._left
        parts = [data[:at]]
        while at + 2 <= len(data):
            size = data[at + 1]
            start = at + (2 if size < 126 else 4 if size == 126 else 10)
            if start > len(data):
                break
            at = start + (size if size < 126 else int.from_bytes(data[at + 2 : start]))
            parts.append(data[start:at])
        self._rest, self._left = data[at:], max(at - len(data), 0)
        return b"".join(parts)

    def read_into(self, buffer, at=0):
        """Returns where the data ends. Fresh memory for large reads would limit the rate."""
        if self.is_web:
            data = self.read()
            buffer[at : at + len(data)] = data
            return at + len(data)
        require(size := self.socket.recv_into(memoryview(buffer)[at:]), "the broker has hung up")
        return at + size

    def fileno(self):
        return self.socket.fileno()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()


def measure(target, workload, warm_seconds=WARM_SECONDS, seconds=SECONDS):
    """Operations a second, and the broker's microseconds of CPU for each.

    A workload is a generator function that yields how many operations it has finished since it last
    did. It is sent True when the time is up, and then checks and ends what is under way.
    """
    steps, figures = workload(target), []
    for length in (warm_seconds, seconds):
        began, cpu, count = time.monotonic(), cpu_seconds(target.pid), 0
        while not count or time.monotonic() < began + length:
            count += next(steps)
        figures = count / (time.monotonic() - began), 1e6 * (cpu_seconds(target.pid) - cpu) / count
    with contextlib.suppress(StopIteration):
        while True:
            steps.send(True)
    return figures


def _listeners(protocol):
    port, web_port = free_port(), free_port()
    settings = {f"{protocol}.listeners.tcp.1": f"127.0.0.1:{port}"}
    settings |= {f"web_{protocol}.tcp.ip": "127.0.0.1", f"web_{protocol}.tcp.port": web_port}
    return settings, port, web_port


def listening(pid, port, web_port):
    for each in filter(None, (port, web_port)):
        brokers.await_port(each)
    return Target(pid, port, web_port)


@contextlib.contextmanager
def leveret(protocol):
    settings, *ports = _listeners(protocol)
    with brokers.leveret(sys.executable, settings=settings) as running:
        yield listening(running.pid, *ports)


@contextlib.contextmanager
def rabbitmq(protocol):
    settings, *ports = _listeners(protocol)
    with brokers.rabbitmq(plugins=(f"rabbitmq_web_{protocol}",), settings=settings) as running:
        yield listening(running.pid, *ports)


def parser_for(module, description):
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    parser.add_argument("--rounds", type=int, default=1, help="the median of so many is given")
    parser.add_argument("--alone", action="store_true", help="leave the other brokers out")
    parser.add_argument("--only", default="", help="the workloads with this in their name")
    return parser


def compare(contenders, workloads, options, lacks=lambda broker, name, target: False):
    """Print a row for each workload. Its ratio is of the CPU, to the best other broker's."""
    samples = {
        name: {each: [] for each in contenders} for name in workloads if options.only in name
    }
    for _ in range(options.rounds):
        for broker, start in contenders.items():
            with start() as target:
                for name, runs in samples.items():
                    if not lacks(broker, name, target):
                        runs[broker].append(measure(target, workloads[name]))
    print(f"On {brokers.machine()}.\n")
    print(f"| A second, and CPU for each | {' | '.join(contenders)} | Ratio of CPU |")
    print("| --- |" + " ---: |" * (len(contenders) + 1))
    for name, runs in samples.items():
        medians = [[*map(statistics.median, zip(*each, strict=True))] for each in runs.values()]
        cells = [f"{each[0]:,.0f}, {each[1]:,.2f} µs" if each else "None" for each in medians]
        others = [each[1] for each in medians[1:] if each]
        ratio = f"{min(others) / medians[0][1]:.1f}×" if others else ""
        print(f"| {name} | {' | '.join(cells)} | {ratio} |", flush=True)
