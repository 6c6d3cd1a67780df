"""What clients can make the broker hold, against a memory limit of 256 MiB.

    python -m tests.benchmarks.bounds [--scale 0.1] [--cgroup FOLDER] [NAME...]

With `--cgroup`, each broker is put in that control group, whose limit the caller has set.
"""

import argparse
import contextlib
import json
import random
import resource
import socket
import tempfile
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from leveret.broker.bench.meter import cpu_seconds
from tests.overload.conftest import MIB, count, message
from tests.support.daemon import Daemon
from tests.support.memory import memory
from tests.support.raw import BODY, RawClient, frame, header_frame, method_frame

LIMIT = "vm_memory_high_watermark.absolute = 256MiB\n"
STREAM = {"x-queue-type": "stream"}


class Trial:
    def __init__(self, stack, scale, cgroup):
        self.scale = scale
        self._stack = stack
        self._cgroup = cgroup

    def start(self, config=LIMIT):
        folder = self._stack.enter_context(tempfile.TemporaryDirectory())
        self.daemon = self._stack.enter_context(Daemon(folder, config=config))
        self.confine()
        return self.login()

    def confine(self):
        if self._cgroup:
            Path(self._cgroup, "cgroup.procs").write_text(str(self.daemon.process.pid))

    def login(self):
        return self._stack.enter_context(RawClient(self.daemon.url, timeout=20)).login(())

    def deaf(self):
        client = self.login()
        client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
        return client

    def scaled(self, number):
        return max(int(number * self.scale), 1)

    def cpu(self):
        return cpu_seconds(self.daemon.process.pid)

    def await_idle(self):
        for _ in range(90):
            before = self.cpu()
            time.sleep(1)
            if self.cpu() - before < 0.06:
                return

    def post(self, path, document):
        headers = {"authorization": "Basic Z3Vlc3Q6Z3Vlc3Q=", "content-type": "application/json"}
        request = urllib.request.Request(self.daemon.http_url + path, document, headers)
        try:
            with urllib.request.urlopen(request, timeout=60) as response:
                while response.read(MIB):
                    pass
                return response.status
        except urllib.error.HTTPError as error:
            return error.code
        except OSError:
            return "reset"

    def summary(self):
        if self.daemon.process.poll() is not None:
            return "the broker was killed"
        peak, now = memory(self.daemon, "VmHWM") // MIB, memory(self.daemon) // MIB
        raised, cleared = (self.daemon.log.count(f"alarm {x}") for x in ("raised", "cleared"))
        return f"peak {peak} MiB, now {now} MiB, {raised} alarms, {cleared} cleared"


def send_all(clients, data, step, seconds=20):
    """Send `data` on each socket, by turns. Returns how many took all of it in time."""
    sent, view, end = dict.fromkeys(clients, 0), memoryview(data), time.monotonic() + seconds
    for client in clients:
        client.socket.setblocking(False)
    while sent and time.monotonic() < end:
        for client, at in list(sent.items()):
            with contextlib.suppress(OSError):
                sent[client] += client.socket.send(view[at : at + step])
            if sent[client] == len(data):
                del sent[client]
        time.sleep(0.05)
    return len(clients) - len(sent)


def frames_of(queue, size):
    room = 128 * 1024 - 8
    parts = [frame(BODY, 1, bytes(min(room, size - at))) for at in range(0, size, room)]
    return b"".join([method_frame("basic.publish", routing_key=queue), header_frame(size), *parts])


def trickle(trial):
    """2,000 streams each get 100 B a second, beside a queue at 6 MB/s."""
    client, names = trial.start(), [f"s{number}" for number in range(2000)]
    for name in names:
        client.send("queue.declare", queue=name, durable=True, arguments=STREAM, nowait=True)
    client.call("queue.declare", queue="flood", durable=True, arguments={"x-max-length": 1})
    data = b"".join(message(name, bytes(100)) for name in names)
    data += message("flood", bytes(100_000), delivery_mode=2) * 60
    seconds, used = trial.scaled(240), []
    for _ in range(seconds):
        began = time.monotonic()
        client.write(data)
        count(client, "flood")
        time.sleep(max(began + 1 - time.monotonic(), 0))
        used.append(memory(trial.daemon))
    quarter = seconds // 4
    growth = (sum(used[-quarter:]) - sum(used[-3 * quarter : -2 * quarter])) / quarter
    before = f"{growth / (2 * quarter * len(names)):.0f} B for each message; {trial.summary()}"
    cpu = trial.cpu()
    trial.daemon.stop()
    trial.daemon.start()
    return f"{before}; {cpu:.0f} s of CPU; after a restart"


def slow_senders(trial):
    """400 connections each send 900 KiB slowly."""
    client = trial.start()
    client.call("queue.declare", queue="q")
    senders = [trial.login() for _ in range(trial.scaled(400))]
    send_all(senders, frames_of("q", 900 * 1024), 32 * 1024)
    trial.await_idle()
    return f"{count(client, 'q')} arrived"


def fast_senders(trial):
    """1,500 connections each send 1 MB of messages at once."""
    client = trial.start()
    client.call("queue.declare", queue="q")
    senders = [trial.login() for _ in range(trial.scaled(1500))]
    send_all(senders, message("q", bytes(10_000)) * 100, MIB)
    trial.await_idle()
    return f"{count(client, 'q')} arrived"


def stalled_readers(trial):
    """1,000 stream readers stop reading."""
    client = trial.start()
    client.call("queue.declare", queue="s", durable=True, arguments=STREAM)
    client.write(message("s", bytes(4000)) * 5000)
    for reader in [trial.deaf() for _ in range(trial.scaled(1000))] + [client]:
        if reader is client:
            trial.await_idle()
        reader.call("basic.qos", prefetch_count=5000)
        reader.call("basic.consume", queue="s", arguments={"x-stream-offset": "first"})
    return f"another reader got {len([client.expect('basic.deliver') for _ in range(5000)])}"


def unread_returns(trial):
    """100 connections publish unroutable messages, and do not read what is returned."""
    trial.start()
    one = method_frame("basic.publish", routing_key="nowhere", mandatory=True)
    one += header_frame(10_000) + frame(BODY, 1, bytes(10_000))
    send_all([trial.deaf() for _ in range(trial.scaled(100))], one * 1500, MIB, 8)
    return ""


def unread_replies(trial):
    """10 consumers of direct replies each leave 60 MB unread."""
    server, callers = trial.start(), [trial.deaf() for _ in range(10)]
    server.call("queue.declare", queue="rpc")
    for caller in callers:
        caller.call("basic.consume", queue="amq.rabbitmq.reply-to", no_ack=True)
        caller.publish("rpc", b"", reply_to="amq.rabbitmq.reply-to")
        count(caller, "rpc")
        server.write(message(server.get("rpc").properties["reply_to"], bytes(100_000)) * 600)
    return f"{count(server, 'rpc')} waiting"


def huge(trial):
    """Four messages of 120 MiB, one at a time, beside steady reads of a stream from the disk."""
    client, reader, done = trial.start(), trial.login(), threading.Event()
    client.call("queue.declare", queue="q", durable=True)
    reader.call("queue.declare", queue="s", durable=True, arguments=STREAM)
    reader.publish("s", bytes(2 * MIB))
    reader.call("basic.qos", prefetch_count=1000)

    def read_on():
        while not done.wait(0.3):
            reader.call("basic.consume", queue="s", arguments={"x-stream-offset": "first"})
            reader.expect("basic.deliver")

    with ThreadPoolExecutor() as pool:
        pool.submit(read_on)
        try:
            for _ in range(4):
                client.publish("q", bytes(120 * MIB), delivery_mode=2)
                count(client, "q")
                time.sleep(0.5)
                assert len(client.get("q").body) == 120 * MIB
            time.sleep(3)
            return f"{memory(trial.daemon) // MIB} MiB kept"
        finally:
            done.set()


def http(trial):
    """Eight HTTP clients publish 20 MiB each at once, and then eight get as much."""
    client = trial.start()
    client.call("queue.declare", queue="q")
    publish = json.dumps({"routing_key": "q", "payload": "x" * 20 * MIB}).encode()
    get = json.dumps({"count": 1, "ackmode": "ack_requeue_false"}).encode()
    with ThreadPoolExecutor(8) as pool:
        path = "/api/exchanges/%2F/amq.default/publish"
        published = list(pool.map(trial.post, [path] * 8, [publish] * 8))
        for _ in range(8 - count(client, "q")):
            client.publish("q", b"x" * 20 * MIB)
        count(client, "q")
        got = list(pool.map(trial.post, ["/api/queues/%2F/q/get"] * 8, [get] * 8))
    return f"{published.count(200)} published, {got.count(200)} got"


def requeue(trial):
    """1,500,000 deliveries are requeued one by one in random order, on a queue with a TTL."""
    client, total = trial.start(""), trial.scaled(1_500_000)
    client.socket.settimeout(600)
    client.call("queue.declare", queue="q", arguments={"x-message-ttl": 3_600_000})
    client.write(message("q", b"m") * total)
    client.call("basic.consume", queue="q", consumer_tag="c")
    for _ in range(3 * total):
        client.read_frame()
    client.call("basic.cancel", consumer_tag="c")
    tags, one = list(range(1, total + 1)), method_frame("basic.reject", requeue=True)
    random.Random(1).shuffle(tags)
    before = trial.cpu()
    client.write(*(one[:11] + tag.to_bytes(8) + one[19:] for tag in tags))
    return f"{count(client, 'q')} requeued in {trial.cpu() - before:.1f} s of CPU"


def ids(trial):
    """2,000,000 ids pass an exchange that remembers them all, and then every 100th comes again."""
    client, total = trial.start(), trial.scaled(2_000_000)
    client.socket.settimeout(120)
    window = {"x-cache-size": 10**9}
    kind = "x-message-deduplication"
    client.call("exchange.declare", exchange="x", type=kind, durable=True, arguments=window)
    client.call("queue.declare", queue="q", durable=True)
    client.call("queue.bind", queue="q", exchange="x")
    headers = {"x-deduplication-header": "#" * 10}
    one = message("", b"m", delivery_mode=2, headers=headers)
    one = method_frame("basic.publish", exchange="x") + one[len(method_frame("basic.publish")) :]
    front, back = one.split(b"#" * 10)

    def passed(client, numbers):
        client.write(*(b"%b%010d%b" % (front, number, back) for number in numbers))
        return client.call("queue.purge", queue="q").message_count

    new, cpu = passed(client, range(total)), trial.cpu()
    again, before = passed(client, range(0, total, 100)), trial.summary()
    trial.daemon.crash_and_restart()
    later = passed(trial.login(), range(1, total, 100))
    outcome = f"{new} new in {cpu:.0f} s of CPU, {again} duplicates passed"
    return f"{outcome}; {before}; after a kill {later}"


TRIALS = [trickle, slow_senders, fast_senders, stalled_readers, unread_returns, unread_replies]
TRIALS += [huge, http, requeue, ids]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--cgroup")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for run in TRIALS:
        if run.__name__ in options.names or not options.names:
            with contextlib.ExitStack() as stack:
                trial = Trial(stack, options.scale, options.cgroup)
                try:
                    outcome = run(trial)
                except (OSError, EOFError, AssertionError) as error:
                    outcome = f"failed with {error!r:.200}"
                print(f"{run.__name__}: {outcome}; {trial.summary()}", flush=True)


if __name__ == "__main__":
    main()
