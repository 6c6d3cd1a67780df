"""Waiting for the broker to start, and stopping it."""

import time
from collections.abc import Callable

from leveret.broker.cli.ctl import control
from leveret.broker.cli.ctl.api import HttpError
from leveret.broker.cli.ctl.call import Call, Topic
from leveret.broker.cli.ctl.failure import TIMED_OUT, UNAVAILABLE, USAGE, Failure
from leveret.broker.cli.ctl.health import passes

topic = Topic("Starting and stopping")
command = topic.command

_POLL_SECONDS = 0.05


def _wait_until(call: Call, condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + call.api.timeout
    while not condition():
        if time.monotonic() > deadline:
            raise Failure(TIMED_OUT, f"Waited {call.api.timeout:g} s for {call.api.name} to {what}")
        time.sleep(_POLL_SECONDS)


def _has_started(call: Call) -> bool:
    try:
        return passes(call)
    except HttpError:
        raise
    except Failure:
        return False


@command("await_startup", "Wait until clients can connect", timeout=300)
def await_startup(call: Call) -> None:
    _wait_until(call, lambda: _has_started(call), "start")


@command("wait [PIDFILE] [--pid PID]", "The same; the process that is named is ignored", timeout=10)
def wait(call: Call, _pid_file: str = "") -> None:
    call.banner(f"Waiting for {call.api.name} to start")
    await_startup(call)


def _local_folder(call: Call) -> str:
    if call.api.folder is None:
        raise Failure(USAGE, "only the control socket may do this: use --data-dir, not --url")
    return call.api.folder


def _listens(folder: str) -> bool:
    try:
        control.connect(folder, 1).close()
    except Failure:
        return False
    return True


@command("stop [PIDFILE] [--idempotent]", "Stop the broker, and wait until its data is on disk")
def stop(call: Call, _pid_file: str = "") -> None:
    folder = _local_folder(call)
    call.banner(f"Stopping and halting {call.api.name} ...")
    if "idempotent" in call.options and not _listens(folder):
        return
    call.api.post("stop", body={})
    _wait_until(call, lambda: not _listens(folder), "stop")


@command("shutdown [--wait] [--no-wait]", "The same as stop")
def shutdown(call: Call) -> None:
    stop(call)


@command("stop_app", "Close all AMQP connections, and turn new ones away until start_app")
def stop_app(call: Call) -> None:
    _local_folder(call)
    call.banner(f"Stopping AMQP service of {call.api.name} ...")
    call.api.put("suspension", body={})


@command("start_app", "After stop_app: drop what is transient, and let clients in", timeout=300)
def start_app(call: Call) -> None:
    _local_folder(call)
    call.banner(f"Starting AMQP service of {call.api.name} ...")
    call.api.delete("suspension")


@command("hand_over [NODE]", "Let a standby lead the cluster, and wait until it does")
def hand_over(call: Call, node: str = "") -> None:
    plan = call.api.post("cluster", "hand-over", body={"node": node} if node else {})
    if (name := _await_new_leader(call, plan)) != plan["to"]:
        raise Failure(UNAVAILABLE, f"Node {name} leads, since {plan['to']} was too slow")
    call.say(f"Node {name} leads", result="ok", leader=name)


def _await_new_leader(call: Call, plan: dict[str, str]) -> str:
    call.banner(f"Node {plan['from']} hands over to node {plan['to']} ...")

    def leader() -> str:
        try:
            return str(call.api.get("overview", columns="node")["node"])
        except Failure:  # The old leader cuts its connections.
            return plan["from"]

    _wait_until(call, lambda: leader() != plan["from"], "hand over")
    return leader()


@command("drain", "Close this node's clients, and turn new ones away until revive")
def drain(call: Call) -> None:
    _local_folder(call)
    call.banner(f"Will put {call.api.name} into maintenance mode ...")
    if plan := call.api.put("maintenance", body={}):
        _await_new_leader(call, plan)


@command("revive", "After drain: let clients in again")
def revive(call: Call) -> None:
    _local_folder(call)
    call.banner(f"Will put {call.api.name} back into regular operating mode ...")
    call.api.delete("maintenance")


@command(
    "await_online_quorum_plus_one", "Wait until a standby could take over, if any", timeout=120
)
def await_standby(call: Call) -> None:
    check = "health/checks/node-is-quorum-critical"
    _wait_until(call, lambda: passes(call, check), "have a standby that is up to date")


@command("forget_cluster_node NODE", "Take a node that has stopped for good off the list")
def forget_cluster_node(call: Call, node: str) -> None:
    call.banner(f"Removing node {node} from the cluster ...")
    call.api.delete("nodes", node)
