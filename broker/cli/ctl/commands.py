"""Finds the command, checks its syntax and runs it."""

import contextlib
from collections.abc import Iterable

from leveret.broker.cli.ctl import (
    dropped,
    health,
    lifecycle,
    links,
    listings,
    messages,
    mqtt,
    policies,
    settings,
    users,
    vhosts,
)
from leveret.broker.cli.ctl.api import HttpError
from leveret.broker.cli.ctl.arguments import GLOBAL, Arguments
from leveret.broker.cli.ctl.call import Call, Command, Topic
from leveret.broker.cli.ctl.failure import UNAVAILABLE, USAGE, Failure

_TOPICS: list[Topic] = [
    module.topic
    for module in (
        users,
        vhosts,
        policies,
        links,
        listings,
        messages,
        dropped,
        mqtt,
        health,
        settings,
        lifecycle,
    )
]
COMMANDS = {command.name: command for topic in _TOPICS for command in topic.commands}

# RabbitMQ's other commands, by why Leveret lacks them.
_LACKING = {
    "a node joins by 'leveret serve --cluster'": "join_cluster change_cluster_node_type "
    "rename_cluster_node update_cluster_nodes await_online_nodes force_boot discover_peers "
    "sync_queue cancel_sync_queue",
    "it does not run on Erlang": "eval eval_file exec force_gc erlang_version erlang_cookie_hash "
    "erlang_cookie_sources memory_breakdown observer remote_shell maybe_stuck "
    "runtime_thread_stats encode decode",
    "stop the broker and empty its data folder": "reset force_reset",
    "see 'leveret config'": "environment os_env",
    "it logs to standard output, and to a file if log.file is set": "rotate_logs log_tail "
    "log_tail_stream log_location",
}

_HELP = """\
Usage: leveret ctl [--data-dir DIR | --url URL] COMMAND [ARGUMENTS]

Options, anywhere on the line:
  --data-dir DIR       The local broker's data folder (LEVERET_DATA_DIR)
  --url URL            http://user:password@host:15672 (LEVERET_HTTP_URL)
  -p, --vhost VHOST    The virtual host; / by default
  -q, --quiet          No banner
  -s, --silent         No banner and no table header
  -t, --timeout N      Seconds to wait for the broker
  --formatter NAME     table, json or pretty_table
  -n, --node NODE      Fail unless this is the broker's name; it selects no other
  --                   What follows is no option, even if it starts with a dash"""


def execute(arguments: Arguments) -> None:
    words = arguments.words
    if words[:1] == ["help"] or "help" in arguments.options:
        _print_help(words[1:] if words[:1] == ["help"] else words)
        return
    if not words:
        if "version" not in arguments.options:
            raise Failure(USAGE, "no command was given; 'leveret ctl help' lists them")
        del arguments.options["version"]
        words = ["version"]
    command = _find(words[0])
    _check_syntax(command, words[1:], arguments.options)
    call = Call(arguments, command.timeout)
    try:
        command.function(call, *words[1:])
    except HttpError as refusal:
        if refusal.http_status in (400, 404) and "vhost" in command.options:
            _blame_missing_vhost(call)
        raise
    if arguments.as_json and not call.answered:
        call.say(result="ok")


def _blame_missing_vhost(call: Call) -> None:
    # Not every user may ask.
    with contextlib.suppress(HttpError):
        if call.api.find("vhosts", call.vhost) is None:
            raise Failure(UNAVAILABLE, f"Virtual host {call.vhost} does not exist")


def _find(name: str) -> Command:
    if name in COMMANDS:
        return COMMANDS[name]
    for reason, names in _LACKING.items():
        if name in names.split():
            raise Failure(USAGE, f"Leveret does not implement '{name}': {reason}")
    import difflib

    guesses = [f"Did you mean '{near}'?" for near in difflib.get_close_matches(name, COMMANDS, 1)]
    raise Failure(
        USAGE, f"Command '{name}' not found in Leveret; 'leveret ctl help' lists them.", *guesses
    )


def _check_syntax(command: Command, words: list[str], options: Iterable[str]) -> None:
    fewest, most = command.word_counts
    unknown = [name for name in options if name not in GLOBAL | command.options]
    if unknown and "PASSWORD" in command.usage:
        problem = "invalid options; put -- before a password that starts with a dash."
    elif unknown:
        spelled = (name if name.startswith("-") else f"--{name}" for name in unknown)
        problem = f"Invalid options for this command: {' '.join(spelled)}"
    elif len(words) < fewest:
        problem = "not enough arguments."
    elif len(words) > most:
        problem = "too many arguments."
    else:
        return
    raise Failure(USAGE, problem, f"Usage: leveret ctl {command.usage}")


def _print_help(words: list[str]) -> None:
    if words:
        command = _find(words[0])
        print(f"Usage: leveret ctl {command.usage}\n\n{command.summary}.")
        return
    print(_HELP)
    for topic in _TOPICS:
        print(f"\n{topic.title}:")
        for command in topic.commands:
            print(f"  {command.name:28} {command.summary}")
    print("\n'leveret ctl help COMMAND' gives a command's arguments.")
