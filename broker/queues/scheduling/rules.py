"""The arguments that schedule a queue's deliveries: which values are valid, and what they mean."""

import math
import re
from collections.abc import Callable
from typing import Final, final

from leveret.broker.core.clock import MILLISECOND
from leveret.broker.core.intake import MAX_TTL_MS
from leveret.broker.queues.consumers import CHANNEL_LOST, NACKED, REFUSED_FOR_NOW
from leveret.broker.queues.scheduling.keys import KEY_SOURCES, is_key_source
from leveret.protocol.tables import Field, Table, as_array, as_int, as_text, to_python

RETRY_DELAYS: Final = "x-retry-delays"
RETRY_TYPE: Final = "x-delayed-retry-type"
RETRY_MIN: Final = "x-delayed-retry-min"
RETRY_MAX: Final = "x-delayed-retry-max"
GROUP_BY: Final = "x-group-by"
GROUP_CONCURRENCY: Final = "x-group-concurrency"
DELIVERY_RATE: Final = "x-delivery-rate"

MOST_DELAYS: Final = 1000
NO_LIMIT: Final = (1 << 31) - 1
_LOWEST_RATE: Final = 1e-6
_HIGHEST_RATE: Final = 1e9

# Sets of the ways in which a message comes back, with a bit for each.
_ASKED_FOR: Final = 1 << NACKED | 1 << REFUSED_FOR_NOW
_FAILED: Final = 1 << REFUSED_FOR_NOW | 1 << CHANNEL_LOST
_DELAYED_BY_TYPE: Final = {
    "disabled": 0,
    "failed": _FAILED,
    "returned": 1 << NACKED,
    "all": _FAILED | 1 << NACKED,
}


def _delays_ms(field: Field | None) -> list[int]:
    """Empty unless it is valid. One number stands for a list of one."""
    if field is None:
        return []
    text = as_text(field)
    if text is None:
        given = [as_int(each) for each in as_array(field) or [field]]
    else:
        parts = [part.strip() for part in text.split(",")]
        given = [int(part) if re.fullmatch("[0-9]{1,18}", part) else None for part in parts]
    delays = [each for each in given if each is not None and 0 <= each <= MAX_TTL_MS]
    return delays if len(delays) == len(given) <= MOST_DELAYS else []


def rate_in(field: Field | None) -> float:
    """0 unless it is valid. A string will do, since some clients cannot send a fraction."""
    value = None if field is None else to_python(field)
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return 0.0
    try:
        rate = float(value)
    except ValueError:
        return 0.0
    return rate if math.isfinite(rate) and _LOWEST_RATE <= rate <= _HIGHEST_RATE else 0.0


def _expecting(what: str, is_valid: Callable[[Field], bool]) -> Callable[[Field], str | None]:
    return lambda field: None if is_valid(field) else f"expected {what}"


def _is_within(field: Field, least: int, most: int) -> bool:
    number = as_int(field)
    return number is not None and least <= number <= most


_MILLISECONDS: Final = _expecting(
    f"milliseconds from 1 to {MAX_TTL_MS}", lambda field: _is_within(field, 1, MAX_TTL_MS)
)
# Each returns what is wrong with a value, or None.
CHECKS: Final[dict[str, Callable[[Field], str | None]]] = {
    RETRY_DELAYS: _expecting(
        f"1 to {MOST_DELAYS} delays in milliseconds, as an array or as a string with commas",
        lambda field: bool(_delays_ms(field)),
    ),
    RETRY_TYPE: _expecting(
        f"one of {', '.join(_DELAYED_BY_TYPE)}", lambda field: as_text(field) in _DELAYED_BY_TYPE
    ),
    RETRY_MIN: _MILLISECONDS,
    RETRY_MAX: _MILLISECONDS,
    GROUP_BY: _expecting(
        f"one of {', '.join(KEY_SOURCES)}", lambda field: is_key_source(as_text(field) or "")
    ),
    GROUP_CONCURRENCY: _expecting(
        "a number of messages, or 0 for no limit", lambda field: _is_within(field, 0, NO_LIMIT)
    ),
    DELIVERY_RATE: _expecting(
        "deliveries a second, from 0.000001 to 1000000000", lambda field: rate_in(field) > 0
    ),
}
SCHEDULE_ARGUMENTS: Final = tuple(CHECKS)


def is_other_spelling(name: str, ours: Field, theirs: Field) -> bool:
    """Whether two valid values mean the same. Some clients can give these only as strings."""
    if name == RETRY_DELAYS:
        return _delays_ms(ours) == _delays_ms(theirs)
    return name == DELIVERY_RATE and rate_in(ours) == rate_in(theirs)


def conflict_in(arguments: Table) -> str | None:
    """What is wrong with valid values that are set together."""
    least, most = as_int(arguments.get(RETRY_MIN)), as_int(arguments.get(RETRY_MAX))
    if RETRY_DELAYS in arguments and (RETRY_TYPE in arguments or least or most):
        return "retry-delays and delayed-retry-* cannot both be set"
    if least is None and _DELAYED_BY_TYPE.get(as_text(arguments.get(RETRY_TYPE)) or ""):
        return "delayed-retry-type needs delayed-retry-min"
    if least is not None and most is not None and most < least:
        return "delayed-retry-max is less than delayed-retry-min"
    if GROUP_BY in arguments and as_int(arguments.get("x-max-priority")):
        return "group-by and x-max-priority cannot both be set, since keys take turns"
    return None


@final
class Backoff:
    """Both forms of retries. Times are in the clock's microseconds."""

    def __init__(self, arguments: Table) -> None:
        self.delays = [delay * MILLISECOND for delay in _delays_ms(arguments.get(RETRY_DELAYS))]
        self._delayed = self._counted = _ASKED_FOR
        self._step = self._longest = 0
        if not self.delays:
            kind = as_text(arguments.get(RETRY_TYPE)) or ""
            self._step = (as_int(arguments.get(RETRY_MIN)) or 0) * MILLISECOND
            self._longest = (as_int(arguments.get(RETRY_MAX)) or 0) * MILLISECOND or self._step
            self._delayed = _DELAYED_BY_TYPE.get(kind, 0) if self._step else 0
            self._counted = _FAILED
        self.is_on = self._delayed != 0

    def is_like(self, other: "Backoff") -> bool:
        """Whether the two give the same waits."""
        same_steps = self._step == other._step and self._longest == other._longest
        return self.is_on == other.is_on and self.delays == other.delays and same_steps

    def is_failure(self, how: int) -> bool:
        return self._counted >> how & 1 == 1

    def is_delayed(self, how: int) -> bool:
        return self._delayed >> how & 1 == 1

    def is_used_up(self, failures: int) -> bool:
        return 0 < len(self.delays) < failures

    def wait(self, failures: int) -> int:
        if self.delays:
            return self.delays[min(max(failures, 1), len(self.delays)) - 1]
        return min(self._step * max(failures, 1), self._longest) if self.is_on else 0


@final
class ScheduleRules:
    def __init__(self, arguments: Table) -> None:
        self.backoff = Backoff(arguments)
        source = as_text(arguments.get(GROUP_BY)) or ""
        self.group_by = source if is_key_source(source) else ""
        concurrency = as_int(arguments.get(GROUP_CONCURRENCY))
        self.concurrency = 1 if concurrency is None else concurrency or NO_LIMIT
        self.rate = rate_in(arguments.get(DELIVERY_RATE))


def schedule_rules(arguments: Table) -> ScheduleRules | None:
    """None for a queue that has none of these arguments."""
    for name in arguments:
        if name in CHECKS:
            return ScheduleRules(arguments)
    return None
