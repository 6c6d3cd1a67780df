"""MQTT clients with sessions that last, while the broker loses its power.

What is published with QoS 2 must arrive once and in order, and with QoS 1 at least once. No session
and no acknowledged retained message may be lost, and no client may stay "online" after a crash.
"""

import io
import struct

from leveret.broker.core.settings import Listeners
from tests.crash import faults
from tests.crash.lives import Lives
from tests.crash.machine import Wire
from tests.support.mqtt import Packets, packet, read_packet

IDS = 6  # So few that an id which is wrongly kept loses a message.


class Device(Packets):
    """Its own state outlasts the broker's lives."""

    def __init__(self, simulation, name, **options):
        super().__init__(simulation.random.choice([4, 5]))
        self.simulation, self.name, self.options = simulation, name, options
        self.is_connected = self.has_connected = False
        self._wire = None

    def connect(self):
        """An earlier connection is left for the broker to take over."""
        machine = self.simulation.machine
        connection = machine.service.protocol_for("mqtt", None)

        def on_bytes(data):
            machine.loop.call_soon(self._read, wire, data)

        wire = self._wire = Wire(machine.loop, connection, on_bytes)
        connection.connection_made(wire)
        self.is_connected = False
        self.send(self.connect_packet(self.name, **self.options))

    def send(self, data):
        self._wire.send(data)

    def answer(self, kind, id):
        self.send(packet(kind, struct.pack(">H", id)))

    def _read(self, wire, data):
        stream = io.BytesIO(data)
        while wire is self._wire and stream.tell() < len(data):
            found = read_packet(stream, self.version)
            if found.kind == "CONNACK":
                is_kept = self.has_connected and not self.options.get("clean", True)
                assert not found.reason and found.codes[0] >= is_kept, f"{self.name}: {found}"
                self.is_connected = self.has_connected = True
                self.begin()
            else:
                self.take(found)

    def begin(self):
        pass

    def take(self, found):
        pass


class Sender(Device):
    def __init__(self, simulation, qos):
        super().__init__(simulation, f"qos{qos}", clean=False, session_expiry=3600)
        self.qos, self.count, self.last_accepted = qos, 0, -1
        self.unfinished = {}  # By packet id: the message's number, or None once it is received.

    def publish(self):
        free = [id for id in range(1, IDS + 1) if id not in self.unfinished]
        if self.is_connected and free:
            self.unfinished[free[0]] = self.count
            self.count += 1
            self._send(free[0], False)

    def _send(self, id, dup):
        if (number := self.unfinished[id]) is None:
            self.answer("PUBREL", id)
        else:
            body = (b"%d" % number).ljust(self.simulation.size)
            self.send(self.publish_packet(f"data/{self.name}", body, self.qos, True, id, dup))

    def begin(self):
        for id in self.unfinished:
            self.simulation.seen.add(f"{self.name} goes on with an unfinished publish")
            self._send(id, True)

    def take(self, found):
        if found.kind in ("PUBACK", "PUBREC"):
            assert found.reason < 128, found
            self.last_accepted = max(self.last_accepted, self.unfinished[found.id])
        if found.kind == "PUBREC":
            self.unfinished[found.id] = None
            self._send(found.id, False)
        elif found.kind != "DISCONNECT":
            del self.unfinished[found.id]


class Receiver(Device):
    def __init__(self, simulation):
        super().__init__(simulation, "receiver", clean=False, session_expiry=3600)
        self.numbers = {1: [], 2: []}
        self.is_subscribed = False
        self._unreleased = set()

    def begin(self):
        if not self.is_subscribed:
            self.send(self.subscribe_packet(("data/+", 2)))

    def take(self, found):
        self.is_subscribed |= found.kind == "SUBACK"
        if found.kind == "PUBREL":
            self._unreleased.discard(found.id)
            self.answer("PUBCOMP", found.id)
        elif found.kind == "PUBLISH":
            if found.qos == 2 and found.id in self._unreleased:
                self.simulation.seen.add("a delivery comes again under its id")
            else:
                self.numbers[found.qos].append(int(found.body))
            self._unreleased |= {found.id} if found.qos == 2 else set()
            self.answer("PUBACK" if found.qos == 1 else "PUBREC", found.id)
            once = self.numbers[2]
            assert not once or once[-1] == len(once) - 1, f"with QoS 2 there came {once[-9:]}"


class Lamp(Device):
    def __init__(self, simulation):
        super().__init__(
            simulation, "lamp", will={"topic": "lamp", "body": b"offline", "retain": 1}
        )

    def begin(self):
        self.send(self.publish_packet("lamp", b"online", 1, True))


class Inspector(Device):
    def __init__(self, simulation):
        super().__init__(simulation, "inspector")
        self.retained = {}

    def begin(self):
        self.send(self.subscribe_packet("#"))

    def take(self, found):
        if found.retain:
            self.retained[found.topic] = found.body


class MqttSimulation(Lives):
    def __init__(self, seed):
        super().__init__(seed)
        random = self.random
        self.settings.mqtt_queue_type = random.choice(["classic", "quorum"])
        self.settings.plugin_listeners = {"mqtt": Listeners([])}
        self.size = random.choice([0, 300])
        self.senders, self.receiver = [Sender(self, 1), Sender(self, 2)], Receiver(self)
        self.lamp = Lamp(self)
        self.devices = [*self.senders, self.receiver, self.lamp]

    def begin(self):
        self.check_retained()
        for device in self.devices:
            device.connect()

    def check_retained(self):
        inspector, count = Inspector(self), self.machine.node.vhosts["/"].retained.count
        inspector.connect()
        self.machine.loop.run_until(lambda: len(inspector.retained) == count)
        inspector.send(packet("DISCONNECT"))
        for sender in self.senders:
            number = int(inspector.retained.get(f"data/{sender.name}", -1))
            assert number >= sender.last_accepted, f"{sender.name} retains number {number}"
        if self.lamp.has_connected:
            self.seen.add("a will follows a crash")
            assert inspector.retained.get("lamp") == b"offline", inspector.retained

    def trouble(self):
        random, loop = self.random, self.machine.loop
        faults.arm(self.disk, random, within=200)
        actions = {
            lambda: self.receiver.is_subscribed and random.choice(self.senders).publish(): 12,
            lambda: loop.run_for(random.choice([0, 0.001, 0.01, 0.1, 1.1])): 8,
            lambda: random.choice(self.devices).connect(): 1,
            lambda: faults.fill_for_a_while(self.disk, loop, random): 0.1,
        }
        for action in random.choices(list(actions), actions.values(), k=random.randrange(120)):
            action()

    def calm(self):
        loop, numbers = self.machine.loop, self.receiver.numbers
        loop.run_until(lambda: not any(each.unfinished for each in self.senders))
        vhost = self.machine.node.vhosts["/"]

        def is_through():
            notes = sorted(key for key, _ in vhost.notes.items())
            is_empty = not any(queue.total() for queue in vhost.queues.values())
            return is_empty and notes == [b"cqos1", b"cqos2", b"creceiver", b"wlamp"]

        loop.run_until(is_through, 300)
        loop.run_for(5)  # For what might still come twice.
        assert set(numbers[1]) == set(range(self.senders[0].count)), f"QoS 1: {numbers[1]}"
        assert numbers[2] == list(range(self.senders[1].count)), f"QoS 2: {numbers[2]}"
