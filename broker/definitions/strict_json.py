"""Reads JSON from a person or a tool, and refuses what would be changed or lost on the way in."""

import json
import math
from typing import Any


def parse_json(data: bytes | str) -> Any:
    """Raises ValueError."""
    try:
        return json.loads(
            data, object_pairs_hook=_without_repeats, parse_float=_finite, parse_constant=_finite
        )
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:40]} is not a finite number")
    return number


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A section pasted in twice would silently lose the first one's objects."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if fields[key] != value:
                raise ValueError(f"one object has '{key}' twice")
    return fields
