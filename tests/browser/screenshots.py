"""Photographs every page of the console, on a broker that runs a small shop.

python -m tests.browser.screenshots FOLDER [light|dark|narrow ...]
"""

import contextlib
import itertools
import json
import math
import sys
import tempfile
import threading
import time
from pathlib import Path

import pika
from playwright.sync_api import sync_playwright

from tests.browser.driving import call, launch, log_in
from tests.support.daemon import Daemon

LOOKS = {"light": (1280, 800, "light"), "dark": (1280, 800, "dark"), "narrow": (400, 800, "light")}
DEAD = {"x-dead-letter-exchange": "dead-letters"}
EXCHANGES = {
    "orders": ("topic", {"alternate-exchange": "unmatched"}),
    "unmatched": ("fanout", {}),
    "dead-letters": ("fanout", {}),
    "reminders": ("x-delayed-message", {"x-delayed-type": "direct"}),
}
# For each queue: its exchange, its key and its arguments.
QUEUES = {
    "analytics": ("orders", "order.#", {"x-max-length": 100_000}),
    "billing": ("orders", "order.*.placed", {"x-queue-type": "quorum", **DEAD}),
    "shipping.eu": ("orders", "order.eu.*", DEAD),
    "shipping.us": ("orders", "order.us.*", {"x-message-ttl": 3_600_000}),
    "strays": ("unmatched", "", {}),
    "emails": ("reminders", "cart", {}),
    "invoices": (
        "orders",
        "order.us.paid",
        {"x-retry-delays": 900_000, "x-group-by": "message_id"},
    ),
    "events": ("orders", "order.#", {"x-queue-type": "stream"}),
    "failed-orders": ("dead-letters", "", {}),
}
CONSUMERS = {"billing": "billing-worker", "shipping.eu": "warehouse", "emails": "mailer"}
PAGES = {
    "overview": "",
    "map": "map",
    "route": "map?exchange=orders&key=order.eu.placed",
    "focus": "map?focus=queue:billing&exchange=reminders&key=basket",
    "trace": "trace/%2F?queue=billing",
    "queues": "queues",
    "queue": "queues/%2F/billing",
    "stuck": "queues/%2F/analytics",
    "messages": "queues/%2F/failed-orders/messages",
    "groups": "queues/%2F/invoices/groups",
    "retries": "queues/%2F/invoices/retries",
    "hung": "queues/%2F/invoices",
    "stream": "queues/%2F/events/messages",
    "binary": "queues/%2F/strays/messages",
    "exchanges": "exchanges",
    "exchange": "exchanges/%2F/orders",
    "delayed": "exchanges/%2F/reminders/delayed",
    "user": "users/shop",
    "vhost": "vhosts/%2F",
    "missing": "queues/%2F/gone",
} | {
    name: name
    for name in (
        *("unroutable", "connections", "channels", "consumers", "mqtt", "shovels", "federation"),
        *("users", "vhosts", "policies", "limits", "definitions"),
    )
}
# For each picture: the page to start from, and what to click there or, after =>, to type.
CLICKS = {
    "connection": ("connections", ["text=billing-worker"]),
    "channel": ("channels", ["td a"]),
    "add-queue": ("queues", ["text=Add a queue", "text=+ Message TTL", "text=+ Other"]),
    "add-exchange": ("exchanges", ["text=Add an exchange"]),
    "add-shovel": ("shovels", ["text=Add a shovel"]),
    "edit-shovel": ("shovels", ["text=Edit"]),
    "add-user": ("users", ["text=Add a user"]),
    "publish": ("exchanges/%2F/orders", ["button:text('Publish')", "dialog .primary"]),
    "delete": ("queues/%2F/failed-orders", ["button:text('Delete')"]),
    "policy": ("policies", ["text=Edit", "[aria-label='Max length']=>10", "dialog .primary"]),
    "move": (
        "queues/%2F/failed-orders/messages",
        ["text=Select", "text=Move…", "[name=destination]=>shipping.us", "dialog .primary"],
    ),
    "reading": ("queues/%2F/analytics/messages?search=ZÜRICH", [".messages button"]),
}


def connect(daemon, name):
    parameters = pika.URLParameters(daemon.url)
    parameters.client_properties = {"connection_name": name}
    return pika.BlockingConnection(parameters).channel()


def publish_order(channel, number, exchange="orders", key=None, **headers):
    order = {
        "id": f"ord-{48_000 + number}",
        "address": {"city": ("Zürich", "東京", "Lisboa")[number % 3], "express": number % 2 == 0},
        "items": [{"sku": "TEA-0042", "quantity": 1 + number % 4}],
        "total": round(19.9 + number % 70, 2),
    }
    properties = pika.BasicProperties(
        "application/json", headers={"tenant": "web", **headers}, message_id=order["id"]
    )
    key = key or f"order.{('eu', 'eu', 'us')[number % 3]}.{('placed', 'paid')[number % 2]}"
    channel.basic_publish(exchange, key, json.dumps(order, ensure_ascii=False), properties)


def open_shop(daemon):
    channel = connect(daemon, "storefront")
    for name, (kind, arguments) in EXCHANGES.items():
        channel.exchange_declare(name, kind, durable=True, arguments=arguments)
    for name, (exchange, key, arguments) in QUEUES.items():
        channel.queue_declare(name, durable=True, arguments=arguments)
        channel.queue_bind(name, exchange, key)
    for number in range(60):
        publish_order(channel, number)
    for queue in ("billing", "shipping.eu") * 6:
        channel.basic_reject(channel.basic_get(queue)[0].delivery_tag, requeue=False)
    channel.basic_nack(channel.basic_get("invoices")[0].delivery_tag)
    channel.basic_qos(prefetch_count=2)
    channel.basic_consume("invoices", print, consumer_tag="hung-worker")
    for number in range(1, 8):
        publish_order(channel, number, "reminders", "cart", **{"x-delay": number * 1_700_000})
        publish_order(channel, number, "amq.topic", f"invoice.{number}.sent")
    channel.basic_publish("orders", "scan.label", bytes(range(130, 256)) + b"label 0042")
    call(daemon, "PUT", "vhosts/staging", {"description": "For trying releases"})
    call(daemon, "PUT", "vhost-limits/staging/max-queues", {"value": 500})
    call(daemon, "PUT", "users/shop", {"password": "shop", "tags": ["management"]})
    rights = {"configure": "", "write": "^orders$", "read": ".*"}
    call(daemon, "PUT", "permissions/%2F/shop", rights)
    policy = {"pattern": r"^shipping\.", "apply-to": "queues", "definition": {"max-length": 50_000}}
    call(daemon, "PUT", "policies/%2F/shipping-cap", policy)
    link_up(daemon)
    return channel


def link_up(daemon):
    """Two shovels, of which one is stuck, and a federated exchange."""
    here, staging = "amqp:///%2F", "amqp:///staging"
    rights = dict.fromkeys(("configure", "write", "read"), ".*")
    call(daemon, "PUT", "permissions/staging/guest", rights)
    for name, value in {
        "sample": {"src-queue": "strays.old", "dest-uri": here, "dest-queue": "strays"},
        "archive": {"src-queue": "billing", "dest-uri": staging, "dest-exchange": "archive"},
    }.items():
        call(daemon, "PUT", f"parameters/shovel/%2F/{name}", {"value": {"src-uri": here, **value}})
    call(daemon, "PUT", "parameters/federation-upstream/%2F/staging", {"value": {"uri": staging}})
    policy = {"pattern": "^orders$", "definition": {"federation-upstream": "staging"}}
    call(daemon, "PUT", "policies/%2F/federate", policy)


def trade(daemon, storefront, closing):
    workers = [connect(daemon, name) for name in CONSUMERS.values()]
    for queue, worker in zip(CONSUMERS, workers, strict=True):
        worker.basic_qos(prefetch_count=20)
        worker.basic_consume(queue, lambda channel, got, *_: channel.basic_ack(got.delivery_tag))
    numbers = itertools.count()
    for tick in itertools.count():
        for _ in range(round(8 + 4 * math.sin(tick / 25))):
            publish_order(storefront, next(numbers))
        for worker in workers:
            worker.connection.process_data_events()
        if closing.wait(0.1):
            return


@contextlib.contextmanager
def shop():
    with tempfile.TemporaryDirectory() as folder, Daemon(folder) as daemon:
        closing = threading.Event()
        trader = threading.Thread(target=trade, args=(daemon, open_shop(daemon), closing))
        trader.start()
        try:
            yield daemon
        finally:
            closing.set()
            trader.join()


def photograph(browser, daemon, folder, look):
    width, height, scheme = LOOKS[look]
    page = browser.new_page(viewport={"width": width, "height": height}, color_scheme=scheme)
    page.on("pageerror", lambda error: print(page.url, error.stack))
    page.goto(daemon.http_url)
    page.wait_for_selector("form")
    page.screenshot(path=folder / f"{look}-login.png")
    log_in(page)
    page.get_by_label("Range of queued messages").select_option(label="Last minute")
    for name, (address, clicks) in ({n: (a, []) for n, a in PAGES.items()} | CLICKS).items():
        page.evaluate("address => { location.hash = address }", f"#/{address}")
        for selector, _, text in (click.partition("=>") for click in clicks):
            page.fill(selector, text) if text else page.click(selector)
        page.wait_for_timeout(500)
        page.screenshot(path=folder / f"{look}-{name}.png", full_page=not clicks)
        page.keyboard.press("Escape")
    page.close()


def main(folder, *looks):
    with shop() as daemon, sync_playwright() as playwright:
        browser = launch(playwright)
        time.sleep(30)  # The charts need some history.
        for look in looks or LOOKS:
            photograph(browser, daemon, Path(folder), look)


if __name__ == "__main__":
    main(*sys.argv[1:])
