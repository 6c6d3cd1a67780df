"""Replays what the fuzzer has found, its seeds, and seeded mutations of those."""

from pathlib import Path
from random import Random

import pytest

from tests.fuzz.seeds import SEEDS
from tests.fuzz.targets import TARGETS

FINDINGS = Path(__file__).parent / "findings"


def mutated(data, random):
    data = bytearray(data or b"\0")
    for _ in range(random.randint(1, 4)):
        data[random.randrange(len(data))] = random.choice([0, 1, 0x7F, 0x80, 0xFF, *data[:40]])
    return bytes(data)


@pytest.mark.parametrize("name", TARGETS)
def test_target(name):
    random = Random(0)
    inputs = [*SEEDS[name], *(path.read_bytes() for path in sorted(FINDINGS.glob(f"{name}-*")))]
    for data in [*inputs, *(mutated(random.choice(inputs), random) for _ in range(300))]:
        TARGETS[name](data)
