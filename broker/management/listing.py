"""Lists with RabbitMQ's query parameters: filters, sorting, paging and `columns`."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeVar

from leveret.broker.access.patterns import TooManySteps, check_pattern, search
from leveret.broker.management.answers import (
    HttpError,
    Row,
    answer,
    bad_request,
    json_array,
    to_json,
)
from leveret.broker.management.calls import Call
from leveret.broker.management.responses import Response, Streamed

DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 500
REGEX_SECONDS = 2  # Of processor time, for all the names of one list.
MAX_REGEX_LENGTH = 1000
_MAX_SORT_KEYS = 4
_ROWS_AT_ONCE = 16

T = TypeVar("T")
Columns = dict[str, "Columns | None"]  # None takes all that lies below.


def _columns(call: Call) -> Columns | None:
    if not (given := call.query("columns", str, "")):
        return None
    columns: Columns = {}
    names = [name.strip() for name in given.split(",")]
    for name in sorted(filter(None, names), key=len, reverse=True):
        *parents, last = name.split(".")
        level: Any = columns
        for parent in parents:
            level = level.setdefault(parent, {})
        level[last] = None
    return columns or None


def asks_for(call: Call, *names: str) -> bool:
    columns = _columns(call)
    return columns is None or not columns.keys().isdisjoint(names)


def asks_only_for(call: Call, names: Iterable[str]) -> bool:
    """Whether `columns` and `sort` need no other fields."""
    columns, order = _columns(call), filter(None, call.query("sort", str, "").split(","))
    return columns is not None and {*columns, *order}.issubset(names)


def _cut(value: object, columns: Columns | None) -> object:
    if columns is not None and isinstance(value, dict):
        return {
            name: value[name] if below is None else _cut(value[name], below)
            for name, below in columns.items()
            if name in value
        }
    if columns is not None and isinstance(value, list):
        return [_cut(item, columns) for item in value]
    return value


def _sort_key(row: object, column: str) -> tuple[int, float | str]:
    for name in column.split("."):
        row = row.get(name) if isinstance(row, dict) else None
    if isinstance(row, int | float):
        return 1, row
    return (0, 0) if row is None else (2, str(row))


async def _matching(
    call: Call, pattern: str, items: list[T], texts_of: Callable[[T], list[str]]
) -> list[T]:
    if len(pattern) > MAX_REGEX_LENGTH:
        raise bad_request(f"the regular expression is longer than {MAX_REGEX_LENGTH} characters")
    check_pattern(pattern)
    too_slow = bad_request(f"the regular expression '{pattern}' takes too long to match")
    matching, seconds = [], 0.0
    async for item in call.pace.over(items):
        began = time.thread_time()
        try:
            if any(search(pattern, text, as_filter=True) for text in texts_of(item)):
                matching.append(item)
        except TooManySteps:
            raise too_slow from None
        seconds += time.thread_time() - began
        if seconds > REGEX_SECONDS:
            raise too_slow
    return matching


async def _filtered(call: Call, items: list[T], texts_of: Callable[[T], list[str]]) -> list[T]:
    wanted = call.query("name", str, "")
    if not wanted:
        return items
    if call.query("use_regex", bool, False):
        return await _matching(call, wanted, items, texts_of)
    wanted = wanted.lower()
    return [
        item
        async for chunk in call.pace.chunks(items, 64)
        for item in chunk
        if wanted in "\0".join(texts_of(item)).lower()
    ]


def one(call: Call, row: Mapping[str, object]) -> Response:
    return answer(_cut(row, _columns(call)) if call.request.query else row)


async def rows(call: Call, ready: Iterable[Row]) -> Response:
    """`listing` for rows that are few and cheap to make."""
    items = ready if isinstance(ready, list) else await call.pace.map(lambda row: row, ready)
    return await listing(call, items, lambda row: row, lambda row: str(row.get("name", "")))


async def listing(
    call: Call,
    items: list[T],
    row_of: Callable[[T], Row],
    name_of: Callable[[T], str],
    shortcuts: Mapping[str, Callable[[T], Any]] | None = None,
    prepare: Callable[[list[T]], Awaitable[None]] | None = None,
    labels_of: Callable[[T], list[str]] | None = None,
) -> Response:
    """`items` are in their default order. `shortcuts` give a column without making the row.

    `prepare` gets those that will be shown. With `labels=true`, the filter also looks in what
    `labels_of` gives.
    """
    if not call.request.query:
        if prepare:
            await prepare(items)
        if len(items) <= _ROWS_AT_ONCE:
            return answer([*map(row_of, items)])
        return Streamed(json_array(call.pace, map(row_of, items), at_once=_ROWS_AT_ONCE))
    page, size = call.query("page", int, 1), call.query("page_size", int, DEFAULT_PAGE_SIZE)
    paging = bool(call.request.query.get("page"))
    if paging and not (page > 0 and 0 < size <= MAX_PAGE_SIZE):
        reason = f"Invalid pagination parameters: page number {page}, page size {size}"
        raise HttpError(400, "invalid_pagination_parameters", reason)
    total = len(items)
    labels = labels_of if labels_of and call.query("labels", bool, False) else lambda _: []
    items = await _filtered(call, items, lambda item: [name_of(item), *labels(item)])
    if sort := call.query("sort", str, ""):
        if len(by := sort.split(",")) > _MAX_SORT_KEYS:
            raise bad_request(f"sort takes up to {_MAX_SORT_KEYS} columns, not {len(by)}")

        def key(item: T) -> object:
            row = row_of(item)
            return tuple(part for column in by for part in _sort_key(row, column))

        items = await call.pace.sorted(items, {"name": name_of, **(shortcuts or {})}.get(sort, key))
    if call.query("sort_reverse", bool, False):
        items = items[::-1]
    counts = {"total_count": total, "filtered_count": len(items)}
    if paging:
        pages = -(-len(items) // size)
        if page > max(pages, 1):
            reason = f"Page out of range, page: {page} page size: {size}, len: {len(items)}"
            raise HttpError(400, "page_out_of_range", reason)
        items = items[(page - 1) * size : page * size]
        counts |= {"item_count": len(items), "page": page, "page_size": size, "page_count": pages}
    if prepare:
        await prepare(items)
    columns = _columns(call)
    rows = map(row_of, items) if columns is None else (_cut(row_of(i), columns) for i in items)
    array = json_array(call.pace, rows, at_once=_ROWS_AT_ONCE)
    return Streamed(with_array(counts, "items", array) if paging else array)


async def with_array(
    fields: Mapping[str, object], name: str, array: AsyncIterator[bytes]
) -> AsyncIterator[bytes]:
    """An object with these fields, and then the array."""
    yield to_json({**fields, name: 0}).removesuffix(b"0}")
    async for piece in array:
        yield piece
    yield b"}"
