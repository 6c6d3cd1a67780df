"""Policies, operator policies and global parameters."""

import math

from leveret.broker.cli.ctl.call import Call, Topic, json_object, json_value
from leveret.broker.cli.ctl.failure import UNAVAILABLE, Failure
from leveret.broker.cli.ctl.tables import compact

topic = Topic("Policies and parameters")
command = topic.command

_SETTING = "NAME PATTERN JSON [--vhost VHOST] [--priority N] [--apply-to KIND]"


def _set(call: Call, kind: str, label: str, name: str, pattern: str, definition: str) -> None:
    priority = call.number("priority", 0, least=-math.inf)
    call.banner(
        f'Setting {label} "{name}" for pattern "{pattern}" to "{definition}" '
        f'with priority "{priority}" for vhost "{call.vhost}" ...'
    )
    policy = {
        "pattern": pattern,
        "definition": json_object(definition, "the definition"),
        "priority": priority,
        "apply-to": call.options.get("apply-to", "all"),
    }
    call.api.put(kind, call.vhost, name, body=policy)


def _clear(call: Call, kind: str, label: str, name: str) -> None:
    call.banner(f'Clearing {label} "{name}" on vhost "{call.vhost}" ...')
    if all(policy["name"] != name for policy in call.api.get(kind, call.vhost)):
        raise Failure(UNAVAILABLE, f'The {label} "{name}" does not exist')
    call.api.delete(kind, call.vhost, name)


def _list(call: Call, kind: str, label: str) -> None:
    call.banner(f'Listing {label} for vhost "{call.vhost}" ...')
    policies = call.api.get(kind, call.vhost)
    call.table(
        ("vhost", "name", "pattern", "apply-to", "definition", "priority"),
        (policy | {"definition": compact(policy["definition"])} for policy in policies),
    )


@command(f"set_policy {_SETTING}", "Give arguments to the queues or exchanges that match")
def set_policy(call: Call, name: str, pattern: str, definition: str) -> None:
    _set(call, "policies", "policy", name, pattern, definition)


@command("clear_policy NAME [--vhost VHOST]", "Remove a policy")
def clear_policy(call: Call, name: str) -> None:
    _clear(call, "policies", "policy", name)


@command("list_policies [--vhost VHOST]", "List policies")
def list_policies(call: Call) -> None:
    _list(call, "policies", "policies")


@command(f"set_operator_policy {_SETTING}", "Set limits that no policy or argument can raise")
def set_operator_policy(call: Call, name: str, pattern: str, definition: str) -> None:
    _set(call, "operator-policies", "operator policy override", name, pattern, definition)


@command("clear_operator_policy NAME [--vhost VHOST]", "Remove an operator policy")
def clear_operator_policy(call: Call, name: str) -> None:
    _clear(call, "operator-policies", "operator policy", name)


@command("list_operator_policies [--vhost VHOST]", "List operator policies")
def list_operator_policies(call: Call) -> None:
    _list(call, "operator-policies", "operator policy overrides")


@command("set_global_parameter NAME JSON", "Set a global parameter")
def set_global_parameter(call: Call, name: str, value: str) -> None:
    call.banner(f'Setting global runtime parameter "{name}" to "{value}" ...')
    parameter = {"name": name, "value": json_value(value, "the value")}
    call.api.put("global-parameters", name, body=parameter)


@command("clear_global_parameter NAME", "Remove a global parameter")
def clear_global_parameter(call: Call, name: str) -> None:
    call.banner(f'Clearing global runtime parameter "{name}" ...')
    if call.api.find("global-parameters", name) is None:
        raise Failure(UNAVAILABLE, f'The global parameter "{name}" does not exist')
    call.api.delete("global-parameters", name)


@command("list_global_parameters", "List global parameters")
def list_global_parameters(call: Call) -> None:
    call.banner("Listing global runtime parameters ...")
    parameters = call.api.get("global-parameters")
    call.table(("name", "value"), (p | {"value": compact(p["value"])} for p in parameters))


@command("set_cluster_name NAME", "Set the name that the API and clients see")
def set_cluster_name(call: Call, name: str) -> None:
    call.banner(f"Setting cluster name to {name} ...")
    call.api.put("cluster-name", body={"name": name})
