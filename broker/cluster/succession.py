"""Which node leads next. These rules only spare takeovers: safety rests on the fence."""

from typing import NamedTuple

from leveret.broker.cluster.database import LEASE_SECONDS, NodeStatus, Term, View

# How long the leader, or its heir, is given before others try: after the database was away, and
# after a handover.
GRACE_SECONDS = 1.5
# A leader that has hung up on us, and has missed this much of its renewals, is dead.
_MISSED_SECONDS = 0.5
_MOST_LAG_SECONDS = 2


class HangUp(NamedTuple):
    term: Term
    is_gone: bool  # The leader's machine says that nothing listens there any more.


def able_standby(view: View, own_name: str) -> NodeStatus | None:
    """The other node that could take over best."""
    able = [
        node
        for node in view.nodes
        if node.name != own_name
        and node.is_running
        and node.report.get("is_fit")
        and node.report["behind_seconds"] < _MOST_LAG_SECONDS
    ]
    return min(able, key=lambda node: node.report["behind_bytes"], default=None)


def leader_is_dead(view: View, hang_up: HangUp | None) -> bool:
    """If so, its lease need not be waited out."""
    if hang_up is None or hang_up.term != view.leader.term:
        return False
    return hang_up.is_gone or view.silent_seconds > _MISSED_SECONDS


def may_take_over(
    view: View, name: str, is_fit: bool, is_early: bool, in_touch_seconds: float
) -> bool:
    """`in_touch_seconds` is how long the database has been answering this node."""
    if not view.leader.name and view.heir == name:
        return True
    if not is_fit and able_standby(view, name):
        return min(view.silent_seconds, in_touch_seconds) > LEASE_SECONDS + GRACE_SECONDS
    if not view.leader.name:
        return not view.heir or view.silent_seconds > GRACE_SECONDS
    return is_early or (view.silent_seconds > LEASE_SECONDS and in_touch_seconds >= GRACE_SECONDS)
