"""What `leveret ctl` and the other commands do with no broker."""

import inspect
import math
import re
from pathlib import Path

import pytest

from leveret import __version__
from leveret.broker.cli.ctl.arguments import Arguments
from leveret.broker.cli.ctl.commands import COMMANDS
from tests.support.commands import leveret


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("", "no command was given"),
        ("add_user", "not enough arguments"),
        ("delete_user a b", "too many arguments"),
        ("list_users --bogus", "Invalid options for this command: --bogus"),
        ("list_users --priority 1", "Invalid options for this command: --priority"),
        ("cancel_delayed x --all=false", "Invalid options"),
        ("list_queues --vhost=", "a name is empty"),
        ("list_queues -p", "-p needs a value"),
        ("list_queues name bogus", "Info key(s) bogus are not supported"),
        ("list_queus", "Did you mean 'list_queues'?"),
        ("join_cluster other", "does not implement 'join_cluster'"),
        ("eval 1.", "does not implement 'eval'"),
        ("force_gc", "does not implement 'force_gc'"),
        ("ping -t soon", "--timeout must be"),
        ("ping -t nan", "--timeout must be"),
        ("ping --formatter erlang", "--formatter must be"),
        ("ping --url http://localhost --data-dir here", "exclude each other"),
        ("set_policy a b {} --priority high", "--priority must be a whole number"),
        ("replay_messages q", "give either --all"),
        ("replay_messages q 1 --all", "give either --all"),
        ("export_definitions - --format erlang", "JSON only"),
    ],
)
def test_bad_syntax_exits_with_64(line, complaint):
    leveret("ctl", *line.split()).assert_fails(64, complaint)


@pytest.mark.parametrize(
    "line",
    [
        "add_user u -s3cret",
        "add_user u s3cret extra",
        "ping --url http://u:s3cret/x@localhost",
        "ping --url http://u:1/s3cret@localhost",
        "ping --url u:s3cret@localhost",
    ],
)
def test_a_misplaced_password_is_not_echoed(line):
    outcome = leveret("ctl", *line.split())
    assert outcome.status == 64
    assert "s3cret" not in outcome.out + outcome.err


@pytest.mark.parametrize("command", ["ping", "status", "list_users", "check_running", "stop"])
def test_no_broker_is_69_and_names_the_folder(command):
    leveret("ctl", command).assert_fails(69, "no-broker, or it is still starting")


def test_waiting_gives_up_with_75():
    leveret("ctl", "await_startup", "-t", "0.01").assert_fails(75, "Waited 0.01 s")


def test_errors_are_json_when_asked():
    outcome = leveret("ctl", "list_users", "--formatter=json")
    outcome.assert_fails(69, '{"result": "error", "message": "No broker')


def test_version_and_help():
    assert leveret("ctl", "version").lines == leveret("ctl", "--version").lines == [__version__]
    assert "USER [PASSWORD]" in leveret("ctl", "help", "add_user").out
    assert leveret("ctl", "add_user", "--help") == leveret("ctl", "help", "add_user")
    listed = re.findall(r"^  (\w+)  ", leveret("--help").out, re.MULTILINE)
    assert listed == [
        "serve",
        "config",
        "ctl",
        "definitions",
        "plugins",
        "publish",
        "consume",
        "trace",
        "migrate",
        "storage",
        "cluster",
        "bench",
    ]


def test_each_usage_fits_its_function():
    for command in COMMANDS.values():
        for count in command.word_counts:
            words = ["word"] * (9 if count == math.inf else count)
            inspect.signature(command.function).bind(None, *words)  # Or it raises TypeError.


def test_the_help_names_every_command():
    assert set(COMMANDS) - set(leveret("ctl", "help").out.split()) == set()


def test_the_manual_names_only_commands_that_exist():
    manual = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
    named = set(re.findall(r"(?:`|leveret )ctl (?:-[qs] )?(\w+)", manual))
    assert named
    assert named - set(COMMANDS) - {"help"} == set()


@pytest.mark.parametrize("flag", ["--data-dir", "--config", "--definitions"])
def test_an_empty_path_is_not_taken_for_the_working_folder(flag):
    leveret("config", flag, "").assert_fails(2, f"'{flag}': it is empty")


def test_empty_definitions_are_called_so():
    leveret("ctl", "import_definitions").assert_fails(69, "Standard input is empty")


def test_leaving_a_cluster_tells_a_missing_folder_from_a_single_nodes(tmp_path):
    leave = ("cluster", "leave", "--data-dir")
    leveret(*leave, tmp_path / "typo").assert_fails(1, "typo: No such file or directory")
    leveret(*leave, tmp_path).assert_fails(1, "belongs to no cluster")
    assert not any(tmp_path.iterdir())


def test_each_option_with_a_value_takes_it():
    usages = " ".join(command.usage for command in COMMANDS.values())
    for name in re.findall(r"--([a-z-]+) \w", usages):
        arguments = Arguments()
        arguments.read([f"--{name}", "given"])
        assert (arguments.options, arguments.words) == ({name: "given"}, [])
