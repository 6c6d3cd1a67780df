"""MQTT devices on a node. Whatever happens there, each message arrives once and in order, and a
device that has gone does not stay online.
"""

import contextlib

from tests.support.exactly_once import Pair
from tests.system.patience import lasting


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
        pair.__exit__()
