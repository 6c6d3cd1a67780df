"""Prometheus metrics, and the sampling behind rates."""

import asyncio
from types import SimpleNamespace

import aio_pika
from prometheus_client.parser import text_string_to_metric_families

from leveret.broker.core.settings import Address, Settings
from leveret.broker.management import rates
from leveret.broker.runtime.service import Service
from tests.management.api import Api
from tests.support.amqp import publish


def scrape(api, path="/metrics", **options):
    response = api.request("GET", path, **options)
    assert response.ok, response.text
    families = list(text_string_to_metric_families(response.text))
    assert len({family.name for family in families}) == len(families)
    return [sample for family in families for sample in family.samples]


def values(api):
    return {sample.name.removeprefix("rabbitmq_"): sample.value for sample in scrape(api)}


def test_metrics_take_a_monitoring_login_except_on_their_own_port(api, unique):
    assert api.status("GET", "/metrics", auth=None) == 401
    for path in ("/metrics", "/metrics/per-object", "/metrics/detailed"):
        assert api.user(unique(), "management").status("GET", path) == 401
        assert scrape(api.user(unique(), "monitoring"), path)
    port = Api(SimpleNamespace(http_url=f"http://127.0.0.1:{api.broker.port_of('metrics')}"))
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
    assert "ra_metrics" in api.refusal(400, "GET", "/metrics/detailed?family=ra_metrics")


async def test_a_rate_follows_the_traffic_and_an_idle_queue_is_not_sampled(monkeypatch):
    now = 0
    monkeypatch.setattr(rates, "time", SimpleNamespace(monotonic=lambda: now))
    service = Service(Settings(listeners=[Address("127.0.0.1", 0)]))
    await service.start()
    try:
        sampler = rates.Rates(service.server)
        async with await aio_pika.connect(port=service.addresses[0].port) as connection:
            channel = await connection.channel()
            for name in ("busy", "idle"):
                await channel.declare_queue(name)
            busy, idle = service.node.vhosts["/"].queues.values()
            seen = []
            for count in (50, 50, 0, 0, 20):
                send = channel.default_exchange.publish
                await asyncio.gather(*(send(aio_pika.Message(b""), "busy") for _ in range(count)))
                now += rates.SAMPLE_SECONDS
                await sampler.sample()
                seen.append((sampler.rates(busy, ("publish",))["publish"], busy.active))
        assert seen == [(10, True), (10, True), (0, False), (0, False), (4, True)]
        assert not idle.active
    finally:
        await service.stop()
