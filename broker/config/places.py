"""Where a broker keeps its files. A healthcheck loads this every second, so it imports little."""

import os
import sys
from collections.abc import Mapping

CONTROL_SOCKET = "control.sock"  # In the data folder.
# In bytes. A Unix socket's address holds 104 on macOS and 108 on Linux.
LONGEST_SOCKET_PATH = 100
# The first that is set counts. RabbitMQ's folders get one of ours inside, beside its own files.
DATA_VARIABLES = {
    "LEVERET_DATA_DIR": (),
    "RABBITMQ_MNESIA_DIR": ("leveret",),
    "RABBITMQ_MNESIA_BASE": ("leveret",),
}


def default_data_folder(environ: Mapping[str, str] = os.environ) -> str:
    for variable, inside in DATA_VARIABLES.items():
        if environ.get(variable):
            return os.path.join(environ[variable], *inside)
    if sys.platform == "darwin":
        return os.path.expanduser("~/Library/Application Support/leveret")
    shared = environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return os.path.join(shared, "leveret")
