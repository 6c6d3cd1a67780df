"""Commands run in this process, against one broker, each test in a virtual host of its own."""

import io
import json
import os
import sys
from typing import NamedTuple
from unittest import mock

import pytest

from leveret.broker.cli import main
from tests.support.daemon import Daemon

LEVERET = [sys.executable, "-m", "leveret"]


class Outcome(NamedTuple):
    status: int
    data: bytes
    err: str

    @property
    def out(self):
        return self.data.decode()

    @property
    def lines(self):
        assert (self.status, self.err) == (0, "")
        return self.out.splitlines()

    @property
    def rows(self):
        return [line.split("\t") for line in self.lines]

    @property
    def json(self):
        assert (self.status, self.err) == (0, "")
        return json.loads(self.data)

    def assert_fails(self, status, text):
        assert self.status == status and text in self.err, self


def leveret(*line, stdin=b""):
    streams = {
        name: io.TextIOWrapper(io.BytesIO(content), "utf-8", write_through=True)
        for name, content in {"stdin": stdin, "stdout": b"", "stderr": b""}.items()
    }
    with mock.patch.multiple(sys, **streams):
        status = main.run([str(word) for word in line])
    return Outcome(
        status, streams["stdout"].buffer.getvalue(), streams["stderr"].buffer.getvalue().decode()
    )


@pytest.fixture(autouse=True)
def _no_other_broker(monkeypatch, tmp_path):
    """No default may lead to a broker of whoever runs the tests."""
    for name in list(os.environ):
        if name.startswith(("LEVERET_", "RABBITMQ_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("LEVERET_DATA_DIR", str(tmp_path / "no-broker"))


@pytest.fixture(scope="package")
def shared(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("cli")) as running:
        yield running


@pytest.fixture
def vhost(shared, unique):
    name = unique("v")
    local = ("ctl", "-q", "--data-dir", shared.data_dir)
    assert leveret(*local, "add_vhost", name).lines == []
    assert leveret(*local, "set_permissions", "-p", name, "guest", ".*", ".*", ".*").lines == []
    return name


@pytest.fixture
def url(shared, vhost):
    return shared.url.replace("%2F", vhost)


@pytest.fixture
def channel(connect, url):
    confirmed = connect(url).channel()
    confirmed.confirm_delivery()
    return confirmed


@pytest.fixture
def ctl(shared, vhost):
    """`leveret ctl` over the control socket, in the test's virtual host."""
    return lambda *line, stdin=b"": leveret(
        "ctl", "--data-dir", shared.data_dir, "-p", vhost, *line, stdin=stdin
    )
