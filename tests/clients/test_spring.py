"""A Spring Boot application, which the tests steer through its standard input."""

import contextlib
import subprocess
import time
import uuid
from urllib.parse import urlsplit

import pytest

from tests.clients.programs import BUILD_SECONDS, build_java
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(BUILD_SECONDS)

STARTERS = {"3.5.16": "spring-boot-starter-amqp", "4.2.0": "spring-boot-starter-rabbitmq"}


class Shop:
    def __init__(self, process, name, output):
        self.process = process
        self.name = name
        self.output = output

    def tell(self, *words):
        print(",".join(words), file=self.process.stdin, flush=True)

    def send(self, exchange, key, body, *headers):
        self.tell("send", f"{self.name}.{exchange}", key, body, *headers)

    def enqueue(self, queue, body):
        self.tell("send", "", f"{self.name}.{queue}", body)

    def reports(self, topic):
        *lines, _unfinished = self.output.read_text().split("\n")
        return [line.partition(" ")[2] for line in lines if line.startswith(f"@{topic} ")]

    def until(self, topic, start):
        """Everything reported under `topic`, once one report begins with `start`."""

        def reported():
            assert self.process.poll() is None, "the application ended"
            return any(report.startswith(start) for report in self.reports(topic))

        wait_until(reported, timeout=60)
        return self.reports(topic)


@contextlib.contextmanager
def running_shop(program, url, folder, *flags):
    name = f"shop-{uuid.uuid4().hex[:12]}"
    broker = urlsplit(url)
    command = [
        *program,
        f"--shop.name={name}",
        f"--spring.rabbitmq.host={broker.hostname}",
        f"--spring.rabbitmq.port={broker.port or 5672}",
        f"--spring.rabbitmq.username={broker.username}",
        f"--spring.rabbitmq.password={broker.password}",
        *flags,
    ]
    output = folder / "shop.log"
    with (
        open(output, "w") as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, text=True) as java,
    ):
        try:
            shop = Shop(java, name, output)
            shop.until("state", "ready")
            yield shop
            java.stdin.close()
            assert java.wait(timeout=30) == 0
        finally:
            java.kill()
            print(output.read_text())


@pytest.fixture(scope="module", params=STARTERS)
def program(request, tmp_path_factory):
    flags = f"-Dboot.version={request.param}", f"-Dboot.starter={STARTERS[request.param]}"
    return build_java("spring", tmp_path_factory.mktemp("spring"), "shop.Shop", *flags)


@pytest.fixture(scope="module")
def shared_shop(program, broker_url, rabbitmq_major, tmp_path_factory):
    flags = [] if rabbitmq_major else ["--spring.profiles.active=delayed"]
    with running_shop(program, broker_url, tmp_path_factory.mktemp("shop"), *flags) as shop:
        yield shop


@pytest.fixture
def shop(shared_shop):
    yield shared_shop
    # pytest shows this if the test failed.
    print(shared_shop.output.read_text())


def test_topic_exchange(shop):
    for key in "order.eu.paid", "order.us.paid", "order.eu":
        shop.send("events", key, key)
        shop.until("acked", key)
    shop.send("events", "order.eu.last", "last")
    assert sorted(shop.until("european", "last")) == ["last", "order.eu", "order.eu.paid"]


def test_fanout_exchange(shop):
    shop.send("news", "ignored", "sale")
    assert shop.until("screen", "sale") == ["sale"]
    assert shop.until("archive", "sale") == ["sale"]


def test_headers_exchange(shop):
    documents = {
        "photo": ["format=png"],
        "manual": ["format=pdf", "kind=manual"],
        "invoice": ["format=pdf", "kind=invoice"],
    }
    for body, headers in documents.items():
        shop.send("documents", "", body, *headers)
        shop.until("acked", body)
    assert shop.until("all", "invoice") == ["invoice"]
    assert shop.until("any", "invoice") == ["manual", "invoice"]


def test_an_unroutable_message_is_returned_and_confirmed(shop):
    shop.send("events", "nobody.listens", "stray")
    assert "stray" in shop.until("acked", "stray")
    assert "stray 312 NO_ROUTE" in shop.until("returned", "stray")


def test_a_publish_to_a_missing_exchange_is_nacked(shop):
    shop.send("missing", "", "misaddressed")
    assert shop.until("nacked", "misaddressed") == ["misaddressed"]
    cause = f"NOT_FOUND - no exchange '{shop.name}.missing' in vhost '/'"
    wait_until(lambda: cause in shop.output.read_text())


@pytest.mark.differs("RabbitMQ ignores x-retry-delays")
def test_an_exception_is_retried_after_each_delay_and_then_dead_lettered(shop):
    shop.enqueue("charges", "card")
    assert shop.until("unpaid", "card") == ["card delivery_limit"]
    counts, times = zip(*map(str.split, shop.reports("charges")), strict=True)
    first, second, third = map(int, times)
    assert counts == ("null", "1", "2")
    assert second - first >= 50 and third - second >= 200


def test_manual_ack_and_nack(shop):
    shop.enqueue("orders", "good")
    shop.until("orders", "good")
    shop.enqueue("orders", "flaky")
    shop.until("orders", "flaky redelivered=true")
    shop.enqueue("orders", "broken")
    assert shop.until("failed", "broken") == ["broken rejected 1"]
    assert shop.reports("orders") == [
        "good redelivered=false",
        "flaky redelivered=false",
        "flaky redelivered=true",
        "broken redelivered=false",
    ]


def test_request_and_reply(shop):
    for item in "tea", "biscuits":
        shop.tell("ask", f"{shop.name}.quotes", item)
    assert shop.until("answer", "biscuits") == ["tea costs 3", "biscuits costs 8"]
    # Spring falls back to temporary queues, with a warning, if its probe for the feature fails.
    assert "does not support fast replies" not in shop.output.read_text()


@pytest.mark.differs("RabbitMQ needs a plugin for delayed messages")
def test_delayed_exchange(shop):
    sent = time.monotonic()
    shop.send("later", "due", "next-month", f"x-delay={30 * 86_400_000}")
    shop.send("later", "due", "shortly", "x-delay=300")
    assert shop.until("reminders", "shortly") == ["shortly delay=300"]
    assert time.monotonic() - sent >= 0.3
    assert "next-month" in shop.until("acked", "next-month")
    assert not any(body.startswith(("next-month", "shortly")) for body in shop.reports("returned"))


def test_recovery_after_a_crash(program, daemon, connect, tmp_path):
    with running_shop(program, daemon.url, tmp_path) as shop:
        shop.enqueue("backlog", "kept")
        shop.until("acked", "kept")

        daemon.crash_and_restart()

        shop.tell("fetch", f"{shop.name}.backlog")
        assert shop.until("fetched", "") == ["kept"]
        channel = connect(daemon.url).channel()
        channel.basic_publish("", f"{shop.name}.orders", b"after")
        assert shop.until("orders", "after") == ["after redelivered=false"]
        # The fanout exchange and the anonymous queue were transient: Spring declared them again.
        shop.send("news", "", "reopened")
        assert shop.until("screen", "reopened") == ["reopened"]
