"""The real broker on a virtual loop, and a client that speaks AMQP to it without a socket."""

import struct

from leveret.broker.amqp.server import Server
from leveret.broker.core.clock import Clock
from leveret.broker.state.node import Node
from tests.crash.loop import VirtualLoop
from tests.support.raw import FRAME_OVERHEAD, RawClient

_EPOCH = 1_800_000_000


class Machine:
    """One life of a broker process. It starts and stops in the same steps as `Service`."""

    def __init__(self, settings, disk, on_failure, now=0.0):
        self.loop = loop = VirtualLoop(now)
        self.node = Node(settings, Clock(loop, lambda: _EPOCH + loop.now), disk, on_failure)
        self.server = Server(self.node)
        self.node.seed()

    def wait(self, start):
        done = []
        start(lambda: done.append(True))
        self.loop.run_until(lambda: done)

    def connect(self, on_event):
        if not self.server.connections_opened:
            self.wait(self.node.store.when_durable)
        return Client(self.loop, self.server.connect(), on_event).login()

    def stop(self, client):
        self.loop.run_until(lambda: not self.node.commons.owing)
        self.node.commons.stopping = True
        self.wait(self.node.store.when_durable)
        client.close()
        self.wait(self.node.close)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.node.release()


class Wire:
    """Stands for an asyncio transport."""

    def __init__(self, loop, connection, on_bytes):
        self.write = on_bytes
        self._loop = loop
        self._connection = connection
        self._unread = bytearray()
        self._paused = self._closed = False

    def send(self, data):
        self._unread += data
        self._loop.call_soon(self._read)

    def _read(self):
        if self._unread and not self._paused and not self._closed:
            data, self._unread = bytes(self._unread), bytearray()
            self._connection.data_received(data)

    def pause_reading(self):
        self._paused = True

    def resume_reading(self):
        self._paused = False
        self._loop.call_soon(self._read)

    def writelines(self, pieces):
        self.write(b"".join(pieces))

    def close(self):
        if not self._closed:
            self._closed = True
            self._connection.connection_lost(None)

    def abort(self):
        self._loop.call_soon(self.close)

    def can_write_eof(self):
        return True

    write_eof = abort  # The peer hangs up when we do.

    def is_closing(self):
        return self._closed

    def get_extra_info(self, name):
        return ("127.0.0.1", 5672) if name in ("peername", "sockname") else None

    def set_write_buffer_limits(self, high):
        pass


class Client(RawClient):
    """`on_event` sees each method as the broker writes it. Replies are also kept for `call`.

    It runs within the broker's own call, which catches exceptions, so a check that fails there is
    kept in `errors` too.
    """

    def __init__(self, loop, connection, on_event):
        self.user = self.password = "guest"
        self.vhost = "/"
        self.errors = []
        self._loop = loop
        self._on_event = on_event
        self._received = bytearray()
        self._taken = 0
        self._replies = []
        self._wire = Wire(loop, connection, self._on_bytes)
        connection.connection_made(self._wire)

    def write(self, *frames):
        self._wire.send(b"".join(frames))

    def _on_bytes(self, data):
        self._received += data
        while self._received:
            self._taken = 0
            try:
                method = self.receive()
            except BlockingIOError:
                return
            del self._received[: self._taken]
            try:
                self._on_event(method)
            except Exception as error:
                self.errors.append(error)
            if method.name not in ("basic.deliver", "basic.ack"):
                self._replies.append(method)

    def read_frame(self):
        at = self._taken
        if len(self._received) - at < FRAME_OVERHEAD:
            raise BlockingIOError
        kind, channel, size = struct.unpack_from(">BHI", self._received, at)
        self._taken += size + FRAME_OVERHEAD
        if self._taken > len(self._received):
            raise BlockingIOError
        return kind, channel, bytes(self._received[at + 7 : self._taken - 1])

    def expect(self, *names):
        self._loop.run_until(lambda: self._replies)
        method = self._replies.pop(0)
        assert method.name in names, method
        return method

    def close(self):
        self._wire.close()
