"""The event exchange's news of channels and consumers.

RabbitMQ ties these together by Erlang process ids. In those headers we give the names that the
HTTP API knows them by.
"""

from leveret.broker.core.party import Party
from leveret.broker.operations.operations import Operations
from leveret.broker.sessions.deliveries import Subscription
from leveret.broker.state.events import Arguments, Facts


def _channel_name(party: Party) -> str:
    return f"{party.connection} ({party.channel})"


def channel_event(key: str, operations: Operations, party: Party) -> None:
    if operations.events.are_on:
        name = _channel_name(party)
        facts: Facts = {"name": name, "pid": name, "connection": party.connection}
        facts |= {"number": party.channel, "user": party.user, "vhost": operations.vhost.name}
        operations.events.emit(key, party.user, facts)


def consumer_event(key: str, operations: Operations, subscription: Subscription) -> None:
    if operations.events.are_on:
        facts: Facts = {
            "consumer_tag": subscription.tag,
            "channel": _channel_name(subscription.party),
            "queue": subscription.queue.name,
            "vhost": operations.vhost.name,
            "ack_required": not subscription.no_ack,
            "exclusive": subscription.exclusive,
            "prefetch_count": subscription.prefetch,
            "arguments": Arguments(subscription.arguments),
        }
        operations.events.emit(key, subscription.party.user, facts)
