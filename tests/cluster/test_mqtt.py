"""MQTT through a standby, and across takeovers."""

from tests.crash.test_mqtt import assert_exactly_once, await_more
from tests.support.exactly_once import Pair
from tests.support.mqtt import LISTENERS, Mqtt


def test_sessions_qos_2_wills_and_retained_messages_outlast_takeovers(cluster):
    a, b = cluster.start("ab", config=LISTENERS)
    with Mqtt(b.port_of("mqtt"), 5) as gone:
        gone.resume("gone", will={"topic": "will", "delay": 3000, "retain": True}).disconnect(4)
    with Pair(lambda: b.port_of("mqtt")) as pair:
        for leader in (a, b):
            await_more(pair, 30)
            leader.kill()
            cluster.leader(but=leader)
            leader.wipe()
            leader.start()
            cluster.await_standbys(1)
        assert_exactly_once(pair)
    with Mqtt(b.port_of("mqtt")) as back:
        back.connect("gone").subscribe("will")  # A clean start ends the session, and so the delay.
        assert back.message().body == b"gone"
