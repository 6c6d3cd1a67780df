"""Whether a node's name, as given to -n, is that of the broker that a command would reach.

Only a data folder or a URL picks the broker. A script that names another node must not have its
command carried out on this one.
"""

import socket
from urllib.parse import urlsplit

from leveret.broker.cli.ctl.failure import UNAVAILABLE, Failure
from leveret.broker.config.data_folder import served_variables

_REPORTED = "leveret@localhost"  # The name that the HTTP API gives a single node.


def check_node(given: str, url: str | None) -> None:
    own_name, _, own_host = (served_variables().get("RABBITMQ_NODENAME") or "rabbit").partition("@")
    name, _, host = given.partition("@")
    if given in (_REPORTED, served_variables().get("LEVERET_NODE_NAME")):
        return
    if name == own_name and _is_its_host(host.lower(), own_host, url):
        return
    raise Failure(
        UNAVAILABLE,
        f"Node {given} is not this broker, and a node's name cannot select another.",
        "Leave it out, or pick the broker by its data folder or its address.",
    )


def _is_its_host(host: str, own_host: str, url: str | None) -> bool:
    if not host:
        return True
    if url is None:
        names = [own_host, "localhost", "127.0.0.1", socket.gethostname()]
    else:
        try:
            names = [urlsplit(url.strip()).hostname or ""]
        except ValueError:
            return True  # The command goes on to refuse the URL, and says why.
    known = {each for name in names for each in (name.lower(), name.lower().partition(".")[0])}
    # The long name comes last, as it may have to be looked up.
    return host in known or (url is None and host == socket.getfqdn().lower())
