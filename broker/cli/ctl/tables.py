"""Rows as rabbitmqctl prints them: separated by tabs, as JSON, or boxed."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from leveret.broker.cli.terminal import printable

Row = dict[str, Any]

_FIELD_TYPES = {bool: "bool", int: "long", float: "double", str: "longstr", list: "array"}


class FieldTable(dict[str, Any]):
    """An AMQP table, which rabbitmqctl shows as an Erlang term and not as an object."""


def compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def json_line(value: object) -> str:
    """Pure ASCII, so nothing in it can steer a terminal."""
    return json.dumps(value, separators=(",", ":"))


def _term(value: object) -> str:
    if isinstance(value, dict):
        return "[" + ",".join(f"{{{compact(k)},{_term(v)}}}" for k, v in value.items()) + "]"
    if isinstance(value, list):
        return "[" + ",".join(map(_term, value)) + "]"
    return "undefined" if value is None else compact(value)


def _typed(value: object) -> list[object]:
    if isinstance(value, dict):
        return ["table", [[name, *_typed(item)] for name, item in value.items()]]
    content = [_typed(item) for item in value] if isinstance(value, list) else value
    return [_FIELD_TYPES.get(type(value), "void"), content]


def _cell(value: object) -> str:
    if isinstance(value, FieldTable):
        return printable(_term(value))
    if isinstance(value, list):
        return "[" + ", ".join(map(_cell, value)) + "]"
    return printable(value if isinstance(value, str) else compact(value))


def print_tabbed(columns: Sequence[str], rows: Iterable[Row], headers: bool) -> None:
    for row in rows:
        if headers:
            print("\t".join(columns))
            headers = False
        print("\t".join(_cell(row[column]) for column in columns))


def print_json(columns: Sequence[str], rows: Iterable[Row]) -> None:
    started = False
    for row in rows:
        chosen = {
            name: _typed(row[name])[1] if isinstance(row[name], FieldTable) else row[name]
            for name in columns
        }
        print("," if started else "[\n", json_line(chosen), sep="")
        started = True
    print("]" if started else "[]")


def print_boxed(columns: Sequence[str], rows: Iterable[Row], headers: bool) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SQUARE, show_header=headers)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*(_cell(row[column]) for column in columns))
    Console(markup=False, emoji=False, highlight=False).print(table)
