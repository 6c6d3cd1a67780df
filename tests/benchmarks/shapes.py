"""Seeded combinations of features, each at one and at ten times its size, held to three bounds.

Memory stays within twice the budget above idle, another client waits for under 50 ms of the
broker's CPU, and the CPU for each copy at most doubles. A shared machine's speed drifts by a third
from one run to the next, so a seed that misses a bound is run up to twice more, and that is shown.
"""

import argparse
import sys
import time

from tests.benchmarks import brokers
from tests.benchmarks.loads import fresh_broker
from tests.benchmarks.stage import Stage
from tests.support.shapes import Play, draw

MIB = 1 << 20
WAIT_MS = 50
SPAN_SECONDS = 0.2
TRIES = 3


def measure(shape, budget, scale, settle_seconds):
    with fresh_broker(f"message_memory = {budget}\nbusy_poll = 0\n") as daemon:
        stage = Stage(daemon)
        play = Play(stage, shape, scale * shape.messages(budget), scale * SPAN_SECONDS)
        play.declare()
        with stage.measured() as cost:
            play.fill()
            play.drain()
        time.sleep(settle_seconds)
        left = brokers.segments_mib(daemon.data_dir)
    published = play.messages * (shape.size + 100)
    return cost | {
        "copies": play.copies,
        "cpu_us": 1e6 * cost["cpu"] / play.copies,
        "read": max(cost["bytes_read"] - published, 0) / play.copies,
        "disk_mib": left,
    }


def misses(small, large, budget):
    checks = {
        "memory": max(small["memory_mib"], large["memory_mib"]) <= 2 * budget / MIB,
        "wait": max(small["wait_ms"], large["wait_ms"]) < WAIT_MS,
        "cost": large["cpu_us"] <= 2 * small["cpu_us"],
    }
    return [name for name, holds in checks.items() if not holds]


def main():
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("seeds", nargs="*", default=["0:20"], help="numbers, or FIRST:END")
    parser.add_argument("--budget", type=int, default=64, help="message_memory, in MiB")
    options = parser.parse_args()
    budget = options.budget * MIB
    ranges = [[int(number) for number in each.split(":")] for each in options.seeds]
    seeds = [seed for each in ranges for seed in (range(*each) if len(each) == 2 else each)]
    print(f"On {brokers.machine()}. Each cell is at one and at ten times the size.\n")
    print("| Seed | Copies | Memory, MiB | Wait, ms | CPU, µs | Read, B | Disk, MiB ", end="")
    print("| Missed | Shape |")
    print("| --- " * 9 + "|")
    missed = 0
    for seed in seeds:
        shape = draw(seed, budget)
        earlier = []
        for _ in range(TRIES):
            small, large = measure(shape, budget, 1, 0), measure(shape, budget, 10, 1.2)
            if not (failed := misses(small, large, budget)):
                break
            earlier += failed
        cells = [
            f"{small[name]:,.{digits}f}, {large[name]:,.{digits}f}"
            for name, digits in [
                ("copies", 0),
                ("memory_mib", 0),
                ("wait_ms", 0),
                ("cpu_us", 1),
                ("read", 0),
            ]
        ]
        verdict = " ".join(failed).upper() or (f"at first: {' '.join(earlier)}" if earlier else "")
        missed += bool(failed)
        row = [str(seed), *cells, f"{large['disk_mib']:.0f}", verdict, str(shape)]
        print(f"| {' | '.join(row)} |", flush=True)
    print(f"\n{missed} of {len(seeds)} seeds missed a bound.")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
