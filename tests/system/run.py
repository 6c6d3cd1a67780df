"""The course of one run: start, conditions, drain, rest. Each step yields the faults it finds."""

import time

from tests.system.checks import balance, bounds, dropped, isolation, progress, truth
from tests.system.patience import POLL_SECONDS

BRIEF_SECONDS = 2
LAST_MESSAGES = 5  # Sent after the conditions have ended, to show that the way is open again.


class Watch:
    """What goes on beside every step."""

    def __init__(self, world):
        self._world = world
        self._watches = [
            truth.LinkWatch(world.links),
            truth.QueueWatch(world.stations),
            truth.ConfirmWatch(world.nodes),
        ]

    def look(self):
        """Returns whether something has stalled, and still has time to say so."""
        self._world.expect_takeovers()
        return any([each.look() for each in self._watches])  # noqa: C419

    def faults(self):
        return [fault for each in self._watches for fault in each.faults()]


def run(world, faults):
    """It adds to `faults`, so that those found are kept if a later step raises."""
    watch = Watch(world)
    with world.cleanup:
        _start(world)
        try:
            for step in (_play_rounds, _settle):
                for fault in step(world, watch):
                    faults.append(fault)
        finally:
            world.expect_takeovers()
            faults += watch.faults()
            faults += isolation.faults(world)
            crashes = [client.crash for client in world.clients]
            faults += [f"The test's own client failed: {crash}" for crash in crashes if crash]


def _start(world):
    for node in world.nodes:
        node.start(world.cleanup)
    for condition in world.conditions:
        condition.prepare()
    for flow in world.flows:
        flow.declare()
    for node in world.nodes:
        node.probe.confirmed_at = time.monotonic()
    for client in world.clients:
        world.cleanup.callback(client.stopping.set)
        client.thread.start()
    for devices in world.devices:
        devices.start(world.cleanup)


def _play_rounds(world, watch):
    for conditions in world.rounds:
        is_first = conditions is world.rounds[0]
        moving = [flow for flow in world.flows if not flow.has_stalled]
        when = "before any condition" if is_first else "after the first round"
        yield from progress.keep_moving(moving, when, watch.look)
        yield from _hold(world, conditions, watch, is_long=world.is_long and is_first)
    for flow in world.flows:
        flow.publisher.last_number = len(flow.traffic.messages) + LAST_MESSAGES


def _hold(world, conditions, watch, is_long):
    # The sleeps are the conditions' lengths, and no guess at how long the broker needs.
    for condition in conditions:
        for flow in condition.stopped_flows():
            flow.is_touched = True
        condition.begin()
        if condition.builds_backlog and condition is not conditions[-1]:
            time.sleep(BRIEF_SECONDS)
    end = time.monotonic() + (truth.WAIT_SECONDS + 2 if is_long else BRIEF_SECONDS)
    untouched = [flow for flow in world.flows if not (flow.is_touched or flow.has_stalled)]
    yield from progress.keep_moving(untouched, "beside the conditions", watch.look)
    while (watch.look() and is_long) or time.monotonic() < end:
        time.sleep(2 * POLL_SECONDS)
    if is_long:
        yield from truth.conditions_told(conditions)
    for condition in reversed(conditions):
        condition.end()
    for condition in conditions:
        condition.recover()
    for flow in world.flows:
        flow.is_touched = False


def _settle(world, watch):
    for flow in world.flows:
        if not flow.set_aside.has_had_room(world):
            flow.promise.losses |= flow.promise.kept
    stuck = progress.drain(world.flows, watch.look)
    for flow, waiting in stuck.items():
        yield f"Progress: flow {flow.number} does not drain: {'; '.join(waiting)}"
    yield from progress.confirm_again(world.nodes)
    for node in world.nodes:
        node.probe.stopping.set()
    for devices in world.devices:
        yield from devices.faults()
    for condition in world.conditions:
        yield from condition.faults()
    if not stuck:
        yield from progress.come_to_rest(world.nodes)
        yield from truth.all_clear(world.nodes)
        yield from dropped.within_limits(world.nodes)
        yield from bounds.disk_near_live_data(world)
    world.expect_takeovers()
    # The consumers have listened all this while, so a late extra copy is counted too.
    for flow in world.flows:
        if flow not in stuck:
            yield from balance.faults(flow)
            yield from dropped.put_back(flow)
    yield from bounds.peaks(world.nodes)
    if not stuck:
        _remove_flows(world)
        yield from bounds.return_to_start(world.nodes)


def _remove_flows(world):
    for client in world.clients:
        client.stopping.set()
    for client in world.clients:
        client.thread.join(60)
    for flow in world.flows:
        for site in flow.sites:
            site.call("DELETE", "vhosts", site.vhost)
