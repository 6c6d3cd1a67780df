"""One stop of a flow: a way in, and mostly a queue behind it."""

import re

from tests.system.drawing import name_of


class Station:
    def __init__(self, flow, name, route, kind):
        self.flow = flow
        self.name = name
        self.route = route(self)
        self.kind = kind
        self.queue = f"q{name}" if kind else None
        self.site = None
        self.feeder = None  # The carrier that fills it, or None if the publisher does.
        self.drain = None  # The carrier that empties it, or None if the consumer does.
        self.traits = []
        self.arguments = {}
        self.policy = {}
        self.settings = {}  # Arguments and policy together, by the policy's keys.
        self.dead_letter_queue = None

    def __str__(self):
        kinds = " ".join(map(name_of, filter(None, [self.route, self.kind, *self.traits])))
        settings = [f"{key}={value!r:.20}" for key, value in self.arguments.items()]
        settings += [f"policy {key}={value!r:.20}" for key, value in self.policy.items()]
        return f"{kinds} on {self.node.name} ({', '.join(settings)})"

    node = property(lambda self: self.site.broker)
    is_stream = property(lambda self: self.arguments.get("x-queue-type") == "stream")
    is_quorum = property(lambda self: self.arguments.get("x-queue-type") == "quorum")

    def set(self, random, settings):
        """As arguments or as a policy. A queue has one policy only, and federation may need it."""
        self.settings |= settings
        if random.random() < 0.5 or (self.feeder and self.feeder.takes_queue_policy):
            self.arguments |= {f"x-{key}": value for key, value in settings.items()}
        else:
            self.policy |= settings

    def declare(self):
        if self.dead_letter_queue:
            self.declare_queue(self.dead_letter_queue)
        if self.policy:
            self.site.set_policy(self.name, exactly(self.queue), self.policy, to="queues")
        if self.queue:
            self.declare_queue(self.queue, self.arguments)
        self.route.declare()

    def declare_queue(self, name, arguments=None):
        body = {"durable": True, "arguments": arguments or {}}
        self.site.call("PUT", "queues", self.site.vhost, name, body=body)

    def declare_exchange(self, name, kind, arguments=None):
        body = {"durable": True, "type": kind, "arguments": arguments or {}}
        self.site.call("PUT", "exchanges", self.site.vhost, name, body=body)

    def bind(self, source, destination, key, arguments=None, to="q"):
        path = ("bindings", self.site.vhost, "e", source, to, destination)
        self.site.call("POST", *path, body={"routing_key": key, "arguments": arguments or {}})

    def describe_queue(self):
        status, queue = self.site.request("GET", "queues", self.site.vhost, self.queue)
        return queue if status == 200 else None


def exactly(name):
    return f"^{re.escape(name)}$"


def backlog(queue):
    """Of a queue as the API describes it singly. A stream keeps what has been read."""
    if queue["type"] != "stream":
        return queue["messages"]
    return sum(consumer["offset_lag"] for consumer in queue["consumer_details"])
