"""What a migration says: before it begins, as it goes, and at its end."""

import asyncio
import sys
import time
from collections.abc import Iterable
from typing import NamedTuple

import click

from leveret.broker.cli.migrate.moving import Task
from leveret.broker.cli.migrate.plan import Plan
from leveret.broker.cli.terminal import amount, printable
from leveret.broker.definitions.document import summary

_LINE_SECONDS = 5  # Between two lines of progress, where one cannot be redrawn.
_REDRAW_SECONDS = 0.2


def say(line: str = "") -> None:
    click.echo(printable(line))


def say_list(heading: str, lines: Iterable[str]) -> None:
    if listed := list(dict.fromkeys(lines)):
        say()
        say(heading)
        for line in listed:
            say(f"  {line}")


def subject(task: Task) -> str:
    return f"queue '{task.name}' in vhost '{task.vhost}'"


def say_plan(plan: Plan, tasks: list[Task], out_of_reach: list[str], notes: list[str]) -> None:
    say(f"From {plan.source}")
    say(f"To   {plan.target}")
    counts = {section: len(items) for section, items in plan.to_copy.items()}
    lines = [f"definitions: {summary(counts)}"]
    if plan.there_already:
        lines.append(f"on the target already: {summary(plan.there_already)}")
    movable = [task for task in tasks if not task.problem]
    total = amount(sum(task.ready for task in movable), "message")
    lines.append(f"{total} in {amount(len(movable), 'queue')}")
    say_list("Will carry over:", lines)
    stuck = [f"the messages of {subject(task)}: {task.problem}" for task in tasks if task.problem]
    say_list("Will not carry over:", [*plan.left_out, *stuck, *out_of_reach])
    say_list("Note:", [*plan.notes, *notes])


async def show_progress(tasks: set[Task]) -> None:
    """On standard error, until it is cancelled."""
    redraws = sys.stderr.isatty()
    told: dict[Task, str] = {}
    shown_at, shown, began = 0.0, -1, time.monotonic()
    try:
        while True:
            for task in tasks:
                if (why := task.problem or task.waits) and told.get(task) != why:
                    told[task] = why
                    line = printable(f"{subject(task)}: {why}")
                    click.echo("\r\x1b[K" * redraws + line, err=True)
            moved, now = sum(task.moved for task in tasks), time.monotonic()
            if redraws or (moved != shown and now - shown_at >= _LINE_SECONDS):
                total = sum(max(task.ready, task.moved) for task in tasks)
                rate = moved / max(now - began, _REDRAW_SECONDS)
                line = f"Moved {moved:,} of {amount(total, 'message')}, {rate:,.0f} a second"
                click.echo("\r\x1b[K" * redraws + line, err=True, nl=not redraws)
                shown_at, shown = now, moved
            await asyncio.sleep(_REDRAW_SECONDS)
    finally:
        click.echo("\r\x1b[K" * redraws, err=True, nl=False)


class Tally(NamedTuple):
    """A count is None where the queue could not be asked."""

    task: Task
    at_source: int | None
    unacknowledged: int  # At the source.
    at_target: int | None


def say_tallies(tallies: list[Tally]) -> None:
    rows: list[tuple[str, ...]] = [("vhost", "queue", "moved", "source", "unacked", "target", "")]
    for task, *counts in tallies:
        numbers = ("-" if count is None else str(count) for count in (task.moved, *counts))
        remark = task.problem or ("copied: a stream keeps its messages" if task.is_stream else "")
        rows.append((printable(task.vhost), printable(task.name), *numbers, remark))
    widths = [max(len(row[column]) for row in rows) for column in range(6)]
    say()
    for row in rows:
        names = (cell.ljust(width) for cell, width in zip(row[:2], widths, strict=False))
        cells = (cell.rjust(width) for cell, width in zip(row[2:6], widths[2:], strict=True))
        say("  ".join((*names, *cells, row[6])).rstrip())
