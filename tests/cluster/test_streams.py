from tests.cluster.conftest import put
from tests.support.amqp import publish
from tests.support.streams import STREAM, offsets, read


def test_a_stream_keeps_its_offsets_through_a_takeover(cluster, connect):
    one, two = cluster.start(["one", "two"])
    channel = connect(two.url).channel()
    channel.queue_declare("s", durable=True, arguments=STREAM | {"x-max-length-bytes": 100})
    publish(channel, "s", *[b"%010d" % number for number in range(2000)])
    put(two, "after-them", b"")
    one.kill()
    cluster.leader(but=one)
    inbox = read(connect(two.url).channel(), "s", 1995)
    assert list(map(int, inbox.wait_for(5))) == offsets(inbox) == list(range(1995, 2000))
