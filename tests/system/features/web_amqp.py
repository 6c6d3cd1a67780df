"""Publishers and consumers that speak AMQP over a WebSocket. pika cannot, so it gets a tunnel."""

import contextlib
import socket
import threading

import websocket

from tests.support.websockets import AsSocket, open_websocket
from tests.system.features.consumers import Consumer
from tests.system.features.publishers import PUBLISHERS, Confirms


def _pump(source, target, ends):
    with contextlib.suppress(OSError, websocket.WebSocketException):
        while data := source.recv(1 << 16):
            target.sendall(data)
    for end in ends:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def _serve(listener, web):
    with listener, contextlib.closing(AsSocket(web)) as far, contextlib.suppress(TimeoutError):
        near = listener.accept()[0]
        with near:
            near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            ends = near, web.sock
            back = threading.Thread(target=_pump, args=(far, near, ends), daemon=True)
            back.start()
            _pump(near, far, ends)
            back.join()


class _Tunnelled:
    def port(self):
        """One that takes a single connection."""
        try:
            web = open_websocket(self.site.broker.management_port, timeout=120)
        except websocket.WebSocketException as error:
            raise ConnectionResetError(repr(error)) from None
        web.settimeout(None)
        listener = socket.create_server(("127.0.0.1", 0))
        listener.settimeout(120)
        threading.Thread(target=_serve, args=(listener, web), daemon=True).start()
        return listener.getsockname()[1]


@PUBLISHERS.add(2)
class WebConfirms(_Tunnelled, Confirms):
    pass


class WebConsumer(_Tunnelled, Consumer):
    pass
