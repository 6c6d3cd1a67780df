"""Links within a broker and to another, while connections are cut and both lose their power.

Each flow has numbered messages, one publisher and one consumer. What was confirmed must arrive, in
order. Within one broker it must arrive once, apart from a redelivery that says that it is one.
"""

import contextlib
from collections import deque
from dataclasses import dataclass, field
from random import Random

from leveret.broker.access.principal import OPERATOR
from leveret.broker.core.settings import Settings
from leveret.broker.operations.parameters import Parameters
from leveret.broker.state.policies import Policy
from leveret.storage.errors import StorageError
from tests.crash import faults
from tests.crash.disk import PLENTY, SimulatedDisk
from tests.crash.loop import Crash
from tests.crash.machine import Machine
from tests.crash.network import NetworkLoop

LIVES = 3
_URIS = {"near": "amqp://", "far": "amqp://far"}
_SMALL = {"x-max-length": 3, "x-overflow": "reject-publish"}
_TYPES = {"queue": {}, "quorum": {"x-queue-type": "quorum"}, "stream": {"x-queue-type": "stream"}}


@dataclass
class Flow:
    """From `kind` at the broker `start` to the queue `name` at `end`. `near` runs every link."""

    name: str
    start: str
    end: str
    kind: str
    sent: int = 0
    owed: set = field(default_factory=set)
    arrived: dict = field(default_factory=dict)  # In order.
    in_this_life: set = field(default_factory=set)
    has_run: bool = False  # From then on, a link misses nothing that its exchange is sent.
    is_consumed: bool = False

    @property
    def source(self):
        return f"{self.name}-in"

    @property
    def is_within(self):
        return self.start == self.end == "near"

    @property
    def has_exchange(self):
        return self.kind not in _TYPES


class LinkSimulation:
    def __init__(self, seed):
        self.random = random = Random(seed)
        self.disks = {name: SimulatedDisk(Random(f"{seed} {name}")) for name in _URIS}
        self.settings = Settings(
            segment_bytes=random.choice([4000, 16_000]),
            message_memory_bytes=random.choice([1, 8000, 64 << 20]),
            disk_free_limit_bytes=random.choice([0, 3000]),
            memory_limit_bytes=PLENTY,
        )
        ways = [("near", "near"), ("near", "far"), ("far", "near"), ("far", "far")]
        flows = [(*way, kind) for way in ways for kind in (*_TYPES, "exchange")]
        flows += [("far", "near", "federation")] * 2
        drawn = [flows[random.randrange(3)], *random.sample(flows, 3)]
        self.flows = {f"q{n}": Flow(f"q{n}", *each) for n, each in enumerate(drawn)}
        self.bounded = {name for name in self.flows if random.random() < 0.5}
        self.now = 0.0
        self.seen = self.disks["near"].seen

    def run(self):
        for _ in range(LIVES):
            with contextlib.suppress(Crash):
                self.live(self.trouble)
            for disk in self.disks.values():
                faults.end_life(disk, self.random)
        self.live(self.calm)
        return self.seen

    def live(self, act):
        latencies = self.random.choice([[0], [0, 0.001, 0.02]])
        self.loop = loop = NetworkLoop(self.now, lambda: self.random.choice(latencies))
        self.machines, self.clients = {}, {}
        self.unconfirmed = {name: deque() for name in _URIS}
        self.confirmed = dict.fromkeys(_URIS, 0)
        self.unacked = deque()
        self.is_calm = False
        for flow in self.flows.values():
            flow.in_this_life, flow.is_consumed = set(), False
        try:
            with contextlib.ExitStack() as running:
                for name in self.random.sample(list(_URIS), 2):
                    machine = Machine(self.settings, self.disks[name], self.failed, loop=loop)
                    self.machines[name] = running.enter_context(machine)
                    loop.hosts[name] = machine.service
                self.declare()
                act()
        except StorageError as error:
            assert "Input/output error" in str(error), error
        finally:
            self.now = loop.now + 1
            for client in self.clients.values():
                if client.errors:
                    raise client.errors[0]

    def failed(self, error):
        assert "Input/output error" in str(error), error
        raise Crash

    def declare(self):
        for name, machine in self.machines.items():
            self.clients[name] = machine.connect(lambda method, at=name: self.on_event(at, method))
            self.clients[name].call("confirm.select")
            self.clients[name].call("basic.qos", prefetch_count=2)
        for flow in self.flows.values():
            start, end = self.clients[flow.start], self.clients[flow.end]
            limit = _SMALL if flow.name in self.bounded else {}
            end.call("queue.declare", queue=flow.name, durable=True, arguments=limit)
            if not flow.has_exchange:
                arguments = _TYPES[flow.kind]
                start.call("queue.declare", queue=flow.source, durable=True, arguments=arguments)
            for client in [start, end][: flow.has_exchange + (flow.kind == "federation")]:
                client.call("exchange.declare", exchange=flow.source, type="direct", durable=True)
            if flow.kind == "federation":
                end.call("queue.bind", queue=flow.name, exchange=flow.source)
            self.define(flow)

    def define(self, flow):
        """Again and again, as an operator does who changes a link's prefetch."""
        near, prefetch = self.machines["near"], self.random.choice([1, 3, 1000])
        component, value = "shovel", {"reconnect-delay": 1, "prefetch-count": prefetch}
        if flow.kind == "federation":
            component = "federation-upstream"
            value["uri"] = _URIS["far"]
        else:
            value |= {"src-uri": _URIS[flow.start], "dest-uri": _URIS[flow.end]}
            value["src-exchange" if flow.has_exchange else "src-queue"] = flow.source
            value["dest-queue"] = flow.name
            if flow.kind == "stream":
                value["src-consumer-args"] = {"x-stream-offset": "first"}

        def put():
            Parameters(near.node).set("/", component, flow.name, value, OPERATOR)
            if flow.kind == "federation":
                pattern, definition = f"^{flow.source}$", {component: flow.name}
                near.admin.set_policy("/", Policy(flow.name, pattern, "exchanges", 0, definition))

        near.node.turns.call_soon(put)

    def link_of(self, flow):
        links = self.machines["near"].service.links
        named = [each for each in links.federation() if each.upstream.name == flow.name]
        return next(iter(named), None) or links.shovels.get(("/", flow.name))

    def on_event(self, at, method):
        if method.name == "basic.ack":
            for _ in range(method.delivery_tag - self.confirmed[at]):
                flow, number, is_owed = self.unconfirmed[at].popleft()
                flow.owed |= {number} if is_owed else set()
            self.confirmed[at] = method.delivery_tag
        elif method.name == "basic.deliver":
            self.unacked.append((at, method.delivery_tag))
            self.check(self.flows[method.consumer_tag], method)
        elif method.name == "connection.close":
            raise Crash

    def check(self, flow, delivery):
        number = int(delivery.body.partition(b":")[0])
        if flow.is_within or (self.is_calm and number > self.last_troubled[flow.name]):
            assert number not in flow.in_this_life, f"twice: {number} of {flow}"
        if number in flow.arrived:
            self.seen.add("a repeat")
            assert delivery.redelivered or not flow.is_within, f"not flagged: {number} of {flow}"
        elif number in flow.owed:
            overtaken = {each for each in flow.owed if each < number} - flow.arrived.keys()
            assert not overtaken, f"order: {number} before {overtaken} of {flow}"
        flow.arrived[number] = None
        flow.in_this_life.add(number)
        self.seen.add(f"{flow.kind} from {flow.start} to {flow.end}")

    # What happens in a life

    def trouble(self):
        random, flows = self.random, list(self.flows.values())
        faults.arm(random.choice(list(self.disks.values())), random, within=600)
        actions = {
            lambda: self.publish(random.choice(flows)): 12,
            lambda: self.consume(random.choice(flows)): 1,
            self.acknowledge: 8,
            lambda: self.loop.run_for(random.choice([0, 0.001, 0.01, 0.1, 1.1])): 8,
            lambda: self.loop.cut(random): 0.6,
            lambda: self.define(random.choice(flows)): 0.4,
            lambda: faults.fill_for_a_while(self.disks["near"], self.loop, random): 0.1,
        }
        for action in random.choices(list(actions), actions.values(), k=random.randrange(200)):
            action()

    def publish(self, flow):
        link, store = self.link_of(flow), self.machines["near"].node.store
        if link and link.source.is_open and store.latest_batch() <= store.durable:
            flow.has_run = True
        flow.sent += 1
        body = b"%d:" % flow.sent + self.random.randbytes(self.random.choice([0, 300]))
        exchange, key = (flow.source, "") if flow.has_exchange else ("", flow.source)
        self.unconfirmed[flow.start].append((flow, flow.sent, flow.has_run or not exchange))
        self.clients[flow.start].publish(key, body, exchange, delivery_mode=2)

    def consume(self, flow):
        if not flow.is_consumed:
            flow.is_consumed = True
            client = self.clients[flow.end]
            client.send("basic.consume", queue=flow.name, consumer_tag=flow.name, nowait=True)

    def acknowledge(self):
        if self.unacked:
            at, tag = self.unacked.popleft()
            self.clients[at].send("basic.ack", delivery_tag=tag)

    def calm(self):
        """With no help, all that is owed arrives, and so does what is published now."""
        flows = self.flows.values()
        self.last_troubled = {flow.name: flow.sent for flow in flows}
        self.is_calm = True
        self.loop.run_for(10)
        for flow in flows:
            self.consume(flow)
            for _ in range(5):
                self.publish(flow)

        def is_through():
            self.acknowledge()
            links = [self.link_of(flow) for flow in flows]
            is_running = all(link.state == "running" and not link.pump.held() for link in links)
            return is_running and all(flow.sent in flow.arrived for flow in flows)

        self.loop.run_until(is_through, 300)
        for flow in flows:
            assert flow.owed <= flow.arrived.keys(), f"lost: {flow}"
