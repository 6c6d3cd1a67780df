"""RabbitMQ's two message interceptors, which stamp a publish with its time and its node."""

from typing import final

from leveret.broker.core.clock import MILLISECOND, SECOND
from leveret.broker.core.message import Message
from leveret.broker.core.settings import Settings
from leveret.protocol.properties import (
    TIMESTAMP,
    get_headers,
    get_property,
    with_headers,
    with_property,
)
from leveret.protocol.tables import long_field, text_field


@final
class Stamps:
    def __init__(self, settings: Settings) -> None:
        self._overwrites_time = settings.stamp_overwrites_time
        self._overwrites_node = settings.stamp_overwrites_node
        self._node = text_field(settings.node_name)

    def put_on(self, message: Message) -> None:
        """Before the message is routed, so that a headers exchange can match the stamps."""
        header, now = message.header, message.stored_at
        headers = get_headers(header)
        if self._overwrites_time is not None:
            if self._overwrites_time or "timestamp_in_ms" not in headers:
                headers["timestamp_in_ms"] = long_field(now // MILLISECOND)
            if self._overwrites_time or not get_property(header, TIMESTAMP):
                header = with_property(header, TIMESTAMP, (now // SECOND).to_bytes(8, "big"))
        if self._overwrites_node is not None and (
            self._overwrites_node or "x-routed-by" not in headers
        ):
            headers["x-routed-by"] = self._node
        message.header = with_headers(header, headers)


def stamps_of(settings: Settings) -> Stamps | None:
    is_off = settings.stamp_overwrites_time is None and settings.stamp_overwrites_node is None
    return None if is_off else Stamps(settings)
