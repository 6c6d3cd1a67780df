"""A trace, the firehose and events, for a client of a standby."""

from tests.cluster.conftest import put
from tests.support.amqp import take
from tests.support.api import Api
from tests.support.operator import Operator
from tests.support.waiting import wait_until
from tests.tracing.conftest import WITH_EVENTS
from tests.tracing.following import Trace
from tests.tracing.test_events import EVENTS
from tests.tracing.test_firehose import TRACE, switch


def test_through_a_standby_and_across_a_takeover(cluster):
    a, b = cluster.start("ab", env=WITH_EVENTS)
    with Operator(b) as operator:
        switch(operator, True)
        channel = operator.channel()
        for queue, exchange, key in (("copies", TRACE, "#"), ("log", EVENTS, "queue.created")):
            channel.queue_declare(queue, durable=True)
            channel.queue_bind(queue, exchange, key)
        trace = Trace(Api(b), routing_key="jobs")
        put(b, "jobs", b"one")
        line = trace.next()
        assert line["payload"] == "one" and line["connection"].endswith(f":{b.port}")
        assert take(channel, "copies")[2] == b"one"
        trace.close()
        wait_until(lambda: "leveret_trace_watchers 0" in Api(a).request("GET", "/metrics").text)
        a.kill()
        wait_until(b.leads, 60)
        assert take(operator.channel(), "log")[1].headers["name"] == "jobs"
        assert operator.call("GET", "vhosts", "/")["tracing"] is False
