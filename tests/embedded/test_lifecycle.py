import asyncio
import json
import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import aio_pika
import pika
import pytest

import leveret
from leveret import Broker
from tests.support.amqp import connection_error, drain, publish
from tests.support.api import Api
from tests.support.sockets import free_port

# In a process of its own, where pytest has not set up logging, warnings and threads already.
LEAVES_NOTHING = """
import asyncio, gc, logging, os, resource, signal, socket, sys, threading, urllib.request
import pika
from leveret import Broker

logging.getLogger("pika").addHandler(logging.NullHandler())

def sockets_and_files():
    kinds = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    # libuv keeps one pipe for the life of the process.
    return sorted(kind for kind in kinds if "pipe:" not in kind and "/fd/" not in kind[-7:])

def shared():
    return (
        [signal.getsignal(number) for number in signal.valid_signals()],
        signal.set_wakeup_fd(-1),
        (logging.root.level, logging.root.handlers[:], logging.root.manager.disable),
        (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), sys.getswitchinterval()),
        resource.getrlimit(resource.RLIMIT_NOFILE),
        sys.version_info < (3, 14) and type(asyncio.get_event_loop_policy()),
        dict(os.environ),
    )

before = shared(), sockets_and_files(), threading.enumerate()
for folder in (None, sys.argv[1]):
    with Broker(data_dir=folder, management=True) as broker:
        urllib.request.urlopen(broker.management_url).close()
        host, port = broker.management_url.removeprefix("http://").split(":")
        with socket.create_connection((host, port)) as confused:
            confused.sendall(b"not HTTP\\r\\n\\r\\n")
            confused.recv(1000)
        idle = socket.create_connection((host, port))
        connection = pika.BlockingConnection(pika.URLParameters(broker.url))
        connection.channel().basic_publish("absent", "", b"")
        assert broker.errors()
        broker.block_publishers()
        broker.restart()
        silent = socket.create_connection((broker.host, broker.port))
        assert shared() == before[0]
    idle.close()
    silent.close()
    try:
        connection.process_data_events(30)
    except pika.exceptions.AMQPError:
        pass
after = shared(), sockets_and_files(), threading.enumerate()
assert after == before, (before[1:], after[1:])
gc.collect()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_it_prints_nothing_and_leaves_nothing_behind(tmp_path):
    command = [
        sys.executable,
        "-Xdev",
        "-Wignore:BlockingConnection",
        "-c",
        LEAVES_NOTHING,
        tmp_path,
    ]
    run = subprocess.run(command, capture_output=True, text=True)
    # With -Xdev, asyncio itself tells of each step that a busy machine has made slow.
    complaints = re.sub(r"Executing <.* took [\d.]+ seconds\n", "", run.stderr)
    assert (run.returncode, run.stdout, complaints) == (0, "", "")


def test_importing_the_package_does_not_import_the_broker():
    code = "import leveret, sys; print([name for name in sys.modules if 'leveret.' in name])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
    assert all(name in dir(leveret) and getattr(leveret, name) for name in leveret.__all__)
    assert not hasattr(leveret, "Service")


async def test_async_with_serves_async_and_blocking_clients():
    async with Broker() as broker:
        with pika.BlockingConnection(pika.URLParameters(broker.url)) as blocking:
            channel = blocking.channel()
            channel.queue_declare("q")
            publish(channel, "q", b"m")
        async with await aio_pika.connect(broker.url) as connection:
            queue = await (await connection.channel()).get_queue("q")
            assert (await queue.get()).body == b"m"


def test_several_brokers_share_nothing():
    def use(number):
        with Broker() as broker, pika.BlockingConnection(pika.URLParameters(broker.url)) as client:
            channel = client.channel()
            channel.queue_declare("q")
            publish(channel, "q", b"%d" % number)
            all_running.wait(30)
            return drain(channel, "q")

    all_running = threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(use, range(4))) == [[b"0"], [b"1"], [b"2"], [b"3"]]


def test_stopping_tells_clients_and_frees_the_port(connect):
    with Broker(port=free_port()) as broker:
        channel = connect(broker.url).channel()
    with connection_error(320):
        channel.connection.process_data_events(30)
    with pytest.raises(RuntimeError, match="not running"):
        broker.queues()
    with Broker(port=broker.port) as second:
        assert second.url == broker.url


def test_stopping_ends_a_wait_in_another_thread(broker):
    with ThreadPoolExecutor(1) as pool:
        wait = pool.submit(broker.wait_for_message, "q", timeout=600)
        with pytest.raises(TimeoutError):
            wait.result(0.05)
        broker.stop()
        with pytest.raises(RuntimeError, match=r"stopped|not running"):
            wait.result(30)


async def test_stopping_ends_an_async_wait_without_cancelling_its_caller(broker):
    waits = [asyncio.create_task(broker.wait_for_message_async("q", timeout=600)) for _ in range(9)]
    assert not (await asyncio.wait(waits, timeout=0.05))[0]
    waits[0].cancel()
    broker.stop()
    cancelled, *stopped = await asyncio.gather(*waits, return_exceptions=True)
    assert isinstance(cancelled, asyncio.CancelledError)
    assert {repr(each) for each in stopped} == {"RuntimeError('the broker has been stopped')"}


def test_a_data_folder_keeps_what_was_sent_before_the_stop(tmp_path, connect):
    with Broker(data_dir=str(tmp_path / "new")) as broker:
        channel = connect(broker.url).channel()
        channel.queue_declare("q", durable=True)
        publish(channel, "q", *[b"m"] * 500, delivery_mode=2)
    with Broker(data_dir=tmp_path / "new") as broker:
        assert broker.queues()["q"].ready == 500


def test_the_url_works_beside_the_users_of_a_definitions_file(tmp_path, connect):
    definitions = {
        "vhosts": [{"name": "shop"}],
        "users": [{"name": "app", "password": "secret", "tags": ""}],
        "permissions": [
            {"user": "app", "vhost": "shop", "configure": "", "write": ".*", "read": ".*"}
        ],
        "queues": [{"name": "q", "vhost": "shop", "durable": True}],
    }
    path = tmp_path / "definitions.json"
    path.write_text(json.dumps(definitions))
    with Broker(definitions=str(path), username="a@b", password="p/:ü", management=True) as broker:
        assert connect(broker.url).is_open
        app = connect(f"amqp://app:secret@{broker.host}:{broker.port}/shop")
        publish(app.channel(), "q", b"m")
        assert broker.wait_for_message("q", vhost="shop").body == b"m"
        assert broker.history()[0].vhost == "shop"
        api = Api.at(broker.management_url, "a@b", "p/:ü")
        assert api.call("GET", "queues/shop/q")["messages"] == 1
        assert api.status("GET", "testing/history") == 404


def test_a_failed_start_names_its_cause_and_leaves_no_thread(tmp_path):
    wrong = {"queues": [{"name": "q", "vhost": "/", "arguments": {"x-message-ttl": -1}}]}
    with Broker(data_dir=tmp_path), socket.create_server(("127.0.0.1", 0)) as taken:
        threads = threading.enumerate()
        for options, cause in [
            ({"port": taken.getsockname()[1]}, "cannot listen on"),
            ({"port": 70_000}, "0 to 65535"),
            ({"data_dir": tmp_path}, str(tmp_path)),
            ({"definitions": tmp_path / "absent.json"}, "absent.json"),
            ({"definitions": wrong}, "x-message-ttl"),
        ]:
            with pytest.raises(Exception, match=cause):
                Broker(**options).start()
            assert threading.enumerate() == threads


def test_misuse_is_explained(broker):
    with pytest.raises(RuntimeError, match="until it has been started"):
        _ = Broker().url
    with pytest.raises(RuntimeError, match="not running"):
        Broker().clock.advance(1)
    with pytest.raises(RuntimeError, match="already running"):
        broker.start()
    with pytest.raises(RuntimeError, match="management=True"):
        _ = broker.management_url
