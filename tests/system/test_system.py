"""All features under all conditions, on real processes, as drawn from a seed.

    LEVERET_SYSTEM_SEEDS=17:18 pytest tests/system      # one seed; `200` means 0:200

A seed fixes the topology, the messages and the conditions, but not the timing. `world.py` draws
them and `run.py` plays them. To have something new drawn, add a class or function to a registry:

    features/routes.py      ROUTES          the exchanges in front of a queue
    features/queues.py      QUEUES, TRAITS  types of queue, and their limits
    features/scheduling.py  TRAITS          retries, groups and rates
    features/carriers.py    CARRIERS        what joins two queues: links, dead letters, moves
    features/publishers.py  PUBLISHERS
    features/mqtt.py        Devices         MQTT's sessions, beside the flows on every node
    conditions/             CONDITIONS      and ATTEMPTS, for what a tenant tries

The seeds 2, 5, 8 and so on have a cluster. Adding to a registry changes what each seed draws.

The checks know no feature by name. Each feature says in its flow's `Promise` what it excuses.
"""

import logging
import os
import shutil
import traceback

import pytest

from tests.system.conditions import CONDITIONS
from tests.system.features.carriers import CARRIERS
from tests.system.features.publishers import PUBLISHERS
from tests.system.features.queues import QUEUES, TRAITS, trimming
from tests.system.features.routes import ROUTES
from tests.system.flow import CONSUMERS
from tests.system.run import run
from tests.system.world import World

SEEDS = range(*map(int, os.environ.get("LEVERET_SYSTEM_SEEDS", "6").split(":")))
SOAK_SEEDS = range(200)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", SEEDS)
def test_everything_holds_under_hard_conditions(seed, tmp_path, caplog):
    caplog.set_level(logging.CRITICAL, "pika")  # It logs each connection that is cut on purpose.
    world, faults = World(seed, tmp_path), []
    try:
        run(world, faults)
    except (Exception, pytest.fail.Exception):
        faults.append(f"The run broke off: {traceback.format_exc(-4)}")
    if faults:
        pytest.fail("\n".join([*faults, str(world), f"The logs are in {tmp_path}"]), pytrace=False)
    shutil.rmtree(tmp_path)


def test_the_soak_draws_every_feature_and_condition(tmp_path):
    drawn = set()
    for world in (World(seed, tmp_path) for seed in SOAK_SEEDS):
        drawn |= {type(each) for each in world.conditions}
        drawn |= {type(each) for flow in world.flows for each in (flow.publisher, flow.consumer)}
        for station in world.stations:
            drawn |= {type(station.route), type(station.drain), station.kind, *station.traits}
    possible = {kind for kind in CONDITIONS if kind.is_possible()}
    assert drawn >= set(CONSUMERS)
    assert {*ROUTES, *QUEUES, *TRAITS, trimming, *CARRIERS, *PUBLISHERS, *possible} - drawn == set()
