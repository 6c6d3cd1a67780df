"""A SUBSCRIBE or an UNSUBSCRIBE, whose filters may take several turns, and waits for rights."""

from collections.abc import Callable
from functools import partial
from typing import Final, final

from leveret.broker.access.principal import Undecided
from leveret.broker.mqtt.channel import MqttChannel
from leveret.broker.mqtt.subscribing import Subscribing
from leveret.broker.routing.resources import Binding
from leveret.broker.sessions.logging_in import wait_for
from leveret.broker.sessions.pauses import WAITING
from leveret.broker.sessions.session import Session
from leveret.broker.sessions.wire import Wire
from leveret.protocol.errors import AmqpError
from leveret.protocol.mqtt.codes import NOT_AUTHORIZED, SUBACK, UNSUBACK
from leveret.protocol.mqtt.errors import MqttError, protocol_error, reason_of
from leveret.protocol.mqtt.requests import Options
from leveret.protocol.mqtt.topics import is_shared

_FILTER_UNITS: Final = 200


@final
class FilterRequest:
    """With a `packet_id` of 0, the client has not asked, and is neither answered nor fed."""

    def __init__(
        self,
        session: Session,
        channel: MqttChannel,
        packet_id: int,
        on_refusal: Callable[[AmqpError], None],
    ) -> None:
        self._session = session
        self._on_refusal = on_refusal
        self._wire: Wire = session.wire
        self._channel = channel
        self._subscribing = Subscribing(channel)
        self._packet_id = packet_id
        self._texts: list[bytes] = []
        self._options: list[Options] = []  # An UNSUBSCRIBE has none.
        self._reasons: list[int] = []
        self._fed: list[tuple[Binding, int]] = []  # Each with the newest retained position then.

    def subscribe(self, filters: list[tuple[bytes, Options]], is_bridge: bool) -> None:
        for text, options in filters:
            if self._packet_id and options.no_local and is_shared(text):
                raise protocol_error("a shared subscription cannot be No Local")
            if is_bridge:
                options = options._replace(no_local=True, retain_as_published=True)
            self._texts.append(text)
            self._options.append(options)
        self._go_on()

    def unsubscribe(self, filters: list[bytes]) -> None:
        self._texts = filters
        self._go_on()

    def _take(self, number: int) -> int:
        if not self._options:
            return self._subscribing.unsubscribe(self._texts[number])
        qos, binding = self._subscribing.subscribe(self._texts[number], self._options[number])
        if binding is not None:
            self._fed.append((binding, self._channel.clients.vhost.retained.newest))
        return qos

    def _go_on(self) -> None:
        wire, reasons = self._wire, self._reasons
        turns = wire.turns
        while not self._channel.closing and len(reasons) < len(self._texts):
            if reasons and turns.is_spent():
                wire.pause(WAITING)
                turns.soon(self._go_on)
                return
            turns.spent += _FILTER_UNITS
            try:
                reasons.append(self._take(len(reasons)))
            except Undecided as undecided:
                wait_for(self._session, undecided, self._go_on)
                return
            except AmqpError as error:
                self._on_refusal(error)
                reasons.append(reason_of(error))
        if not self._channel.closing:
            self._channel.spare_filters()
            if self._packet_id:
                self._answer()
            if wire.pauses & WAITING:
                turns.soon(partial(wire.resume, WAITING))

    def _answer(self) -> None:
        channel, reasons = self._channel, self._reasons
        channel.write_verdicts(SUBACK if self._options else UNSUBACK, self._packet_id, reasons)
        for binding, newest in self._fed:
            self._subscribing.send_retained(binding, newest)
        if NOT_AUTHORIZED in reasons and channel.context.settings.mqtt_disconnects_unauthorized:
            self._session.close(MqttError(NOT_AUTHORIZED, "it has no right to a subscription"))
