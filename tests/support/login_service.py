"""A web service on loopback for the HTTP login back end to ask."""

import contextlib
import threading
from urllib.parse import parse_qsl, urlsplit

from tests.support.web import Handler, WebServer

PATHS = ("user", "vhost", "resource", "topic")
PASSWORD = "hush-4417"


def usual_answer(path, form):
    """A user has the tags that follow a `+` in the name. Whatever says `secret` is denied."""
    if path == "user":
        tags = form["username"].split("+")[1:]
        return " ".join(["allow", *tags]) if form.get("password", PASSWORD) == PASSWORD else "deny"
    asked = (form.get(name, "") for name in ("vhost", "name", "routing_key"))
    return "deny" if any("secret" in each for each in asked) else "allow"


class _Handler(Handler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1  # One write for each answer, so that none waits for a delayed ACK.

    def do_GET(self):
        service, url = self.server.service, urlsplit(self.path)
        text = url.query or self.read_body().decode()
        form = dict(parse_qsl(text, keep_blank_values=True, errors="surrogateescape"))
        service.queries.append(url.query)
        service.asked.append((url.path[1:], form))
        answer = service.answer(url.path[1:], form)
        if answer is None:
            self.close_connection = True
            return
        status, body = (200, answer) if isinstance(answer, str) else answer
        self.send_response(status)
        self.send_header("content-length", str(len(body.encode())))
        self.send_header("location", "/elsewhere")
        self.end_headers()
        self.wfile.write(body.encode())

    do_POST = do_GET


class LoginService:
    """`answer` gives a body, a status with a body, or None to hang up."""

    def __init__(self, tls=None):
        self.asked, self.queries = [], []
        self.answer = usual_answer
        self._server = WebServer(_Handler, tls)
        self._server.service = self
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self._server.server_port}"

    @property
    def settings(self):
        return {f"auth_http.{path}_path": f"{self.url}/{path}" for path in PATHS}

    def forms(self, path, **having):
        asked = [form for where, form in self.asked if where == path]
        return [form for form in asked if having.items() <= form.items()]

    @contextlib.contextmanager
    def answering(self, answer):
        before, self.answer = self.answer, answer
        try:
            yield
        finally:
            self.answer = before

    @contextlib.contextmanager
    def holding(self, is_held):
        """The answers to these questions come at the end of the block."""
        released, before = threading.Event(), self.answer

        def answer(path, form):
            if is_held(path, form):
                released.wait(60)
            return before(path, form)

        try:
            with self.answering(answer):
                yield
        finally:
            released.set()

    def __enter__(self):
        self._server.__enter__()
        return self

    def __exit__(self, *_):
        self._server.__exit__()
