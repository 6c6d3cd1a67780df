"""Runs pytest on a small project. tests/install checks that installing is what loads the plugin."""

import os
import subprocess
import sys

import pytest

INI = """
[pytest]
asyncio_default_fixture_loop_scope = function
filterwarnings =
    error
    ignore:BlockingConnection
"""

CLEAN = """
import aio_pika, pika, pytest

@pytest.mark.parametrize("turn", range(3))
def test_blocking(amqp_broker, turn):
    assert amqp_broker.queues() == {}
    with pika.BlockingConnection(pika.URLParameters(amqp_broker.url)) as connection:
        connection.channel().queue_declare("q", durable=True)

@pytest.mark.asyncio
async def test_async(amqp_broker):
    assert amqp_broker.queues() == {}
    async with await aio_pika.connect(amqp_broker.url) as connection:
        await (await connection.channel()).declare_queue("q")

class TestWithOptions:
    @pytest.fixture
    def amqp_broker_options(self):
        return {"definitions": {"queues": [{"name": "loaded", "vhost": "/"}]}}

    def test_loaded(self, amqp_broker):
        assert list(amqp_broker.queues()) == ["loaded"]
"""

FAILING = """
import pika, pytest

@pytest.fixture
def channel(amqp_broker):
    with pika.BlockingConnection(pika.URLParameters(amqp_broker.url)) as connection:
        yield connection.channel()

def test_fails(channel):
    channel.queue_declare("billing")
    channel.basic_publish("", "billing", b"kept")
    channel.basic_publish("amq.topic", "order.craeted", b"lost")
    channel.queue_bind("billing", "orders")

def test_fails_after_a_stop(amqp_broker):
    amqp_broker.stop()
    assert False

def test_passes(amqp_broker):
    pass
"""

UNUSED = """
import sys

def test_nothing_heavy(request):
    assert request.config.pluginmanager.has_plugin("leveret.broker.testing.plugin")
    assert sorted(n for n in sys.modules if n.startswith(("leveret", "uvloop", "pamqp"))) == [
        "leveret", "leveret.broker", "leveret.broker.testing", "leveret.broker.testing.plugin"
    ]
"""


@pytest.fixture
def run_pytest(tmp_path):
    def run(source, *flags):
        (tmp_path / "test_app.py").write_text(source)
        (tmp_path / "pytest.ini").write_text(INI)
        plugins = ["leveret.broker.testing.plugin", "pytest_asyncio.plugin", "xdist.plugin"]
        return subprocess.run(
            [sys.executable, "-m", "pytest", *[f"-p{p}" for p in plugins], *flags],
            cwd=tmp_path,
            env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ).stdout

    return run


@pytest.mark.parametrize("workers", ["0", "2"])
def test_every_test_gets_a_clean_broker(run_pytest, workers):
    output = run_pytest(CLEAN, "-n", workers)
    assert "= 5 passed in" in output, output


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_failure_shows_the_brokers_state(run_pytest, workers):
    output = run_pytest(FAILING, "-n", workers, "-rA")
    assert "= 2 failed, 1 passed in" in output, output
    assert output.count("- amqp_broker -") == 2
    assert "'billing': 1 ready, 0 unacked, 0 consumers" in output
    assert "with key 'order.craeted', b'lost': unroutable" in output
    assert "channel 1 closed with 404: \"NOT_FOUND - no exchange 'orders'" in output


def test_a_project_that_does_not_use_it_imports_no_broker(run_pytest):
    output = run_pytest(UNUSED)
    assert "= 1 passed in" in output, output


OLD_PYTEST = """
import sys, types, pytest

old = sys.modules["pytest"] = types.ModuleType("pytest")
old.fixture, old.hookimpl = pytest.fixture, pytest.hookimpl
from leveret.broker.testing.plugin import pytest_runtest_makereport

hook = pytest_runtest_makereport(object())
next(hook)
report = types.SimpleNamespace(failed=True)
try:
    hook.send(types.SimpleNamespace(get_result=lambda: report))
except StopIteration:
    print("reported")
"""


def test_the_plugin_needs_no_more_than_pytest_6_has():
    assert subprocess.check_output([sys.executable, "-c", OLD_PYTEST], text=True) == "reported\n"
