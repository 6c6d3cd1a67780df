"""Prometheus metrics."""

from collections import Counter
from functools import partial

import pytest

from tests.support.amqp import drain, publish, take
from tests.support.api import Api
from tests.support.scraping import scrape, total


def values(api):
    sums = Counter()
    for sample in scrape(api):
        sums[sample.name.removeprefix("rabbitmq_")] += sample.value
    return sums


def test_metrics_take_a_monitoring_login_except_on_their_own_port(api, unique):
    assert api.status("GET", "/metrics", auth=None) == 401
    for path in ("/metrics", "/metrics/per-object", "/metrics/detailed"):
        assert api.user(unique(), "management").status("GET", path) == 401
        assert scrape(api.user(unique(), "monitoring"), path)
    port = Api.at(f"http://127.0.0.1:{api.broker.port_of('metrics')}")
    assert scrape(port, auth=None)
    assert [port.status("GET", path) for path in ("overview", "/")] == [404, 404]


def test_counters_count_and_do_not_fall_with_a_deleted_virtual_host(api, channel):
    before = values(api)
    channel.queue_declare("q")
    channel.confirm_delivery()
    publish(channel, "q", b"x" * 10, b"x" * 200, b"")
    publish(channel, "nowhere", b"")
    channel.basic_get("q", auto_ack=True)
    channel.basic_get("q")
    counters = {
        "global_messages_received_total": 4,
        "global_messages_confirmed_total": 4,
        "global_messages_routed_total": 3,
        "global_messages_unroutable_dropped_total": 1,
        "global_messages_delivered_total": 2,
        "global_messages_delivered_get_auto_ack_total": 1,
        "queues_created_total": 1,
        "message_size_bytes_count": 4,
        "message_size_bytes_sum": 210,
    }
    gauges = {"queues": 1, "queue_messages_ready": 1, "queue_messages_unacked": 1}
    during = values(api)
    assert {name: during[name] - before[name] for name in counters | gauges} == counters | gauges
    api.delete("vhosts/V")
    after = values(api)
    assert {name: after[name] - before[name] for name in counters} == counters


def test_labels_stay_text_and_stay_apart(api, channel):
    tricky = 'a"} 1 \\n{é'
    for name in (tricky, *map(str, range(300))):
        channel.queue_declare(name)
    for not_utf8 in ("%FE", "%FF"):
        api.put(f"queues/V/{not_utf8}")
    api.publish(tricky)
    detailed = {"family": ["queue_coarse_metrics", "queue_metrics"], "vhost": api.vhost}
    for prefix, samples in (
        ("rabbitmq_", scrape(api, "/metrics/per-object")),
        ("rabbitmq_detailed_", scrape(api, "/metrics/detailed", params=detailed)),
    ):
        depths = {
            sample.labels["queue"]: sample.value
            for sample in samples
            if sample.name == f"{prefix}queue_messages" and sample.labels["vhost"] == api.vhost
        }
        assert (len(depths), depths[tricky]) == (303, 1)


def test_an_unknown_family_does_not_fail_a_scrape(api):
    api.put("queues/V/q")
    query = {"family": ["ra_metrics", "nonsense", "queue_consumer_count"], "vhost": api.vhost}
    names = {sample.name for sample in scrape(api, "/metrics/detailed", params=query)}
    assert {name for name in names if "detailed" in name} == {
        "rabbitmq_detailed_queue_consumers",
        "rabbitmq_detailed_queue_info",
    }


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_deliveries_and_deaths_are_counted_by_queue_and_by_its_type(api, channel, kind):
    before = scrape(api)
    channel.confirm_delivery()
    channel.queue_declare("q", durable=True, arguments={"x-queue-type": kind})
    publish(channel, "q", *[b"x"] * 6)
    channel.basic_ack(take(channel, "q", False)[0].delivery_tag)
    api.post("queues/V/q/get", count=1, ackmode="ack_requeue_false")
    api.post("queues/V/q/get", count=1, ackmode="reject_requeue_false")
    api.put("policies/V/p", pattern="^q$", definition={"dead-letter-exchange": "amq.fanout"})
    api.post("queues/V/q/get", count=2, ackmode="reject_requeue_false")
    assert len(drain(channel, "q")) == 1
    label = f"rabbit_{kind}_queue"
    for path, prefix in (("per-object", "rabbitmq_"), ("detailed", "rabbitmq_detailed_")):
        families = ["queue_delivery_metrics", "queue_exchange_metrics", "queue_metrics"]
        samples = scrape(api, f"/metrics/{path}", params={"family": families})
        of_queue = partial(total, samples, vhost=api.vhost, queue="q")
        assert of_queue(f"{prefix}queue_info", queue_type=label) == 1
        counts = {"messages_published": 6, "get_ack": 5, "get": 1, "messages_acked": 2}
        assert {name: of_queue(f"{prefix}queue_{name}_total") for name in counts} == counts
        assert of_queue(f"{prefix}queue_exchange_messages_published_total", exchange="") == 6
    channel.queue_delete("q")
    after = scrape(api)

    def rise(name, **labels):
        name = f"rabbitmq_{name}_total"
        return total(after, name, **labels) - total(before, name, **labels)

    rejected = "global_messages_dead_lettered_rejected"
    assert rise(rejected, queue_type=label, dead_letter_strategy="disabled") == 1
    assert rise(rejected, queue_type=label, dead_letter_strategy="at_most_once") == 2
    for name, count in {"delivered": 6, "acknowledged": 2, "get_empty": 1}.items():
        name = f"global_messages_{name}"
        assert rise(name, queue_type=label) == rise(name) == count
    assert rise("queue_messages_acked") == 2


@pytest.mark.parametrize("filled", [(), (0,), (1, 4), range(5)], ids=str)
def test_each_queue_has_its_own_values_however_many_are_alike(api, channel, filled):
    channel.confirm_delivery()
    for number in range(5):
        channel.queue_declare(f"q{number}")
    for number in filled:
        publish(channel, f"q{number}", b"x")
    samples = [s for s in scrape(api, "/metrics/per-object") if s.labels.get("vhost") == api.vhost]

    def by_queue(name, label=None):
        chosen = [s for s in samples if s.name == name]
        return sorted((s.labels["queue"], s.labels[label] if label else s.value) for s in chosen)

    rows = api.get("queues/V")
    assert by_queue("rabbitmq_queue_messages") == [(f"q{n}", n in filled) for n in range(5)]
    assert by_queue("rabbitmq_queue_messages_published_total") == [(f"q{n}", 1) for n in filled]
    assert by_queue("leveret_queue_stuck") == [(row["name"], 0) for row in rows]
    idle = [name for name, status in by_queue("leveret_queue_status", "status") if status == "idle"]
    assert idle == [row["name"] for row in rows if not row["messages"]]
