"""A queue's arguments: which are valid, and which must match on a redeclare."""

import re
from collections.abc import Callable
from typing import Final

from leveret.broker.core.intake import MAX_TTL_MS
from leveret.broker.lanes.deduplication import check_cache_arguments
from leveret.broker.queues.scheduling.rules import CHECKS, conflict_in, is_other_spelling
from leveret.protocol.errors import AmqpError, precondition_failed
from leveret.protocol.tables import (
    Field,
    Table,
    as_bool,
    as_int,
    as_text,
    comparable,
    to_python,
    type_name,
)

CLASSIC: Final = "classic"
QUORUM: Final = "quorum"
STREAM: Final = "stream"
# Both a consumer's argument and a header of each delivery.
STREAM_OFFSET: Final = "x-stream-offset"
OVERFLOW_MODES: Final = ("drop-head", "reject-publish", "reject-publish-dlx")

FILTER_SIZES: Final = range(16, 256)
_MOST_SEGMENT_BYTES: Final = 3_000_000_000
_DAY: Final = 86400
_AGE_SECONDS: Final = {"Y": 365 * _DAY, "M": 30 * _DAY, "D": _DAY, "h": 3600, "m": 60, "s": 1}

# A check returns what is wrong, in RabbitMQ's words, or None.
Check = Callable[[Field], str | None]


def age_ms(text: object) -> int:
    """The milliseconds in an age such as `7D`, or 0 if the text is no age."""
    found = re.fullmatch("([0-9]{1,18})([YMDhms])", text) if isinstance(text, str) else None
    return 1000 * int(found[1]) * _AGE_SECONDS[found[2]] if found else 0


def _integer(least: int | None, most: int | None = None, excess: str = "value_too_large") -> Check:
    def check(field: Field) -> str | None:
        number = as_int(field)
        if number is None:
            return f'"expected integer, got {type_name(field)}"'
        if least is not None and number < least:
            return f"{{value_{'negative' if number else 'zero'},{number}}}"
        return f"{{{excess},{number}}}" if most is not None and number > most else None

    return check


def _one_of(choices: tuple[str, ...] | None, complaint: str = "") -> Check:
    def check(field: Field) -> str | None:
        text = as_text(field)
        if text is None:
            return f"{{unacceptable_type,{type_name(field)}}}"
        return None if choices is None or text in choices else complaint.replace("%s", text)

    return check


def _boolean(field: Field) -> str | None:
    return f"{{unacceptable_type,{type_name(field)}}}" if as_bool(field) is None else None


def _name(field: Field) -> str | None:
    return _one_of(None)(field) or ('"longer than 255 bytes"' if len(field) > 5 + 255 else None)


def _version(field: Field) -> str | None:
    known = as_int(field) in (1, 2)
    return _integer(0)(field) or (
        None if known else f"\"unsupported queue version '{as_int(field)}'\""
    )


def _age(field: Field) -> str | None:
    return _one_of(None)(field) or (None if age_ms(as_text(field)) else "invalid_max_age")


def _anything(field: Field) -> str | None:
    return None


_BOTH: Final = (CLASSIC, QUORUM)
_ALL: Final = (CLASSIC, QUORUM, STREAM)
# In the order in which they are compared: the types of queue that take each, and its check.
_ARGUMENTS: Final[dict[str, tuple[tuple[str, ...], Check]]] = {
    "x-expires": (_BOTH, _integer(1, MAX_TTL_MS)),
    "x-message-ttl": (_BOTH, _integer(0, MAX_TTL_MS)),
    "x-dead-letter-exchange": (_BOTH, _anything),
    "x-dead-letter-routing-key": (_BOTH, _name),
    "x-dead-letter-strategy": (
        (QUORUM,),
        _one_of(("at-most-once", "at-least-once"), "invalid_dlx_strategy"),
    ),
    "x-keep-dropped": (_BOTH, _integer(0, MAX_TTL_MS)),
    "x-max-length": (_BOTH, _integer(0)),
    "x-max-length-bytes": (_ALL, _integer(0)),
    "x-max-in-memory-length": ((QUORUM,), _integer(0)),
    "x-max-in-memory-bytes": ((QUORUM,), _integer(0)),
    "x-max-priority": ((CLASSIC,), _integer(0, 255, "max_value_exceeded")),
    "x-overflow": (_BOTH, _one_of(OVERFLOW_MODES, "invalid_overflow")),
    "x-queue-mode": ((CLASSIC,), _one_of(("default", "lazy"), "\"unsupported queue mode '%s'\"")),
    "x-queue-version": ((CLASSIC,), _version),
    "x-single-active-consumer": (_BOTH, _boolean),
    "x-delivery-limit": ((QUORUM,), _anything),
    "x-quorum-initial-group-size": ((QUORUM,), _integer(1)),
    "x-queue-leader-locator": (
        _ALL,
        _one_of(
            ("balanced", "client-local", "random", "least-leaders"), "invalid_queue_locator_arg"
        ),
    ),
    "x-queue-master-locator": ((CLASSIC,), _anything),
    "x-message-deduplication": (_BOTH, _boolean),
    **{name: (_BOTH, check) for name, check in CHECKS.items()},
    "x-max-age": ((STREAM,), _age),
    "x-stream-max-segment-size-bytes": ((STREAM,), _integer(0)),
    "x-initial-cluster-size": ((STREAM,), _integer(1)),
}
QUEUE_ARGUMENTS: Final = (
    *_ARGUMENTS,
    *("x-queue-type", "x-consumer-timeout", "x-cache-size", "x-cache-ttl"),
    *("x-stream-filter-size-bytes", "x-quorum-target-group-size"),
)
_FOR_STREAM_CONSUMERS: Final = (STREAM_OFFSET, "x-stream-filter", "x-stream-match-unfiltered")
CONSUMER_ARGUMENTS: Final = ("x-priority", "x-consumer-timeout", *_FOR_STREAM_CONSUMERS)


def queue_type(arguments: Table, default: str, subject: str) -> str:
    """`subject` is how errors name the queue."""
    field = arguments.get("x-queue-type")
    if field is None:
        return default
    problem = _one_of((*_ALL, "undefined"), "\"unsupported queue type '%s'\"")(field)
    if problem:
        raise precondition_failed(f"invalid arg 'x-queue-type' for {subject}: {problem}")
    return next((kind for kind in _ALL if kind == as_text(field)), CLASSIC)


def check_exchange_argument(arguments: Table, name: str, subject: str) -> None:
    if name in arguments and as_text(arguments[name]) is None:
        raise precondition_failed(
            f"invalid type '{type_name(arguments[name])}' for arg '{name}' in {subject}"
        )


def check_arguments(arguments: Table, kind: str, subject: str) -> None:
    known = [name for name in _ARGUMENTS if name in arguments]
    for name in known:
        if kind not in _ARGUMENTS[name][0]:
            raise precondition_failed(
                f"invalid arg '{name}' for {subject} of queue type rabbit_{kind}_queue"
            )
    for name in known:
        problem = _ARGUMENTS[name][1](arguments[name])
        if name == "x-dead-letter-routing-key" and "x-dead-letter-exchange" not in arguments:
            problem = problem or "routing_key_but_no_dlx_defined"
        if problem:
            raise precondition_failed(f"invalid arg '{name}' for {subject}: {problem}")
    if conflict := conflict_in(arguments):
        raise precondition_failed(f"invalid args for {subject}: {conflict}")
    if as_bool(arguments.get("x-message-deduplication")):
        check_cache_arguments(arguments, False)
    if (as_int(arguments.get("x-stream-max-segment-size-bytes")) or 0) > _MOST_SEGMENT_BYTES:
        raise precondition_failed("Exceeded max value for x-stream-max-segment-size-bytes")
    filter_size = arguments.get("x-stream-filter-size-bytes")
    if kind == STREAM and filter_size is not None and as_int(filter_size) not in FILTER_SIZES:
        raise precondition_failed("Invalid value for  x-stream-filter-size-bytes")


def check_consumer_arguments(arguments: Table, kind: str, subject: str) -> None:
    for name in ("x-priority",) if kind == STREAM else _FOR_STREAM_CONSUMERS:
        if name in arguments:
            raise precondition_failed(
                f"invalid arg '{name}' for {subject} of queue type rabbit_{kind}_queue"
            )
    if "x-priority" in arguments and (problem := _integer(None)(arguments["x-priority"])):
        raise precondition_failed(f"invalid arg 'x-priority' for {subject}: {problem}")


def compared_arguments(kind: str) -> list[str]:
    return [name for name, (kinds, _) in _ARGUMENTS.items() if kind in kinds]


def _shown(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _inequivalent(subject: str, name: str, received: object, current: object) -> AmqpError:
    return precondition_failed(
        f"inequivalent arg '{name}' for {subject}: "
        f"received '{_shown(received)}' but current is '{_shown(current)}'"
    )


def check_same(subject: str, name: str, received: object, current: object) -> None:
    if received != current:
        raise _inequivalent(subject, name, received, current)


def check_same_argument(subject: str, name: str, received: Table, current: Table) -> None:
    ours, theirs = current.get(name), received.get(name)
    if ours is not None and theirs is not None:
        # Numbers are equal at any width, but 10 is not 10.0.
        mine, given = comparable(ours), comparable(theirs)
        is_same = mine == given and type(mine) is type(given)
        if not (is_same or is_other_spelling(name, ours, theirs)):
            raise _inequivalent(subject, name, to_python(theirs), to_python(ours))
        return
    if ours != theirs:
        raise precondition_failed(
            f"inequivalent arg '{name}' for {subject}: "
            f"received {_typed(theirs)} but current is {_typed(ours)}"
        )


def _typed(field: Field | None) -> str:
    if field is None:
        return "none"
    return f"the value '{_shown(to_python(field))}' of type '{type_name(field)}'"
