"""Logins, rights, limits and bad packets."""

import pytest

from tests.support.mqtt import packet, sized
from tests.support.operator import Operator, own_vhost
from tests.support.waiting import wait_until

only_ours = pytest.mark.differs("it needs a Leveret of its own")


@pytest.fixture
def operator(broker, unique):
    with own_vhost(broker, unique("vhost")) as operator:
        yield operator


@pytest.fixture
def user(operator, unique):
    """The login of a new user, in a vhost of its own."""
    operator.user = operator.add_user(unique("user"))
    return f"{operator.vhost}:{operator.user}", "secret"


def test_a_client_with_no_login_is_guest(broker, dial, topic):
    dial().connect(topic, login=None)

    def row():
        rows = Operator(broker).call("GET", "connections")
        return [r for r in rows if r.get("client_properties", {}).get("client_id") == topic]

    assert [(each["user"], each["vhost"]) for each in wait_until(row, 30)] == [("guest", "/")]


def test_a_wrong_password_is_refused(dial, version):
    refused = dial(version).try_connect("c", login=("guest", "wrong"))
    assert refused == (134 if version == 5 else 4)


def test_a_lasting_session_needs_a_client_id(dial):
    assert dial().try_connect("", clean=False) == 2


@pytest.mark.rabbitmq4("version 5 is newer")
def test_version_5_assigns_a_client_id_and_has_no_enhanced_authentication(dial):
    assert dial(5).connect().connack.properties["assigned_id"]
    assert dial(5).try_connect(method="SCRAM-SHA-1") == 140


def test_the_login_names_the_vhost(dial, client, user, topic):
    tenant = dial().connect(login=user)
    tenant.subscribe((topic, 1))
    client.publish(topic, b"outside")
    tenant.publish(topic, b"inside")
    assert tenant.bodies(1) == [b"inside"]


def test_a_vhost_can_be_full(dial, operator, user):
    operator.call("PUT", "vhost-limits", operator.vhost, "max-connections", body={"value": 0})
    assert dial().try_connect(login=user) == 5


@pytest.mark.rabbitmq4("version 5 is newer")
def test_limits_are_quotas_and_that_of_channels_does_not_apply(dial, operator, user):
    operator.call("PUT", "user-limits", operator.user, "max-channels", body={"value": 0})
    operator.call("PUT", "user-limits", operator.user, "max-connections", body={"value": 1})
    operator.call("PUT", "vhost-limits", operator.vhost, "max-queues", body={"value": 0})
    client = dial(5).connect(login=user)
    assert client.subscribe("t") == [151]


@pytest.mark.rabbitmq4("older ones send no SUBACK")
class TestTopicPermissions:
    @pytest.fixture(autouse=True)
    def own_topics(self, operator, user):
        own = r"^devices\.{client_id}\."
        operator.permit_topics(operator.user, own, own)

    @pytest.mark.parametrize("name", ["one", "v1.2"])
    def test_a_client_has_its_own_topics(self, dial, user, name, rabbitmq_major):
        client = dial(5).connect(name, login=user)
        assert client.subscribe((f"devices/{name}/#", 1)) == [1]
        client.publish(f"devices/{name}/x", b"own")
        assert client.bodies(1) == [b"own"]
        client.post("devices/two/x")
        assert client.last_words() == (None if rabbitmq_major else 135)

    def test_a_refused_subscription_closes_the_connection(self, dial, user):
        client = dial().connect("one", login=user)
        assert client.subscribe("devices/two/x") == [128]
        client.last_words()

    @pytest.mark.differs("there a client id can be a wildcard")
    @pytest.mark.parametrize(
        ("name", "wanted"),
        [(".*", "two/x"), ("*", "+/x"), ("*.*", "+/+/x"), ("a|", "two/x"), ("#", "two/x")],
    )
    def test_a_client_id_is_no_pattern(self, dial, user, name, wanted):
        assert dial(5).connect(name, login=user).subscribe(f"devices/{wanted}") == [135]

    @pytest.mark.differs("there a dot divides levels")
    @pytest.mark.parametrize("start", ["devices", "größe/v1.0"])
    def test_a_name_is_not_the_start_of_one_with_a_dot(self, dial, operator, user, start):
        name, dotted = operator.user, start.replace("/", ".").replace(".", r"\.")
        rule = rf"^{dotted}\.{{username}}\.{{client_id}}\."
        operator.permit_topics(name, rule, rule)
        own = f"{start}/{name}/{name}.1/" + "a." * 80
        client = dial(5).connect(f"{name}.1", login=user)
        assert client.subscribe(own) == [0]
        client.publish(own, b"own")
        assert client.bodies(1) == [b"own"]
        for other in (f"{start}/{name}.one/x", f"{start}/{name}/one.two/x"):
            assert dial(5).connect("one", login=user).subscribe(other) == [135]
            client = dial(5).connect("one", login=user)
            client.post(other)
            assert client.last_words() == 135

    def test_a_will_needs_the_right(self, dial, operator, user):
        watcher = dial().connect(login=(f"{operator.vhost}:guest", "guest"))
        watcher.subscribe("devices/#")
        for name in ("two", "one"):
            dial(5).connect("one", login=user, will={"topic": f"devices/{name}/x"}).disconnect(4)
        assert watcher.message().topic == "devices/one/x"

    @pytest.mark.differs("there it gets the session")
    def test_another_user_does_not_inherit_topics(self, dial, operator, user):
        owner = dial().resume("one", login=(f"{operator.vhost}:guest", "guest"))
        owner.subscribe(("secrets", 1))
        assert dial(5).try_connect("one", clean=False, login=user) == 135
        owner.ping()


@pytest.mark.differs("there it goes on receiving")
@pytest.mark.parametrize("lost", ["topic", "exchange"])
@pytest.mark.parametrize("wanted", ["secret/#", "$share/all/secret/#"])
def test_a_session_that_loses_a_topic_waits_until_it_has_it_again(
    dial, operator, user, wanted, lost
):
    client, bystander = dial(5).resume("c", login=user), dial(5).connect(login=user)
    client.subscribe(("public", 1), (wanted, 1))
    if lost == "topic":
        bystander.subscribe("public")
        operator.permit_topics(operator.user, read="^public")
    else:
        operator.permit(operator.user, read="^(?!amq.topic)")
    assert client.last_words() == 135
    bystander.publish("secret/1", b"kept", 1)
    assert dial(5).try_connect("c", clean=False, login=user) == 135
    operator.permit_topics(operator.user)
    operator.permit(operator.user)
    assert dial(5).resume("c", login=user).bodies(1) == [b"kept"]


@pytest.mark.differs("there it stays connected")
def test_a_subscriber_that_loses_its_right_is_closed(dial, operator, user):
    client = dial(5).connect(login=user)
    client.subscribe("t")
    operator.permit(operator.user, read="^$")
    assert client.last_words() == 135


@pytest.mark.differs("there the reason is another")
def test_deleting_a_vhost_takes_its_sessions_and_retained_messages(dial, operator, user):
    client = dial(5).resume("c", login=user, will={"topic": "w", "retain": True})
    client.publish("t", b"old", retain=True)
    operator.call("DELETE", "vhosts", operator.vhost)
    assert client.last_words() == 152
    operator.call("PUT", "vhosts", operator.vhost, body={})
    operator.permit(operator.user)
    client = dial(5).resume("c", login=user)
    client.subscribe("#")
    assert (client.is_present, client.has_nothing()) == (False, True)


@pytest.mark.differs("there most are closed without a reason")
@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (packet("PUBLISH", sized("t") + b"\0\1\0", 6), 129),
        (packet("PUBLISH", sized("t") + b"\0\0\0", 2), 129),
        (packet("PUBLISH", sized(b"\xff") + b"\0"), 129),
        (packet("PUBLISH", sized("t") + b"\x02\x11\0"), 129),
        (packet("PUBLISH", b"\0\x09t"), 129),
        (packet("PUBLISH", sized("a/+") + b"\0"), 144),
        (packet("PUBLISH", sized("") + b"\0"), 144),
        (packet("PUBLISH", sized("t" * 256) + b"\0"), 144),
        (packet("PUBLISH", sized("") + b"\x03\x23\0\1"), 130),
        (packet("SUBSCRIBE", b"\0\1\0"), 130),
        (packet("SUBSCRIBE", b"\0\1\0" + sized("t") + b"\0", 0), 129),
        (packet("CONNECT"), 130),
        (packet("AUTH"), 130),
        (packet("DISCONNECT", b"\0\x05\x11\0\0\0\1"), 130),
        (b"\x30\xff\xff\xff\xff", 129),
        (b"\x30\xff\xff\xff\x7f", 149),
    ],
)
def test_a_bad_packet_closes_only_its_connection(dial, client, data, reason):
    bad = dial(5).connect()
    bad.socket.sendall(data)
    words = bad.expect("DISCONNECT")
    assert (words.reason, bool(words.properties["reason"])) == (reason, True)
    client.ping()


@pytest.mark.differs("there these are granted")
def test_a_bad_filter_is_refused_by_itself(dial):
    filters = "a/#/b", "a+", "", "x" * 256, "$share//a", "$share/g", "fine"
    assert dial(5).connect().subscribe(*filters) == [143] * 6 + [0]


@pytest.mark.differs("there a header may have any size")
def test_properties_that_no_frame_could_hold_are_refused(dial):
    client = dial(5).connect()
    client.post("t", pairs=[(str(number), "x" * 60_000) for number in range(3)])
    assert client.last_words() == 149


@pytest.mark.differs("there the answers are others")
def test_what_cannot_connect(dial):
    assert dial(6).try_connect() == 1
    assert dial(5).try_connect("x" * 234) == 133
    for first in (packet("PINGREQ"), b"\x10\xff\xff\x7f"):
        stranger = dial()
        stranger.socket.sendall(first)
        assert stranger.last_words() is None


def test_packets_may_come_in_any_pieces(dial, topic):
    client = dial()
    for byte in client.connect_packet(topic) + client.publish_packet(topic, bytes(200), 1):
        client.socket.sendall(bytes([byte]))
    assert [client.receive().kind for _ in range(2)] == ["CONNACK", "PUBACK"]


@pytest.mark.differs("there that takes long")
def test_thousands_of_filters_in_one_packet(client, topic):
    assert client.subscribe(*[(f"{topic}/{n}", 2) for n in range(1500)]) == [2] * 1500
    client.publish(f"{topic}/1499", qos=2)
    assert client.message().qos == 2


@only_ours
def test_guest_stays_on_loopback_and_the_keys_of_rabbitmq_3_hold(start):
    broker = start(
        "mqtt.proxy_protocol = true", "mqtt.default_user = guest", "mqtt.subscription_ttl = 60000"
    )
    near, far = broker.dial(), broker.dial()
    near.socket.sendall(b"PROXY TCP4 127.0.0.1 127.0.0.1 50000 1883\r\n")
    far.socket.sendall(b"PROXY TCP4 192.0.2.1 127.0.0.1 50000 1883\r\n")
    assert near.resume("c", login=None).connack.properties["session_expiry"] == 60
    assert far.try_connect(login=None) == 135
    assert "only connect via localhost" in far.connack.properties["reason"]


@only_ours
def test_settings(start):
    broker = start(
        "mqtt.allow_anonymous = false",
        "mqtt.exchange = devices",
        "mqtt.prefetch = 1",
        "mqtt.durable_queue_type = quorum",
        "mqtt.max_session_expiry_interval_seconds = infinity",
        "mqtt.max_packet_size_authenticated = 1000",
        "mqtt.disconnect_on_unauthorized = false",
        "mqtt.sparkplug = true",
        "mqtt.login_timeout = 2000",
    )
    silent = broker.dial()
    assert broker.dial().try_connect(login=None) == 134
    with own_vhost(broker, "plant") as operator:
        operator.call("PUT", "exchanges", "plant", "devices", body={"type": "topic"})
        mapping = {"value": {str(broker.port_of("mqtt")): "plant"}}
        operator.call("PUT", "global-parameters", "mqtt_port_to_vhost_mapping", body=mapping)
        rights = {"exchange": "devices", "write": "^spBv1___0", "read": "^spBv1___0"}
        operator.call("PUT", "topic-permissions", "plant", "guest", body=rights)
        client = broker.dial().resume("c", session_expiry=0xFFFFFFFF)
        assert client.subscribe(("spBv1.0/#", 1), "other") == [1, 135]
        assert [client.publish(topic) for topic in ("spBv1.0/a", "spBv1.0/b", "x")] == [0, 0, 135]
        assert (client.message(answers=False).topic, client.has_nothing()) == ("spBv1.0/a", True)
        queue = operator.call("GET", "queues", "plant", "mqtt-subscription-cqos1")
        assert queue["arguments"] == {"x-queue-type": "quorum"}
        client.post("t", bytes(1000))
        assert client.last_words() == 149
    assert silent.last_words() is None
