"""Virtual hosts, their limits, and definitions."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from leveret.broker.cli.ctl.call import Call, Topic, chosen_columns, json_object
from leveret.broker.cli.ctl.failure import BAD_DATA, UNAVAILABLE, USAGE, Failure
from leveret.broker.cli.ctl.tables import compact
from leveret.broker.cli.ctl.users import checked_limits
from leveret.broker.definitions.document import summary

topic = Topic("Virtual hosts and definitions")
command = topic.command

_LIMITS = ("max-connections", "max-queues")
_METADATA = ("description", "tags", "default_queue_type")
_PROTECTED = "protected_from_deletion"
_METADATA_OPTIONS = "[--description TEXT] [--tags A,B] [--default-queue-type TYPE]"


def _metadata(call: Call) -> dict[str, str]:
    given = {key: call.options.get(key.replace("_", "-")) for key in _METADATA}
    return {key: value for key, value in given.items() if value is not None}


def _existing(call: Call, name: str) -> dict[str, object]:
    vhost = call.api.find("vhosts", name)
    if vhost is None:
        raise Failure(BAD_DATA, f"Virtual host '{name}' does not exist")
    keys = (*_METADATA, _PROTECTED)
    return {key: vhost[key] for key in keys if vhost.get(key, "undefined") != "undefined"}


@command(f"add_vhost VHOST {_METADATA_OPTIONS}", "Add a virtual host")
def add_vhost(call: Call, name: str) -> None:
    call.banner(f'Adding vhost "{name}" ...')
    call.api.put("vhosts", name, body=_metadata(call))


@command(
    f"update_vhost_metadata VHOST {_METADATA_OPTIONS} [--protected-from-deletion BOOLEAN]",
    "Change a virtual host",
)
def update_vhost_metadata(call: Call, name: str) -> None:
    call.banner(f'Updating metadata of vhost "{name}" ...')
    body = _existing(call, name) | _metadata(call)
    if (protected := call.options.get("protected-from-deletion")) is not None:
        if protected not in ("true", "false"):
            raise Failure(USAGE, "--protected-from-deletion must be true or false")
        body[_PROTECTED] = protected == "true"
    call.api.put("vhosts", name, body=body)


@command("enable_vhost_deletion_protection VHOST", "Refuse to delete a virtual host")
def enable_vhost_deletion_protection(call: Call, name: str) -> None:
    call.banner(f'Enabling deletion protection of vhost "{name}" ...')
    call.api.put("vhosts", name, body=_existing(call, name) | {_PROTECTED: True})


@command("disable_vhost_deletion_protection VHOST", "Let a virtual host be deleted again")
def disable_vhost_deletion_protection(call: Call, name: str) -> None:
    call.banner(f'Disabling deletion protection of vhost "{name}" ...')
    call.api.put("vhosts", name, body=_existing(call, name) | {_PROTECTED: False})


@command("set_vhost_tags VHOST [TAG...]", "Replace a virtual host's tags")
def set_vhost_tags(call: Call, name: str, *tags: str) -> None:
    call.banner(f'Setting tags for virtual host "{name}" to [{", ".join(tags)}] ...')
    call.api.put("vhosts", name, body=_existing(call, name) | {"tags": ",".join(tags)})


def _switch_tracing(call: Call, on: bool) -> None:
    call.banner(f'{"Starting" if on else "Stopping"} tracing for vhost "{call.vhost}" ...')
    call.api.put("vhosts", call.vhost, body=_existing(call, call.vhost) | {"tracing": on})
    call.say(f"Trace {'enabled' if on else 'disabled'} for vhost {call.vhost}")


@command("trace_on [--vhost VHOST]", "Copy each publish and delivery to amq.rabbitmq.trace")
def trace_on(call: Call) -> None:
    _switch_tracing(call, True)


@command("trace_off [--vhost VHOST]", "Stop copying to amq.rabbitmq.trace")
def trace_off(call: Call) -> None:
    _switch_tracing(call, False)


@command("delete_vhost VHOST", "Delete a virtual host and all that is in it")
def delete_vhost(call: Call, name: str) -> None:
    call.banner(f'Deleting vhost "{name}" ...')
    if _existing(call, name).get(_PROTECTED):
        raise Failure(BAD_DATA, "Cannot delete this virtual host: it is protected from deletion")
    call.api.delete("vhosts", name)


@command("list_vhosts [COLUMN...]", "List virtual hosts")
def list_vhosts(call: Call, *asked: str) -> None:
    columns = chosen_columns(
        asked, "name", " ".join([*_METADATA, _PROTECTED, "tracing", "dropped", "dead_lettered"])
    )
    call.banner("Listing vhosts ...")
    call.table(columns, (dict.fromkeys(columns, "") | vhost for vhost in call.api.get("vhosts")))


def _limits(call: Call) -> dict[str, int]:
    entries = call.api.get("vhost-limits", call.vhost)
    return entries[0]["value"] if entries else {}


def _replace_limits(call: Call, limits: dict[str, int]) -> None:
    dropped = _limits(call).keys() - limits.keys()
    for name, value in limits.items():
        call.api.put("vhost-limits", call.vhost, name, body={"value": value})
    for name in dropped:
        call.api.delete("vhost-limits", call.vhost, name)


@command("set_vhost_limits JSON [--vhost VHOST]", "Replace max-connections and max-queues")
def set_vhost_limits(call: Call, definition: str) -> None:
    call.banner(f'Setting vhost limits to "{definition}" for vhost "{call.vhost}" ...')
    _replace_limits(call, checked_limits(definition, _LIMITS))


@command("clear_vhost_limits [--vhost VHOST]", "Remove a virtual host's limits")
def clear_vhost_limits(call: Call) -> None:
    call.banner(f'Clearing vhost "{call.vhost}" limits ...')
    _replace_limits(call, {})


@command("list_vhost_limits [--vhost VHOST] [--global]", "List one virtual host's limits, or all")
def list_vhost_limits(call: Call) -> None:
    if "global" in call.options:
        call.banner("Listing limits for all vhosts ...")
        entries = call.api.get("vhost-limits")
        rows = ({"vhost": entry["vhost"], "limits": compact(entry["value"])} for entry in entries)
        call.table(("vhost", "limits"), rows)
    else:
        call.banner(f'Listing limits for vhost "{call.vhost}" ...')
        call.document(_limits(call))


def definitions_in(file: str) -> dict[str, Any]:
    """`-` is standard input."""
    try:
        data = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    except OSError as error:
        raise Failure(UNAVAILABLE, f"Cannot read {file}: {error.strerror}") from None
    if not data.strip():
        raise Failure(UNAVAILABLE, f"{'Standard input' if file == '-' else file} is empty")
    return json_object(data, "the definitions")


def definitions_path(call: Call) -> list[str]:
    if call.options.get("format", "json").lower() != "json":
        raise Failure(USAGE, "Leveret reads and writes definitions in JSON only")
    return ["definitions", call.vhost] if "vhost" in call.options else ["definitions"]


@command(
    "export_definitions FILE [--vhost VHOST] [--format json]",
    "Write the definitions to a file, or with - to standard output",
)
def export_definitions(call: Call, file: str) -> None:
    where = definitions_path(call)
    if file == "-":
        call.document(call.api.get(*where))
        return
    call.banner(f'Exporting definitions in JSON to a file at "{file}" ...')
    text = json.dumps(call.api.get(*where), indent=2)
    try:
        # The file holds password hashes.
        with open(file, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as output:
            print(text, file=output)
    except OSError as error:
        raise Failure(BAD_DATA, f"Cannot write {file}: {error.strerror}") from None


@command(
    "import_definitions [FILE] [--vhost VHOST] [--format json]",
    "Merge in the definitions from a file or standard input",
    timeout=3600,
)
def import_definitions(call: Call, file: str = "-") -> None:
    where = definitions_path(call)
    source = "standard input" if file == "-" else f'a file at "{file}"'
    call.banner(f"Importing definitions in JSON from {source} ...")
    answer = call.api.post(*where, body=definitions_in(file))
    if answer:  # RabbitMQ gives none.
        call.banner(f"Imported {summary(answer.get('imported', {}))}")
        call.say(*answer["notes"], result="ok", **answer)
