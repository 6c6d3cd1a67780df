"""From a cluster's URL to libpq's options for each server that it names."""

import contextlib
import os

import psycopg
from psycopg.conninfo import conninfo_to_dict

from leveret.broker.cluster.database import ClusterError

Options = dict[str, str]

# The URL can set each of these otherwise.
_DEFAULTS = {
    "application_name": "leveret",
    "connect_timeout": "3",
    "tcp_user_timeout": "4000",
    "keepalives_idle": "2",
    "keepalives_interval": "1",
    "keepalives_count": "3",
}
_FIXED = {
    # A database in SQL_ASCII stores these bytes as they are, and any other converts them.
    "client_encoding": "UTF8",
    # libpq would judge by what the server said at login, which PgBouncer repeats for ever, even
    # after a promotion. So each new session is asked instead.
    "target_session_attrs": "any",
}
_FOR_EACH_SERVER = ("host", "hostaddr", "port")


def servers_in(url: str) -> list[Options]:
    """Raises ClusterError, which does not repeat the URL, since that may have a password."""
    with contextlib.suppress(psycopg.Error, ValueError):
        given = {key: str(value) for key, value in conninfo_to_dict(url).items()}
        # What follows a stray @ or / in a password would be shown as the host or the port.
        ports = given.get("port", "").replace(",", "")
        stray = "@" in f"{given.get('host')}{given.get('dbname')}"
        if not stray and (ports.isdecimal() or not ports):
            return _split(_DEFAULTS | _without_unreadable_home() | given | _FIXED)
    raise ClusterError(
        "the cluster's URL is not of the form postgresql://user:password@host:port/database; "
        "write @, / and % in a password as %40, %2F and %25"
    )


def _split(options: Options) -> list[Options]:
    """Raises ValueError if the lists differ in length. One port serves for all hosts."""
    lists = {key: options[key].split(",") for key in _FOR_EACH_SERVER if key in options}
    if not lists.keys() - {"port"}:
        return [options]
    if len(lists.get("port", ())) == 1:
        del lists["port"]
    rows = zip(*lists.values(), strict=True)
    return [options | dict(zip(lists, row, strict=True)) for row in rows]


def _without_unreadable_home() -> Options:
    """libpq gives up TLS if it may not look for a client certificate, as under ProtectHome."""
    try:
        os.stat(os.path.expanduser("~/.postgresql/postgresql.crt"))
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError:
        if "PGSSLCERT" not in os.environ:
            return {"sslcert": f"{os.devnull}/none"}
    return {}
