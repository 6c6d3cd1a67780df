"""The `user_id` property must name the user who publishes."""

import pytest

from tests.support.amqp import channel_error, drain, publish, take, temporary_queue
from tests.support.topology import queue_and_dead_letters, round_trip


def test_the_publishers_own_name_is_passed_on_even_to_dead_letters(channel):
    queue, dead = queue_and_dead_letters(channel, {"x-message-ttl": 0})
    publish(channel, queue, b"", user_id="guest")
    assert take(channel, dead)[1].user_id == "guest"


@pytest.mark.parametrize("user_id", ["other", "Guest", "guest ", ""])
@pytest.mark.parametrize("mode", [None, "tx_select", "confirm_delivery"])
def test_any_other_name_is_refused(channel, user_id, mode):
    queue = temporary_queue(channel)
    if mode:
        getattr(channel, mode)()
    text = f"user_id property set to '{user_id}' but authenticated user was 'guest'"
    with channel_error(406, text):
        publish(channel, queue, b"", user_id=user_id)
        round_trip(channel)
    assert drain(channel.connection.channel(), queue) == []


def test_it_is_checked_on_every_message_even_one_with_no_route(channel, unique):
    with channel_error(406, "user_id property set to 'other' ..."):
        publish(channel, unique(), b"", user_id="guest")
        publish(channel, unique(), b"", user_id="other")
        round_trip(channel)
