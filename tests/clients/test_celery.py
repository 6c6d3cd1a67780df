"""A Celery worker with default settings: prefork pool, gossip, mingle and remote control."""

import os
import signal
import subprocess
import sys
import time
import uuid

import pytest
from celery import Celery

from tests.clients.programs import HERE, run
from tests.support.waiting import wait_until

CELERY = [sys.executable, "-m", "celery", "--app", "celery_app"]
PATIENCE = 30


@pytest.fixture(scope="module")
def name():
    """The name of the worker and of its queue."""
    return f"celery-{uuid.uuid4().hex[:12]}"


@pytest.fixture(scope="module")
def worker_env(broker_url):
    return os.environ | {"CELERY_BROKER_URL": broker_url}


@pytest.fixture(scope="module")
def app(broker_url, name, worker_env, tmp_path_factory):
    """A client of a running worker."""
    output = tmp_path_factory.mktemp("celery") / "worker.log"
    command = [*CELERY, "worker", "-c", "2", "-l", "info", "-Q", name, "-n", f"{name}@test"]
    with open(output, "w") as log:
        worker = subprocess.Popen(
            command, cwd=HERE, env=worker_env, stdout=log, stderr=log, start_new_session=True
        )
    try:
        wait_until(lambda: " ready." in output.read_text() or worker.poll() is not None, PATIENCE)
        assert worker.poll() is None
        with Celery(broker=broker_url, backend="rpc://", set_as_current=False) as app:
            app.conf.task_default_queue = name
            yield app
            worker.terminate()
            assert worker.wait(PATIENCE) == 0
            # A worker hides a broker's faults by reconnecting.
            assert "Connection to broker lost" not in output.read_text()
            with app.connection() as connection:
                # Whatever the worker had failed to acknowledge would be back by now.
                assert connection.default_channel.queue_delete(name) == 0
                connection.default_channel.exchange_delete(name)
    finally:
        if worker.poll() is None:
            os.killpg(worker.pid, signal.SIGKILL)
            worker.wait()
        print(output.read_text())


def test_more_tasks_than_the_worker_prefetches(app):
    results = [app.send_task("add", (n, n)) for n in range(50)]
    assert [result.get(PATIENCE) for result in results] == list(range(0, 100, 2))


def test_a_failure_reaches_the_caller(app):
    with pytest.raises(ZeroDivisionError):
        app.send_task("divide", (1, 0)).get(PATIENCE)


def test_retry(app):
    assert app.send_task("third_time_lucky").get(PATIENCE) == 2


def test_countdown(app):
    sent = time.time()
    assert app.send_task("clock", countdown=0.5).get(PATIENCE) >= sent + 0.5


@pytest.mark.usefixtures("app")
def test_inspect_ping(name, worker_env):
    ping = ["inspect", "ping", "--destination", f"{name}@test", "--timeout", str(PATIENCE)]
    output = run(*CELERY, *ping, cwd=HERE, env=worker_env)
    assert f"{name}@test: OK" in output
    assert "pong" in output
