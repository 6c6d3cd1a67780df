"""What the simulations share: which seeds run, and how each life of a process ends."""

import os

from tests.crash.disk import PLENTY

_PLACES = [
    lambda operation, path: True,
    lambda operation, path: operation != "read",
    lambda operation, path: operation == "sync",
    lambda operation, path: "checkpoint" in path,
    lambda operation, path: path.endswith(".segment.new"),
    lambda operation, path: operation in ("rename", "remove", "truncate") or path == "folder",
]


def seed_groups(default, size=50):
    """LEVERET_SEEDS is a count, or FIRST:END to replay some."""
    first, _, end = os.environ.get("LEVERET_SEEDS", str(default)).rpartition(":")
    seeds = range(int(first or 0), int(end))
    return [seeds[at : at + size] for at in range(0, len(seeds), size)]


def run_seeds(simulation, seeds, **options):
    for seed in seeds:
        try:
            simulation(seed, **options).run()
        except Exception as error:
            error.add_note(f"replay with LEVERET_SEEDS={seed}:{seed + 1}")
            raise


def unseen(simulation, events):
    """Those of the events that none of the first 200 seeds brings about."""
    for seed in range(200):
        if not (events := events - simulation(seed).run()):
            break
    return events


def arm(disk, random, within):
    """Aiming at a kind of operation makes the rare ones, such as a checkpoint's, common targets."""
    fault = random.choice(["crash", "crash", "EIO"])
    disk.arm(fault, random.randrange(random.choice([within // 8, within])), random.choice(_PLACES))


def fill_for_a_while(disk, loop, random):
    def make_room():
        disk.room = PLENTY

    disk.room = random.choice([0, 100, 2000])
    loop.call_later(random.choice([0.05, 0.5, 3]), make_room)


def end_life(disk, random):
    disk.room = PLENTY
    if random.random() < 0.7:
        disk.cut_power()
    else:
        disk.restart_process()
