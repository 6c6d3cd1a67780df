"""Refusals that have a reason code of MQTT's."""

from leveret.protocol.errors import AmqpError, Code, LimitReached
from leveret.protocol.mqtt import codes

_REASONS = {
    Code.CONNECTION_FORCED: codes.ADMINISTRATIVE_ACTION,
    Code.ACCESS_REFUSED: codes.NOT_AUTHORIZED,
    Code.NOT_ALLOWED: codes.NOT_AUTHORIZED,
    Code.RESOURCE_ERROR: codes.QUOTA_EXCEEDED,
    Code.INTERNAL_ERROR: codes.FAILED,
}


class MqttError(AmqpError):
    """`code` says what kind of event it is for the log, where a forced close is no warning."""

    def __init__(self, mqtt_reason: int, text: str, code: Code = Code.NOT_ALLOWED) -> None:
        super().__init__(code, text)
        self.mqtt_reason = mqtt_reason

    def __str__(self) -> str:
        return f"{self.reason} (MQTT reason {self.mqtt_reason})"


def malformed(text: str) -> MqttError:
    return MqttError(codes.MALFORMED, text)


def protocol_error(text: str) -> MqttError:
    return MqttError(codes.PROTOCOL_ERROR, text)


def reason_of(error: AmqpError) -> int:
    if isinstance(error, MqttError):
        return error.mqtt_reason
    if isinstance(error, LimitReached):
        return codes.QUOTA_EXCEEDED
    return _REASONS.get(error.code, codes.IMPLEMENTATION_SPECIFIC)
