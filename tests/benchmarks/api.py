"""The broker's processor time for each kind of HTTP call, and `ctl`'s time, beside RabbitMQ's.

    python -m tests.benchmarks.api [--alone] [--only TEXT] [QUEUES]

One client calls over one connection that it keeps, as an autoscaler or Prometheus does. What the
broker spends when idle is measured too, and taken off. The other objects are in proportion to the
queues. Leveret is measured again with ten times as many, to show how each cost grows.
"""

import argparse
import contextlib
import http.client
import json
import socket
import statistics
import subprocess
import sys
import time
import warnings
from functools import partial
from typing import NamedTuple
from urllib.parse import quote

import pika

from leveret.broker.bench.meter import cpu_seconds
from tests.benchmarks import brokers
from tests.support.rabbitmq import RabbitMQ
from tests.support.sockets import free_port

HEADERS = {"authorization": "Basic Z3Vlc3Q6Z3Vlc3Q=", "content-type": "application/json"}
ROUNDS, ROUND_SECONDS = 3, 0.05
LONG_SECONDS = 0.3  # A call that takes this long is made only once.


class Row(NamedTuple):
    """Each request is a method, a path, and perhaps a body. They leave all as they found it."""

    name: str
    requests: tuple
    is_shared: bool = True  # RabbitMQ has the call too.
    is_once: bool = False


def get(path, **more):
    return Row(f"`{path}`", (("GET", path),), **more)


def put_and_delete(name, path, body):
    return Row(f"Add and delete {name}", (("PUT", path, body), ("DELETE", path)))


def own(name, *requests, **more):
    return Row(name, requests, False, **more)


def publish(size):
    body = {"routing_key": "spare", "properties": {"delivery_mode": 2}, "payload": "x" * size}
    return "POST", "/api/exchanges/%2F/amq.default/publish", body | {"payload_encoding": "string"}


def fetch(queue, count, mode):
    body = {"count": count, "ackmode": mode, "encoding": "auto"}
    return "POST", f"/api/queues/%2F/{queue}/get", body


def move(source, destination, prefix=""):
    body = {"all": True, "destination": destination}
    return "POST", f"/api/{prefix}queues/%2F/{source}/move", body


QUEUE, BACKLOG = "/api/queues/%2F/queue-0", "/api/queues/%2F/backlog"
BINDING = "/api/bindings/%2F/e/amq.direct/q/queue-0"
POLICY = {"pattern": "7$", "definition": {"max-length": 1000}, "apply-to": "queues", "priority": 9}
RIGHTS = {"configure": "", "write": ".*", "read": ".*"}
TAKE = "ack_requeue_false"

ON_A_NEW_BROKER = (get("/api/overview"), get("/api/health/checks/alarms"), get("/metrics"))
ROWS = (
    get(QUEUE),
    get("/api/exchanges/%2F/exchange-0"),
    get("/api/connections/CONNECTION"),
    get("/api/overview"),
    get("/api/nodes"),
    get("/api/vhosts"),
    get("/api/queues"),
    get("/api/queues?columns=name,messages"),
    get("/api/queues?page=1&page_size=100&sort=messages"),
    get("/api/queues?page=1&page_size=100&name=77"),
    *(get(f"/api/{kind}") for kind in ("exchanges", "bindings", "connections", "channels")),
    *(get(f"/api/{kind}") for kind in ("consumers", "policies", "users", "permissions")),
    get("/api/definitions"),
    get("/metrics"),
    get("/metrics/per-object"),
    Row("Publish and get 100 B", (publish(100), fetch("spare", 1, TAKE))),
    Row("Publish and get 1 MB", (publish(10**6), fetch("spare", 1, TAKE))),
    Row("Get and requeue 100", (fetch("backlog", 100, "ack_requeue_true"),)),
    put_and_delete("a queue", "/api/queues/%2F/new", {"durable": True}),
    put_and_delete("an exchange", "/api/exchanges/%2F/new", {"type": "topic", "durable": True}),
    Row("Bind and unbind", (("POST", BINDING, {"routing_key": "k"}), ("DELETE", f"{BINDING}/k"))),
    put_and_delete("a user", "/api/users/new", {"password": "secret", "tags": ""}),
    put_and_delete("a permission", "/api/permissions/%2F/stranger", RIGHTS),
    put_and_delete("a policy", "/api/policies/%2F/new", POLICY),
    put_and_delete("a vhost", "/api/vhosts/new", {}),
    get("/api/stuck", is_shared=False),
    get("/api/mqtt/clients", is_shared=False),
    get("/api/mqtt/subscriptions", is_shared=False),
    get("/api/mqtt/retained/%2F?count=1000", is_shared=False),
    own("Browse 100", ("GET", f"{BACKLOG}/messages?count=100")),
    own("Search the backlog", ("GET", f"{BACKLOG}/messages?search=absent")),
    own("Find an id", ("GET", "/api/find/%2F?message_id=absent")),
    own("Pause and resume", ("PUT", f"{QUEUE}/pause"), ("PUT", f"{QUEUE}/resume")),
    own("Explain a route", ("POST", "/api/exchanges/%2F/exchange-0/explain", {"routing_key": "0"})),
    own("Preview a policy", ("PUT", "/api/preview/policies/%2F/new", POLICY)),
    own("Preview a move", move("backlog", "spare", "preview/")),
    own("Move the backlog and back", move("backlog", "spare"), move("spare", "backlog")),
    own(
        "Set the backlog aside, and put it back",
        ("DELETE", f"{BACKLOG}/contents?keep=true"),
        ("POST", "/api/dropped/%2F/queue/backlog/put-back", {"all": True}),
    ),
    Row("Purge the backlog", (("DELETE", f"{BACKLOG}/contents"),), is_once=True),
)
COMMANDS = ("status", "list_queues", "list_connections")


class Broker(NamedTuple):
    running: brokers.Running
    metrics_port: int
    ctl: object
    mqtt_port: int | None = None  # Only Leveret's.


@contextlib.contextmanager
def leveret():
    port = free_port()
    with brokers.leveret(sys.executable, True, {"mqtt.listeners.tcp.1": port}) as running:
        command = [sys.executable, "-m", "leveret", "ctl", "--data-dir", running.data_dir, "-q"]

        def ctl(word, **options):
            subprocess.run([*command, word], check=True, **options)

        yield Broker(running, running.management_port, ctl, port)


@contextlib.contextmanager
def rabbitmq():
    port = free_port()
    with brokers.scratch() as folder:
        node = RabbitMQ(folder, plugins=("rabbitmq_management", "rabbitmq_prometheus"))
        node.settings = {"prometheus.tcp.ip": "127.0.0.1", "prometheus.tcp.port": port}
        with node:
            node.wait_for_api()
            yield Broker(
                brokers.Running(node.url, node.pid, 0, node.management_port), port, node.ctl
            )


def definitions(queues):
    at_home = {"vhost": "/", "durable": True, "auto_delete": False, "arguments": {}}
    names, exchanges = [f"queue-{n}" for n in range(queues)], max(queues // 10, 1)
    users = [f"user-{n}" for n in range(queues // 50)]
    return {
        "queues": [at_home | {"name": name} for name in (*names, "backlog", "spare")],
        "exchanges": [
            at_home | {"name": f"exchange-{n}", "type": "topic"} for n in range(exchanges)
        ],
        "bindings": [
            {"vhost": "/", "source": f"exchange-{n % exchanges}", "destination": name}
            | {"destination_type": "queue", "routing_key": str(n), "arguments": {}}
            for n, name in enumerate(names)
        ],
        "policies": [
            POLICY | {"vhost": "/", "name": f"policy-{n}", "pattern": f"^queue-{n}0", "priority": n}
            for n in range(10)
        ],
        "users": [{"name": name, "password_hash": "", "tags": []} for name in (*users, "stranger")],
        "permissions": [{"user": name, "vhost": "/"} | RIGHTS for name in users],
    }


def connect_clients(stack, broker, queues):
    """Also gives `backlog` ten messages for each queue."""
    parameters = pika.URLParameters(f"{broker.running.url}?heartbeat=0")
    for number in range(max(queues // 50, 1)):
        channel = stack.enter_context(pika.BlockingConnection(parameters)).channel()
        channel.basic_consume(f"queue-{number + 1}", lambda *_: None)
    channel.basic_publish("", "queue-0", b"x")
    for number in range(10 * queues):
        properties = pika.BasicProperties(message_id=str(number), delivery_mode=2)
        channel.basic_publish("", "backlog", b'{"order": %100d}' % number, properties)
    channel.queue_declare("backlog", passive=True)


def connect_devices(stack, port, count):
    """Each subscribes to one filter, and retains ten messages."""

    def packet(kind, rest):
        return bytes([kind, len(rest)]) + rest

    for number in range(count):
        name = b"\0\6%06d" % number
        hello = packet(0x10, b"\0\4MQTT\4\xc2\0\0" + name + b"\0\5guest" * 2)
        retained = [packet(0x31, b"\0\x08%06d/%don" % (number, n)) for n in range(10)]
        device = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        device.sendall(b"".join([hello, *retained, packet(0x82, b"\0\1" + name + b"\1")]))
        assert device.makefile("rb").read(9)[4] == 0x90


class Meter:
    def __init__(self, broker):
        self.broker = broker
        self.cpu = partial(cpu_seconds, broker.running.pid)
        self.idle = 0
        self.connection = ""

    def settle(self, seconds):
        """The median leaves out the bursts of statistics, as that of a row's rounds does."""
        shares = []
        for _ in range(int(seconds / ROUND_SECONDS)):
            before = self.cpu()
            time.sleep(ROUND_SECONDS)
            shares.append((self.cpu() - before) / ROUND_SECONDS)
        self.idle = statistics.median(shares)

    def client(self, path):
        is_scrape = path.startswith("/metrics")
        port = self.broker.metrics_port if is_scrape else self.broker.running.management_port
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600))

    def call(self, client, method, path, body=None):
        client.request(method, path.replace("CONNECTION", self.connection), body, HEADERS)
        response = client.getresponse()
        answer = response.read()
        assert response.status < 300, (path, answer)
        return answer

    def round(self, client, requests, seconds):
        began, before, count = time.monotonic(), self.cpu(), 0
        while not count or time.monotonic() - began < seconds:
            for request in requests:
                self.call(client, *request)
            count += 1
        return (self.cpu() - before - self.idle * (time.monotonic() - began)) / count

    def cost(self, row):
        requests = [(*each[:2], *map(json.dumps, each[2:])) for each in row.requests]
        with self.client(requests[0][1]) as client:
            first = self.round(client, requests, 0)
            if row.is_once or first > LONG_SECONDS:
                return first
            rounds = [self.round(client, requests, ROUND_SECONDS) for _ in range(ROUNDS)]
        return statistics.median(rounds)

    def name_a_connection(self):
        with self.client("") as client:
            listed = json.loads(self.call(client, "GET", "/api/connections"))
        self.connection = quote(listed[-1]["name"], safe="")


def measure(start, queues, only):
    """Seconds, by the name of the row."""
    with start() as broker, contextlib.ExitStack() as clients:
        meter, is_ours = Meter(broker), broker.mqtt_port is not None
        meter.cost(get("/api/whoami"))
        meter.settle(0.5)
        costs = {f"{row.name}, on a new broker": meter.cost(row) for row in ON_A_NEW_BROKER}
        load = Row("", (("POST", "/api/definitions", definitions(queues)),), is_once=True)
        costs["Import the definitions"] = meter.cost(load)
        connect_clients(clients, broker, queues)
        meter.settle(1 if is_ours else 6)  # RabbitMQ lists what is new only after 5 s.
        meter.name_a_connection()
        first_own = next((row for row in ROWS if not row.is_shared), None)
        for row in ROWS:
            # Devices are listed among the connections, channels and consumers too.
            if row is first_own and is_ours:
                connect_devices(clients, broker.mqtt_port, max(queues // 50, 1))
            if only in row.name and (row.is_shared or is_ours):
                costs[row.name] = meter.cost(row)
        broker.ctl("version", stdout=subprocess.DEVNULL)  # The first run may have to compile.
        for command in COMMANDS:
            if only in (name := f"`ctl {command}`, by the clock"):
                began = time.monotonic()
                broker.ctl(command, stdout=subprocess.DEVNULL)
                costs[name] = time.monotonic() - began
        return costs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alone", action="store_true", help="leave RabbitMQ out")
    parser.add_argument("--only", default="", metavar="TEXT", help="the rows that have this text")
    parser.add_argument("queues", nargs="?", type=int, default=2000)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "BlockingConnection")
    brokers.allow_many_files()
    ours = measure(leveret, options.queues, options.only)
    theirs = {} if options.alone else measure(rabbitmq, options.queues, options.only)
    tenfold = measure(leveret, 10 * options.queues, options.only)
    print(f"With {options.queues:,} queues\n")
    print("| Call | Leveret, ms | RabbitMQ, ms | Ratio | Leveret with ten times as much |")
    print("| --- | --- | --- | --- | --- |")
    for name, cost in ours.items():
        beside = (
            f"{theirs[name] * 1000:.3f} | {theirs[name] / cost:.1f}×" if name in theirs else "|"
        )
        print(f"| {name} | {cost * 1000:.3f} | {beside} | {tenfold[name] / cost:.1f}× |")


if __name__ == "__main__":
    main()
