"""The console's modules import each other in one direction, as the Python ones do."""

import graphlib
import re
from pathlib import Path

CONSOLE = Path(__file__).parents[2] / "broker/console"
# A folder imports from those after it.
LAYERS = ["", "views", "map", "messages", "widgets", "core"]

IMPORTS = {
    path: {(path.parent / name).resolve() for name in re.findall(r'from "(.+)";', path.read_text())}
    for path in CONSOLE.resolve().rglob("*.js")
}


def layer(path):
    return LAYERS.index("" if path.parent.name == "console" else path.parent.name)


def test_there_is_no_circle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(IMPORTS) > 1


def test_imports_run_down_the_folders():
    upward = [(a, b) for a, imported in IMPORTS.items() for b in imported if layer(b) < layer(a)]
    assert not upward
