"""Healthchecks and status."""

import socket
from typing import Any

from leveret import __version__
from leveret.broker.cli.ctl.api import HttpError
from leveret.broker.cli.ctl.call import Call, Topic, whole_number
from leveret.broker.cli.ctl.control import NOT_READY, READY_PATH
from leveret.broker.cli.ctl.failure import UNAVAILABLE, USAGE, Failure
from leveret.broker.config.plugins import LISTENER_ALIASES

topic = Topic("Health and status")
command = topic.command

_UNITS = {"bytes": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_TIME_UNITS = ("days", "weeks", "months", "years")
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def passes(call: Call, check: str = READY_PATH) -> bool:
    try:
        if call.api.folder is None:  # A probe takes no login, so it would not show a wrong one.
            call.api.get("whoami")
        call.api.request("GET", check)
    except HttpError as refusal:
        if refusal.http_status != 503:
            raise
        return False
    return True


def _running(call: Call, status: int = UNAVAILABLE) -> dict[str, Any]:
    """The overview of a broker that is in service, though it may have no room for more clients."""
    if not passes(call, "health/checks/is-in-service"):
        raise Failure(status, NOT_READY, plain=True)
    overview: dict[str, Any] = call.api.get("overview")
    if "listeners" not in overview:
        raise Failure(UNAVAILABLE, "This command takes a user with the monitoring tag")
    return overview


def _ports(overview: dict[str, Any]) -> list[int]:
    return sorted({listener["port"] for listener in overview["listeners"]})


def _joined(ports: list[int]) -> str:
    return ", ".join(map(str, ports))


def _listener_lines(overview: dict[str, Any], start: str = "Interface") -> list[str]:
    lines = []
    for listener in overview["listeners"]:
        address = listener["ip_address"]
        interface = f"[{address}]" if ":" in address else address
        lines.append(
            f"{start}: {interface}, port: {listener['port']}, protocol: {listener['protocol']}"
        )
    return lines


def _alarms(node: dict[str, Any]) -> list[str]:
    kinds = {
        "mem_alarm": "Memory",
        "disk_free_alarm": "Free disk space",
        "database_alarm": "Database",
        "stall_alarm": "Stalled disk",
    }
    return [f"{kind} alarm on node {node['name']}" for key, kind in kinds.items() if node.get(key)]


def _node(call: Call, overview: dict[str, Any]) -> dict[str, Any]:
    node: dict[str, Any] = call.api.get("nodes", overview["node"])
    return node


@command("ping", "Succeed if clients can connect")
def ping(call: Call) -> None:
    call.banner(f"Will ping {call.api.name} ...")
    if not passes(call):
        raise Failure(UNAVAILABLE, NOT_READY)
    call.say("Ping succeeded")


@command("check_running", "Succeed if the broker is in service")
def check_running(call: Call) -> None:
    call.banner(f"Checking if {call.api.name} is running ...")
    call.say(f"Leveret on node {_running(call)['node']} is fully booted and running")


@command("is_running", "Say whether clients can connect")
def is_running(call: Call) -> None:
    call.banner(f"Asking {call.api.name} for its status ...")
    ready = passes(call)
    call.say("Leveret is fully booted and running" if ready else NOT_READY, result=ready)


@command("node_health_check", "The same as check_running")
def node_health_check(call: Call) -> None:
    call.banner(f"Checking health of {call.api.name} ...")
    _running(call)
    call.say("Health check passed")


@command("check_virtual_hosts", "Succeed if all virtual hosts are running")
def check_virtual_hosts(call: Call) -> None:
    call.banner(f"Checking if all vhosts are running on {call.api.name} ...")
    node = _running(call)["node"]
    call.api.get("health", "checks", "virtual-hosts")
    call.say(f"Node {node} reported all vhosts as running")


def _check_alarms(call: Call, all_clear: str) -> None:
    call.banner(f"Asking {call.api.name} to report any local resource alarms ...")
    node = _node(call, _running(call))
    if raised := _alarms(node):
        raise Failure(UNAVAILABLE, f"Node {node['name']} reported alarms:", *raised)
    call.say(f"Node {node['name']} reported {all_clear}")


@command("check_local_alarms", "Fail if there is a memory or disk alarm")
def check_local_alarms(call: Call) -> None:
    _check_alarms(call, "no local alarms")


@command("check_alarms", "Fail if there is a memory or disk alarm")
def check_alarms(call: Call) -> None:
    _check_alarms(call, "no alarms, local or clusterwide")


@command("alarms", "List memory and disk alarms")
def alarms(call: Call) -> None:
    call.banner(f"Asking {call.api.name} to report any known resource alarms ...")
    node = _node(call, _running(call))
    raised = _alarms(node)
    lines = raised or [f"Node {node['name']} reported no alarms, local or clusterwide"]
    call.say(*lines, result="ok", node=node["name"], alarms=raised)


@command("check_port_connectivity [--address HOST]", "Open a TCP connection to every listener")
def check_port_connectivity(call: Call) -> None:
    call.banner(f"Testing TCP connections to all active listeners of {call.api.name} ...")
    overview = _running(call)
    for listener in overview["listeners"]:
        bound = _LOOPBACK_FOR.get(listener["ip_address"], listener["ip_address"])
        host = call.options.get("address", bound if call.api.folder else call.api.host)
        try:
            socket.create_connection((host, listener["port"]), call.api.timeout).close()
        except (OSError, UnicodeError) as error:
            raise Failure(
                UNAVAILABLE, f"Connection to port {listener['port']} of {host} failed: {error}"
            ) from None
    ports = _joined(_ports(overview))
    call.say(f"Successfully connected to ports {ports} on node {overview['node']}.")


@command("check_port_listener PORT", "Fail unless the broker listens on a port")
def check_port_listener(call: Call, given: str) -> None:
    port = whole_number(given, "the port", least=1)
    call.banner(f"Asking {call.api.name} if there's an active listener on port {port} ...")
    overview = _running(call)
    if port not in _ports(overview):
        raise Failure(
            UNAVAILABLE,
            f"No listener for port {port} is active on node {overview['node']}. "
            f"Found listeners that use the following ports: {_joined(_ports(overview))}",
        )
    call.say(f"A listener for port {port} is running on node {overview['node']}.")


@command("check_protocol_listener PROTOCOL", "Fail unless the broker listens for a protocol")
def check_protocol_listener(call: Call, given: str) -> None:
    protocol = LISTENER_ALIASES.get(given.lower(), given.lower())
    call.banner(f"Asking {call.api.name} if there's an active listener for protocol {given} ...")
    overview = _running(call)
    active = sorted({listener["protocol"] for listener in overview["listeners"]})
    if protocol not in active:
        raise Failure(
            UNAVAILABLE,
            f"No listener for protocol {given} is active on node {overview['node']}. "
            f"Found listeners for the following protocols: {', '.join(active)}",
        )
    call.say(f"A listener for protocol {given} is running on node {overview['node']}.")


@command(
    "check_certificate_expiration [--within N] [--unit UNIT]",
    "Fail if a listener's certificate expires within N days, weeks, months or years",
)
def check_certificate_expiration(call: Call) -> None:
    within, unit = call.number("within", 1), call.options.get("unit", "weeks").lower()
    if unit not in _TIME_UNITS:
        raise Failure(USAGE, f"--unit must be one of {', '.join(_TIME_UNITS)}")
    call.banner(f"Checking the certificates of {call.api.name} ...")
    try:
        call.api.get("health", "checks", "certificate-expiration", str(within), unit)
    except HttpError as refusal:
        lines = [
            f"{listener[file]} of port {listener['port']} expires on {end} UTC"
            for listener in refusal.answer.get("expired", [])
            for file in ("certfile", "cacertfile")
            for end in listener.get(f"{file}_expires_on", [])
        ]
        raise Failure(UNAVAILABLE, refusal.reason, *dict.fromkeys(lines)) from None
    call.say(f"No certificates are expiring within {within} {unit}.")


@command("listeners", "List the addresses that the broker listens on")
def listeners(call: Call) -> None:
    call.banner(f"Asking {call.api.name} to report its protocol listeners ...")
    overview = _running(call)
    call.say(*_listener_lines(overview), result="ok", listeners=overview["listeners"])


def _sections(sections: dict[str, list[str]]) -> list[str]:
    lines = []
    for title, content in sections.items():
        lines += ["", title, "", *(content or ["(none)"])]
    return lines[1:]


@command("status [--unit UNIT]", "Show versions, alarms, memory, disk, totals and listeners")
def status(call: Call) -> None:
    unit = call.options.get("unit", "gb").lower()
    if unit not in _UNITS:
        raise Failure(USAGE, f"--unit must be one of {', '.join(_UNITS)}")
    overview = _running(call, USAGE)
    node, totals = _node(call, overview), overview["object_totals"]
    call.banner(f"Status of node {node['name']} ...")

    def size(key: str) -> str:
        known = isinstance(node.get(key), int)
        return f"{round(node[key] / _UNITS[unit], 4):.15g} {unit}" if known else "(none)"

    sections = {
        "Runtime": [
            f"OS PID: {node['os_pid']}",
            f"Uptime (seconds): {node['uptime'] // 1000}",
            f"Leveret version: {overview.get('leveret_version', '(none)')}",
            f"RabbitMQ version: {overview['rabbitmq_version']}",
            f"Node name: {node['name']}",
        ],
        "Alarms": _alarms(node),
        "Memory": [
            f"Total memory used: {size('mem_used')}",
            f"Memory high watermark setting: {size('mem_limit')}",
        ],
        "File Descriptors": [f"Total: {node['fd_used']}, limit: {node['fd_total']}"],
        "Free Disk Space": [
            f"Low free disk space watermark: {size('disk_free_limit')}",
            f"Free disk space: {size('disk_free')}",
        ],
        "Totals": [
            f"Connection count: {totals['connections']}",
            f"Queue count: {totals['queues']}",
        ],
        "Listeners": _listener_lines(overview),
    }
    call.say(
        *_sections(sections),
        pid=int(node["os_pid"]),
        uptime=node["uptime"] // 1000,
        leveret_version=overview.get("leveret_version"),
        rabbitmq_version=overview["rabbitmq_version"],
        alarms=_alarms(node),
        memory={"total": {"rss": node["mem_used"]}},
        vm_memory_high_watermark_limit=node["mem_limit"],
        disk_free=node["disk_free"],
        disk_free_limit=node["disk_free_limit"],
        file_descriptors={"total_used": node["fd_used"], "total_limit": node["fd_total"]},
        totals={"connection_count": totals["connections"], "queue_count": totals["queues"]},
        listeners=overview["listeners"],
    )


def _standing(node: dict[str, Any]) -> str:
    if not node["running"]:
        return f"{node['name']}: down"
    if node.get("role", "leader") == "leader":
        return f"{node['name']}: leader"
    lag = f"{node['lag_seconds']:.1f} s and {node['lag_bytes']:,} bytes"
    problem = f"; {node['problem']}" if node.get("problem") else ""
    return f"{node['name']}: standby, behind by {lag}{problem}"


@command("cluster_status", "Show each node, its role and its lag")
def cluster_status(call: Call) -> None:
    overview = _running(call, USAGE)
    nodes = call.api.get("nodes")
    name, raised = overview["node"], _alarms(_node(call, overview))
    names = [node["name"] for node in nodes]
    running = [node["name"] for node in nodes if node["running"]]
    call.banner(f"Cluster status of node {name} ...")
    sections = {
        "Basics": [f"Cluster name: {overview['cluster_name']}"],
        "Disk Nodes": names,
        "Running Nodes": running,
        "Roles": [_standing(node) for node in nodes],
        "Alarms": raised,
        "Network Partitions": [],
        "Listeners": _listener_lines(overview, f"Node: {name}, interface"),
    }
    fields = ("role", "running", "lag_seconds", "lag_bytes")
    call.say(
        *_sections(sections),
        cluster_name=overview["cluster_name"],
        disk_nodes=names,
        running_nodes=running,
        nodes={node["name"]: {field: node.get(field) for field in fields} for node in nodes},
        alarms=raised,
        partitions={},
        listeners={name: overview["listeners"]},
    )


@command("list_feature_flags", "List the feature flags that clients may rely on")
def list_feature_flags(call: Call) -> None:
    call.banner("Listing feature flags ...")
    call.table(("name", "state"), call.api.get("feature-flags"))


@command("enable_feature_flag FLAG", "Succeed for 'all' and for a listed flag, which is always on")
def enable_feature_flag(call: Call, name: str) -> None:
    call.banner(f'Enabling feature flag "{name}" ...')
    if name not in ("all", *(flag["name"] for flag in call.api.get("feature-flags"))):
        raise Failure(UNAVAILABLE, f"Leveret does not implement the feature flag '{name}'")


@command("version", "Print this command's own version; needs no broker")
def version(call: Call) -> None:
    call.say(__version__, result="ok", value=__version__)


@command("server_version", "Print the level of RabbitMQ that clients may assume")
def server_version(call: Call) -> None:
    call.banner(f"Asking {call.api.name} for its RabbitMQ version...")
    level = call.api.get("overview")["rabbitmq_version"]
    call.say(level, result="ok", value=level)
