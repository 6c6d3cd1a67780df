"""Small arrangements of queues and exchanges that tests of routing and delivery share."""

import uuid

import pika

from tests.support.amqp import publish, take, temporary_queue

# A time that no test lives to see, in milliseconds.
HOUR = 3_600_000

# With a dead-letter exchange, such a queue keeps each dead letter until another queue takes it.
AT_LEAST_ONCE = {
    "x-queue-type": "quorum",
    "x-overflow": "reject-publish",
    "x-dead-letter-strategy": "at-least-once",
}


def named(kind, name):
    """How an error text refers to a "queue" or an "exchange"."""
    return f"{kind} '{name}' in vhost '/'"


def new_exchange(channel, kind="direct", arguments=None, **flags):
    name = f"exchange-{uuid.uuid4().hex[:12]}"
    channel.exchange_declare(name, kind, arguments=arguments, **flags)
    return name


def shared_queue(channel, arguments=None, **flags):
    """A queue that other connections may use and that outlives this one."""
    name = f"queue-{uuid.uuid4().hex[:12]}"
    channel.queue_declare(name, arguments=arguments, **flags)
    return name


def bound_queue(channel, exchange, key="", arguments=None):
    """A temporary queue with these `arguments`, bound to the exchange."""
    queue = temporary_queue(channel, arguments)
    channel.queue_bind(queue, exchange, key)
    return queue


def dead_letters_to(queue):
    return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}


def queue_and_dead_letters(channel, arguments=None):
    """A temporary queue with these `arguments`, and another that collects its dead letters."""
    dead = temporary_queue(channel)
    return temporary_queue(channel, dead_letters_to(dead) | (arguments or {})), dead


def deaths(properties):
    """The (queue, reason, count) of each `x-death` entry, the most recent first."""
    return [(e["queue"], e["reason"], e["count"]) for e in properties.headers["x-death"]]


def outcome(channel, routing_key, body=b"", exchange="", **properties):
    """Publish as mandatory on a confirming channel: "acked", "nacked" or "returned"."""
    try:
        channel.basic_publish(
            exchange, routing_key, body, pika.BasicProperties(**properties), mandatory=True
        )
    except pika.exceptions.UnroutableError:
        return "returned"
    except pika.exceptions.NackError:
        return "nacked"
    return "acked"


def round_trip(channel):
    """Return once the broker has handled all that was sent, raising any error it caused."""
    channel.exchange_declare("amq.direct", passive=True)


def all_received(inbox, at_least=0):
    """The bodies in an `Inbox`, with any surplus that the broker has sent by now."""
    inbox.wait_for(at_least)
    # Deliveries may follow the reply to a method that arrived together with their cause.
    round_trip(inbox.channel)
    round_trip(inbox.channel)
    return inbox.wait_for(at_least)


def outwait(channel, milliseconds):
    """Let this much time pass on the broker's clock."""
    timer, rung = queue_and_dead_letters(channel, {"x-message-ttl": milliseconds})
    publish(channel, timer, b"")
    take(channel, rung)
