"""What federation links say on the event exchange."""

import pytest

from tests.links.relay import Relay
from tests.support.daemon import Daemon
from tests.support.operator import Operator
from tests.tracing.conftest import WITH_EVENTS
from tests.tracing.test_events import Listener


@pytest.fixture(scope="module")
def announcing(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("announcing"), env=WITH_EVENTS) as running:
        yield running


@pytest.mark.parametrize(("kind", "name"), [("exchange", "x"), ("queue", "q")])
def test_a_link_announces_each_status_and_its_removal(announcing, site, far, kind, name):
    near = site(announcing)
    with Operator(announcing) as root, Relay(far.broker.port) as relay:
        events = Listener(root.channel())
        near.subscribe("q")
        near.federate(far, f"^{name}$", uri=far.uri(port=relay.port))
        [listed] = near.await_links()
        link = {"vhost": near.vhost, "type": kind, "name": name, "upstream": "u"}
        link["id"] = listed["id"]
        events.expect("federation.link.status", status="running", **link)

        relay.is_down = True
        properties, _ = events.expect("federation.link.status", status="error", **link)
        assert properties.headers["reason"].startswith("upstream amqp://127.0.0.1")
        assert "guest" not in str(properties.headers)
        relay.is_down = False
        events.expect("federation.link.status", status="running", **link)

        near.call("DELETE", "policies", near.vhost, "federate")
        events.expect("federation.link.removed", **link)
