"""A connected client's subscriptions as queues, bindings and consumers.

Each method checks all the rights that it needs before it changes anything.
"""

from functools import lru_cache
from typing import Final, final

from leveret.broker.mqtt.channel import TAGS, MqttChannel
from leveret.broker.mqtt.clients import (
    Clients,
    expiry_arguments,
    queue_names,
    share_queue_name,
)
from leveret.broker.mqtt.feed import Feed
from leveret.broker.mqtt.filters import arguments_of, is_bound
from leveret.broker.operations.operations import Operations
from leveret.broker.queues.arguments import CLASSIC
from leveret.broker.routing.resources import Binding
from leveret.broker.state.records import SHARED
from leveret.protocol.mqtt.codes import BAD_FILTER, NO_SUBSCRIPTION, SUCCESS
from leveret.protocol.mqtt.errors import MqttError
from leveret.protocol.mqtt.requests import SEND_ALWAYS, SEND_IF_NEW, Options
from leveret.protocol.mqtt.topics import Topics, split_share
from leveret.protocol.strings import SHORT_STRING_MAX, short_string, to_text
from leveret.protocol.tables import Table, from_python, long_field, text_field

_NO_ARGUMENTS: Final[Table] = {}


@lru_cache(maxsize=64)
def _queue_arguments(kind: str | None, expiry: int, most_waiting: int) -> Table:
    """Queues share the table. With no `kind` it is for one that ends with its connection."""
    if kind is None:
        return {"x-max-length": long_field(most_waiting)} if most_waiting else {}
    return {"x-queue-type": text_field(kind)} | expiry_arguments(expiry)


def _share_key(topics: Topics, text: str) -> str:
    return to_text(topics.filter_key(split_share(text.encode())[1]))


def check_session(
    operations: Operations,
    clients: Clients,
    topics: Topics,
    client_id: str,
    is_clean: bool,
    passed: set[str],
) -> None:
    """Whether this user may take the session over, to end it or to go on with it.

    `passed` gathers the keys that are allowed, which may be more than a login remembers.
    """
    client, queues = clients.by_id.get(client_id), clients.queues_of(client_id)
    for queue in queues:
        operations.check("configure" if is_clean else "read", "queue", queue.name)
    if is_clean:
        return
    shares = list(client.shares or ()) if client else []
    for text in shares:
        operations.check("read", "queue", share_queue_name(text))
    # A client id is no secret, and even the session's own user may have lost a topic since.
    name = operations.vhost.context.settings.mqtt_exchange
    keys = {each.key for queue in queues for each in queue.inbound if each.source.name == name}
    keys |= {_share_key(topics, text) for text in shares}
    if keys and (exchange := operations.vhost.exchanges.get(name)) is not None:
        operations.check("read", "exchange", name)
        for key in keys - passed:
            operations.check_topic("read", exchange, key)
            passed.add(key)


@final
class Subscribing:
    def __init__(self, channel: MqttChannel) -> None:
        self._channel = channel
        self._operations = channel.operations
        self._clients = channel.clients
        self._client = channel.client
        self._topics = channel.mapping.topics
        self._settings = channel.context.settings
        self._exchange: str = self._settings.mqtt_exchange

    def resume(self) -> None:
        """Take up what the session has. `check_session` has allowed that."""
        for tag, name in zip(TAGS, queue_names(self._client.id), strict=True):
            if name in self._clients.vhost.queues:
                self._consume(name, tag, tag == TAGS[0])
        if self._client.queues:
            self._channel.filters()  # Some change how its messages are delivered.
            self._channel.spare_filters()
        for text, options in (self._client.shares or {}).items():
            self._consume_share(text, options)

    def _consume(self, name: str, tag: str, no_ack: bool) -> None:
        if tag not in self._channel.deliveries.subscriptions:
            self._channel.consume(name, tag, no_ack, False, _NO_ARGUMENTS)

    def _bind(
        self, name: str, key: str, options: Options, exclusive: bool, arguments: Table
    ) -> Binding:
        """The last two are for the queue, which is declared if need be."""
        operations = self._operations
        operations.check("read", "queue", name)
        if name not in self._clients.vhost.queues:
            # The binding's rights come first, so that a refusal leaves no queue behind.
            operations.check("write", "queue", name)
            operations.check("read", "exchange", self._exchange)
            operations.check_topic("read", operations.exchange(self._exchange), key)
            operations.declare_queue(name, True, exclusive, False, arguments)
        return operations.bind(self._exchange, "queue", name, key, arguments_of(options))

    def _unbind(self, binding: Binding) -> None:
        if is_bound(binding):
            self._clients.vhost.unbind([binding], self._client.user)
            self._operations.batch = self._channel.context.store.latest_batch()
        if self._client.feed is not None:
            self._client.feed.remove(binding)

    def subscribe(self, text: bytes, options: Options) -> tuple[int, Binding | None]:
        """The QoS that is granted, and the binding if it is to be sent retained messages."""
        group, proper = split_share(text)
        key = to_text(self._topics.filter_key(proper))
        if group:
            return self._share(text.decode(), key, options), None
        client, channel, settings = self._client, self._channel, self._settings
        level = min(options.qos, 1)
        name, old = queue_names(client.id)[level], channel.subscription_to(key)
        kind = (settings.mqtt_queue_type if level else CLASSIC) if client.expiry else None
        most_waiting = 0 if level else settings.mqtt_most_waiting
        arguments = _queue_arguments(kind, client.expiry, most_waiting)
        binding = self._bind(name, key, options, kind is None, arguments)
        is_new = old is None or not is_bound(old)
        if old is not None and old is not binding:
            self._unbind(old)
        channel.note_subscription(binding, options)
        if not client.queues >> level & 1:
            self._clients.note_queues(client)
        self._consume(binding.destination.name, TAGS[level], not level)
        handling = options.retain_handling
        is_fed = handling == SEND_ALWAYS or (handling == SEND_IF_NEW and is_new)
        return options.qos, binding if is_fed else None

    def send_retained(self, binding: Binding, newest: int) -> None:
        client, vhost = self._client, self._clients.vhost
        if vhost.retained.count:
            client.feed = client.feed or Feed(vhost)
            client.feed.add(binding, newest)

    def unsubscribe(self, text: bytes) -> int:
        """Returns the reason for the UNSUBACK. Giving a subscription up takes no right."""
        group, proper = split_share(text)
        if group:
            return self._unshare(text.decode())
        key = to_text(self._topics.filter_key(proper))
        binding = self._channel.subscription_to(key)
        if binding is None:
            return NO_SUBSCRIPTION
        self._unbind(binding)
        self._channel.forget_subscription(key)
        return SUCCESS

    # Shared subscriptions

    def _share(self, text: str, key: str, options: Options) -> int:
        """What a member leaves unanswered goes to another, so QoS 2 could not be kept."""
        name = share_queue_name(text)
        if len(name.encode()) > SHORT_STRING_MAX or not name.isprintable():
            raise MqttError(BAD_FILTER, f"the shared filter {text[:100]!r} is no name for a queue")
        kind = self._settings.mqtt_queue_type
        arguments = {"x-queue-type": text_field(kind), SHARED: from_python(True)}
        self._bind(name, key, Options(0), False, arguments)
        options = options._replace(qos=min(options.qos, 1))
        self._clients.join_share(self._client, text, options)
        self._clients.save(self._client)
        self._channel.cancel(name)
        self._consume_share(text, options)
        return options.qos

    def _consume_share(self, text: str, options: Options) -> None:
        channel, name = self._channel, share_queue_name(text)
        channel.shares = channel.shares or {}
        channel.shares[short_string(name)] = _share_key(self._topics, text), options
        self._consume(name, name, not options.qos)

    def _unshare(self, text: str) -> int:
        channel, name = self._channel, share_queue_name(text)
        if channel.shares is None or text not in (self._client.shares or ()):
            return NO_SUBSCRIPTION
        channel.cancel(name)
        del channel.shares[short_string(name)]
        self._clients.leave_share(self._client, text)
        self._clients.save(self._client)
        return SUCCESS
