"""Checking again the rights that a session goes on using: its vhost's, and its consumers'."""

from collections.abc import Callable
from functools import partial

from leveret.broker.access.principal import Principal, Unanswered, Undecided
from leveret.broker.core.turns import Chore
from leveret.broker.sessions.channel import Channel
from leveret.broker.sessions.deliveries import Subscription
from leveret.protocol.errors import AmqpError, Code

Refused = Callable[[AmqpError], None]


def check_entry(user: Principal, vhost: str, refused: Refused) -> None:
    def check() -> None:
        if not user.may_stay(vhost):
            reason = f"access to vhost '{vhost}' revoked for user '{user.name}'"
            raise AmqpError(Code.CONNECTION_FORCED, reason)

    _until_decided(check, refused)


def check_consumers(user: Principal, channel: Channel, refused: Refused) -> None:
    def check(subscription: Subscription) -> None:
        if channel.deliveries.subscriptions.get(subscription.tag) is subscription:
            user.check("read", channel.operations.vhost.name, "queue", subscription.queue.name)

    for subscription in list(channel.deliveries.subscriptions.values()):
        _until_decided(partial(check, subscription), refused)
    for exchange, keys in channel.subscribed_keys().items():
        _until_decided(partial(_check_keys, user, channel, exchange, keys), refused)


def _check_keys(user: Principal, channel: Channel, exchange: str, keys: list[str]) -> None:
    """Each key that passes leaves the list, so a wait for a back end repeats none."""
    vhost = channel.operations.vhost
    if channel.closing or (source := vhost.exchanges.get(exchange)) is None:
        return
    user.check("read", vhost.name, "exchange", exchange)
    if source.routes_as == "topic" and user.has_topic_rules(vhost.name, exchange):
        while keys:
            user.check_topic("read", vhost.name, exchange, keys[-1])
            keys.pop()


def _until_decided(check: Chore, refused: Refused) -> None:
    """The session goes on meanwhile."""
    try:
        check()
    except Undecided as undecided:
        undecided.when_decided(partial(_until_decided, check, refused))
    except Unanswered:
        pass  # The next review asks again.
    except AmqpError as error:
        refused(error)
