"""Carries one queue's messages in order. Each is confirmed before it is acknowledged.

A message goes to that queue alone, whatever the bindings are, and keeps its routing key. Leveret
lets a channel do that, and keeps the exchange's name too. For RabbitMQ it takes a fanout exchange
that is bound to nothing else.
"""

import asyncio
import contextlib
import hashlib
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from leveret.broker.cli.migrate.brokers import Broker, Object, blaming
from leveret.broker.cli.migrate.plan import OWN_PREFIX
from leveret.broker.client.channel import Channel, Delivery
from leveret.broker.client.client import Client
from leveret.broker.client.errors import BrokerError
from leveret.broker.client.receipts import NACKED, TAKEN, Receipts
from leveret.protocol.errors import Code
from leveret.protocol.extensions import PUBLISH_INTO
from leveret.protocol.methods import encode_method
from leveret.protocol.properties import USER_ID, with_property
from leveret.protocol.strings import make_address, short_string, short_string_at
from leveret.protocol.tables import Table, from_python

PREFETCH = 500
_PREFETCH_BYTES = 8 << 20
_TAG = "leveret-migrate"


@dataclass(eq=False)
class Task:
    """One queue. `facts` are as the source's API lists it."""

    facts: Object
    ready: int = 0  # At the start.
    moved: int = 0
    problem: str = ""
    is_gone: bool = False  # The `problem` is that a broker lacks it. It may be declared again.
    waits: str = ""  # Why nothing moves just now.

    @property
    def vhost(self) -> str:
        return str(self.facts["vhost"])

    @property
    def name(self) -> str:
        return str(self.facts["name"])

    @property
    def is_stream(self) -> bool:
        return self.facts.get("type") == "stream"

    @property
    def own_name(self) -> str:
        """For what a migration makes on the target for this queue."""
        return OWN_PREFIX + hashlib.sha256(ascii((self.vhost, self.name)).encode()).hexdigest()[:16]

    def rule(self, key: str) -> object:
        """From its arguments or its policy."""
        policy = self.facts.get("effective_policy_definition") or {}
        return (self.facts.get("arguments") or {}).get(f"x-{key}", policy.get(key))

    def prefetch(self, most: int) -> int:
        average = (self.facts.get("message_bytes") or 0) // (self.facts.get("messages") or 1)
        return max(min(most, _PREFETCH_BYTES // max(average, 1)), 1)


class Signing(NamedTuple):
    """What becomes of a `user_id` other than the target's login."""

    is_allowed: bool
    is_dropped: bool


class Held(NamedTuple):
    tag: int
    address: bytes
    header: bytes
    body: bytes


class Carrier:
    """A channel at each broker. Its coroutines raise BrokerError."""

    def __init__(self, task: Task, source: Broker, target: Broker, signing: Signing) -> None:
        self.task = task
        self.received = 0
        self.is_consuming = False
        self.is_refused = False  # Nothing is sent until `try_again`.
        self.changed = asyncio.Event()
        self.failure: BrokerError | None = None
        self._source = source
        self._target = target
        self._signing = signing
        self._channels: list[Channel] = []
        self._helper = b""  # The exchange's name, in wire form.
        self._direct = make_address("", task.name)
        self._waiting: deque[Held] = deque()
        self._flight: dict[int, Held] = {}
        # A queue that may refuse a message gets them one by one, or the next could overtake it.
        is_limited = (task.rule("max-length"), task.rule("max-length-bytes")) != (None, None)
        self._singly = is_limited and str(task.rule("overflow")).startswith("reject-publish")

    async def open(self) -> None:
        task = self.task
        self._out = await self._channel(self._target)
        await self._call(self._out, "confirm.select")
        self._out.receipts = Receipts(self._answered)
        if self._target.publishes_into_queues:
            into = {PUBLISH_INTO: from_python(True)}
            await self._call(
                self._out, "queue.declare", queue=task.name, passive=True, arguments=into
            )
        else:
            name = task.own_name
            await self._call(self._out, "exchange.declare", exchange=name, exchange_type="fanout")
            await self._call(self._out, "queue.bind", queue=task.name, exchange=name)
            self._helper = short_string(name)
        self._in = await self._channel(self._source)
        self._in.on_delivery = self._delivered

    async def _channel(self, broker: Broker) -> Channel:
        try:
            channel = await broker.channel(self.task.vhost)
        except BrokerError as error:
            raise blaming(broker, error) from None
        channel.on_closed = lambda error: self._fail(blaming(broker, error))
        self._channels.append(channel)
        return channel

    async def _call(self, channel: Channel, name: str, /, **fields: object) -> None:
        try:
            await self._owner(channel).call(channel, name, **fields)
        except BrokerError as error:
            raise self.failure or error from None

    def _fail(self, failure: BrokerError) -> None:
        self.failure = self.failure or failure
        self.changed.set()

    # Taking

    async def consume(self, prefetch: int, arguments: Table) -> None:
        if not self.is_consuming:
            await self._call(self._in, "basic.qos", prefetch_count=prefetch)
            fields = {"queue": self.task.name, "consumer_tag": _TAG, "arguments": arguments}
            await self._call(self._in, "basic.consume", **fields)
            self.is_consuming = True

    async def cancel(self) -> None:
        if self.is_consuming:
            self.is_consuming = False
            await self._call(self._in, "basic.cancel", consumer_tag=_TAG)

    async def get(self) -> bool:
        """Returns whether there was one."""
        received = self.received
        await self._call(self._in, "basic.get", queue=self.task.name)
        return self.received > received

    def _delivered(self, delivery: Delivery) -> None:
        self.received += 1
        if self.failure is not None:
            return
        address, header = delivery.address, self.header_for(delivery)
        if at := delivery.summary.user_id_at:
            signer, login = short_string_at(delivery.header, at), self._target.login
            if signer != login and not self._signing.is_allowed:
                if not self._signing.is_dropped:
                    reason = (
                        f"a message has the user_id '{signer}': give user '{login}' the tag "
                        "impersonator on the target, or add --drop-user-id"
                    )
                    self._fail(BrokerError(reason, Code.PRECONDITION_FAILED))
                    return
                header = with_property(header, USER_ID, b"")
        if self._helper and (address != self._direct or delivery.summary.has_copies):
            address = self._helper + address[address[0] + 1 :]
        self._waiting.append(Held(delivery.tag, address, header, delivery.body))
        self._send()
        self.changed.set()

    def header_for(self, delivery: Delivery) -> bytes:
        return delivery.header

    # Sending

    def _send(self) -> None:
        while self._waiting and not self.is_refused and self._out.failure is None:
            if self._singly and self._flight:
                break
            held = self._waiting.popleft()
            self._flight[self._out.publish(held.address, held.header, held.body, True)] = held
            self._owner(self._out).dialled.output.wrote()

    def _answered(self, number: int, outcome: int, returned: bytes) -> None:
        held = self._flight.pop(number)
        if outcome == TAKEN:
            self.arrived(held.tag)
            self._send()
        elif outcome == NACKED:
            self.is_refused = self._singly = True
            self._waiting = deque(sorted((*self._waiting, held)))
        else:
            self._fail(BrokerError("the target no longer has the queue", Code.NOT_FOUND))
        self.changed.set()

    def arrived(self, tag: int) -> None:
        self.ack(tag)
        self.task.moved += 1

    def ack(self, tag: int) -> None:
        self._in.ack(tag)
        output = self._owner(self._in).dialled.output
        output.write_later(self._in.write_acks)

    def _owner(self, channel: Channel) -> Client:
        return (self._target if channel is self._out else self._source).owner(channel)

    def try_again(self) -> None:
        if self.is_refused:
            self._out.request(encode_method("confirm.select"), None)
        self.is_refused = False
        self._send()

    def held(self) -> int:
        return len(self._waiting) + len(self._flight)

    async def pause(self, seconds: float) -> None:
        """Until something happens, if that is sooner."""
        self.changed.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.changed.wait()

    async def close(self, patience: float) -> None:
        """What has been sent is seen through, so that it does not arrive twice."""
        give_up_at = asyncio.get_running_loop().time() + patience
        with contextlib.suppress(BrokerError):
            await self.cancel()
        while self._flight and self._out.failure is None:
            if asyncio.get_running_loop().time() > give_up_at:
                break
            await self.pause(0.1)
        for channel in reversed(self._channels):
            channel.on_closed = None
            with contextlib.suppress(BrokerError):
                if channel is not self._out:
                    # Its reply shows that the broker has taken in the acknowledgements.
                    channel.write_acks()
                    await self._owner(channel).call(channel, "basic.qos", prefetch_count=1)
                elif self._helper and not self._flight:
                    await self._owner(channel).call(
                        channel, "exchange.delete", exchange=self.task.own_name
                    )
            self._owner(channel).close_channel(channel)
