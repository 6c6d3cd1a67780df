"""Rates, and the history that is served as `samples`. The tests say when each tick comes."""

import asyncio
import random
from types import SimpleNamespace

import aio_pika
import pytest

from leveret.broker.core.clock import SECOND, Clock
from leveret.broker.core.pacing import Pace
from leveret.broker.core.settings import Address, Settings
from leveret.broker.core.turns import Turns
from leveret.broker.management import rates, web
from leveret.broker.management.history import DAY, HOUR, TICK_SECONDS, History, Span
from leveret.broker.runtime.service import Service
from tests.support.api import Api
from tests.support.waiting import eventually

START = 1_800_000_000  # A whole hour.


class Stage:
    def __init__(self):
        self.now = START
        anywhere = [Address("127.0.0.1", 0)]
        settings = Settings(listeners=anywhere, management_listeners=anywhere)
        self.service = Service(settings, now=lambda: self.now)

    async def tick(self, count=1):
        for _ in range(count):
            self.now += TICK_SECONDS
            await self.web.rates.sample()

    async def ask(self, method, path, body=None, user="guest", **query):
        api = Api.at(f"http://{self.service.management_addresses[0]}")
        return await asyncio.to_thread(
            api.call, method, path, body, params=query, auth=(user, user)
        )

    async def send(self, queue, count, **properties):
        send = self.channel.default_exchange.publish
        await asyncio.gather(
            *(send(aio_pika.Message(b"", **properties), queue) for _ in range(count))
        )


@pytest.fixture
async def stage(monkeypatch):
    stage = Stage()

    async def sample_on_demand(self):
        stage.web = self

    monkeypatch.setattr(web.Web, "_sample_forever", sample_on_demand)
    monkeypatch.setattr(rates, "time", SimpleNamespace(monotonic=lambda: stage.now))
    await stage.service.start()
    async with await aio_pika.connect(port=stage.service.addresses[0].port) as connection:
        stage.channel = await connection.channel()
        for name in ("q", "idle"):
            await stage.channel.declare_queue(name)
        await stage.tick()
        yield stage
    await stage.service.stop()


def series(details):
    """The oldest first."""
    return [sample["sample"] for sample in reversed(details["samples"])]


def span(age, step):
    groups = ("lengths", "msg_rates", "data_rates", "node_stats")
    return {f"{g}_{name}": n for g in groups for name, n in (("age", age), ("incr", step))}


async def test_a_rate_follows_the_traffic_and_an_idle_queue_is_not_sampled(stage):
    queue, idle = stage.service.node.vhosts["/"].queues.values()
    seen = []
    for count in (50, 50, 0, 0, 20):
        await stage.send("q", count)
        await stage.tick()
        row = await stage.ask("GET", "queues/V/q")
        stats = row["message_stats"], row["publisher_details"][0]["stats"]
        [rate] = {each["publish_details"]["rate"] for each in stats}
        seen.append((rate, queue.active, row["idle_since"]))
    since = "2027-01-15T08:00:15.000+00:00"
    assert seen == [(10, True, None)] * 2 + [(0, False, since)] * 2 + [(4, True, None)]
    assert not idle.active and idle not in stage.web.rates.of_destinations.rows


async def test_a_day_of_a_broker_that_is_ten_minutes_old_shows_those_minutes(stage):
    for _ in range(10):
        await stage.send("q", 3)
        await stage.tick(60 // TICK_SECONDS)
    row = await stage.ask("GET", "queues/V/q", **span(86400, 30))  # As the console asks.
    lengths = series(row["messages_details"])
    assert len(lengths) == 20 and sorted(set(lengths)) == list(range(3, 31, 3))


async def test_a_job_is_stuck_only_once_it_is_long_for_its_queue(stage):
    async def status_after(seconds):
        stage.service.node.clock.shift(seconds * SECOND)
        await stage.tick(2)
        await stage.web.statuses.sample()
        row = await stage.ask("GET", "queues/V/q")
        is_stuck = row["status"] == "unacknowledged"
        assert [each["stuck"] for each in row["consumer_details"]] == [is_stuck]
        assert (await stage.ask("GET", "stuck"))["queues"]["count"] == is_stuck
        return row["status"]

    async def start_worker():
        channel = await connection.channel()
        await channel.set_qos(1)
        await (await channel.get_queue("q")).consume(jobs.put)
        return channel

    async def next_job():
        job = await jobs.get()
        assert await status_after(0) == "working"
        return job

    jobs = asyncio.Queue()
    await stage.send("q", 5)
    async with await aio_pika.connect(port=stage.service.addresses[0].port) as connection:
        worker = await start_worker()
        await next_job()
        assert [await status_after(n) for n in (40, 300)] == ["working", "unacknowledged"]
        await worker.close()  # A worker that is killed has finished no job.
        await start_worker()
        job = await next_job()
        assert await status_after(300) == "unacknowledged"
        await job.ack()
        job = await next_job()
        assert [await status_after(n) for n in (400, 300)] == ["working", "unacknowledged"]
        await job.ack()
        await next_job()
        assert await status_after(1000) == "working"


async def test_the_totals_have_rates_from_the_start(stage):
    await stage.send("q", 10)
    overview, [node] = await stage.ask("GET", "overview"), await stage.ask("GET", "nodes")
    assert overview["message_stats"]["publish_details"] == {"rate": 2}
    assert node["disk_free_details"] == {"rate": 0}


async def test_every_kind_of_object_has_samples(stage):
    await stage.ask("PUT", "users/member", {"password": "member", "tags": "management"})
    await stage.ask(
        "PUT", "permissions/V/member", dict.fromkeys(("configure", "write", "read"), "")
    )
    for count in (3, 0, 4):
        await stage.send("q", count)
        await stage.tick()
    rising, query = [0, 3, 3, 7], span(600, 5)
    queue = await stage.ask("GET", "queues/V/q", **query)
    assert queue["messages_ready_details"]["samples"][:2] == [
        {"sample": 7, "timestamp": (START + 20) * 1000},
        {"sample": 3, "timestamp": (START + 15) * 1000},
    ]
    assert [queue["messages_details"][name] for name in ("avg", "avg_rate")] == [13 / 4, 7 / 15]
    [vhost], [channel] = [await stage.ask("GET", path, **query) for path in ("vhosts", "channels")]
    overviews = [await stage.ask("GET", "overview", user=u, **query) for u in ("guest", "member")]
    for row in (queue, vhost, channel, *overviews):
        assert series(row["message_stats"]["publish_details"]) == rising
    for row in (queue, vhost, *(overview["queue_totals"] for overview in overviews)):
        assert series(row["messages_details"]) == rising
    exchange = await stage.ask("GET", "exchanges/V/amq.default", **query)
    assert series(exchange["message_stats"]["publish_in_details"]) == rising
    idle, _ = await stage.ask("GET", "queues", **query)
    assert series(idle["messages_details"]) == [0] * 4
    [connection], [node] = [await stage.ask("GET", p, **query) for p in ("connections", "nodes")]
    assert series(connection["recv_oct_details"]) == series(vhost["recv_oct_details"])
    assert series(connection["recv_oct_details"])[-1] == connection["recv_oct"]
    assert series(node["sockets_used_details"]) == [1] * 4
    assert (
        "samples" not in (await stage.ask("GET", "queues/V/q", lengths_age=5))["messages_details"]
    )
    with pytest.raises(AssertionError, match=r"400.*Invalid range"):
        await stage.ask("GET", "queues/V/q", **span(60, 0))


async def test_what_leaves_an_idle_queue_by_expiry_or_a_purge_shows(stage):
    await stage.send("q", 2)
    await stage.send("q", 3, expiration=20)
    await stage.tick(3)
    stage.now += TICK_SECONDS

    async def expired():
        return (await stage.ask("GET", "queues/V/q"))["messages"] == 2

    await eventually(expired)
    await stage.tick(3)
    await stage.ask("DELETE", "queues/V/q/contents")
    await stage.tick()
    details = (await stage.ask("GET", "queues/V/q", **span(600, 5)))["messages_details"]
    assert (series(details), details["rate"]) == ([0, 5, 5, 5, 5, 2, 2, 2, 0], -0.4)


async def test_a_history_ends_with_its_object_or_with_a_clock_that_is_set_back(stage):
    await stage.send("q", 1)
    await stage.tick(3)
    await stage.channel.queue_delete("q")
    await stage.channel.declare_queue("q")
    await stage.tick()
    assert (
        series((await stage.ask("GET", "queues/V/q", **span(60, 5)))["messages_details"]) == [0] * 5
    )
    assert [owner.name for owner in stage.web.rates.of_destinations.rows] == [""]
    await stage.send("q", 1)
    stage.now -= 3600
    await stage.tick(2)
    details = (await stage.ask("GET", "queues/V/q", **span(60, 5)))["messages_details"]
    assert series(details) == [1, 1] and details["samples"][0]["timestamp"] == stage.now * 1000


async def test_the_broker_samples_by_itself(api):
    api.put("queues/V/q")
    api.publish("q")
    await eventually(lambda: series(api.get("vhosts/V", **span(60, 5))["messages_details"])[-1])
    details = api.get("queues/V/q", **span(60, 5))["messages_details"]
    assert details["samples"][0]["timestamp"] % 5000 == 0


async def run(history, owners, ticks):
    """Returns each owner's true value at each tick. They rise at random, and past 32 bits."""
    chance, truth = random.Random(1), {owner: {} for owner in owners}
    for owner in owners:
        history.begin(owner, (0, 0))
    for tick in ticks:
        for owner in owners:
            value = truth[owner].get(tick - 1, 0) + chance.choice((0, 1, 1 << 20))
            truth[owner][tick] = value
            history.record(owner, tick, (value, 7))
        await history.thin(tick, Pace(Turns(asyncio.get_running_loop(), Clock())))
        assert history.used_bytes <= history.budget_bytes
    assert history.used_bytes == sum(len(rows) * rows.itemsize for rows in history.rows.values())
    return truth


@pytest.mark.parametrize("budget, owners, steps", [(1 << 20, 2, (1, 60)), (60_000, 12, (8, 480))])
async def test_an_hour_is_kept_finely_and_a_day_coarsely_within_the_budget(budget, owners, steps):
    history, ticks = History(budget, lambda owner: 2), range(1000, 1000 + DAY + HOUR + 17)
    truth = await run(history, range(owners), ticks)
    for age, step in zip((3600, 86400), steps, strict=True):
        asked = history.ticks_for(Span(age, 1), ticks[0], ticks[-1])
        assert (asked.step, len(asked)) == (-step, age // TICK_SECONDS // step + 1)
        for owner in range(owners):
            values = [tuple(row) for row in history.values_at(owner, asked)]
            assert values == [(truth[owner][tick], 7) for tick in asked]
    assert len(history.ticks_for(Span(10**9, 1), 1, ticks[-1])) == DAY // steps[1] + 1
    assert len(history.rows[0]) // 3 < 1200


async def test_the_detail_comes_back_once_the_crowd_has_gone():
    history = History(30_000, lambda owner: 2)
    await run(history, range(50), range(1, 500))
    assert history.coarseness > 4
    for owner in range(50):
        history.forget(owner)
    await run(history, ["alone"], range(500, 900))
    assert history.coarseness == 1
