"""The console's modules import each other in one direction, as the Python ones do."""

import graphlib
import re
from pathlib import Path

from leveret.broker.console.joining import EXPORT, IMPORT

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


def test_each_import_and_export_is_of_a_kind_that_can_be_joined():
    for path in IMPORTS:
        rest = EXPORT.sub("", IMPORT.sub("", path.read_text()))
        assert not re.findall(r"^(?:import|export)\b.*|\bimport[(.].*", rest, re.M), path


def test_each_name_that_is_imported_is_exported():
    """A browser checks this for modules, but not once they are joined."""
    for path in IMPORTS:
        for names, other in IMPORT.findall(path.read_text()):
            wanted = set(re.findall(r"\w+", names)) if names.startswith("{") else set()
            assert wanted <= set(EXPORT.findall((path.parent / other).read_text())), path
