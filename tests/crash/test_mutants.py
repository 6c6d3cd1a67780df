"""The balance fails when a fix is taken out."""

import re

import pytest

from tests.support.mutants import run_mutant

pytestmark = pytest.mark.timeout(300)

SIMULATION = "tests/crash/test_broker.py::test_every_promise_and_the_balance_hold_across_crashes"
FIXES = {
    "a delayed message waits for room": (
        "queues/forwarding.py",
        "(self.cause == DELAY and not sink.dead_letters_refused())",
        "False",
    ),
    "an exchange's name is no cycle": ("queues/forwarding.py", "s.is_queue and s.name", "s.name"),
    "at-least-once keeps a cycle": (
        "queues/outbox.py",
        "is_kept = forwarding.at_least_once and may_keep",
        "is_kept = forwarding.at_least_once and may_keep and forward.dead_end != 'cycle'",
    ),
    "the default limit needs an exchange": (
        "queues/quorum.py",
        "if not self.removals.has_exchange():",
        "if False:",
    ),
    "a dead letter with no route is set aside": (
        "queues/outbox.py",
        "self.set_aside(message, forward.dead_end, forwarding.keep)",
        "pass",
    ),
    "a start finds what is set aside": ("lanes/dropped.py", "recovered.fill(lane)", "pass"),
    "a purge is counted": ("queues/queue.py", "self.losses.drop(reason, count)", "pass"),
}


@pytest.mark.parametrize("fix", FIXES)
def test_the_simulation_s_balance_fails_without(tmp_path, fix):
    result = run_mutant(tmp_path, *FIXES[fix], SIMULATION, LEVERET_SEEDS="500")
    assert "AssertionError: balance" in result.stdout, result.stdout


def test_the_simulation_notices_a_handover_that_is_not_recorded(tmp_path):
    """Its messages are lost with their queue, or are back in it as if nobody had had them."""
    fix = "queues/handovers.py", "if self._label and self._unrecorded.ranges:", "if False:"
    result = run_mutant(tmp_path, *fix, SIMULATION, LEVERET_SEEDS="500")
    assert re.search("AssertionError: (balance|not flagged)", result.stdout), result.stdout


def test_the_simulation_notices_a_move_that_clears_the_redelivered_flag(tmp_path):
    fix = "operations/moves.py", "entry.redelivered or old.redelivered", "False"
    result = run_mutant(tmp_path, *fix, SIMULATION, LEVERET_SEEDS="500")
    assert "AssertionError: not flagged" in result.stdout, result.stdout


def test_the_links_simulation_notices_a_streams_copy_that_is_delivered_too_soon(tmp_path):
    fix = "links/local_source.py", "entry.durable or self._intake.reads_stream", "entry.durable"
    simulation = "tests/crash/test_links.py", "-k", "across_crashes"
    result = run_mutant(tmp_path, *fix, *simulation, LEVERET_SEEDS="500")
    assert "AssertionError: not flagged" in result.stdout, result.stdout


def test_the_model_s_balance_fails_if_a_drop_is_not_counted(tmp_path):
    fix = "queues/removals.py", "self._queue.losses.drop(reason)\n", "pass\n"
    result = run_mutant(tmp_path, *fix, "tests/model", "-k", "balance")
    assert "AssertionError: balance" in result.stdout, result.stdout
