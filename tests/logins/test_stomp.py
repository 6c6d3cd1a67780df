"""A STOMP frame that must wait for a back end's answer is served once, and in its place."""

import pytest

from tests.support.api import Api
from tests.support.daemon import Daemon
from tests.support.login_service import PASSWORD
from tests.support.stomp import LISTENERS, Stomp, encode

pytestmark = pytest.mark.differs("it starts a Leveret of its own")


def test_frames_that_are_sent_ahead_of_the_login(service, tmp_path, unique):
    settings = {"auth_backends.1": "internal", "auth_backends.2": "http"} | service.settings
    config = LISTENERS + "".join(f"{key} = {value}\n" for key, value in settings.items())
    login = {"login": unique(), "passcode": PASSWORD, "accept-version": "1.2"}
    frames = [
        encode("CONNECT", login),
        encode("SUBSCRIBE", destination="/topic/a.*", id=1),
        encode("SEND", body=b"1" * 600_000, destination="/topic/a.b", reply_to="/temp-queue/r"),
        encode("SEND", body=b"2", destination="/topic/a.c", receipt="sent"),
    ]
    with Daemon(tmp_path, "--in-memory", config=config) as broker:
        with Stomp.over_websocket(broker.port_of("web_stomp")) as client:
            client.socket.sendall(b"".join(frames))
            client.expect("CONNECTED")
            got = sorted((client.receive() for _ in range(3)), key=lambda frame: frame.command)
            assert [each.body for each in got] == [b"1" * 600_000, b"2", b""]
            assert got[2]["receipt-id"] == "sent"
            assert [each["consumers"] for each in Api(broker).get("queues")] == [1, 1]
            client.publish("/topic/a.secret")
            assert client.expect("ERROR")["message"] == "access_refused"
        with Stomp.over_tcp(broker.port_of("stomp")) as client:
            assert "Access refused" in client.refusal(login=login["login"], passcode="wrong")
