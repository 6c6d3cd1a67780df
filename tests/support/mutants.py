"""Copies of the source with one fix taken out, to show that a check notices."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import leveret

ROOT = Path(__file__).parents[2]


def run_mutant(folder, module, old, new, *pytest_arguments, **variables):
    """Run some tests on an interpreted Leveret in which `new` has replaced `old`."""
    # The bytecode goes along, so that Python has only the changed module to compile.
    ignored = shutil.ignore_patterns("*.so")
    shutil.copytree(Path(leveret.__file__).parent, folder / "leveret", ignore=ignored)
    path = folder / "leveret/broker" / module
    source = path.read_text()
    assert source.count(old) == 1, f"{module} has changed: choose another line to take out"
    path.write_text(source.replace(old, new))
    env = (
        os.environ | {"PYTHONPATH": str(folder), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"} | variables
    )
    command = [sys.executable, "-m", "pytest", "-x", "-q", "--tb=line", "-p", "no:cacheprovider"]
    command += ["-p", "pytest_timeout", "-p", "pytest_asyncio.plugin"]
    command += ["--basetemp", str(folder / "tmp"), *pytest_arguments]
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
