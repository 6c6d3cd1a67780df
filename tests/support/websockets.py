"""A WebSocket client that looks like a socket, so that a raw client of any protocol can use it."""

import io
import socket

import websocket


def open_websocket(port, path="/ws", context=None, origin=None, preamble=b"", **options):
    """`context` is for TLS. `preamble` goes before everything else, as a PROXY header does."""
    plain = socket.create_connection(("127.0.0.1", port), 15)
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    plain.sendall(preamble)
    return websocket.create_connection(
        f"ws://127.0.0.1:{port}{path}",
        socket=context.wrap_socket(plain, server_hostname="localhost") if context else plain,
        origin=origin,
        suppress_origin=origin is None,
        **options,
    )


class AsSocket(io.RawIOBase):
    def __init__(self, web):
        self.web = web
        self._unread = memoryview(b"")

    def sendall(self, data):
        try:
            self.web.send_binary(data)
        except websocket.WebSocketConnectionClosedException as error:
            raise BrokenPipeError from error

    def settimeout(self, seconds):
        self.web.settimeout(seconds)

    def recv(self, size):
        if not self._unread:
            try:
                opcode, data = self.web.recv_data()
            except websocket.WebSocketTimeoutException as error:
                raise TimeoutError from error
            except (websocket.WebSocketConnectionClosedException, BrokenPipeError):
                return b""
            self._unread = memoryview(b"" if opcode == websocket.ABNF.OPCODE_CLOSE else data)
        data, self._unread = bytes(self._unread[:size]), self._unread[size:]
        return data

    def readable(self):
        return True

    def readinto(self, buffer):
        data = self.recv(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def makefile(self, mode):
        return io.BufferedReader(self, 1 << 16)

    def close(self):
        self.web.shutdown()
