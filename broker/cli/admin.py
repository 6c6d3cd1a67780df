"""`leveret admin`: what test set-ups run of version 1 of rabbitmqadmin, inside a container."""

import os
from typing import Any, NamedTuple
from urllib.parse import quote

import click

from leveret.broker.access.passwords import ALGORITHM_PREFIX, ALGORITHMS
from leveret.broker.cli.ctl.api import Api, path
from leveret.broker.cli.ctl.call import json_value
from leveret.broker.cli.ctl.failure import Failure
from leveret.broker.cli.ctl.nodes import check_node
from leveret.broker.cli.terminal import printable
from leveret.broker.config.data_folder import served_data_folder


class _Kind(NamedTuple):
    """Names between spaces. In `place`, those in braces are arguments; the rest go in the body."""

    place: str
    required: str = ""
    optional: str = ""


_KINDS = {
    "exchange": _Kind("exchanges {vhost} {name}", "type", "durable auto_delete internal arguments"),
    "queue": _Kind("queues {vhost} {name}", "", "durable auto_delete arguments queue_type node"),
    "binding": _Kind(
        "bindings {vhost} e {source} {destination_type} {destination}", "", "routing_key arguments"
    ),
    "vhost": _Kind("vhosts {name}", "", "tracing"),
    "user": _Kind("users {name}", "tags", "password password_hash hashing_algorithm"),
    "permission": _Kind("permissions {vhost} {user}", "configure write read"),
    "policy": _Kind("policies {vhost} {name}", "pattern definition", "priority apply_to"),
    "operator_policy": _Kind(
        "operator-policies {vhost} {name}", "pattern definition", "priority apply_to"
    ),
    "vhost_limit": _Kind("vhost-limits {vhost} {name}", "value"),
}
_JSON = ("arguments", "definition", "priority", "value")
_SWITCHES = ("durable", "auto_delete", "internal", "tracing")
_DONE = {"declare": "declared", "delete": "deleted", "purge": "purged"}


@click.command(hidden=True)
@click.argument("verb")
@click.argument("kind", default="")
@click.argument("pairs", metavar="[KEY=VALUE]...", nargs=-1)
@click.option("-V", "--vhost", default="/")
@click.option("-H", "--host")
@click.option("-P", "--port", type=click.IntRange(1, 65535))
@click.option("--path-prefix", default="")
@click.option("-u", "--username")
@click.option("-p", "--password")
@click.option("-q", "--quiet", is_flag=True)
@click.option("--data-dir", default=served_data_folder)
def admin(
    verb: str,
    kind: str,
    pairs: tuple[str, ...],
    vhost: str,
    host: str | None,
    port: int | None,
    path_prefix: str,
    username: str | None,
    password: str | None,
    quiet: bool,
    data_dir: str,
) -> None:
    """Declare, delete or purge, in the syntax of rabbitmqadmin 1.

    It uses the control socket, or HTTP if a host, port, user or password is given.
    """
    if verb not in _DONE or kind not in _KINDS or (verb == "purge" and kind != "queue"):
        raise click.ClickException(
            printable(f"Leveret does not implement rabbitmqadmin's '{verb} {kind}'; ")
            + "see 'leveret ctl help'"
        )
    url = None
    if host or port or username or password:
        login = ":".join(quote(os.fsencode(part or "guest"), "") for part in (username, password))
        url = f"http://{login}@{host or 'localhost'}:{port or 15672}/{path_prefix.strip('/')}"
    given = {"vhost": vhost} | _read_pairs(pairs)
    try:
        api = Api(url, data_dir, 120)
        if verb == "declare":
            _declare(api, url, kind, given)
        else:
            _remove(api, verb, kind, given)
    except Failure as failure:
        raise click.ClickException(printable(" ".join(failure.lines))) from None
    if not quiet:
        click.echo(f"{kind} {_DONE[verb]}")


def _read_pairs(pairs: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in pair for pair in pairs):
        raise click.ClickException("arguments must be in the form KEY=VALUE")
    # Testcontainers spells some keys with dashes.
    return {key.replace("-", "_"): value for key, _, value in (p.partition("=") for p in pairs)}


def _take(given: dict[str, str], key: str) -> str:
    if key not in given:
        raise click.ClickException(f'the argument "{key}" is required')
    return given.pop(key)


def _place(kind: str, given: dict[str, str]) -> list[str]:
    """Takes the arguments that it uses out of `given`."""
    if kind == "binding":
        letter = {"queue": "q", "exchange": "e"}.get(given.get("destination_type", "queue"))
        if letter is None:
            raise click.ClickException("destination_type must be queue or exchange")
        given["destination_type"] = letter
    words = _KINDS[kind].place.split()
    place = [_take(given, word[1:-1]) if word.startswith("{") else word for word in words]
    given.pop("vhost", None)
    return place


def _refuse_others(given: dict[str, str]) -> None:
    if given:
        raise click.ClickException(printable(f"unknown arguments: {', '.join(given)}"))


def _value(key: str, text: str) -> object:
    if key in _SWITCHES:
        if text.lower() not in ("true", "false"):
            raise click.ClickException(f"{key} must be true or false")
        return text.lower() == "true"
    return json_value(text, key) if key in _JSON else text


def _declare(api: Api, url: str | None, kind: str, given: dict[str, str]) -> None:
    place = _place(kind, given)
    keys = _KINDS[kind].required.split() + [k for k in _KINDS[kind].optional.split() if k in given]
    body: dict[str, Any] = {key: _value(key, _take(given, key)) for key in keys}
    _refuse_others(given)
    if "node" in body:
        check_node(body.pop("node"), url)
    if kind in ("exchange", "queue"):
        body.setdefault("durable", True)
    if "apply_to" in body:
        body["apply-to"] = body.pop("apply_to")
    if "queue_type" in body and isinstance(body.setdefault("arguments", {}), dict):
        body["arguments"]["x-queue-type"] = body.pop("queue_type")
    if body.get("hashing_algorithm") in ALGORITHMS:
        body["hashing_algorithm"] = ALGORITHM_PREFIX + body["hashing_algorithm"]
    new_local_vhost = kind == "vhost" and api.folder is not None and api.find(*place) is None
    api.request("POST" if kind == "binding" else "PUT", path(*place), body)
    # rabbitmqadmin logs in as guest, and whoever adds a vhost over HTTP gets every right in it.
    owner = os.environ.get("RABBITMQ_DEFAULT_USER", "guest")
    if new_local_vhost and api.find("users", owner):
        rights = dict.fromkeys(("configure", "write", "read"), ".*")
        api.put("permissions", place[1], owner, body=rights)


def _remove(api: Api, verb: str, kind: str, given: dict[str, str]) -> None:
    place = _place(kind, given)
    if kind == "binding":
        place.append(given.pop("properties_key", "~"))
    _refuse_others(given)
    api.delete(*place, *(["contents"] if verb == "purge" else []))
