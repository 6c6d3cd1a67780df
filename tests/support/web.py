"""A web server on loopback, for the tests that need one beside the broker."""

import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def read_body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def log_message(self, *_):
        pass


class WebServer(ThreadingHTTPServer):
    """It serves for the length of a `with` block."""

    request_queue_size = 256

    def __init__(self, handler, tls=None):
        super().__init__(("127.0.0.1", 0), handler)
        if tls:  # Each handshake is left to its connection's thread, so none holds up another.
            self.socket = tls.wrap_socket(self.socket, True, do_handshake_on_connect=False)

    def handle_error(self, *arguments):
        """Clients hang up on an answer that is late, or a certificate that they do not trust."""
        if not isinstance(sys.exception(), OSError):
            super().handle_error(*arguments)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
