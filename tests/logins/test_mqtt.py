"""An MQTT packet that must wait for a back end's answer is served once, and in its place."""

import pytest

from tests.support.api import Api
from tests.support.daemon import Daemon
from tests.support.login_service import PASSWORD
from tests.support.mqtt import LISTENERS, Mqtt

pytestmark = pytest.mark.differs("it starts a Leveret of its own")


def test_packets_that_are_sent_ahead_of_the_login(service, tmp_path, unique):
    settings = {"auth_backends.1": "internal", "auth_backends.2": "http"} | service.settings
    settings["mqtt.disconnect_on_unauthorized"] = "false"
    config = LISTENERS + "".join(f"{key} = {value}\n" for key, value in settings.items())
    with Daemon(tmp_path, "--in-memory", config=config) as broker:
        port, name = broker.port_of("mqtt"), unique()
        with Mqtt(port, 5) as watcher, Mqtt(port, 5) as client:
            watcher.connect().subscribe("will")
            packets = [
                client.connect_packet("c", login=(name, PASSWORD), will={"topic": "will"}),
                client.subscribe_packet(("a/+", 2), "a/secret", ("$share/g/b", 1)),
                client.publish_packet("a/b", b"1" * 600_000, 1),
                client.publish_packet("a/secret", b"no", 1),
                client.publish_packet("a/c", b"2", 1),
            ]
            client.socket.sendall(b"".join(packets))
            assert client.expect("CONNACK").reason == 0
            assert list(client.expect("SUBACK").codes) == [2, 135, 1]
            assert [client.expect("PUBACK").reason for _ in range(3)] == [0, 135, 0]
            assert (client.bodies(2), client.has_nothing()) == ([b"1" * 600_000, b"2"], True)
            client.close()
            assert watcher.bodies(1) == [b"gone"]
        with Mqtt(port, 5) as client:
            assert client.try_connect(login=(name, "wrong")) == 134


def test_a_namesake_gets_no_session_with_topics_that_it_may_not_read(service, tmp_path):
    settings = {"auth_backends.1": "internal", "auth_backends.2": "http"} | service.settings
    config = LISTENERS + "".join(f"{key} = {value}\n" for key, value in settings.items())
    name = "twin+management"
    with Daemon(tmp_path, config=config) as broker:
        Api(broker).user(name, "", ".*", ".*", ".*")
        with Mqtt(broker.port_of("mqtt"), 4) as client:
            client.connect("c", login=(name, "secret"), clean=False).subscribe(("a/secret", 1))
        broker.crash_and_restart()
        assert Api(broker, "/", name, PASSWORD).status("DELETE", "mqtt/clients/V/c") in (401, 404)
        for password, code in ((PASSWORD, 5), ("secret", 0)):
            with Mqtt(broker.port_of("mqtt"), 4) as client:
                assert client.try_connect("c", login=(name, password), clean=False) == code


def test_a_session_resumes_with_more_topics_than_a_login_remembers(service, tmp_path, unique):
    settings = {"auth_backends.1": "http"} | service.settings
    config = LISTENERS + "".join(f"{key} = {value}\n" for key, value in settings.items())
    login, topics = (unique(), PASSWORD), [f"a/{number}" for number in range(300)]
    with Daemon(tmp_path, "--in-memory", config=config) as broker:
        with Mqtt(broker.port_of("mqtt"), 5) as client:
            assert client.resume("c", login=login).subscribe(*topics) == [0] * len(topics)
        with Mqtt(broker.port_of("mqtt"), 5) as client:
            assert client.resume("c", login=login).is_present
