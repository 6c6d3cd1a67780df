"""How a command fails. The exit statuses are rabbitmqctl's, which takes them from sysexits.h."""

import sys

from leveret.broker.cli.terminal import printable

USAGE = 64
BAD_DATA = 65
NO_USER = 67
UNAVAILABLE = 69
OTHER = 70
TIMED_OUT = 75


class Failure(Exception):
    """`plain` is for where rabbitmqctl exits with USAGE although the syntax was right."""

    def __init__(self, status: int, *lines: str, plain: bool = False) -> None:
        super().__init__(*lines)
        self.heading = "Error:\n" if plain or status != USAGE else "Error (argument validation): "
        self.status = status
        self.lines = lines


def report(failure: Failure, as_json: bool) -> int:
    sys.stdout.flush()
    if as_json:
        import json

        text = json.dumps({"result": "error", "message": "\n".join(failure.lines)})
    else:
        text = failure.heading + "\n".join(map(printable, failure.lines))
    print(text, file=sys.stderr)
    return failure.status
