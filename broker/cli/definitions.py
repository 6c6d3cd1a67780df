"""`leveret definitions`: shows and makes the changes that let a broker match a file."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from leveret.broker.cli.ctl.api import HttpError, path
from leveret.broker.cli.ctl.arguments import GLOBAL, Arguments
from leveret.broker.cli.ctl.call import Call
from leveret.broker.cli.ctl.failure import BAD_DATA, USAGE, Failure, report
from leveret.broker.cli.ctl.vhosts import definitions_in, definitions_path
from leveret.broker.cli.terminal import amount, escape_unencodable
from leveret.broker.definitions.differences import shown

DIFFERS = 2
_OPTIONS = {"plan": {"prune"}, "apply": {"prune", "expect", "destroy-messages"}}
_SIGNS = {"add": "+", "change": "~", "remove": "-"}
_COSTS = {
    "dropped": "destroys {}",
    "set_aside": "keeps {} among the dropped",
    "dead_lettered": "dead-letters {}",
    "expires_with": "lets unused queues expire sooner, with {}",
    "at_risk": "may destroy {}",
}
_HELP = """\
Usage: leveret definitions plan FILE [--prune]
       leveret definitions apply FILE [--prune] [--expect FINGERPRINT] [--destroy-messages]

plan shows what would make the broker match a definitions file, or with - standard input.
apply does all of that, or nothing.

  --prune                Also remove what the file lacks, within the vhosts that it names
  --expect FINGERPRINT   Fail unless the plan is still the one that had this fingerprint
  --destroy-messages     Go ahead though messages would or may be dropped
  -p, --vhost VHOST      The file is the export of one vhost, and is meant for this one
  --json                 Print the plan as JSON
  --data-dir DIR, --url URL, --timeout N   As for leveret ctl

Exit status: 0 done, or nothing to do; 2 plan found changes; 65 the file cannot be applied."""


def run(line: list[str]) -> int:
    escape_unencodable()
    arguments = Arguments()
    try:
        arguments.read(line)
        if arguments.options.pop("json", None) is not None:
            arguments.options["formatter"] = "json"
        if "help" in arguments.options or arguments.words in ([], ["help"]):
            print(_HELP)
            return 0
        arguments.check_node(arguments.url)
        return _execute(arguments)
    except Failure as failure:
        return report(failure, arguments.as_json)


def _execute(arguments: Arguments) -> int:
    command, *files = arguments.words
    options = arguments.options
    if command not in _OPTIONS or len(files) != 1:
        raise Failure(USAGE, "give plan or apply, and one file", *_HELP.splitlines()[:2])
    if unknown := options.keys() - GLOBAL - _OPTIONS[command]:
        raise Failure(USAGE, f"{command} has no option --{min(unknown).lstrip('-')}")
    call = Call(arguments, 3600)
    query = {name: "true" for name in ("prune", "destroy-messages") if name in options}
    where, document = path(command, *definitions_path(call)), definitions_in(files[0])
    try:
        plan = call.api.request("POST", where, document, expect=options.get("expect"), **query)
    except HttpError as refusal:
        if refusal.http_status in (400, 409, 412):
            raise Failure(BAD_DATA, *refusal.lines) from None
        if refusal.http_status == 404:
            lacking = f"vhost '{call.vhost}', or no " * ("vhost" in options)
            raise Failure(refusal.status, f"The broker has no {lacking}plans") from None
        raise
    call.say(*_lines(plan, command == "apply"), **plan)
    if plan["problems"]:
        return BAD_DATA
    return DIFFERS if command == "plan" and plan["steps"] else 0


def _step_lines(step: dict[str, Any]) -> Iterator[str]:
    yield f"{_SIGNS[step['action']]} {step['subject']}"
    for name, (before, after) in step["changes"].items():
        if step["action"] == "change":
            yield f"    {name}: {shown(before)} -> {shown(after)}"
        elif (value := before if after is None else after) is not False and value != []:
            yield f"    {name}: {shown(value)}"
    for cost, text in _COSTS.items():
        if step.get(cost):
            yield f"    ! {text.format(amount(step[cost], 'message'))}"


def _lines(plan: dict[str, Any], is_applied: bool) -> Iterator[str]:
    for step in plan["steps"]:
        yield from _step_lines(step)
    yield from (f"Note: {note}" for note in plan["notes"])
    yield from (f"Problem: {problem}" for problem in plan["problems"])
    counts = Counter(step["action"] for step in plan["steps"])
    if plan["problems"]:
        yield "The file cannot be applied."
    elif not counts:
        yield "The broker matches the file."
    else:
        words = ("added", "changed", "removed") if is_applied else (f"to {each}" for each in _SIGNS)
        done = ", ".join(f"{counts[each]} {word}" for each, word in zip(_SIGNS, words, strict=True))
        lost = f"{amount(plan['dropped'], 'message')} {'destroyed' if is_applied else 'to destroy'}"
        if plan.get("at_risk"):
            lost += f", {plan['at_risk']:,} at risk"
        yield f"{'Applied' if is_applied else 'Plan'}: {done}; {lost}."
    if not is_applied and not plan["problems"]:
        yield f"Fingerprint: {plan['fingerprint']}"
