"""Stock clients ride through a takeover on their own recovery."""

import asyncio
import os
import signal
import subprocess

import aio_pika
import pika
import pytest
from celery import Celery

from tests.clients.programs import BUILD_SECONDS, HERE, build_java
from tests.clients.test_celery import CELERY
from tests.clients.test_spring import STARTERS, running_shop
from tests.support.waiting import wait_until


def test_pika(cluster):
    nodes = cluster.start("ab")
    addresses = [pika.URLParameters(node.url) for node in nodes]
    with pika.BlockingConnection(addresses) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        channel.queue_declare("q", durable=True)
        channel.basic_publish("", "q", b"before", pika.BasicProperties(delivery_mode=2))
        nodes[0].kill()
        with pytest.raises(pika.exceptions.AMQPConnectionError):
            channel.basic_get("q")
    # pika's own recovery is to be given the same list again.
    with pika.BlockingConnection(addresses) as connection:
        assert connection.channel().basic_get("q")[2] == b"before"


async def test_aio_pika(cluster):
    a, b = cluster.start("ab")
    async with await aio_pika.connect_robust(b.url, reconnect_interval=0.2) as connection:
        channel, received = await connection.channel(), asyncio.Queue()
        queue = await channel.declare_queue("q", durable=True)
        await queue.consume(received.put)
        await channel.default_exchange.publish(aio_pika.Message(b"held", delivery_mode=2), "q")
        assert not (await received.get()).redelivered
        a.kill()
        again = await received.get()
        assert (again.body, again.redelivered) == (b"held", True)
        await again.ack()
        await channel.default_exchange.publish(aio_pika.Message(b"after"), "q")
        assert (await received.get()).body == b"after"


@pytest.mark.timeout(BUILD_SECONDS)
def test_spring(cluster, tmp_path):
    version, starter = next(iter(STARTERS.items()))
    flags = f"-Dboot.version={version}", f"-Dboot.starter={starter}"
    program = build_java("spring", tmp_path / "spring", "shop.Shop", *flags)
    a, b = cluster.start("ab")
    both = f"--spring.rabbitmq.addresses=127.0.0.1:{a.port},127.0.0.1:{b.port}"
    with running_shop(program, a.url, tmp_path, both) as shop:
        shop.enqueue("backlog", "kept")
        shop.until("acked", "kept")
        a.kill()
        wait_until(lambda: b.api("consumers").json(), 60)
        shop.tell("fetch", f"{shop.name}.backlog")
        assert shop.until("fetched", "") == ["kept"]
        shop.enqueue("orders", "after")
        assert shop.until("orders", "after") == ["after redelivered=false"]


@pytest.mark.timeout(120)
def test_celery(cluster, tmp_path):
    a, b = cluster.start("ab")
    both, output = f"{a.url};{b.url}", tmp_path / "worker.log"
    with open(output, "w") as log:
        worker = subprocess.Popen(
            [*CELERY, "worker", "-c", "1", "-l", "info"],
            cwd=HERE,
            env=os.environ | {"CELERY_BROKER_URL": both},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        with Celery(broker=both, set_as_current=False) as app:
            app.conf.broker_transport_options = {"confirm_publish": True}
            app.send_task("add", (1, 1))
            wait_until(lambda: ": 2\n" in output.read_text(), 60)
            a.kill()
            app.send_task("add", (2, 2))
            wait_until(lambda: ": 4\n" in output.read_text(), 60)
    finally:
        os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()
