"""Connections between brokers on one virtual loop, which can be cut."""

from collections import deque

from tests.crash.loop import VirtualLoop
from tests.crash.transport import Transport


class Socket(Transport):
    """One end, as an asyncio transport. What is on its way when it is cut never arrives."""

    def __init__(self, loop, protocol):
        self.other = None
        super().__init__(loop)
        self._protocol = protocol
        self._coming = deque()  # With None for the end of the stream.
        self._arrived = 0

    def write(self, data):
        if not self._closed:
            self.other._expect(bytes(data))

    def _expect(self, data):
        self._coming.append(data)
        self._loop.call_later(self._loop.latency(), self._arrive)

    def _arrive(self):
        self._arrived += 1
        self._read()

    def _read(self):
        while self._arrived and not self._paused and not self._closed:
            self._arrived -= 1
            if (data := self._coming.popleft()) is None:
                self.close()
            elif data:
                self._protocol.data_received(data)

    def close(self):
        if not self._closed:
            self._closed = True
            self.other._expect(None)
            self._loop.call_soon(self._protocol.connection_lost, None)

    def abort(self):
        self.close()
        self._loop.call_later(self._loop.latency(), self.other.close)

    def write_eof(self):
        self.other._expect(None)


class NetworkLoop(VirtualLoop):
    """`hosts` has the service that answers to each host name."""

    def __init__(self, now, latency):
        super().__init__(now)
        self.latency = latency
        self.hosts = {}
        self._sockets = []

    async def create_connection(self, factory, host, port):
        if host not in self.hosts:
            raise ConnectionRefusedError(111, "Connection refused")
        protocols = factory(), self.hosts[host].connect()
        near, far = (Socket(self, protocol) for protocol in protocols)
        near.other, far.other = far, near
        protocols[1].connection_made(far)
        protocols[0].connection_made(near)
        self._sockets.append(near)
        return near, protocols[0]

    def cut(self, random):
        self._sockets = [each for each in self._sockets if not each.is_closing()]
        if self._sockets:
            random.choice(self._sockets).abort()
