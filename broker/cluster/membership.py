"""The file that makes a data folder a member of a cluster."""

import contextlib
import json
from typing import NamedTuple

from leveret.broker.cluster.database import ClusterError, Term
from leveret.storage.disk import MEMBERSHIP, Disk, replacing


class Membership(NamedTuple):
    cluster: str
    history: str
    term: Term  # The folder has nothing of a later one.


def read_membership(disk: Disk) -> Membership | None:
    if MEMBERSHIP not in disk.names():
        return None
    with contextlib.closing(disk.open(MEMBERSHIP)) as file:
        data = file.read(0, file.size())
    try:
        fields = json.loads(data)
        return Membership(fields["cluster"], fields["history"], Term(*fields["term"]))
    except (ValueError, TypeError, KeyError):
        raise ClusterError(
            f"{disk.path(MEMBERSHIP)} is damaged; empty the folder, and the node joins anew"
        ) from None


def write_membership(disk: Disk, membership: Membership) -> None:
    with replacing(disk, MEMBERSHIP) as file:
        file.write(0, [json.dumps(membership._asdict()).encode()])


def check_stands_alone(disk: Disk) -> None:
    """A member that is started without --cluster would serve old data beside the cluster."""
    own = read_membership(disk)
    if own is not None and own.term.epoch:
        raise ClusterError(
            f"{disk.path('')} belongs to cluster '{own.cluster}': give --cluster, or take the "
            "folder out for good with 'leveret cluster leave'"
        )
