"""Parameters, shovels and federation links."""

from typing import Any

from leveret.broker.cli.ctl.call import Call, Topic, json_value
from leveret.broker.cli.ctl.failure import UNAVAILABLE, Failure
from leveret.broker.cli.ctl.tables import compact

topic = Topic("Shovels and federation")
command = topic.command

_SHOVEL_COLUMNS = (
    "name vhost type state source source_protocol source_queue source_exchange source_exchange_key "
    "destination destination_protocol destination_queue destination_exchange "
    "destination_exchange_key forwarded pending remaining last_changed termination_reason"
)
_FEDERATION_COLUMNS = (
    "id vhost type exchange queue upstream upstream_exchange upstream_queue uri status forwarded "
    "pending last_changed error"
)
_API_NAMES = {
    "source": "src_uri",
    "destination": "dest_uri",
    "last_changed": "timestamp",
    "termination_reason": "reason",
}


def _table(call: Call, columns: str, rows: list[dict[str, Any]]) -> None:
    def api_name(column: str) -> str:
        short = column.replace("source_", "src_").replace("destination_", "dest_")
        return _API_NAMES.get(column, short)

    names = {column: api_name(column) for column in columns.split()}
    call.table(list(names), ({c: row.get(name, "") for c, name in names.items()} for row in rows))


@command("set_parameter COMPONENT NAME JSON [--vhost VHOST]", "Define a shovel or an upstream")
def set_parameter(call: Call, component: str, name: str, value: str) -> None:
    # The value has passwords in it, and scripts' output ends up in logs.
    call.banner(
        f'Setting runtime parameter "{name}" for component "{component}" '
        f'in vhost "{call.vhost}" ...'
    )
    body = {"value": json_value(value, "the value")}
    call.api.put("parameters", component, call.vhost, name, body=body)


@command("clear_parameter COMPONENT NAME [--vhost VHOST]", "Remove a shovel or an upstream")
def clear_parameter(call: Call, component: str, name: str) -> None:
    call.banner(
        f'Clearing runtime parameter "{name}" for component "{component}" '
        f'on vhost "{call.vhost}" ...'
    )
    if call.api.find("parameters", component, call.vhost, name) is None:
        raise Failure(UNAVAILABLE, "Parameter does not exist")
    call.api.delete("parameters", component, call.vhost, name)


@command("list_parameters [--vhost VHOST]", "List parameters, with their passwords")
def list_parameters(call: Call) -> None:
    call.banner(f'Listing runtime parameters for vhost "{call.vhost}" ...')
    call.api.get("policies", call.vhost)  # This request fails if there is no such vhost.
    listed = [each for each in call.api.get("parameters") if each["vhost"] == call.vhost]
    call.table(("component", "name", "value"), (p | {"value": compact(p["value"])} for p in listed))


@command("shovel_status", "Show how each shovel stands, and why one is stuck")
def shovel_status(call: Call) -> None:
    call.banner("Shovel status ...")
    _table(call, _SHOVEL_COLUMNS, call.api.get("shovels"))


def _require_shovel(call: Call, name: str) -> None:
    if all(shovel["name"] != name for shovel in call.api.get("shovels", call.vhost)):
        raise Failure(UNAVAILABLE, f"Shovel '{name}' was not found in virtual host '{call.vhost}'")


@command("restart_shovel NAME [--vhost VHOST]", "Make a shovel connect anew")
def restart_shovel(call: Call, name: str) -> None:
    call.banner(f"Restarting dynamic Shovel {name} in virtual host {call.vhost}")
    _require_shovel(call, name)
    call.api.delete("shovels", "vhost", call.vhost, name, "restart")


@command("delete_shovel NAME [--vhost VHOST] [--force]", "Stop a shovel and remove its parameter")
def delete_shovel(call: Call, name: str) -> None:
    call.banner(f"Deleting shovel {name} in vhost {call.vhost}")
    if call.api.find("parameters", "shovel", call.vhost, name) is None:
        raise Failure(UNAVAILABLE, f"Shovel '{name}' was not found in virtual host '{call.vhost}'")
    call.api.delete("shovels", "vhost", call.vhost, name)


@command("federation_status [--only-down]", "Show how each federation link stands")
def federation_status(call: Call) -> None:
    down = ("state", "down") if "only-down" in call.options else ()
    call.banner(f"Listing federation links{' which are down' if down else ''} ...")
    _table(call, _FEDERATION_COLUMNS, call.api.get("federation-links", *down))


@command("restart_federation_link ID", "Make a federation link connect anew")
def restart_federation_link(call: Call, link_id: str) -> None:
    call.banner(f"Restarting federation link {link_id} ...")
    for link in call.api.get("federation-links"):
        if link["id"] == link_id:
            where = link["vhost"], link_id, link["node"]
            call.api.delete("federation-links", "vhost", *where, "restart")
            return
    raise Failure(UNAVAILABLE, "Link with the given ID was not found")
