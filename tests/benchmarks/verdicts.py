"""The command line of a benchmark that holds Leveret to absolute targets."""

import argparse
import json
import sys
from pathlib import Path

from leveret.broker.bench.runs import COMPILED
from tests.benchmarks import brokers
from tests.benchmarks.tables import figure


def positive(kind):
    def number(text):
        if not 0 < kind(text) < float("inf"):
            raise ValueError(text)
        return kind(text)

    number.__name__ = f"positive {kind.__name__}"
    return number


class Sheet:
    """Prints each figure as a row of a Markdown table as soon as it is known."""

    def __init__(self, scale):
        self.scale = scale
        self.rows = []

    def scaled(self, count):
        return max(round(count * self.scale), 10)

    def at_most(self, what, value, limit, unit, detail=""):
        verdict = "met" if value <= limit else "MISSED"
        self.rows.append(
            {"what": what, "value": value, "limit": limit, "unit": unit}
            | {"verdict": verdict, "detail": detail}
        )
        _print_row(what, f"{figure(value)}{unit}", f"≤ {limit:g}{unit}", verdict, detail)

    def failed(self, what, error):
        detail = " ".join(f"{type(error).__name__}: {error}".split())
        self.rows.append({"what": what, "verdict": "FAILED", "detail": detail})
        _print_row(what, "", "", "FAILED", detail)


def _print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def main(module, description, parts):
    """Each of `parts` takes the sheet. Exits with 1 unless every target was met."""
    parser = argparse.ArgumentParser(
        prog=f"python -m {module}",
        description=description,
        epilog="It measures the install whose Python runs it. TMPDIR picks the disk.",
    )
    add = parser.add_argument
    add("--parts", nargs="+", choices=parts, default=list(parts), help="default: all")
    add(
        "--scale", type=positive(float), default=1.0, help="multiplies every count, not the targets"
    )
    add("--json", type=Path, metavar="FILE", help="also write the rows here")
    options = parser.parse_args()
    brokers.allow_many_files()
    sheet = Sheet(options.scale)
    build = "compiled" if COMPILED else "INTERPRETED"
    print(f"Leveret, {build}, at {options.scale:g} of full size, on {brokers.machine()}.\n")
    _print_row("Measure", "Figure", "Target", "Verdict", "Detail")
    _print_row("---", "---:", "---:", "---", "---")
    for name in options.parts:
        try:
            parts[name](sheet)
        except Exception as error:
            sheet.failed(name, error)
    if options.json:
        options.json.write_text(json.dumps(sheet.rows, indent=1) + "\n")
    sys.exit(any(row["verdict"] != "met" for row in sheet.rows))
