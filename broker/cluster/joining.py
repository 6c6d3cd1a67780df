"""Whether a data folder and a database belong together. Two histories are never mixed."""

import secrets

from leveret.broker.cluster.database import ClusterError, Database, Term, View
from leveret.broker.cluster.follower import Follower
from leveret.broker.cluster.membership import Membership, read_membership, write_membership
from leveret.storage.copies import log_names
from leveret.storage.disk import MEMBERSHIP, Disk

_NO_TERM = Term(0, 0)
_WAYS_OUT = (
    "To keep the database's data, empty the folder. To keep the folder's, run 'leveret cluster "
    "leave' on it, and let it seed an empty database or a new cluster name"
)


def join(disk: Disk, database: Database, cluster: str) -> Membership | None:
    """Make the cluster if need be. Returns None while another node is still seeding it."""
    own, view = read_membership(disk), database.look(None)
    has_data = bool(log_names(disk.names()))
    if own is not None and own.term != _NO_TERM:
        return own
    if view is None:
        history = secrets.token_hex(8)
        if has_data:  # First, so that this folder can go on if its seeding is cut short.
            write_membership(disk, own := Membership(cluster, history, _NO_TERM))
        database.create(history, secrets.token_bytes(32), not has_data)
        view = database.look(None)
    if view is None or not (has_data or view.is_seeded):
        return None
    if not has_data:
        write_membership(disk, own := Membership(cluster, view.history, _NO_TERM))
    if own is None or own.history != view.history:
        disk.remove(MEMBERSHIP)
        raise ClusterError(
            f"{disk.path('')} holds a broker's data, and the database has other data for cluster "
            f"'{cluster}'. To join that cluster, use an empty folder. To keep this data, let it "
            "seed an empty database or a new cluster name"
        )
    return own


def check(disk: Disk, database: Database, follower: Follower, view: View | None) -> View:
    """Raises ClusterError unless the folder may follow this view."""
    own, folder = follower.membership, disk.path("")
    if view is None or _origin(view.history) != _origin(own.history):
        found = "has no cluster of the name given" if view is None else "has another cluster's data"
        raise ClusterError(
            f"{folder} belongs to cluster '{own.cluster}', and the database {found}. "
            f"Check the URL and the cluster's name. {_WAYS_OUT}"
        )
    if view.halted:
        raise ClusterError(f"the cluster is halted, since {view.halted}. {_choice(disk, follower)}")
    if view.is_seeded and follower.is_ahead_of(database, view):
        is_accepted = view.history.startswith(f"{own.history}+")
        if not is_accepted:
            # Or a node with an older copy, or with none, would go on over the gap.
            database.halt("the database has gone back in time")
        raise ClusterError(
            f"the database has gone back in time: {folder} has confirmed data that it lacks, as "
            f"after a restore or the promotion of an asynchronous replica. "
            + _choice(disk, follower)
        )
    return view


def _origin(history: str) -> str:
    return history.partition("+")[0]


def _choice(disk: Disk, follower: Follower) -> str:
    segment, size = follower.position
    return (
        f"{disk.path('')} has come as far as term {follower.membership.term.epoch}, segment "
        f"{segment}, byte {size}. Start each node to learn how far its folder has, and empty none "
        "before that. Then let the furthest seed a new cluster, after 'leveret cluster leave'; or "
        "accept the loss, with 'leveret cluster resume' and empty folders"
    )
