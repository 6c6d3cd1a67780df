"""`near` runs the links, and `far` is another broker. tests/reference makes either a RabbitMQ."""

import contextlib
from typing import NamedTuple

import pytest

from tests.links.migrating import Migration
from tests.links.sites import Site
from tests.support.daemon import Daemon


@pytest.fixture(scope="package")
def near_broker(tmp_path_factory):
    """So little memory that a backlog of a few hundred messages lies on disk."""
    with Daemon(tmp_path_factory.mktemp("near"), config="message_memory = 256KiB") as running:
        yield running


@pytest.fixture(scope="package")
def far_broker(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("far")) as running:
        yield running


@pytest.fixture
def site(unique):
    """Makes a virtual host on a broker. A slash in its name must be escaped in every URI."""
    with contextlib.ExitStack() as sites:

        def remove(made):
            with contextlib.suppress(OSError):  # The test may have stopped its broker.
                made.request("DELETE", "vhosts", made.vhost)

        def site(broker):
            made = sites.enter_context(Site(broker, unique("links/")))
            sites.callback(remove, made)
            return made

        yield site


@pytest.fixture
def far(site, far_broker):
    return site(far_broker)


@pytest.fixture
def near(site, near_broker, far):
    """Made after `far`, so that it goes first, with its links."""
    return site(near_broker)


class Way(NamedTuple):
    owner: Site
    source: Site
    target: Site

    def shovel(self, **value):
        self.owner.shovel(self.source, self.target, **value)


@pytest.fixture(params=["within", "push", "pull"])
def way(request, site, near, far):
    if request.param == "within":
        return Way(near, near, site(near.broker))
    return Way(near, near, far) if request.param == "push" else Way(near, far, near)


@pytest.fixture(params=["within", "dialled"])
def up(request, site, near, far):
    """The upstream of `near`'s federation."""
    return site(near.broker) if request.param == "within" else far


@pytest.fixture
def migration(far, near_broker):
    made = Migration(far, near_broker)
    with contextlib.ExitStack() as stack:
        stack.push(made.target)  # It is not entered, since the migration makes its vhost.
        yield made
    made.target.request("DELETE", "vhosts", far.vhost)
