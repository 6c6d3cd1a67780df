"""Reads the keys of a shovel or an upstream. No refusal quotes a value, which may be a secret."""

from typing import Any, TypeVar

from leveret.protocol.errors import AmqpError, precondition_failed
from leveret.protocol.strings import SHORT_STRING_MAX
from leveret.protocol.tables import Table, table_from_python
from leveret.protocol.uris import Uri, parse_uri

T = TypeVar("T")

ON_CONFIRM = "on-confirm"
_ACK_MODES = (ON_CONFIRM, "on-publish", "no-ack")
_LARGEST_PREFETCH = 65535


def invalid(problem: str) -> AmqpError:
    """Tools look for RabbitMQ's first words."""
    return precondition_failed(f"Validation failed\n\n{problem}\n")


class ParameterKeys:
    """Each reader takes a key and then its older spellings."""

    def __init__(self, value: object) -> None:
        if not isinstance(value, dict):
            raise invalid("the value must be an object")
        self._values: dict[str, Any] = value
        self._unread = set(value)

    def get(self, *keys: str) -> Any:
        self._unread.difference_update(keys)
        return next((self._values[key] for key in keys if key in self._values), None)

    def check_all_read(self) -> None:
        if self._unread:
            raise invalid(f"Unrecognised terms: {', '.join(sorted(self._unread))}")

    def name(self, key: str) -> str | None:
        value = self.get(key)
        if value is not None and not isinstance(value, str):
            raise invalid(f"{key} should be a string")
        if value is not None and len(value.encode(errors="replace")) > SHORT_STRING_MAX:
            raise invalid(f"{key} is longer than {SHORT_STRING_MAX} bytes")
        return value

    def flag(self, *keys: str) -> bool:
        value = self.get(*keys)
        if value is not None and not isinstance(value, bool):
            raise invalid(f"{keys[0]} should be true or false")
        return value is True

    def count(self, default: T, *keys: str, least: int = 0, most: int = 1 << 62) -> int | T:
        value = self.get(*keys)
        if value is None:
            return default
        if type(value) is not int or not least <= value <= most:
            raise invalid(f"{keys[0]} should be a whole number from {least} to {most}")
        return value

    def choice(self, key: str, *choices: str) -> str:
        """The first is the default."""
        value = self.get(key)
        if value is not None and value not in choices:
            raise invalid(f"{key} should be one of {', '.join(choices)}")
        return str(value or choices[0])

    def mapping(self, *keys: str) -> dict[str, Any]:
        value = self.get(*keys)
        if value is None or value == []:  # As RabbitMQ exports an empty object.
            return {}
        if not isinstance(value, dict):
            raise invalid(f"{keys[0]} should be an object")
        return value

    def table(self, key: str) -> Table:
        try:
            return table_from_python(self.mapping(key))
        except ValueError as error:
            raise invalid(f"{key} is invalid: {error}") from None

    def uris(self, key: str, default_vhost: str) -> tuple[Uri, ...]:
        value = self.get(key)
        if value is None:
            raise invalid(f'Key "{key}" not found')
        texts = value if isinstance(value, list) else [value]
        if not texts or not all(isinstance(text, str) for text in texts):
            raise invalid(f"{key} should be a URI, or a list of them")
        try:
            return tuple(parse_uri(text, default_vhost) for text in texts)
        except ValueError as error:
            raise invalid(f"{key} is not a valid URI: {error}") from None

    # The keys that both kinds of link have

    def ack_mode(self) -> str:
        return self.choice("ack-mode", *_ACK_MODES)

    def prefetch(self, *keys: str) -> int:
        """With no limit, a stuck link would take in all of its source."""
        return self.count(1000, *keys, most=_LARGEST_PREFETCH) or _LARGEST_PREFETCH

    def reconnect_delay(self) -> float:
        value = self.get("reconnect-delay")
        if value is None:
            return 5
        if type(value) not in (int, float) or not 0 <= value <= 10**9:
            raise invalid("reconnect-delay should be a number of seconds, 0 or more")
        return float(value)
