"""Publishers and consumers that speak STOMP, over TCP or a WebSocket."""

import contextlib
from types import SimpleNamespace

import websocket

from tests.support.stomp import Stomp
from tests.system.features.consumers import Consumer
from tests.system.features.publishers import PUBLISHERS, Publisher

PATIENCE_SECONDS = 600  # A condition may keep an answer for as long as it holds.


def can_name(flow):
    """No destination can stand for a name that has `%2F` in it."""
    return "%2F" not in flow.ending


def _quoted(name):
    return name.replace("/", "%2F")


@contextlib.contextmanager
def connected(site, over_websocket, **login):
    """Whatever ends the connection is raised as an OSError."""
    door = site.broker.door
    port = door.port_of("web_stomp" if over_websocket else "stomp")
    if not port or door.process.poll() is not None:
        raise ConnectionRefusedError("the broker is not listening")
    try:
        with (Stomp.over_websocket if over_websocket else Stomp.over_tcp)(port) as client:
            client.socket.settimeout(PATIENCE_SECONDS)
            client.send("CONNECT", accept_version="1.2", host=site.vhost, **login)
            expect(client, "CONNECTED")
            yield client
    except (EOFError, websocket.WebSocketException) as error:
        raise ConnectionResetError(repr(error)) from None


def expect(client, command, refusal=None):
    """None for an ERROR with the title `refusal`."""
    frame = client.receive()
    if frame.command == "ERROR":
        if frame["message"] == refusal:
            return None
        raise ConnectionResetError(frame.body.decode())
    assert frame.command == command, frame
    return frame


@PUBLISHERS.add(2)
class StompReceipts(Publisher):
    over_websocket = False

    @staticmethod
    def fits(flow):
        return can_name(flow)

    def send(self, client, message, **more):
        given, key = self.flow.traffic.properties(message), _quoted(self.key(message))
        headers = given.pop("headers") | {"amqp-message-id": given.pop("message_id")}
        headers["persistent"] = str(given.pop("delivery_mode") == 2).lower()
        exchange = _quoted(self.route.exchange)
        destination = f"/exchange/{exchange}/{key}" if exchange else f"/amq/queue/{key}"
        client.send("SEND", headers, message.body, destination=destination, **given, **more)

    def send_burst(self, client, burst):
        for message in burst:
            self.send(client, message, receipt=message.number)
            is_taken = expect(client, "RECEIPT", "Message refused")
            (self.confirmed if is_taken else self.refused).add(message.number)

    def work(self):
        with connected(self.site, self.over_websocket) as client:
            for burst in self.bursts(self.stopping.wait):
                self.send_burst(client, burst)


@PUBLISHERS.add(2)
class WebStompTransactions(StompReceipts):
    over_websocket = True

    def send_burst(self, client, burst):
        numbers = {message.number for message in burst}
        client.send("BEGIN", transaction="t")
        for message in burst:
            self.send(client, message, transaction="t")
        aborts = min(numbers) % 11 == 10
        if aborts:
            self.refused |= numbers
        client.send("ABORT" if aborts else "COMMIT", transaction="t", receipt="end")
        refusal = "Transaction refused" if self.flow.promise.may_refuse else None
        if expect(client, "RECEIPT", refusal) and not aborts:
            self.confirmed |= numbers
        else:
            self.refused |= numbers


class _AsChannel:
    """What `Consumer` asks of pika's. A delivery's tag is its frame."""

    def __init__(self, client):
        self._client = client

    def basic_ack(self, frame):
        self._client.answer(frame)

    def basic_reject(self, frame, requeue):
        self._client.answer(frame, "NACK", requeue=str(requeue).lower())

    def basic_publish(self, _exchange, reply_to, body):
        self._client.publish(reply_to, body)


class StompConsumer(Consumer):
    over_websocket = False
    mode = "client-individual"

    def work(self):
        if self.is_away:
            self.stopping.wait(0.1)
            return
        with connected(self.site, self.over_websocket) as client:
            headers = {"id": 1, "ack": self.mode, "prefetch-count": self.prefetch}
            if self.offset is not None:
                headers["x-stream-offset"] = f"offset={self.offset}"
            client.send("SUBSCRIBE", headers, destination=f"/amq/queue/{_quoted(self.queue)}")
            while not self.is_away and not self.stopping.is_set():
                if client.has_input(0.2):
                    self._take(client, expect(client, "MESSAGE"))
                    if self._random.random() < self.leaving_share:
                        break
            # Closing with messages unread would reset the connection, and lose the last acks.
            client.send("DISCONNECT", receipt="bye")
            while client.receive().command == "MESSAGE":
                pass

    def _take(self, client, frame):
        given = frame.headers
        method = SimpleNamespace(delivery_tag=frame, redelivered=given["redelivered"] == "true")
        properties = SimpleNamespace(
            message_id=given.get("amqp-message-id"),
            user_id=given.get("user-id"),
            reply_to=given.get("reply-to"),
            headers=given | {"x-stream-offset": int(given.get("x-stream-offset", 0))},
        )
        self._handle(_AsChannel(client), method, properties, frame.body)


class WebStompConsumer(StompConsumer):
    over_websocket = True
    mode = "client"
