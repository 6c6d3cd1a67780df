"""`leveret cluster`: what a person must decide when a folder and a database part ways."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from leveret.broker.cli.storage import data_dir_option, refusing
from leveret.broker.cli.terminal import printable
from leveret.broker.cluster.database import ClusterError, View
from leveret.broker.cluster.extra import importing_extra
from leveret.broker.cluster.membership import read_membership
from leveret.storage.disk import MEMBERSHIP, LocalDisk
from leveret.storage.errors import StorageError
from leveret.storage.recovery import read_log

if TYPE_CHECKING:
    from leveret.broker.cluster.postgres import Postgres


@click.group()
def cluster() -> None:
    """Take a folder out of a cluster, or resume or drop one."""


def _names_a_cluster(command: Callable[..., None]) -> Callable[..., None]:
    url = click.option("--cluster", "url", metavar="URL", required=True, envvar="LEVERET_CLUSTER")
    name = click.option(
        "--cluster-name", "name", metavar="NAME", default="leveret", envvar="LEVERET_CLUSTER_NAME"
    )
    return url(name(command))


@contextlib.contextmanager
def _opened(url: str, name: str) -> "Iterator[tuple[Postgres, View]]":
    """What goes wrong with the database becomes a one-line error."""
    try:
        with importing_extra():
            from leveret.broker.cluster.pool import Pool
            from leveret.broker.cluster.postgres import Postgres
            from leveret.broker.cluster.urls import servers_in

        with contextlib.closing(Pool(servers_in(url), size=1)) as pool:
            database = Postgres(pool, name, needs_fsync=False)
            if (view := database.look(None)) is None:
                raise ClusterError(f"the database has no cluster '{name}'")
            yield database, view
    except StorageError as error:
        raise click.ClickException(printable(str(error))) from None


@cluster.command()
@data_dir_option
def leave(data_dir: Path) -> None:
    """Make a stopped node's folder that of a single node, which can also seed a new cluster."""
    with refusing(data_dir):  # Before it is opened, which would create a mistyped folder.
        if MEMBERSHIP not in os.listdir(data_dir):
            raise ClusterError(f"{data_dir} belongs to no cluster")
    with refusing(data_dir), contextlib.closing(LocalDisk(data_dir)) as disk:
        membership, current_at = read_membership(disk), (data_dir / MEMBERSHIP).stat().st_mtime
        assert membership is not None
        if read_log(disk)[1] is None:
            raise ClusterError(f"{data_dir} has not fetched the cluster's data, and holds nothing")
        disk.remove(MEMBERSHIP)
        disk.sync()
    when = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(current_at))
    left = f"{data_dir} has left cluster '{membership.cluster}', with its data as of {when}."
    click.echo(printable(left))


@cluster.command()
@_names_a_cluster
def resume(url: str, name: str) -> None:
    """Let a cluster go on whose database has gone back in time, and accept the loss."""
    with _opened(url, name) as (database, view):
        if not view.halted:
            raise ClusterError(f"cluster '{name}' is not halted")
        database.resume()
    click.echo("The cluster may go on. Empty the folder of each node that has newer data.")


@cluster.command()
@_names_a_cluster
@click.confirmation_option(prompt="Delete all of the cluster's data from the database?")
def drop(url: str, name: str) -> None:
    """Delete a stopped cluster from its database. The nodes' folders stay."""
    with _opened(url, name) as (database, view):
        if running := [node.name for node in view.nodes if node.is_running]:
            raise ClusterError(f"stop these nodes first: {', '.join(running)}")
        database.drop(view)
    click.echo(printable(f"Dropped cluster '{name}'."))
