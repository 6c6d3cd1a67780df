"""Runs one workload against one broker."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from leveret.broker.bench import traffic as traffic_module
from leveret.broker.bench.errors import BenchError
from leveret.broker.bench.messages import method_frame
from leveret.broker.bench.meter import Meter, Result
from leveret.broker.bench.topology import Topology, removing, unique_name
from leveret.broker.bench.traffic import UNLIMITED, Consumer, Publisher, Stream, Template, Traffic
from leveret.broker.bench.workloads import DURABLE, SHAPES, Shape
from leveret.broker.client.blocking import BlockingClient, Dialer, close_all, explained
from leveret.protocol.methods import encode_method

COMPILED = not str(traffic_module.__file__).endswith(".py")

_STEP_SECONDS = 0.25
_CHURNING_CLIENTS = 8


@dataclass(frozen=True)
class Bench:
    dialer: Dialer
    seconds: float = 3.0
    rate: int = 5000
    depth: int = 500_000
    broker_pid: int | None = None
    #: Told now and then how far a timed run has come, from 0 to 1.
    on_progress: Callable[[float], None] = lambda _: None

    def run(self, workload: str) -> list[Result]:
        with explained():
            if workload == "backlog":
                return self._backlog()
            if workload == "latency":
                return [self._flow(workload, DURABLE, self.rate)]
            if workload == "connection-churn":
                return [self._connection_churn()]
            if workload == "queue-churn":
                return [self._queue_churn()]
            return [self._flow(workload, SHAPES[workload])]

    def _flow(self, workload: str, shape: Shape, rate: int = 0) -> Result:
        topology = Topology(shape)
        with topology.declared(self.dialer), self.connections() as connect:
            templates = topology.templates(self.dialer.frame_max)
            publishers = []
            consumers = []
            for methods, queues in topology.routes():
                stream = Stream(shape.size, UNLIMITED)
                stream.rate = float(rate)
                publishers.append(publisher(connect(), shape, stream, methods, templates))
                for queue in queues:
                    consumers += consumers_of(connect, topology, queue, stream)
            result = self.drive(workload, Traffic(publishers, consumers), self.seconds)
            self._check_depths(topology, 0 if consumers else result.count)
        return replace(result, unit="deliveries") if topology.copies() > 1 else result

    def _backlog(self) -> list[Result]:
        topology = Topology(DURABLE)
        [(methods, [queue])] = topology.routes()
        stream = Stream(DURABLE.size, self.depth)
        with topology.declared(self.dialer), self.connections() as connect:
            templates = topology.templates(self.dialer.frame_max)
            filler = publisher(connect(), DURABLE, stream, methods, templates)
            fill = self.drive("backlog-fill", Traffic([filler], []))
            self._check_depths(topology, self.depth)
            drainers = consumers_of(connect, topology, queue, stream)
            drain = self.drive("backlog-drain", Traffic([], drainers))
            self._check_depths(topology, 0)
        return [fill, drain]

    @contextlib.contextmanager
    def connections(self) -> Iterator[Callable[[], BlockingClient]]:
        """Opens connections for traffic. A delivery that comes before they close is an error."""
        opened: list[BlockingClient] = []

        def connect() -> BlockingClient:
            opened.append(self.dialer.open())
            return opened[-1]

        try:
            yield connect
            for client in opened:
                client.sock.settimeout(self.dialer.patience)
                client.close_channel()
                if client.deliveries:
                    raise BenchError("the broker sent an unexpected basic.deliver")
            close_all(opened)
        finally:
            for client in opened:
                client.sock.close()

    def drive(self, workload: str, traffic: Traffic, seconds: float | None = None) -> Result:
        """Publish for `seconds`, or else up to the streams' limits, and wait for the rest."""
        streams = traffic.streams
        meter = Meter(self.broker_pid)
        for stream in streams:
            stream.started = meter.started
        stop_at = meter.started + (seconds or float("inf"))
        moved_at, moved = meter.started, 0
        while not traffic.run_until(min(time.monotonic() + _STEP_SECONDS, stop_at)):
            now = time.monotonic()
            if now >= stop_at and all(stream.published for stream in streams):
                traffic.stop_publishing()
                stop_at = float("inf")
            elif now >= stop_at:
                stop_at = now + _STEP_SECONDS
            count = _count(traffic)
            activity = count + sum(publisher.confirmed for publisher in traffic.publishers)
            if activity > moved:
                moved_at, moved = now, activity
            elif now - moved_at > self.dialer.patience:
                raise _stalled(traffic, self.dialer.patience)
            meter.sample()
            # Drawing takes milliseconds, which would show as latency.
            if not streams[0].rate:
                done = (now - meter.started) / seconds if seconds else count / streams[0].limit
                self.on_progress(min(done, 1.0))
        return meter.result(workload, "messages", _count(traffic), streams[0].latencies)

    def _check_depths(self, topology: Topology, expected: int) -> None:
        with self.dialer.open() as client:
            for queue in topology.queues:
                if (depth := client.depth(queue)) != expected:
                    raise BenchError(f"{queue} holds {depth} messages in place of {expected}")

    def _connection_churn(self) -> Result:
        return self._repeat(
            "connection-churn",
            "connections",
            lambda: close_all(self.dialer.open_many(_CHURNING_CLIENTS)),
        )

    def _queue_churn(self) -> Result:
        names: list[str] = []
        with removing(self.dialer, names, []), self.connections() as connect:
            clients = [connect() for _ in range(_CHURNING_CLIENTS)]

            def ask_all(method: str, **fields: bool) -> None:
                for client, name in zip(clients, names, strict=True):
                    client.ask(encode_method(method, queue=name, **fields))
                for client in clients:
                    client.reply()

            def declare_and_delete() -> None:
                stem = unique_name()
                names.extend(f"{stem}-{index}" for index in range(len(clients)))
                ask_all("queue.declare", durable=True)
                ask_all("queue.delete")
                names.clear()

            return self._repeat("queue-churn", "queues", declare_and_delete)

    def _repeat(self, workload: str, unit: str, turn: Callable[[], None]) -> Result:
        meter = Meter(self.broker_pid)
        count = 0
        elapsed = reported = 0.0
        while elapsed < self.seconds:
            turn()
            count += _CHURNING_CLIENTS
            elapsed = time.monotonic() - meter.started
            if elapsed > reported + _STEP_SECONDS:
                reported = elapsed
                meter.sample()
                self.on_progress(min(elapsed / self.seconds, 1.0))
        return meter.result(workload, unit, count)


def publisher(
    client: BlockingClient,
    shape: Shape,
    stream: Stream,
    methods: list[bytes],
    templates: list[Template],
) -> Publisher:
    if shape.window:
        client.call("tx.select" if shape.transacted else "confirm.select")
    link = Publisher(
        client.sock, client.connection.framer, stream, methods, templates, shape.ahead, shape.window
    )
    if shape.transacted:
        link.commit = method_frame("tx.commit")
    return link


def consumers_of(
    connect: Callable[[], BlockingClient], topology: Topology, queue: str, stream: Stream
) -> list[Consumer]:
    shape = topology.shape
    order = topology.order(queue)
    consumers = []
    for _ in range(shape.consumers_per_queue):
        stream.copies = topology.copies()
        client = connect()
        consumer = Consumer(
            client.sock, client.connection.framer, stream, order, shape.prefetch > 0
        )
        consumer.rejects_first = shape.detour == "retry"
        if shape.pulled:
            consumer.pull(method_frame("basic.get", queue=queue), shape.prefetch)
        else:
            subscribe(client, queue, shape.prefetch)
        consumers.append(consumer)
    return consumers


def subscribe(client: BlockingClient, queue: str, prefetch: int) -> None:
    if prefetch:
        client.call("basic.qos", prefetch_count=prefetch)
    client.call("basic.consume", queue=queue, consumer_tag="load", no_ack=not prefetch)


def _count(traffic: Traffic) -> int:
    """Deliveries, or confirms where nobody consumes."""
    if any(stream.copies for stream in traffic.streams):
        return sum(stream.delivered for stream in traffic.streams)
    return sum(publisher.confirmed for publisher in traffic.publishers)


def _stalled(traffic: Traffic, seconds: float) -> BenchError:
    missing = sum(stream.missing() for stream in traffic.streams)
    unconfirmed = sum(publisher.unconfirmed() for publisher in traffic.publishers)
    return BenchError(
        f"nothing came for {seconds:g} s, with {missing} undelivered and {unconfirmed} unconfirmed"
    )
