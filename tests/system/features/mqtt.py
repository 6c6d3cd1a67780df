"""MQTT devices on a node. Whatever happens there, each message arrives once and in order, and a
device that has gone does not stay online. A session keeps its filters, and a lost right stays lost.
"""

import contextlib

from tests.support.exactly_once import Pair
from tests.support.mqtt import NO_LOCAL
from tests.system.features.stomp import connected
from tests.system.patience import lasting

NOT_AUTHORIZED = 135


class Sensor:
    """It loses the right to a topic before the conditions, and gets it back after them."""

    def __init__(self, site, dial):
        self._site, self._dial = site, dial
        self._login = (site.add_user("sensor"), "secret")
        with dial().resume("sensor", login=self._login) as client:
            client.subscribe(("secret", 1))
            client.subscribe(("room/#", 1 | NO_LOCAL), ids=[1])
            client.subscribe(("room/lamp", 0), ids=[2])
            site.permit_topics("sensor", read="^room")
            assert client.last_words() == NOT_AUTHORIZED
        with dial().connect() as other:
            other.publish("secret", b"kept")

    def faults(self):
        with self._dial() as client:
            if client.try_connect("sensor", clean=False, login=self._login) != NOT_AUTHORIZED:
                yield "Isolation: a session resumes with a topic that was revoked"
        self._site.permit_topics("sensor")
        with self._dial().resume("sensor", login=self._login) as client:
            kept = client.bodies(1)
            client.publish("room/lamp", b"own")
            own = client.message()
            if (kept, own.body, own.qos, own.properties["ids"]) != ([b"kept"], b"own", 0, [2]):
                yield f"Balance: a session that has its topic again gets {kept}, and then {own}"
        with connected(self._site, False, login="sensor", passcode="secret") as client:
            client.call("SUBSCRIBE", destination="/topic/secret", id=1)
            self._site.permit_topics("sensor", read="^room")
            assert client.expect("ERROR")["message"] == "access_refused"
        with self._dial().connect("sensor", login=self._login) as client:
            client.disconnect()


class Devices:
    def __init__(self, node, random):
        self.node = node
        self.window = random.choice([1, 8, 30])
        self.size = random.choice([0, 1000, 70_000])
        self._earlier_faults = []

    def __str__(self):
        return f"MQTT on {self.node.name}: QoS 2, {self.window} at once, of {self.size} B"

    def _port(self):
        door = self.node.door
        return door.process.poll() is None and door.port_of("mqtt")

    def start(self, cleanup):
        self._pair = Pair(self._port, self.window, self.size, pause_seconds=0.1)
        will = {"topic": "lamp", "body": b"offline", "retain": True}
        self._lamp = cleanup.enter_context(self._pair.dial().connect("lamp", will=will))
        self._lamp.publish("lamp", b"online", retain=True)
        self._sensor = Sensor(self.node.root, self._pair.dial)
        cleanup.enter_context(self._pair)

    @contextlib.contextmanager
    def replaced(self, cleanup):
        """Sessions and retained messages are in the data folder, so they end when that is lost."""
        self._earlier_faults = list(self.faults())
        yield
        self.start(cleanup)

    def _stale_presence(self):
        with self._pair.dial().connect() as watcher:
            watcher.subscribe("lamp")
            if (state := watcher.message().body) != b"offline":
                yield f"a device that has gone is retained as {state}"

    def faults(self):
        """It also ends them, so that the node can come to rest."""
        yield from self._earlier_faults
        pair = self._pair
        stuck = lasting(pair.unfinished, lambda: (pair.arrived(), len(pair.sender.unfinished)))
        yield from (f"Progress: {self}: {each}" for each in stuck)
        yield from (f"Balance: {self}: {each}" for each in pair.faults())
        self._lamp.close()
        yield from (f"Truth: {self}: {each}" for each in lasting(self._stale_presence))
        yield from self._sensor.faults()
        pair.__exit__()
