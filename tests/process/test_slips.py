"""An unknown argument that is one slip from a known one."""

import pytest

from leveret.broker.queues.arguments import QUEUE_ARGUMENTS
from leveret.broker.queues.slips import slips
from tests.support.amqp import Inbox
from tests.support.api import Api
from tests.support.daemon import Daemon


@pytest.mark.parametrize(
    "typed",
    ["x-mesage-ttl", "x-message-tttl", "x-massage-ttl", "x-message-tlt", "X_MESSAGE_TTL"],
)
def test_each_kind_of_slip_is_known(typed):
    [slip] = slips({typed: b"V"}, QUEUE_ARGUMENTS)
    assert slip.endswith("did you mean 'x-message-ttl'?")


def test_known_and_unrelated_arguments_are_no_slips():
    names = [*QUEUE_ARGUMENTS, "x-ha-policy", "x-msg-ttl", "x-owner", "expires", "x", ""]
    assert slips(dict.fromkeys(names, b"V"), QUEUE_ARGUMENTS) == []


@pytest.fixture
def daemon(tmp_path):
    with Daemon(tmp_path) as daemon:
        yield daemon


@pytest.fixture
def broker_url(daemon):
    return daemon.url


def test_a_slip_is_logged_once_and_hinted_on_its_queue(daemon, channel):
    for _ in range(2):
        channel.queue_declare("q", arguments={"x-mesage-ttl": 1})
    Inbox(channel, "q", arguments={"x-priorty": 1})
    channel.queue_declare("s", durable=True, arguments={"x-queue-type": "stream", "x-maxage": "1D"})
    text = "the unknown argument 'x-mesage-ttl', which has no effect; did you mean 'x-message-ttl'?"
    own, consumers = Api(daemon).get("queues/V/q")["hints"]
    assert own == {"kind": "misspelt_argument", "text": f"The queue has {text}"}
    assert consumers["text"].startswith("A consumer has the unknown argument 'x-priorty'")
    assert "'x-max-age'" in Api(daemon).get("queues/V/s")["hints"][0]["text"]
    assert daemon.log.count(f"queue 'q' in vhost '/' has {text}") == 1
    assert "did you mean 'x-priority'?" in daemon.log
