"""Traits for queues that schedule their work, and the consumer that checks their groups."""

from collections import deque

from tests.system.features.consumers import Consumer
from tests.system.features.queues import TRAITS

_RETRIES = [
    {"retry-delays": [20, 100]},
    {"retry-delays": "50"},
    {"delayed-retry-type": "all", "delayed-retry-min": 20, "delayed-retry-max": 100},
]


def _retry(station, random):
    station.set(random, random.choice(_RETRIES))
    station.flow.fails_every = 13


@TRAITS.add(2)
def retries(station, random):
    if station.drain or "group-by" in station.settings:
        return False
    _retry(station, random)
    station.flow.promise.is_ordered = False
    return True


@TRAITS.add(4)
def groups(station, random):
    """With a concurrency of 1, each key keeps its order even through retries."""
    if "x-max-priority" in station.arguments or retries in station.traits:
        return False
    flow, concurrency = station.flow, random.choice([1, 1, 3, 0])
    flow.traffic.tenants = max(flow.traffic.tenants, random.choice([5, 1000]))
    station.set(random, {"group-by": "header:tenant", "group-concurrency": concurrency})
    if not station.drain and random.random() < 0.6:
        _retry(station, random)
        flow.promise.is_ordered &= concurrency == 1
    return True


@TRAITS.add()
def delivery_rate(station, random):
    station.set(random, {"delivery-rate": 400.5})
    return True


class GroupConsumer(Consumer):
    """It looks at all that it has been sent, and not only at the message that it handles."""

    def deliveries_on(self, channel):
        held, most = deque(), self.flow.stations[-1].settings["group-concurrency"]

        def note(_, method, properties, body):
            held.append((method, properties, body))
            tenant = properties.headers.get("tenant")
            if 0 < most < sum(each.headers.get("tenant") == tenant for _, each, _ in held):
                self.over_limit.append(properties.message_id)

        tag = channel.basic_consume(self.queue, note)
        while tag in channel.consumer_tags:
            channel.connection.process_data_events(0 if held else 0.2)
            yield held.popleft() if held else (None, None, None)
