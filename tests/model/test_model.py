"""Random sequences of operations, with every answer compared to a model's.

A failure prints its seed and steps. MODEL_SEEDS=7 repeats one seed; MODEL_SEEDS=0-999 tries many.
"""

import contextlib
import copy
import os
import pickle
import time

import pytest
from pika import spec

from tests.model.model import Model, Race, Step
from tests.model.peer import PATIENCE_SECONDS, Peer
from tests.model.steps import Steps
from tests.support.api import Api
from tests.support.daemon import Daemon
from tests.support.waiting import wait_until

# A reference RabbitMQ syncs every declaration, which is slow on a busy machine.
pytestmark = pytest.mark.timeout(300)

STEPS = 250
# The channel that looks at queues, apart from those that the steps use.
OBSERVER = 9


def seeds(default):
    first, _, last = os.environ.get("MODEL_SEEDS", default).partition("-")
    return range(int(first), int(last or first) + 1)


class Run:
    """A model and a broker taking the same steps. `daemon` is that broker, if it is Leveret."""

    def __init__(self, url, seed, prefix, daemon):
        self.url = url
        self.api = Api(daemon) if isinstance(daemon, Daemon) else None
        self.model = Model()
        self.steps = Steps(seed, prefix)
        self.history = [f"seed {seed}"]
        self.connect()

    def connect(self):
        self.peer = Peer(self.url)
        self.peer.call(OBSERVER, spec.Channel.Open())

    def wander(self, count):
        while count:
            count -= self.attempt(self.steps.propose(self.model))

    def attempt(self, step):
        """Take the step and check its outcome, unless it has more than one."""
        # Several times faster than deepcopy.
        model = pickle.loads(pickle.dumps(self.model))
        try:
            model.apply(step)
        except Race:
            return False
        before, self.model = self.model, model
        self.history.append(f"channel {step.channel}: {step.method} {step.message or ''}")
        self.peer.send(*step)
        self.check_events(step)
        self.let_queues_finish(step.channel)
        self.check_deletions(before)
        self.check_queues()
        return True

    def check_events(self, step):
        events, expected = self.peer.events, self.model.expected
        # On a timeout, the comparison says what is missing.
        with contextlib.suppress(TimeoutError):
            while sum(map(len, events.values())) < sum(map(len, expected.values())):
                self.peer.receive()
        assert dict(events) == dict(expected)
        # Clients rely on this: py-amqp raises if a cancel reaches it while it waits for delete-ok.
        if isinstance(step.method, spec.Basic.Consume | spec.Queue.Delete):
            streams = [stream for channel, stream in events if channel == step.channel]
            assert streams[0] == "reply", "the reply must precede what the step causes"
        events.clear()

    def let_queues_finish(self, channel):
        """Wait for work that has no reply, such as a dead-lettering, without sleeping.

        RabbitMQ answers a passive declare ahead of a queue's other work. A get and a delete wait
        their turn, and on an empty and a non-empty queue respectively they change nothing.
        """
        self.flush({channel} & self.model.channels.keys())
        for name in self.model.dead_lettering if self.api else []:
            self.let_dead_letters_arrive(name)
        for queue in filter(None, map(self.model.queues.get, self.model.fed_by)):
            self.wait_for(spec.Queue.Declare(queue=queue.name, passive=True), queue.declare_ok())
            if queue.ready:
                delete = spec.Queue.Delete(queue=queue.name, if_empty=True)
                assert self.peer.call(OBSERVER, delete) == ("Channel.Close", 406), queue
                self.peer.call(OBSERVER, spec.Channel.Open())
            else:
                get = spec.Basic.Get(queue=queue.name)
                assert self.peer.call(OBSERVER, get) == ("Basic.GetEmpty",), queue

    def let_dead_letters_arrive(self, source):
        """One that waits for the disk may change no count when it arrives, so AMQP cannot tell."""
        if source in self.model.queues:
            wait_until(lambda: not self.api.get(f"queues/V/{source}")["dead_letters_on_their_way"])

    def wait_for(self, look, expected):
        """What a closing channel or a last consumer leaves behind may be tidied after the reply."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (reply := self.peer.call(OBSERVER, look)) != expected:
            if reply[0] == "Channel.Close" or time.monotonic() > deadline:
                pytest.fail(f"{look} gives {reply}, but the model says {expected}")

    def check_deletions(self, before):
        queues = before.queues.keys() - self.model.queues.keys()
        exchanges = before.exchanges.keys() - self.model.exchanges.keys()
        for kind, names in (spec.Queue, queues), (spec.Exchange, exchanges):
            for name in names:
                self.wait_for(kind.Declare(0, name, passive=True), ("Channel.Close", 404))
                self.peer.call(OBSERVER, spec.Channel.Open())

    def check_queues(self):
        for name in self.model.queues:
            self.peer.send(OBSERVER, spec.Queue.Declare(queue=name, passive=True))
        for queue in self.model.queues.values():
            assert self.peer.reply(OBSERVER) == queue.declare_ok(), queue
        self.flush(self.model.channels)
        assert not self.peer.events, "the model expected nothing more"

    def flush(self, channels):
        for channel in channels:
            self.peer.send(channel, spec.Exchange.Declare(exchange="amq.direct", passive=True))
        for channel in channels:
            assert self.peer.reply(channel) == ("Exchange.DeclareOk",)

    def close_channels(self):
        while self.model.channels:
            if not self.attempt(Step(min(self.model.channels), self.steps.close())):
                self.wander(1)

    def drain(self):
        """Read back every message that is left, and delete everything."""
        self.close_channels()
        self.attempt(Step(1, spec.Channel.Open()))
        for name in list(self.model.queues):
            while self.model.queues[name].ready:
                self.attempt(Step(1, spec.Basic.Get(queue=name, no_ack=True)))
            self.attempt(Step(1, spec.Queue.Delete(queue=name)))
        for name in list(self.model.exchanges):
            self.attempt(Step(1, spec.Exchange.Delete(exchange=name)))


@contextlib.contextmanager
def running(url, seed, unique, daemon):
    prefix = unique("model") + "."
    run = Run(url, seed, prefix, daemon)
    try:
        yield run
        run.drain()
    except BaseException:
        print("\n".join(run.history).replace(prefix, ""))
        raise
    finally:
        run.peer.close()


@pytest.mark.parametrize("seed", seeds("0-19"))
def test_the_broker_agrees_with_the_model(broker_url, shared_broker, seed, unique):
    with running(broker_url, seed, unique, shared_broker) as run:
        run.wander(STEPS)


@pytest.mark.parametrize("seed", seeds("100-102"))
def test_restarts_keep_exactly_what_is_durable(daemon, seed, unique):
    with running(daemon.url, seed, unique, daemon) as run:
        for _ in range(2):
            run.wander(STEPS // 2)
            run.close_channels()
            run.peer.close()
            run.history.append("restart")
            assert daemon.stop() == 0
            daemon.start()
            run.connect()
            before = copy.deepcopy(run.model)
            run.model.restart()
            run.check_deletions(before)
            run.check_queues()
        run.wander(STEPS // 5)


def imbalance(api, model):
    """What the API counts differently from the model, or does not account for."""
    for row in api.get("queues"):
        fates = +model.fates[row["name"]]
        counted = {
            (kind, why): n for kind in ("dropped", "dead_lettered") for why, n in row[kind].items()
        }
        # A dead letter that found no queue was counted once already, as it left.
        gone = sum(n for (_, why), n in counted.items() if why not in ("unroutable", "cycle"))
        if fates["came"] != row["messages"] + fates["acked"] + gone:
            return f"{fates['came']} came and {fates['acked']} were acknowledged, but {row}"
        if counted != {key: n for key, n in fates.items() if isinstance(key, tuple)}:
            return f"the model allows {fates}, but {row}"
        sizes = [len(message.body) for message in model.persistent_in(row["name"])]
        if (row["messages_persistent"], row["message_bytes_persistent"]) != (
            len(sizes),
            sum(sizes),
        ):
            return f"the persistent messages have the sizes {sizes}, but {row}"
    return ""


@pytest.mark.parametrize("config", ["", "message_memory = 1"], ids=["in memory", "paged"])
@pytest.mark.parametrize("seed", seeds("200-203"))
def test_the_balance_holds(tmp_path, config, seed, unique):
    daemon = Daemon(tmp_path, config=config)
    with daemon, running(daemon.url, seed, unique, daemon) as run:
        for _ in range(10):
            run.wander(STEPS // 10)
            fault = imbalance(run.api, run.model)
            assert not fault, f"balance: {fault}"
