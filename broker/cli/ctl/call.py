"""What a command is, and what it is handed: its arguments, the API and ways to print."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from leveret.broker.cli.ctl import tables
from leveret.broker.cli.ctl.api import Api
from leveret.broker.cli.ctl.arguments import Arguments
from leveret.broker.cli.ctl.failure import NO_USER, UNAVAILABLE, USAGE, Failure
from leveret.broker.cli.terminal import printable
from leveret.broker.definitions.strict_json import parse_json


class Call:
    def __init__(self, arguments: Arguments, timeout: float) -> None:
        self.arguments = arguments
        self.options = arguments.options
        self.vhost = self.options.get("vhost", "/")
        self.api = Api(arguments.url, arguments.data_folder, arguments.timeout(timeout))
        self.answered = False

    def banner(self, text: str) -> None:
        if not self.arguments.quiet:
            print(printable(text), flush=True)

    def say(self, *lines: str, **as_json: object) -> None:
        """The command's result. With --formatter json, `as_json` stands in for the lines."""
        self.answered = True
        if self.arguments.as_json:
            print(tables.json_line(as_json or {"result": "ok", "message": "\n".join(lines)}))
        else:
            print("\n".join(map(printable, lines)))

    def document(self, value: object) -> None:
        """A result that is JSON under every formatter."""
        self.answered = True
        print(tables.json_line(value))

    def table(self, columns: Sequence[str], rows: Iterable[tables.Row]) -> None:
        self.answered = True
        headers = not {"silent", "no-table-headers"} & self.options.keys()
        if self.arguments.as_json:
            tables.print_json(columns, rows)
        elif self.options.get("formatter") == "pretty_table":
            tables.print_boxed(columns, rows, headers)
        else:
            tables.print_tabbed(columns, rows, headers)

    def number(self, option: str, default: int, least: float = 0) -> int:
        return whole_number(self.options.get(option, str(default)), f"--{option}", least)

    def existing_user(self, name: str) -> dict[str, Any]:
        user: dict[str, Any] | None = self.api.find("users", name)
        if user is None:
            raise Failure(NO_USER, f'User "{name}" does not exist')
        return user


@dataclass(frozen=True)
class Command:
    """`usage` also defines the syntax: `WORD`, `[WORD]`, `[WORD...]` and `[--option VALUE]`."""

    usage: str
    summary: str
    function: Callable[..., None]
    timeout: float

    @property
    def name(self) -> str:
        return self.usage.split()[0]

    @property
    def options(self) -> set[str]:
        spellings = (part.strip("[]") for part in self.usage.replace("|", " ").split())
        return {part.removeprefix("--") for part in spellings if part.startswith("-")}

    @property
    def word_counts(self) -> tuple[int, float]:
        """The fewest and the most."""
        words = self.usage.split(" [-")[0].split()[1:]
        most = math.inf if any("..." in word for word in words) else len(words)
        return sum(not word.startswith("[") for word in words), most


class Topic:
    """Commands that `help` lists together."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.commands: list[Command] = []

    def command(
        self, usage: str, summary: str, timeout: float = 60
    ) -> Callable[[Callable[..., None]], Callable[..., None]]:
        def register(function: Callable[..., None]) -> Callable[..., None]:
            self.commands.append(Command(usage, summary, function, timeout))
            return function

        return register


def whole_number(text: str, what: str, least: float = 0) -> int:
    try:
        number = int(text)
    except ValueError:
        raise Failure(USAGE, f"{what} must be a whole number") from None
    if number < least:
        raise Failure(USAGE, f"{what} must be at least {least}")
    return number


def json_value(text: str | bytes, what: str) -> Any:
    try:
        return parse_json(text)
    except ValueError as error:
        raise Failure(UNAVAILABLE, f"Could not parse {what} as JSON: {error}") from None


def json_object(text: str | bytes, what: str) -> dict[str, Any]:
    value = json_value(text, what)
    if not isinstance(value, dict):
        raise Failure(UNAVAILABLE, f"Expected a JSON object as {what}")
    return value


def chosen_columns(asked: Sequence[str], usual: str, others: str = "") -> list[str]:
    """`usual` and `others` are names between spaces; what was asked may also hold commas."""
    known = [*usual.split(), *others.split()]
    columns = list(dict.fromkeys(" ".join(asked).replace(",", " ").split()))
    if unknown := [column for column in columns if column not in known]:
        raise Failure(
            USAGE,
            f"Info key(s) {', '.join(unknown)} are not supported",
            f"Leveret has: {', '.join(known)}",
        )
    return columns or usual.split()


def piped_text() -> Iterable[str]:
    """The lines of standard input, without their ends."""
    for line in sys.stdin.buffer:
        yield line.decode("utf-8-sig", "surrogateescape").rstrip("\r\n")
