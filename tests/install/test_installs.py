"""Each way of installing gives a broker that serves a client, away from the checkout."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.amqp import publish, take, temporary_queue
from tests.support.daemon import Daemon

PROJECT = Path(__file__).parents[2]
WHEEL = Path(os.environ.get("LEVERET_WHEEL", ""))  # From `make dist`, with the sdist beside it.
# Unoptimised code builds in a third of the time, and is enough to show that it builds.
ENV = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | {"MYPYC_OPT_LEVEL": "0"}

pytestmark = pytest.mark.timeout(600)


def run(*command, cwd=None, check=True, **env):
    result = subprocess.run(
        command, cwd=cwd, env=ENV | env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert (result.returncode == 0) == check, result.stdout
    return result.stdout


@pytest.fixture
def python(tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    return tmp_path / "env/bin/python"


@pytest.fixture
def clone(tmp_path):
    run("git", "clone", "--quiet", PROJECT, tmp_path / "clone")
    return tmp_path / "clone"


def install(python, *what, **options):
    return run(sys.executable, "-m", "pip", "--python", python, "install", "-v", *what, **options)


def log_of_serving(python, connect, **env):
    class Installed(Daemon):
        def command(self):
            return [python.with_name("leveret"), *super().command()[3:]]

    with Installed(python.parents[2] / "run", env={"PYTHONPATH": "", **env}) as daemon:
        channel = connect(daemon.url).channel()
        queue = temporary_queue(channel)
        publish(channel, queue, b"hello")
        assert take(channel, queue)[2] == b"hello"
        return daemon.log


def assert_adds_only_leveret(python):
    packages = Path(sysconfig.get_path("purelib", vars={"base": python.parents[1]}))
    (record,) = packages.glob("leveret-*.dist-info/RECORD")
    paths = [line.split(",")[0] for line in record.read_text().splitlines()]
    tops = {path.split("/")[0] for path in paths if not path.endswith("bin/leveret")}
    assert tops == {"leveret", record.parent.name}
    assert {"leveret/py.typed", "leveret/broker/console/index.html"} <= set(paths)


@pytest.mark.parametrize("pamqp", ["pamqp==3.3.0", "pamqp>=4"])
def test_from_the_wheel(python, connect, pamqp):
    install(python, WHEEL, pamqp)
    assert_adds_only_leveret(python)
    assert "running compiled" in log_of_serving(python, connect)


def test_the_manylinux_wheel_runs_compiled_where_there_is_no_compiler(python, connect):
    assert "manylinux" in WHEEL.name
    # Nothing is on the PATH, and no dependency may be built either.
    bare = {"PATH": str(python.parent), "CC": "no-such-compiler"}
    install(python, "--only-binary=:all:", WHEEL, **bare)
    assert "running compiled" in log_of_serving(python, connect, **bare)


def test_from_the_sdist(python, connect):
    install(python, *WHEEL.parent.glob("*.tar.gz"))
    assert_adds_only_leveret(python)
    assert "running compiled" in log_of_serving(python, connect)


def test_from_a_git_url(python, connect):
    install(python, f"git+file://{PROJECT}")
    assert_adds_only_leveret(python)
    assert "running compiled" in log_of_serving(python, connect)


def test_with_no_compiler(python, clone, connect):
    assert "installed interpreted" in install(python, clone, CC="no-such-compiler")
    assert "running interpreted" in log_of_serving(python, connect)


def test_editable(python, clone, connect):
    install(python, "--editable", clone)
    assert "running interpreted" in log_of_serving(python, connect)


def test_links_checked_out_as_files_fail_clearly(python, tmp_path):
    run("git", "clone", "--quiet", "-c", "core.symlinks=false", PROJECT, tmp_path / "flat")
    assert "core.symlinks=true" in install(python, tmp_path / "flat", check=False)
