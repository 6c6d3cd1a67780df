"""Clients that are slow, absent or ill-behaved."""

import contextlib

from tests.support.raw import BODY, RawClient, frame, header_frame, method_frame
from tests.system.conditions.condition import CONDITIONS, AtNode, AtStation


class AtConsumer(AtStation):
    consumer = property(lambda self: self.flow.consumer)

    @staticmethod
    def targets(world):
        return [flow.stations[-1] for flow in world.flows]


@CONDITIONS.add(2)
class AbsentConsumer(AtConsumer):
    builds_backlog = True

    def begin(self):
        self.consumer.is_away = True
        self.flow.promise.is_ordered &= not self.target.is_quorum  # See `LeavingConsumer`.

    def untold(self):
        if self.target.is_stream or self.target.node.is_frozen:
            return  # A stream's messages wait for nobody.
        queue = self.target.describe_queue()
        if not queue or queue["consumers"] or (queue.get("head_message_age") or 0) < 10:
            return
        if "no_consumers" not in [hint["kind"] for hint in queue["hints"]]:
            yield f"{self.target.queue!r} has waited with no consumer, and hints {queue['hints']}"
        if not self.target.node.metric("leveret_queue_head_message_age_seconds"):
            yield f"{self.target.queue!r} has waited, and no metric has its age"

    def end(self):
        self.consumer.is_away = False


@CONDITIONS.add()
class SlowConsumer(AtConsumer):
    def stopped_flows(self):
        return []

    def begin(self):
        self.consumer.pause_seconds = 0.3

    def end(self):
        self.consumer.pause_seconds = 0


@CONDITIONS.add()
class LeavingConsumer(AtConsumer):
    def stopped_flows(self):
        return []

    def begin(self):
        self.consumer.leaving_share = 0.2
        # A quorum queue delivers requeued messages in the order in which they came back.
        self.flow.promise.is_ordered &= not self.target.is_quorum

    def end(self):
        self.consumer.leaving_share = 0


@CONDITIONS.add()
class RequeuingConsumer(AtConsumer):
    @staticmethod
    def targets(world):
        return [station for station in AtConsumer.targets(world) if not station.is_stream]

    def begin(self):
        self.consumer.pause_seconds = 0.005  # Or it would keep a core busy.
        self.consumer.requeue_share = self.random.choice([0.5, 1])
        self.flow.promise.is_ordered = False

    def end(self):
        self.consumer.requeue_share = self.consumer.pause_seconds = 0


@CONDITIONS.add()
class StopsReading(AtConsumer):
    """A second consumer takes what it can, and neither reads nor acknowledges."""

    prefetch = 5000

    def begin(self):
        self.flow.promise.is_ordered &= self.target.is_stream
        self.client = self.world.cleanup.enter_context(RawClient(self.target.site.uri(), 60))
        self.client.login().call("basic.qos", prefetch_count=self.prefetch)
        start = {"x-stream-offset": "first"} if self.target.is_stream else {}
        self.client.send("basic.consume", queue=self.target.queue, arguments=start)

    def end(self):
        self.client.close()


@CONDITIONS.add()
class NeverAcknowledges(StopsReading):
    """With so small a prefetch, the flow's own consumer must get all the rest."""

    prefetch = 2

    def stopped_flows(self):
        return [self.flow] if self.target.feeder and self.target.feeder.takes_queue_policy else []


@CONDITIONS.add()
class StopsInMidMessage(AtStation):
    @staticmethod
    def targets(world):
        return [flow.stations[0] for flow in world.flows]

    def stopped_flows(self):
        return []

    def begin(self):
        route, self.clients = self.target.route, []
        for _ in range(self.random.choice([1, 8])):
            client = self.world.cleanup.enter_context(RawClient(self.target.site.uri(), 60))
            self.clients.append(client.login())
            with contextlib.suppress(ConnectionError):  # It may be over the limit for all such.
                client.write(
                    method_frame("basic.publish", exchange=route.exchange, routing_key=route.key),
                    header_frame(self.target.node.message_limit),
                    frame(BODY, 1, bytes(50_000))[:-100],
                )

    def end(self):
        for client in self.clients:
            client.close()


@CONDITIONS.add(2)
class ClientsCutOff(AtNode):
    """An operator closes every connection, those of other brokers' links too."""

    def begin(self):
        for flow in self.flows():
            flow.promise.interrupt(sum(consumer.prefetch for consumer in flow.consumers))
            flow.promise.is_ordered &= not any(station.is_quorum for station in flow.stations)
            for link in flow.links:
                if link.far is self.target:
                    link.interrupt()
        for user in ["guest", *(link.user for link in self.world.links)]:
            self.target.root.request("DELETE", "connections", "username", user)
