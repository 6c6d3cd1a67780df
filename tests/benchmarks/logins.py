"""What a login back end costs a crowd and a publish: python -m tests.benchmarks.logins"""

import contextlib
import statistics
import tempfile
import time

from leveret.broker.bench.meter import cpu_seconds
from tests.benchmarks.brokers import allow_many_files
from tests.logins.brokers import url_of
from tests.support.daemon import Daemon
from tests.support.login_service import PASSWORD, LoginService, usual_answer
from tests.support.raw import BODY, RawClient, frame, header_frame, method_frame

CROWD = 10_000
MESSAGES = 1_000_000
ROUNDS = 5
ANSWER_SECONDS = 0.01


@contextlib.contextmanager
def started(backend):
    with tempfile.TemporaryDirectory() as folder, LoginService() as service:
        settings = service.settings | {"auth_backends.1": "internal", "auth_backends.2": backend}
        settings |= {"auth_cache.cached_backend": "http", "handshake_timeout": 300_000}
        settings |= {"auth_http.request_timeout": 300_000, "log.connection.level": "error"}
        config = "".join(f"{key} = {value}\n" for key, value in settings.items())
        with Daemon(folder, "--in-memory", config=config) as daemon:
            yield daemon, service


def crowd(backend, name_of):
    """All of them take each step of the handshake together."""
    with started(backend) as (daemon, service), contextlib.ExitStack() as stack:
        busy, counts = [], [0]

        def slowly(path, form):
            busy.append(path)
            counts.append(len(busy))
            time.sleep(ANSWER_SECONDS)
            busy.pop()
            return usual_answer(path, form)

        service.answer = slowly
        before, began = cpu_seconds(daemon.process.pid), time.monotonic()
        urls = (url_of(daemon, *name_of(number), "/") for number in range(CROWD))
        clients = [stack.enter_context(RawClient(url, timeout=300)) for url in urls]
        for client in clients:
            client.authenticate()
        for client in clients:
            client.tune()
            client.send("connection.open", virtual_host="/")
        for client in clients:
            client.expect("connection.open-ok")
        cpu, seconds = cpu_seconds(daemon.process.pid) - before, time.monotonic() - began
        calls = f"{len(service.asked):6} calls, {max(counts):3} at once"
        return f"{calls}, {cpu:.1f} s of CPU in {seconds:.0f} s"


def publish(daemon, client, keys):
    """Returns the broker's microseconds of CPU for each message."""
    content = header_frame(16) + frame(BODY, 1, bytes(16))
    batch = b"".join(
        method_frame("basic.publish", exchange="amq.topic", routing_key=f"a.{n % keys}") + content
        for n in range(10_000)
    )
    client.write(batch)  # The back end is asked for each key.
    client.call("basic.qos")
    before = cpu_seconds(daemon.process.pid)
    for _ in range(MESSAGES // 10_000):
        client.write(batch)
    client.call("basic.qos")
    return (cpu_seconds(daemon.process.pid) - before) / MESSAGES * 1e6


def publishes():
    with started("cache") as (daemon, _), contextlib.ExitStack() as stack:
        logins = {"built in": ("guest", "guest"), "cached": ("app", PASSWORD)}
        clients = {
            who: stack.enter_context(RawClient(url_of(daemon, *login, "/"), timeout=300)).login()
            for who, login in logins.items()
        }
        clients["built in"].call("queue.declare", queue="q", arguments={"x-max-length": 100})
        clients["built in"].call("queue.bind", queue="q", exchange="amq.topic", routing_key="a.*")
        for keys in (1, 1000):
            samples = {who: [] for who in clients}
            for _ in range(ROUNDS):
                for who, client in clients.items():
                    samples[who].append(publish(daemon, client, keys))
            for who, figures in samples.items():
                spread = f"{min(figures):.2f} to {max(figures):.2f}"
                print(
                    f"{keys:4} keys, {who:8} {statistics.median(figures):.2f} µs of CPU ({spread})"
                )


def main():
    allow_many_files()
    print("built in       ", crowd("http", lambda _: ("guest", "guest")))
    print("one user       ", crowd("http", lambda _: ("app", PASSWORD)))
    print("one user, cache", crowd("cache", lambda _: ("app", PASSWORD)))
    print("a user each    ", crowd("http", lambda number: (f"app{number}", PASSWORD)))
    publishes()


if __name__ == "__main__":
    main()
