"""The kinds of queue, and the traits that any of them may have.

Each is a function that shapes a station and its flow. A trait returns whether it fitted.
Streams get only `trimming`, and other queues those of `TRAITS`.
"""

from tests.support.topology import HOUR
from tests.system.drawing import MIB, Registry

QUEUES = Registry()
TRAITS = Registry()


@QUEUES.add(3)
def classic(station):
    pass


@QUEUES.add(3)
def quorum(station):
    station.arguments["x-queue-type"] = "quorum"


@QUEUES.add()
def priority(station):
    station.arguments["x-max-priority"] = 9
    station.flow.traffic.priorities = [0, 3, 9]


@QUEUES.add(2)
def stream(station):
    station.arguments["x-queue-type"] = "stream"


def drop_or_dead_letter(station, random, reason):
    """What the queue gives up goes to a queue whose consumer counts it, or else is dropped."""
    if station.dead_letter_queue or random.random() < 0.5:
        dead_letter(station, random)
    elif random.random() < 0.4:
        station.flow.promise.losses.add(reason)
    else:
        keep_dropped(station, random, reason)


def keep_dropped(station, random, reason):
    station.set(random, {"keep-dropped": HOUR})
    station.flow.promise.kept.add(reason)


def dead_letter(station, random):
    station.dead_letter_queue = f"dead{station.name}"
    station.arguments["x-dead-letter-exchange"] = ""
    station.arguments["x-dead-letter-routing-key"] = station.dead_letter_queue
    if station.is_quorum and "dead-letter-strategy" not in station.settings:
        strategy = random.choice(["at-most-once", "at-least-once"])
        station.set(random, {"dead-letter-strategy": strategy})


@TRAITS.add()
def queue_ttl(station, random):
    station.set(random, {"message-ttl": random.choice([300, 2000])})
    drop_or_dead_letter(station, random, "expired")
    return True


@TRAITS.add()
def message_ttl(station, random):
    # The property would travel on with the message, and expire it in the other stations too.
    if len(station.flow.stations) > 1:
        return False
    station.flow.traffic.expiration_ms = random.choice([0, 200])
    drop_or_dead_letter(station, random, "expired")
    return True


@TRAITS.add()
def drop_head(station, random):
    if "overflow" in station.settings:
        return False
    limits = [{"max-length": 5}, {"max-length": 100}, {"max-length-bytes": MIB}]
    if station.feeder and not station.feeder.makes_room:
        limits.pop()  # A larger message would never fit.
        station.flow.expect_refusals(station)
    limit = random.choice(limits)
    station.set(random, limit | {"overflow": "drop-head"})
    drop_or_dead_letter(station, random, "maxlen")
    return True


@TRAITS.add(2)
def reject_publish(station, random):
    if "overflow" in station.settings:
        return False
    station.set(random, {"max-length": random.choice([5, 100]), "overflow": "reject-publish"})
    station.flow.expect_refusals(station)
    return True


@TRAITS.add(2)
def reject_publish_dlx(station, random):
    # A carrier would try again, and each try would rightly make one more dead letter.
    if station.feeder or "overflow" in station.settings:
        return False
    station.set(random, {"max-length": 5, "overflow": "reject-publish-dlx"})
    station.flow.expect_refusals(station)
    station.flow.promise.spare.add("maxlen")
    if random.random() < 0.5:
        dead_letter(station, random)
    return True


@TRAITS.add()
def rejected_by_consumer(station, random):
    if station.drain:
        return False
    station.flow.rejects_every = 7
    drop_or_dead_letter(station, random, "rejected")
    return True


@TRAITS.add(3)
def rejected_and_kept(station, random):
    """Unlike a limit or a TTL, this drops messages even while the consumer keeps up."""
    if station.drain or station.dead_letter_queue:
        return False
    station.flow.rejects_every = 3
    keep_dropped(station, random, "rejected")
    return True


@TRAITS.add()
def delivery_limit(station, random):
    if not station.is_quorum or station.drain:
        return False
    station.set(random, {"delivery-limit": 1})
    drop_or_dead_letter(station, random, "delivery_limit")
    return True


@TRAITS.add()
def deduplication(station, random):
    station.arguments |= {"x-message-deduplication": True, "x-cache-size": 100_000}
    station.flow.traffic.has_ids = True
    return True


def trimming(station, random):
    limits = [("maxlen", {"max-length-bytes": 20_000}), ("expired", {"max-age": "2s"})]
    reason, limit = random.choice(limits)
    station.set(random, limit)
    station.flow.promise.losses.add(reason)
    station.flow.promise.counts_delivered_too = True
    return True
