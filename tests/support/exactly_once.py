"""An MQTT sender and receiver with QoS 2, which go on through whatever happens to their broker."""

import contextlib
import socket
import threading
import time
import traceback

from tests.support.mqtt import Mqtt

TOPIC = "exactly/once"


class _Device(threading.Thread):
    def __init__(self, name, dial):
        super().__init__(name=name, daemon=True)
        self.dial = dial
        self.faults = []
        self.connections = 0
        self.is_stopping = False
        self._client = None

    def run(self):
        while not self.is_stopping:
            try:
                with self.dial() as self._client:
                    self._converse(self._client)
            except (OSError, EOFError, IndexError):  # The last is a packet that was cut off.
                time.sleep(0.05)
            except Exception:
                self.faults.append(traceback.format_exc())
                return

    def _converse(self, client):
        if reason := client.try_connect(self.name, clean=False, session_expiry=3600):
            raise ConnectionRefusedError(reason)
        assert client.is_present or not self.connections, "the session was lost"
        self.connections += 1
        self.begin(client)
        while not self.is_stopping:
            self.take(client, client.receive())

    def stop(self):
        self.is_stopping = True
        while self.is_alive():
            with contextlib.suppress(OSError, AttributeError):
                self._client.socket.shutdown(socket.SHUT_RDWR)
            self.join(0.05)


class Receiver(_Device):
    def __init__(self, dial):
        super().__init__("receiver", dial)
        self.numbers = []
        self.is_subscribed = False
        self._unreleased = set()

    def begin(self, client):
        if not self.is_subscribed:
            assert client.subscribe((TOPIC, 2)) == [2]
            self.is_subscribed = True

    def take(self, client, packet):
        if packet.kind == "PUBLISH":
            assert packet.qos == 2
            if packet.id not in self._unreleased:
                self.numbers.append(int(packet.body))
            self._unreleased.add(packet.id)
            client.answer("PUBREC", packet.id)
        elif packet.kind == "PUBREL":
            self._unreleased.discard(packet.id)
            client.answer("PUBCOMP", packet.id)


class Sender(_Device):
    """It has only `window` packet ids, so that an id which is wrongly kept loses a message."""

    def __init__(self, dial, window, size, pause_seconds):
        super().__init__("sender", dial)
        self.count = 0
        self.is_done = False
        self.unfinished = {}  # By packet id: the message's number, or None once it is received.
        self._window, self._size, self._pause_seconds = window, size, pause_seconds

    def _send(self, client, id, dup):
        if (number := self.unfinished[id]) is None:
            client.answer("PUBREL", id)
        else:
            client.post(TOPIC, (b"%d" % number).ljust(self._size), 2, True, id=id, dup=dup)

    def _send_more(self, client):
        for id in range(1, self._window + 1):
            if id not in self.unfinished and not self.is_done:
                self.unfinished[id] = self.count
                self.count += 1
                self._send(client, id, False)

    def begin(self, client):
        for id in list(self.unfinished):
            self._send(client, id, True)
        self._send_more(client)

    def take(self, client, packet):
        if packet.kind == "PUBREC":
            assert packet.reason == 0, packet
            self.unfinished[packet.id] = None
            self._send(client, packet.id, False)
        elif packet.kind == "PUBCOMP":
            del self.unfinished[packet.id]
            time.sleep(self._pause_seconds)
            self._send_more(client)


class Pair:
    """`port` gives the broker's, which a restart may change."""

    def __init__(self, port, window=8, size=0, pause_seconds=0):
        self.dial = lambda: Mqtt(port() or refuse(), 5)
        self.receiver = Receiver(self.dial)
        self.sender = Sender(self.dial, window, size, pause_seconds)

    def __enter__(self):
        self.receiver.start()
        while not self.receiver.is_subscribed and self.receiver.is_alive():
            self.receiver.join(0.02)
        self.sender.start()
        while not self.sender.count and self.sender.is_alive():
            self.sender.join(0.02)
        return self

    def arrived(self):
        return len(self.receiver.numbers)

    def unfinished(self):
        """Ends the sending, and says what has still to happen."""
        self.sender.is_done = True
        if self.sender.unfinished or self.arrived() < self.sender.count:
            yield f"{self.arrived()} of {self.sender.count} have come; {self.sender.unfinished}"

    def faults(self):
        """Once nothing is `unfinished`."""
        yield from self.sender.faults + self.receiver.faults
        numbers, count = self.receiver.numbers, self.sender.count
        if numbers != list(range(count)):
            at = next((n for n, number in enumerate(numbers) if n != number), len(numbers))
            yield f"of {count} messages, from number {at} on there came {numbers[at : at + 20]}"
        with self.dial().connect() as late:
            late.subscribe("exactly/+")
            if (retained := int(late.message().body)) != count - 1:
                yield f"number {retained} of {count} messages is retained"

    def __exit__(self, *_):
        self.sender.stop()
        self.receiver.stop()


def refuse():
    raise ConnectionRefusedError("the broker is not listening")
