"""The Python examples in the docs run against the installed wheel, beside either aio-pika."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"
ENV = {
    name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PYTEST"))
}

pytestmark = pytest.mark.timeout(600)


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=ENV, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def examples():
    for page in ("testing", "docker"):
        blocks = re.findall(
            r"^```python\n(.*?)^```", (DOCS / f"{page}.md").read_text(), re.S | re.M
        )
        for number, code in enumerate(blocks, 1):
            yield f"{page}_{number}", code


@pytest.mark.parametrize("major", [9, 10])
def test_the_examples_run(tmp_path, major):
    python, project = tmp_path / "env/bin/python", tmp_path / "project"
    wheel = Path(os.environ["LEVERET_WHEEL"]).absolute()
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    packages = [wheel, f"aio-pika=={major}.*", "pika<2", "pytest", "pytest-asyncio"]
    run(sys.executable, "-m", "pip", "--python", python, "install", *packages, cwd=tmp_path)

    project.mkdir()
    # Names that a user's project may well have, and that Leveret's own folders have too.
    for name in ("broker", "protocol", "storage"):
        (project / f"{name}.py").write_text("raise AssertionError('this is not Leveret')")
    where = run(python, "-c", "import leveret; print(leveret.__file__)", cwd=project)
    assert Path(where).is_relative_to(tmp_path / "env")

    tests = scripts = 0
    for name, code in examples():
        if count := code.count("def test_"):
            (project / f"test_{name}.py").write_text(code)
            tests += count
        else:
            (project / f"{name}.py").write_text(code)
            run(python, f"{name}.py", cwd=project)
            scripts += 1
    assert scripts and tests
    assert f" {tests} passed" in run(python, "-m", "pytest", cwd=project)
