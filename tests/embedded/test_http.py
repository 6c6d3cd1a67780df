"""The same controls under `leveret serve --testing`."""

import pika
import pytest

from tests.embedded.retries import QUEUES, worker
from tests.support.amqp import channel_error, drain, publish
from tests.support.api import Api
from tests.support.daemon import Daemon

QUEUE = "testing/queues/%2F/q"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("served"), "--testing") as daemon:
        yield daemon


@pytest.fixture
def api(served):
    api = Api(served)
    api.call("POST", "testing/reset")
    return api


@pytest.fixture
def channel(served, api, connect):
    channel = connect(served.url).channel()
    channel.queue_declare("q", durable=True)
    return channel


def payloads(messages):
    return [message["payload"] for message in messages]


def test_the_clock_moves(api, channel):
    publish(channel, "q", b"m", expiration="600000")
    before = api.call("GET", "testing/clock")["now"]
    api.call("POST", "testing/clock/advance", {"seconds": 500.5})
    assert payloads(api.call("GET", f"{QUEUE}/messages")) == ["m"]
    api.call("POST", "testing/clock/advance", {"seconds": 100})
    assert api.call("GET", "testing/queues/%2F") == {
        "q": {"ready": 0, "unacked": 0, "consumers": 0, "retrying": 0}
    }
    assert api.call("GET", "testing/clock")["now"] >= before + 600.5


def test_a_fresh_vhost_has_controls_of_its_own_until_it_is_given_back(
    served, api, channel, connect
):
    fresh = api.call("POST", "testing/vhosts")
    name, url = fresh["name"], fresh["url"]
    assert url == f"amqp://guest:guest@127.0.0.1:{served.port}/{name}"
    own, controls = connect(url).channel(), f"testing/vhosts/{name}"
    for queue, arguments in QUEUES.items():
        own.queue_declare(queue, arguments=arguments)
    publish(channel, "q", b"outside", expiration="300000")
    with worker(url):
        publish(own, "orders", b"17")
        api.call("POST", f"{controls}/clock/run-for", {"seconds": 400})
    assert payloads(api.call("GET", f"testing/queues/{name}/failed/messages")) == ["17"]
    assert {each["vhost"] for each in api.call("GET", f"{controls}/history")} == {name}
    api.call("POST", f"{controls}/reset")
    assert api.call("GET", f"testing/queues/{name}") == {}
    assert api.call("POST", f"{controls}/drop-connections")["dropped"]
    api.call("DELETE", controls)
    assert api.status("GET", f"{controls}/clock") == 404
    assert drain(channel, "q") == [b"outside"]


def test_a_fresh_vhosts_url_can_name_a_mapped_port(api):
    fresh = api.call("POST", "testing/vhosts", {"host": "::1", "port": 32768})
    assert fresh["url"] == f"amqp://guest:guest@[::1]:32768/{fresh['name']}"


def test_a_run_that_times_out_names_the_consumer(api, channel):
    channel.basic_consume("q", lambda *_: None, consumer_tag="stuck")
    publish(channel, "q", b"m")
    reason = api.refusal(417, "POST", "testing/clock/run-for", {"seconds": 9, "timeout": 0.02})
    assert "consumer 'stuck' holds 1 message of queue 'q'" in reason


def test_the_history_runs_from_the_start_of_the_process(tmp_path, connect):
    with Daemon(tmp_path, env={"LEVERET_TESTING": "true"}) as daemon:
        publish(connect(daemon.url).channel(), "nowhere", b"\xff", message_id="7")
        api = Api(daemon)
        (message,) = api.call("GET", "testing/history")
        assert message.pop("at") > 0
        assert message == {
            "vhost": "/",
            "exchange": "",
            "routing_key": "nowhere",
            "properties": {"message_id": "7"},
            "payload": "/w==",
            "payload_encoding": "base64",
            "cause": "publish",
            "outcome": "unroutable",
            "queues": [],
        }
        api.call("DELETE", "testing/history")
        assert api.call("GET", "testing/history") == []


def test_waits_succeed_or_explain(api, channel):
    publish(channel, "q", b"first", b"second")
    wait = f"{QUEUE}/wait-for-message"
    assert api.call("POST", wait)["payload"] == "first"
    assert api.call("POST", wait, {"routing_key": "q", "contains": "con"})["payload"] == "second"
    refusal = api.request("POST", wait, {"routing_key": "other", "timeout": 0.01})
    assert (refusal.status_code, refusal.json()["error"]) == (417, "timeout")
    assert "2 did, but none matched" in refusal.json()["reason"]
    assert api.status("POST", f"{QUEUE}/wait-until-empty", {"timeout": 0}) == 417
    drain(channel, "q")
    api.call("POST", f"{QUEUE}/wait-until-empty")


def test_faults(api, channel):
    api.call("POST", "testing/block-publishers")
    publish(channel, "q", b"held")
    assert api.call("GET", f"{QUEUE}/messages") == []
    api.call("POST", "testing/unblock-publishers")
    assert payloads(api.call("GET", f"{QUEUE}/messages")) == ["held"]
    channel.confirm_delivery()
    api.call("POST", "testing/nack-next", {"count": 1})
    with pytest.raises(pika.exceptions.NackError):
        publish(channel, "q", b"nacked")
    with channel_error(404):
        channel.queue_purge("absent")
    assert [error["code"] for error in api.call("GET", "testing/errors")] == [404]
    assert "no queue 'absent'" in api.call("GET", "testing/report")["report"]
    assert api.call("POST", "testing/drop-connections") == {"dropped": 1}
    with pytest.raises(pika.exceptions.StreamLostError):
        channel.connection.channel()


def test_the_whole_api_follows_a_restart(api, channel, served, connect):
    channel.queue_declare("transient")
    publish(channel, "q", b"kept", delivery_mode=2)
    publish(channel, "q", b"lost")
    api.call("POST", "testing/restart")
    publish(connect(served.url).channel(), "q", b"new")
    assert payloads(api.call("GET", f"{QUEUE}/messages")) == ["kept", "new"]
    assert [queue["name"] for queue in api.call("GET", "queues")] == ["q"]
    assert api.call("GET", "overview")["message_stats"]["publish"] == 1
    api.call("PUT", "users/later", {"password": "p", "tags": "management"})
    assert Api(served, "/", "later", "p").call("GET", "whoami")["name"] == "later"


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "reason"),
    [
        ("POST", "testing/clock/advance", {}, 400, "lacks 'seconds'"),
        ("POST", "testing/clock/run-for", {"seconds": 1, "quiet": 301}, 400, "300 seconds at most"),
        ("POST", "testing/vhosts", {"like": "none"}, 404, "have no vhost 'none'"),
        ("POST", "testing/vhosts", {"port": 0}, 400, "from 1 to 65535"),
        ("POST", "testing/vhosts/none/reset", {}, 404, "no vhost 'none'"),
        ("POST", "testing/vhosts/%2F/restart", {}, 400, "of the whole broker"),
        ("POST", "testing/reset", {"vhost": "/"}, 400, "unknown field 'vhost'"),
        ("POST", "testing/clock/advance", {"seconds": -1}, 400, "0 or more"),
        ("POST", "testing/clock/advance", {"seconds": "soon"}, 400, "number of seconds"),
        ("POST", "testing/clock/advance", {"seconds": 1e300}, 400, "1,000 years"),
        ("POST", "testing/nack-next", {"cuont": 2}, 400, "unknown field 'cuont'"),
        ("POST", "testing/nack-next", {"count": 10**30}, 400, "count"),
        ("POST", f"{QUEUE}/wait-for-message", {"timeout": 301}, 400, "300 seconds at most"),
        ("POST", f"{QUEUE}/wait-for-message", {"timeout": None}, 400, "number of seconds"),
        ("GET", f"{QUEUE}/messages?limit=0", None, 400, "1 or more"),
        ("GET", f"{QUEUE}/messages", None, 404, "no queue 'q'"),
        ("GET", "testing/queues/absent", None, 404, "no vhost 'absent'"),
    ],
)
def test_bad_requests_are_refused(api, method, path, body, status, reason):
    assert reason in api.refusal(status, method, path, body)


def every_request():
    from leveret.broker.controls.endpoints import ENDPOINTS

    return [(e.method, "testing" + e.path.format(vhost="%2F", queue="q")) for e in ENDPOINTS]


def test_only_an_administrator_may_use_them(api):
    api.call("PUT", "users/most", {"password": "p", "tags": "monitoring,policymaker"})
    api.call("PUT", "permissions/%2F/most", {"configure": ".*", "write": ".*", "read": ".*"})
    for login in (("most", "p"), None):
        assert {api.status(*request, auth=login) for request in every_request()} == {401}


def test_without_the_flag_they_do_not_exist(daemon):
    assert {Api(daemon).status(*request) for request in every_request()} == {404}


async def test_without_the_flag_nothing_is_recorded():
    from leveret.broker.core.settings import Settings
    from leveret.broker.runtime.service import Service

    service = Service(Settings(listeners=[]))
    await service.start()
    await service.stop()
    assert service.controls is None and service.node.context.shared.on_sent is None
