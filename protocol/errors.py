"""Refusals that are answered with `channel.close` or `connection.close`."""

import enum


class Code(enum.IntEnum):
    CONNECTION_FORCED = 320
    ACCESS_REFUSED = 403
    NOT_FOUND = 404
    RESOURCE_LOCKED = 405
    PRECONDITION_FAILED = 406
    FRAME_ERROR = 501
    COMMAND_INVALID = 503
    CHANNEL_ERROR = 504
    UNEXPECTED_FRAME = 505
    RESOURCE_ERROR = 506
    NOT_ALLOWED = 530
    NOT_IMPLEMENTED = 540
    INTERNAL_ERROR = 541


class AmqpError(Exception):
    """A request that the broker refuses. `reason` is written for the user who made it."""

    def __init__(self, code: Code, reason: str) -> None:
        super().__init__(f"{code.name} - {reason}")
        self.code = code
        self.reason = reason

    @property
    def closes_connection(self) -> bool:
        return not 400 <= self.code < 500


class LimitReached(AmqpError):
    """Of a vhost or a user. Some protocols tell that apart from a lack of rights."""


class StrayFrameError(AmqpError):
    """An error whose `connection.close` names no method as its cause."""


def stray_content() -> AmqpError:
    return StrayFrameError(
        Code.UNEXPECTED_FRAME, "expected method frame, got non method frame instead"
    )


def access_refused(reason: str) -> AmqpError:
    return AmqpError(Code.ACCESS_REFUSED, reason)


def not_found(reason: str) -> AmqpError:
    return AmqpError(Code.NOT_FOUND, reason)


def precondition_failed(reason: str) -> AmqpError:
    return AmqpError(Code.PRECONDITION_FAILED, reason)


def frame_error(reason: str) -> AmqpError:
    return AmqpError(Code.FRAME_ERROR, reason)


def unexpected_frame(reason: str) -> AmqpError:
    return AmqpError(Code.UNEXPECTED_FRAME, reason)


def not_allowed(reason: str) -> AmqpError:
    return AmqpError(Code.NOT_ALLOWED, reason)


def not_implemented(reason: str) -> AmqpError:
    return AmqpError(Code.NOT_IMPLEMENTED, reason)
