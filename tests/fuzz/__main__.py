"""`python -m tests.fuzz [--seconds N] [TARGET...]`, on the interpreted source.

An input that fails is saved in `findings/`, where `test_findings.py` replays it from then on.
"""

import argparse
import logging
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["leveret"], enable_loader_override=False):
    from tests.fuzz.seeds import SEEDS
    from tests.fuzz.targets import TARGETS

FINDINGS = Path(__file__).parent / "findings"


def fuzz(name, seconds, corpus):
    for number, seed in enumerate(SEEDS[name]):
        Path(corpus, str(number)).write_bytes(seed)
    FINDINGS.mkdir(exist_ok=True)
    logging.getLogger().addHandler(logging.NullHandler())
    flags = [f"-max_total_time={seconds}", "-timeout=20", f"-artifact_prefix={FINDINGS}/{name}-"]
    atheris.Setup([name, *flags, "-verbosity=0", "-print_final_stats=1", corpus], TARGETS[name])
    atheris.Fuzz()


parser = argparse.ArgumentParser()
parser.add_argument("targets", nargs="*", default=list(TARGETS))
parser.add_argument("--seconds", type=int, default=60, help="for each target")
parser.add_argument("--corpus", help=argparse.SUPPRESS)
options = parser.parse_args()
if options.corpus:
    fuzz(options.targets[0], options.seconds, options.corpus)
failed = []
for name in options.targets:
    print(f"fuzzing {name} for {options.seconds} s", flush=True)
    # libFuzzer ends its process, so each target gets one.
    with tempfile.TemporaryDirectory() as corpus:
        command = ["-m", "tests.fuzz", name, f"--seconds={options.seconds}", f"--corpus={corpus}"]
        if subprocess.run([sys.executable, *command]).returncode:
            failed.append(name)
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
