from tests.cluster.conftest import put
from tests.support.amqp import drain, publish
from tests.support.api import Api
from tests.support.topology import HOUR
from tests.support.waiting import wait_until


def test_dropped_messages_are_put_back_after_a_takeover(cluster, connect):
    one, two = cluster.start(["one", "two"])
    bodies = [b"%d" % number for number in range(500)]
    channel = connect(two.url).channel()
    channel.queue_declare("q", durable=True, arguments={"x-keep-dropped": HOUR})
    publish(channel, "q", *bodies, delivery_mode=2)
    channel.queue_purge("q")
    put(two, "after-them", b"")
    one.kill()
    cluster.leader(but=one)
    api = Api(two)
    wait_until(lambda: api.get("queues/V/q")["messages_set_aside"] == len(bodies), 30)
    assert api.post("dropped/V/queue/q/put-back", all=True)["done"] == len(bodies)
    assert drain(connect(two.url).channel(), "q") == bodies
