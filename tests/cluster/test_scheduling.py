import pika

from tests.support.api import Api


def test_a_wait_a_keys_order_and_a_pause_outlast_a_takeover(cluster, connect):
    one, two = cluster.start(["one", "two"])
    channel = connect(two.url).channel()
    channel.confirm_delivery()
    arguments = {"x-retry-delays": [3_600_000], "x-group-by": "type"}
    channel.queue_declare("q", durable=True, arguments=arguments)
    for body in ("a1", "a2", "b1"):
        channel.basic_publish("", "q", body, pika.BasicProperties(type=body[0], delivery_mode=2))
    channel.basic_nack(channel.basic_get("q")[0].delivery_tag)
    channel.queue_declare("q", passive=True)
    Api(one).put("queues/V/q/pause")  # Its answer waits for the commit, and so for the nack's.
    one.kill()
    cluster.leader(but=one)

    api, channel = Api(two), connect(two.url).channel()

    def bodies():
        return list(iter(lambda: channel.basic_get("q", auto_ack=True)[2], None))

    assert bodies() == []
    api.put("queues/V/q/resume")
    assert bodies() == [b"b1"]
    assert [each["failures"] for each in api.browse("queues/V/q/retries")] == [1]
    api.post("queues/V/q/retries/release", all=True)
    assert bodies() == [b"a1", b"a2"]
