"""Lets a change depend on what its sender last saw. A check and its change must share a turn."""

import json
from collections.abc import Mapping

from leveret.broker.definitions.strict_json import parse_json
from leveret.broker.management.answers import bad_request, changed_meanwhile, to_json
from leveret.broker.management.calls import Call
from leveret.broker.operations.audit import counted

# These may hold passwords, so their differences are not quoted.
_SECRETS = {"password_hash": "the password is another", "value": "its settings are others"}


def _shown(value: object) -> str:
    return "not set" if value is None else to_json(value).decode()


def check_expected(call: Call, subject: str, current: Mapping[str, object] | None) -> None:
    """`X-Expected` has some fields as a GET gave them, or is `null` for an object that is absent.

    It is a header because a query ends up in the logs of proxies.
    """
    header = call.request.headers.get("x-expected")
    if header is None:
        return
    try:
        expected = parse_json(header.encode("latin-1"))
    except ValueError as error:
        raise bad_request(f"X-Expected is not JSON: {error}") from None
    if expected is None:
        if current is not None:
            raise changed_meanwhile(f"{subject} already exists")
        return
    if not isinstance(expected, dict):
        raise bad_request("X-Expected must be a JSON object, or null")
    if current is None:
        raise changed_meanwhile(f"{subject} no longer exists")
    now = json.loads(to_json({name: current.get(name) for name in expected}))
    differences = [
        _SECRETS[name]
        if name in _SECRETS and isinstance(was, str | dict | list)
        else f"{name} is now {_shown(now.get(name))}, and was {_shown(was)}"
        for name, was in expected.items()
        if now.get(name) != was
    ]
    if differences:
        raise changed_meanwhile(f"{subject} has changed meanwhile: {'; '.join(differences)}")


def check_at_most(call: Call, subject: str, messages: int) -> None:
    """`?if-at-most=N` refuses to destroy more than N messages."""
    most = call.query("if-at-most", int, messages)
    if messages > most:
        raise changed_meanwhile(f"{subject} now has {counted(messages)}, more than {most}")
