"""`leveret ctl`: rabbitmqctl's and rabbitmq-diagnostics' commands, as a client of the HTTP API.

A healthcheck runs `ping` every second, so this module and those that it imports load nothing
costlier than `socket`. The other commands are loaded by `commands`.
"""

from leveret.broker.cli.ctl.arguments import Arguments
from leveret.broker.cli.ctl.control import ping
from leveret.broker.cli.ctl.failure import Failure, report
from leveret.broker.cli.terminal import escape_unencodable, printable


def run(line: list[str]) -> int:
    escape_unencodable()
    arguments = Arguments()
    try:
        arguments.read(line)
        arguments.check_node(arguments.url)
        if arguments.words == ["ping"] and arguments.are_plain and arguments.url is None:
            folder = arguments.data_folder
            if not arguments.quiet:
                print(printable(f"Will ping the broker in {folder} ..."), flush=True)
            ping(folder, arguments.timeout(60))
            print("Ping succeeded")
        else:
            from leveret.broker.cli.ctl.commands import execute

            execute(arguments)
    except Failure as failure:
        return report(failure, arguments.as_json)
    return 0
