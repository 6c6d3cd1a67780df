"""Two MQTT devices on a node. Whatever happens there, each message arrives once and in order."""

from tests.support.exactly_once import Pair
from tests.system.patience import lasting


class Devices:
    def __init__(self, node, random):
        self.node = node
        self.window = random.choice([1, 8, 30])
        self.size = random.choice([0, 1000, 70_000])

    def __str__(self):
        return f"MQTT on {self.node.name}: QoS 2, {self.window} at once, of {self.size} B"

    def _port(self):
        door = self.node.door
        return door.process.poll() is None and door.port_of("mqtt")

    def start(self):
        self._pair = Pair(self._port, self.window, self.size, pause_seconds=0.1)
        return self._pair

    def faults(self):
        """It also ends them, so that the node can come to rest."""
        pair = self._pair
        stuck = lasting(pair.unfinished, lambda: (pair.arrived(), len(pair.sender.unfinished)))
        yield from (f"Progress: {self}: {each}" for each in stuck)
        yield from (f"Balance: {self}: {each}" for each in pair.faults())
        pair.__exit__()
